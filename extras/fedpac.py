"""FedPAC: Xu et al., 2023.
"Personalized Federated Learning with Feature Alignment and Classifier Collaboration"

w is the server's model and w_i is its body under client i's own head h_i. z is a sample's features,
and C[k] is the server's centroid of class k. A client has n samples, class shares q[k] and class
means mu[k] of z.

    client   before training: H[k] = q[k] * mu[k], and V = (mean(|z| ** 2) - |H| ** 2) / n
             one epoch on the head at head_lr
             then the body, on cross-entropy + lam * mean((z - C[y]) ** 2)
             it uploads w_i, H, V, and the new mean and the count of each class that it holds
    server   averages the bodies by training samples and the class means by count
             h_i = sum(a[j] * h_j), where a minimises a @ P @ a on the simplex
             P[j, l] = V_j * (j == l) + <H_i - H_j, H_i - H_l>, over the selected clients
    scored   the new body under the combined head

Departures, beside the shared ones in docs/algorithms.md:
the authors' code has --momentum 0.5 --weight-decay 0.0005, skips the alignment in round 1, and
drops weights a[j] under 0.001, where we solve exactly.
"""

from argparse import Namespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import Client, Net, PerClient


class Upload(NamedTuple):
    w: Tensor
    held: Tensor  # the classes that the client holds; counts, H and means have a row for each
    counts: Tensor
    H: Tensor
    V: Tensor
    means: Tensor


def personal(client: Client, net: Net, w: Tensor, heads: PerClient) -> Tensor:
    """The server's body under the client's own head, which starts as the server's."""
    return torch.cat([w[net.body], heads.get(client.id, w[net.head])])


def client_update(
    client: Client, net: Net, w: Tensor, heads: PerClient, C: Tensor, known: Tensor, args: Namespace
) -> Upload:
    def class_means(features: Tensor) -> Tensor:
        return torch.stack([features[client.y == k].mean(0) for k in held])

    def loss(logits: Tensor, z: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(logits, y) + args.lam * F.mse_loss(z, target[y])

    w_i = personal(client, net, w, heads)
    held = client.counts.nonzero().flatten()
    features = net.features(w_i, client.x)
    mu = class_means(features)
    target = C.clone()
    H = client.counts[held, None] / client.n * mu
    V = (features.square().sum(1).mean() - H.square().sum()).clamp(min=0) / client.n
    target[held] = torch.where(known[held, None], C[held], mu)  # mu, until the server has a C[k]

    h_i = w_i[net.head]  # views: their steps change w_i
    head_sgd = client.sgd(h_i, args.head_lr)
    body_sgd = client.sgd(w_i[net.body], args.lr)
    for z, y in client.batches(1, "head", (features, client.y)):
        head_sgd.step(net.head_grad(h_i, z, y))
    for x, y in client.batches(args.local_epochs):
        body_sgd.step(net.grad(w_i, x, y, loss=loss)[net.body])
    return Upload(w_i, held, client.counts[held], H, V, class_means(net.features(w_i, client.x)))


def minimise_on_simplex(P: Tensor) -> Tensor:
    """The a >= 0 that sums to 1 and minimises a @ P @ a, for a semidefinite P in float64.

    It is x / sum(x) for the x >= 0 that minimises x @ P @ x / 2 - sum(x), which Lawson and Hanson's
    active set finds.
    """
    P = P / P.diagonal().max().clamp(min=1e-30) + 1e-12 * torch.eye(len(P), dtype=P.dtype)
    x = P.new_zeros(len(P))
    for _ in range(10 * len(P)):  # far more than it takes: a bound, should rounding make it cycle
        descent = (1 - P @ x).masked_fill(x > 0, 0)
        if not descent.max() > 1e-9:
            break
        free = (x > 0).index_fill(0, descent.argmax(), True)
        while True:  # walk to the free weights' minimum; one that reaches 0 is fixed there
            goal = torch.zeros_like(x)
            goal[free] = torch.linalg.solve(P[free][:, free], torch.ones_like(x[free]))
            if not (goal < 0).any():
                break
            reach, blocked = torch.where(goal < 0, x / (x - goal), torch.inf).min(0)
            x = x.lerp(goal, reach)
            free[blocked] = False
        x = goal
    return x / x.sum()


def combine_heads(net: Net, uploads: list[Upload]) -> list[Tensor]:
    empty = uploads[0].H.new_zeros(net.classes, net.width)
    H = torch.stack([empty.index_copy(0, u.held, u.H).flatten() for u in uploads])
    V = torch.stack([u.V for u in uploads])
    H = H.cpu().double()  # in this order, since some devices lack float64
    V = V.cpu().double()
    heads = torch.stack([u.w[net.head] for u in uploads])
    weights = [minimise_on_simplex(V.diag() + (H_i - H) @ (H_i - H).T) for H_i in H]
    return [a.float().to(heads.device) @ heads for a in weights]


def update_centroids(C: Tensor, known: Tensor, uploads: list[Upload]) -> tuple[Tensor, Tensor]:
    sums = torch.zeros_like(C)  # [classes, width]
    totals = C.new_zeros(len(C))
    for u in uploads:
        sums[u.held] += u.counts[:, None] * u.means
        totals[u.held] += u.counts
    sent = totals > 0
    return torch.where(sent[:, None], sums / totals[:, None], C), known | sent


def main(argv: common.Flags = None) -> common.Outcome:
    parser = common.make_parser(__doc__, sgd=True)
    add = parser.add_argument
    add("--lam", type=common.nonnegative, default=1.0, help="pull of features towards centroids")
    add("--head-lr", type=common.nonnegative, default=0.1, help="step size of the head's epoch")
    args = parser.parse_args(argv)
    run = common.Run(__file__, args)
    net = run.net
    state = run.state(w=net.initial(), heads={})
    state.C = torch.zeros(net.classes, net.width, device=args.device)
    state.known = torch.zeros(net.classes, dtype=torch.bool, device=args.device)

    for _ in run.rounds():
        selected = run.select()
        uploads = run.map(
            client_update, selected, net, state.w, state.heads, state.C, state.known, args
        )
        bodies = [u.w[net.body] for u in uploads]
        state.w[net.body] = common.average(bodies, [client.n for client in selected])
        state.C, state.known = update_centroids(state.C, state.known, uploads)
        for client, head in zip(selected, combine_heads(net, uploads), strict=True):
            state.heads[client.id] = head
        run.evaluate(lambda client: personal(client, net, state.w, state.heads))
    return run.outcome()


if __name__ == "__main__":
    main()
