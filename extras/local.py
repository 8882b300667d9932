"""Local: each client trains alone, and nothing travels.

The client keeps a model v_i, which starts as the shared first model w, and g is a batch's
cross-entropy gradient.

    client   v_i -= lr * g(v_i)
    scored   v_i; a client that has never trained takes this update on a copy
"""

from argparse import Namespace

from torch import Tensor

import common
from common import Client, Net, PerClient


def client_update(client: Client, net: Net, w: Tensor, v: PerClient, args: Namespace) -> None:
    v_i = v.setdefault(client.id, w.clone())
    sgd = client.sgd(v_i, args.lr)
    for x, y in client.batches(args.local_epochs):
        sgd.step(net.grad(v_i, x, y))


def personal(client: Client, net: Net, w: Tensor, v: PerClient, args: Namespace) -> Tensor:
    if client.id not in v:
        v = {}  # so that scoring changes no state
        client_update(client, net, w, v, args)
    return v[client.id]


def main(argv: common.Flags = None) -> common.Outcome:
    parser = common.make_parser(__doc__, sgd=True)
    args = parser.parse_args(argv)
    run = common.Run(__file__, args)
    net = run.net
    state = run.state(w=net.initial(), v={})

    for _ in run.rounds():
        selected = run.select()
        run.map(client_update, selected, net, state.w, state.v, args)
        run.evaluate(lambda client: personal(client, net, state.w, state.v, args))
    return run.outcome()


if __name__ == "__main__":
    main()
