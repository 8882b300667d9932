"""FedAvg: McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data", 2017.

w is the server's model, w_i is client i's copy of it, and g is the cross-entropy gradient on a batch.

    client   w_i -= lr * g(w_i)
    server   w = the average of the w_i, weighted by training samples
    scored   w

Departures: an epoch leaves out its last, incomplete batch.
"""

from argparse import Namespace

from torch import Tensor

import common
from common import Client, Net


def client_update(client: Client, net: Net, w: Tensor, args: Namespace) -> Tensor:
    w_i = w.clone()
    for x, y in client.batches(args.local_epochs):
        w_i.sub_(net.grad(w_i, x, y), alpha=args.lr)  # w_i -= lr * g, with no temporary vector
    return w_i


def main(argv: list[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    args = parser.parse_args(argv)
    run = common.Run(__file__, args)
    net = run.net
    state = run.state(w=net.initial())

    for _ in run.rounds():
        selected = run.select()
        uploads = run.map(client_update, selected, net, state.w, args)
        state.w = common.average(uploads, [client.n for client in selected])
        run.evaluate(lambda client: state.w)


if __name__ == "__main__":
    main()
