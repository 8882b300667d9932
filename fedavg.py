"""FedAvg: McMahan et al., 2017.
"Communication-Efficient Learning of Deep Networks from Decentralized Data"

w is the server's model, w_i is client i's copy of it, and g is a batch's cross-entropy gradient.

    client   w_i -= lr * g(w_i)
    server   w = the average of the w_i, weighted by training samples
    scored   w

Departures, beside the shared ones in docs/algorithms.md:
none.
"""

from argparse import Namespace

from torch import Tensor

import common
from common import Client, Net


def client_update(client: Client, net: Net, w: Tensor, args: Namespace) -> Tensor:
    w_i = w.clone()
    sgd = client.sgd(w_i, args.lr)
    for x, y in client.batches(args.local_epochs):
        sgd.step(net.grad(w_i, x, y))
    return w_i


def main(argv: common.Flags = None) -> common.Outcome:
    parser = common.make_parser(__doc__, sgd=True)
    args = parser.parse_args(argv)
    run = common.Run(__file__, args)
    net = run.net
    state = run.state(w=net.initial())

    for _ in run.rounds():
        selected = run.select()
        uploads = run.map(client_update, selected, net, state.w, args)
        state.w = common.average(uploads, [client.n for client in selected])
        run.evaluate(lambda client: state.w)
    return run.outcome()


if __name__ == "__main__":
    main()
