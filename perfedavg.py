"""Per-FedAvg: Fallah et al., 2020.
"Personalized Federated Learning with Theoretical Guarantees: A Model-Agnostic Meta-Learning
Approach"

w is the server's model, w_i is client i's copy of it, and g is a batch's cross-entropy gradient.

    client   u = g(w_i - inner_lr * g(w_i)), on two independent batches
             with --hessian-free, u -= inner_lr * (the Hessian at w_i, on a third batch) @ u
             w_i -= lr * u
    server   w = the average of the w_i, weighted by training samples
    scored   w after adapt_steps steps of size inner_lr on the client's training data

Departures, beside the shared ones in docs/algorithms.md:
the second-order term is left out unless --hessian-free, whose difference step is 0.001. The paper
adapts for one step, and we for 50, which scores far higher.
"""

from argparse import Namespace
from itertools import islice

from torch import Tensor

import common
from common import Client, Net


def hessian_times(
    net: Net, w: Tensor, u: Tensor, x: Tensor, y: Tensor, *, delta: float = 0.001
) -> Tensor:
    """The Hessian at w times u, as a central difference of gradients."""
    return (net.grad(w + delta * u, x, y) - net.grad(w - delta * u, x, y)) / (2 * delta)


def adapted(client: Client, net: Net, w: Tensor, args: Namespace) -> Tensor:
    batches = client.batches(args.adapt_steps, "adapt")  # enough: an epoch has a batch or more
    for x, y in islice(batches, args.adapt_steps):
        w = w - args.inner_lr * net.grad(w, x, y)
    return w


def client_update(client: Client, net: Net, w: Tensor, args: Namespace) -> Tensor:
    w_i = w.clone()
    inner = client.batches(args.local_epochs, "inner")
    third = client.batches(args.local_epochs, "hessian")
    sgd = client.sgd(w_i, args.lr)
    for x, y in client.batches(args.local_epochs):
        u = net.grad(w_i.sub(net.grad(w_i, *next(inner)), alpha=args.inner_lr), x, y)
        if args.hessian_free:
            u -= args.inner_lr * hessian_times(net, w_i, u, *next(third))
        sgd.step(u)
    return w_i


def main(argv: common.Flags = None) -> common.Outcome:
    parser = common.make_parser(__doc__, sgd=True)
    add = parser.add_argument
    add("--inner-lr", type=common.nonnegative, default=0.01, help="size of an adaptation step")
    add("--adapt-steps", type=common.whole, default=50, help="adaptation steps before scoring")
    add("--hessian-free", action="store_true", help="keep the second-order term")
    args = parser.parse_args(argv)
    run = common.Run(__file__, args)
    net = run.net
    state = run.state(w=net.initial())

    for _ in run.rounds():
        selected = run.select()
        uploads = run.map(client_update, selected, net, state.w, args)
        state.w = common.average(uploads, [client.n for client in selected])
        run.evaluate(lambda client: adapted(client, net, state.w, args))
    return run.outcome()


if __name__ == "__main__":
    main()
