"""FedMTO: Li, Wang and Wang, Application Research of Computers, 2024.
"Personalized federated multi-task learning optimization method for heterogeneous data"

This is a RECONSTRUCTION from the paper's prose: we had neither its equations nor its settings, and
know of no code by its authors. docs/fedmto.md says which parts are ours, and gives the ablation.

w is the server's model, w_i is client i's copy of it, and g is a batch's cross-entropy gradient.
The client keeps a model v_i, and a weight in A_i for each parameter of its head, all 0 at first.
With h and h_i the heads of w and v_i, mix(A_i) = h_i + A_i * (h - h_i).

    client   1. A_i = clip(A_i - weight_lr * the gradient of mix(A_i)'s loss, 0, 1), on w's body
                v_i = w's body under mix(A_i)
             2. v_i -= own_lr * (g(v_i) + lam * (v_i - w))
                w_i -= lr * g(w_i)
    server   w = the average of the w_i, weighted by training samples
    scored   v_i; a client that has never trained takes both steps on copies

--score combined takes the new w's body under mix(A_i), as FedPer is scored, and --score fitted
first repeats step 1 on a copy, as FedALA is.
"""

from argparse import Namespace
from statistics import fmean

import torch
from torch import Tensor

import common
from common import Client, Net, PerClient


def combined(net: Net, w: Tensor, v_i: Tensor, A_i: Tensor) -> Tensor:
    """w's body under mix(A_i). A weight of 1 takes the server's parameter, and 0 the client's."""
    return torch.cat([w[net.body], torch.lerp(v_i[net.head], w[net.head], A_i)])


def learn_weights(
    client: Client, net: Net, w: Tensor, v_i: Tensor, A_i: Tensor, args: Namespace
) -> Tensor:
    h = w[net.head]
    h_i = v_i[net.head]
    features = net.features(w, client.x)  # once, since the body is frozen
    for z, y in client.batches(args.weight_epochs, "head", (features, client.y)):
        grad_A = (h - h_i) * net.head_grad(torch.lerp(h_i, h, A_i), z, y)  # the chain rule
        A_i = (A_i - args.weight_lr * grad_A).clamp(0, 1)
    return A_i


def client_update(
    client: Client, net: Net, w: Tensor, v: PerClient, A: PerClient, args: Namespace
) -> Tensor:
    w_i = w.clone()
    v_i = v.setdefault(client.id, w.clone())
    if not args.no_combine:  # 1. local initialisation
        first = torch.full_like(w[net.head], args.first_weight)
        A[client.id] = learn_weights(client, net, w, v_i, A.get(client.id, first), args)
        v_i.copy_(combined(net, w, v_i, A[client.id]))
    sgd = client.sgd(w_i, args.lr)
    own_sgd = client.sgd(v_i, args.own_lr)
    for x, y in client.batches(args.local_epochs):  # 2. local update
        own_sgd.step(net.grad(v_i, x, y).add_(v_i - w, alpha=args.lam))
        sgd.step(net.grad(w_i, x, y))
    return w_i


def personal(
    client: Client, net: Net, w: Tensor, v: PerClient, A: PerClient, args: Namespace
) -> Tensor:
    if client.id not in v:
        v = {}  # so that scoring changes no state
        A = {}
        client_update(client, net, w, v, A, args)
    if args.no_combine or args.score == "updated":
        return v[client.id]
    v_i = v[client.id]
    A_i = A[client.id]
    if args.score == "fitted":
        A_i = learn_weights(client, net, w, v_i, A_i, args)
    return combined(net, w, v_i, A_i)


def main(argv: common.Flags = None) -> common.Outcome:
    parser = common.make_parser(__doc__, sgd=True)
    add = parser.add_argument
    add("--own-lr", type=common.positive, default=0.01, help="step size of v_i")
    add("--lam", type=common.nonnegative, default=0.01, help="pull towards w")
    add("--weight-lr", type=common.nonnegative, default=10.0, help="step size of the weights A_i")
    add("--weight-epochs", type=common.whole, default=1, help="epochs on A_i each round")
    add("--first-weight", type=common.share, default=0.0, help="A_i at first; 1 trusts h")
    add("--no-combine", action="store_true", help="skip step 1")
    add("--score", choices=["updated", "combined", "fitted"], default="updated", help="see above")
    args = parser.parse_args(argv)
    if args.no_combine:
        step_one = "weight_lr", "weight_epochs", "first_weight", "score"
        common.note_unused(args, "with --no-combine", *step_one)
    run = common.Run(__file__, args)
    net = run.net
    state = run.state(w=net.initial(), v={}, A={})

    for _ in run.rounds():
        selected = run.select()
        uploads = run.map(client_update, selected, net, state.w, state.v, state.A, args)
        state.w = common.average(uploads, [client.n for client in selected])
        means = [float(A_i.mean()) for A_i in state.A.values()]
        extra = {"mean_weight": fmean(means)} if means else None
        run.evaluate(lambda c: personal(c, net, state.w, state.v, state.A, args), extra=extra)
    return run.outcome()


if __name__ == "__main__":
    main()
