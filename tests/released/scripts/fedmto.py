"""FedMTO: Li, Wang and Wang, "Personalized federated multi-task learning optimization method for heterogeneous
data", Application Research of Computers, 2024.

This is a RECONSTRUCTION from the paper's prose: its equations and settings were not available to us, and we know of
no code by its authors. docs/fedmto.md says which parts are the paper's and which are ours.

w is the server's model, w_i is client i's copy of it, and g is the cross-entropy gradient on a batch.
The client keeps a model v_i and a combination weight in A_i for each parameter of its head, all 1 at first.
With h and h_i the heads of w and v_i, mix(A_i) = h_i + A_i * (h - h_i).

    client   1. A_i = clip(A_i - weight_lr * the gradient in A_i of the loss of mix(A_i), 0, 1), on w's frozen body
                v_i = w's body under mix(A_i)
             2. v_i -= lr * (g(v_i) + lam * (v_i - w))
                w_i -= lr * g(w_i)
    server   w = the average of the w_i, weighted by training samples
    scored   the new body under mix(A_i) of the client's head and the new head, where step 1 would next start

The paper's ablation, and one more baseline:

    Base (Local)           --no-combine --lam 0
    BaseMTO1 (Ditto)       --no-combine
    BaseMTO2               --lam 0
    FedAvg + fine-tuning   --weight-lr 0 --lam 0 --score updated
"""

from argparse import Namespace
from statistics import fmean

import torch
from torch import Tensor

import common
from common import Client, Net, PerClient


def combined(net: Net, w: Tensor, v_i: Tensor, A_i: Tensor) -> Tensor:
    """w's body under mix(A_i). A weight of 1 takes the server's parameter, and 0 keeps the client's."""
    return torch.cat([w[net.body], torch.lerp(v_i[net.head], w[net.head], A_i)])


def learn_weights(client: Client, net: Net, w: Tensor, v_i: Tensor, A_i: Tensor, args: Namespace) -> Tensor:
    h, h_i = w[net.head], v_i[net.head]
    features = net.features(w, client.x)  # once, since the body is frozen
    for z, y in client.batches(args.weight_epochs, "head", (features, client.y)):
        grad_A = (h - h_i) * net.head_grad(torch.lerp(h_i, h, A_i), z, y)  # the chain rule through mix
        A_i = (A_i - args.weight_lr * grad_A).clamp(0, 1)
    return A_i


def personal(client: Client, net: Net, w: Tensor, v: PerClient, A: PerClient, args: Namespace) -> Tensor:
    if client.id not in v or args.no_combine or args.score == "updated":
        return v.get(client.id, w)
    return combined(net, w, v[client.id], A[client.id])


def client_update(client: Client, net: Net, w: Tensor, v: PerClient, A: PerClient, args: Namespace) -> Tensor:
    w_i = w.clone()
    v_i = v.setdefault(client.id, w.clone())
    if not args.no_combine:  # 1. local initialisation
        A[client.id] = learn_weights(client, net, w, v_i, A.get(client.id, torch.ones_like(w[net.head])), args)
        v_i.copy_(combined(net, w, v_i, A[client.id]))
    for x, y in client.batches(args.local_epochs):  # 2. local update
        v_i.sub_(net.grad(v_i, x, y).add_(v_i - w, alpha=args.lam), alpha=args.lr)  # v_i -= lr * (g + lam * (v_i - w))
        w_i.sub_(net.grad(w_i, x, y), alpha=args.lr)  # w_i -= lr * g, with no temporary vector
    return w_i


def main(argv: list[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--lam", type=common.nonnegative, default=0.01, help="pull of v_i towards the server's model")
    parser.add_argument("--weight-lr", type=common.nonnegative, default=10.0, help="step size of the weights A_i")
    parser.add_argument("--weight-epochs", type=common.whole, default=1, help="epochs on the weights A_i each round")
    parser.add_argument("--no-combine", action="store_true", help="skip step 1, and score v_i")
    parser.add_argument("--score", choices=["combined", "updated"], default="combined", help="updated scores v_i")
    args = parser.parse_args(argv)
    run = common.Run(__file__, args)
    net = run.net
    state = run.state(w=net.initial(), v={}, A={})

    for _ in run.rounds():
        selected = run.select()
        uploads = run.map(client_update, selected, net, state.w, state.v, state.A, args)
        state.w = common.average(uploads, [client.n for client in selected])
        extra = {"mean_weight": fmean(float(A_i.mean()) for A_i in state.A.values())} if state.A else None
        run.evaluate(lambda client: personal(client, net, state.w, state.v, state.A, args), extra=extra)


if __name__ == "__main__":
    main()
