"""FedALA: Zhang et al., 2023.
"FedALA: Adaptive Local Aggregation for Personalized Federated Learning"

w is the server's model, w_i is client i's, and g is a batch's cross-entropy gradient.
The client keeps w_i's head h_i, and a weight in A_i for each of its parameters, all 1 at first.
With h the head of w, mix(A_i) = h_i + A_i * (h - h_i).

    client   1. A_i = clip(A_i - weight_lr * the gradient of mix(A_i)'s loss, 0, 1), on w's body and
                a random share of the data: for one epoch, but the first time until the loss settles
                w_i = w's body under mix(A_i)
             2. w_i -= lr * g(w_i)
    server   w = the average of the w_i, weighted by training samples
    scored   w_i after step 1 against the new w, done on copies

Departures, beside the shared ones in docs/algorithms.md:
only the head is combined, and the first fit has a cap. The authors' code takes a contiguous share
in a fixed order, judges an epoch by its last batch, and fits every client each round.
"""

from argparse import Namespace

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import Client, Net, PerClient

WINDOW = 10  # the first fit ends once this many epochs' losses, after one more, lie close together


def fit(
    client: Client, net: Net, w: Tensor, heads: PerClient, A: PerClient, args: Namespace
) -> tuple[Tensor, Tensor | None]:
    """Step 1: the model to start from, and the new weights if there was anything to fit."""
    h = w[net.head]
    h_i = heads.get(client.id, h)
    if torch.equal(h_i, h):
        return w.clone(), None
    size = max(1, round(args.weight_share * client.n))
    rows = torch.from_numpy(client.rng("share").permutation(client.n)[:size]).to(w.device)
    features = net.features(w, client.x[rows])  # the body is frozen
    labels = client.y[rows]
    A_i = A.get(client.id, torch.ones_like(h))
    losses = []
    for epoch in range(1 if client.id in A else args.max_weight_epochs):
        for z, y in client.batches(1, f"head {epoch}", (features, labels)):
            grad_A = (h - h_i) * net.head_grad(torch.lerp(h_i, h, A_i), z, y)  # the chain rule
            A_i = (A_i - args.weight_lr * grad_A).clamp(0, 1)
        logits = net.logits(torch.lerp(h_i, h, A_i), features)
        losses.append(F.cross_entropy(logits, labels))
        if epoch >= WINDOW and torch.stack(losses[-WINDOW:]).std(correction=0) < args.threshold:
            break
    return torch.cat([w[net.body], torch.lerp(h_i, h, A_i)]), A_i


def client_update(
    client: Client, net: Net, w: Tensor, heads: PerClient, A: PerClient, args: Namespace
) -> Tensor:
    w_i, A_i = fit(client, net, w, heads, A, args)
    if A_i is not None:
        A[client.id] = A_i
    sgd = client.sgd(w_i, args.lr)
    for x, y in client.batches(args.local_epochs):
        sgd.step(net.grad(w_i, x, y))
    heads[client.id] = w_i[net.head].clone()  # a view would keep all of w_i in memory
    return w_i


def main(argv: common.Flags = None) -> common.Outcome:
    parser = common.make_parser(__doc__, sgd=True)
    add = parser.add_argument
    add("--weight-lr", type=common.nonnegative, default=1.0, help="step size of the weights A_i")
    add("--weight-share", type=common.share, default=0.8, help="share of the data that fits A_i")
    add("--threshold", type=common.nonnegative, default=0.1, help="std of losses that have settled")
    add("--max-weight-epochs", type=common.count, default=100, help="cap on the first fit")
    args = parser.parse_args(argv)
    run = common.Run(__file__, args)
    net = run.net
    state = run.state(w=net.initial(), heads={}, A={})

    for _ in run.rounds():
        selected = run.select()
        uploads = run.map(client_update, selected, net, state.w, state.heads, state.A, args)
        state.w = common.average(uploads, [client.n for client in selected])
        run.evaluate(lambda client: fit(client, net, state.w, state.heads, state.A, args)[0])
    return run.outcome()


if __name__ == "__main__":
    main()
