"""FedAvg with fine-tuning: each client adapts the newest shared model, as in perfedavg.py.

w is the server's model, w_i is client i's copy of it, and g is a batch's cross-entropy gradient.

    client   w_i -= lr * g(w_i)
    server   w = the average of the w_i, weighted by training samples
    scored   w after adapt_steps steps of size inner_lr on the client's training data
"""

from argparse import Namespace
from itertools import islice

from torch import Tensor

import common
from common import Client, Net


def adapted(client: Client, net: Net, w: Tensor, args: Namespace) -> Tensor:
    batches = client.batches(args.adapt_steps, "adapt")  # enough: an epoch has a batch or more
    for x, y in islice(batches, args.adapt_steps):
        w = w - args.inner_lr * net.grad(w, x, y)
    return w


def client_update(client: Client, net: Net, w: Tensor, args: Namespace) -> Tensor:
    w_i = w.clone()
    sgd = client.sgd(w_i, args.lr)
    for x, y in client.batches(args.local_epochs):
        sgd.step(net.grad(w_i, x, y))
    return w_i


def main(argv: common.Flags = None) -> common.Outcome:
    parser = common.make_parser(__doc__, sgd=True)
    add = parser.add_argument
    add("--inner-lr", type=common.nonnegative, default=0.01, help="size of an adaptation step")
    add("--adapt-steps", type=common.whole, default=50, help="adaptation steps before scoring")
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
