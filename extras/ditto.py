"""Ditto: Li et al., 2021.
"Ditto: Fair and Robust Federated Learning Through Personalization"

w is the server's model, w_i is client i's copy of it, and g is a batch's cross-entropy gradient.
The client keeps a model v_i.

    client   v_i -= own_lr * (g(v_i) + lam * (v_i - w))
             w_i -= lr * g(w_i)
    server   w = the average of the w_i, weighted by training samples
    scored   v_i; a client that has never trained takes this update on a copy

Departures, beside the shared ones in docs/algorithms.md:
both models step on the same batches, and lam is one value for all clients.
"""

from argparse import Namespace

from torch import Tensor

import common
from common import Client, Net, PerClient


def client_update(client: Client, net: Net, w: Tensor, v: PerClient, args: Namespace) -> Tensor:
    w_i = w.clone()
    v_i = v.setdefault(client.id, w.clone())
    sgd = client.sgd(w_i, args.lr)
    own_sgd = client.sgd(v_i, args.own_lr)
    for x, y in client.batches(args.local_epochs):
        own_sgd.step(net.grad(v_i, x, y).add_(v_i - w, alpha=args.lam))
        sgd.step(net.grad(w_i, x, y))
    return w_i


def personal(client: Client, net: Net, w: Tensor, v: PerClient, args: Namespace) -> Tensor:
    if client.id not in v:
        v = {}  # so that scoring changes no state
        client_update(client, net, w, v, args)
    return v[client.id]


def main(argv: common.Flags = None) -> common.Outcome:
    parser = common.make_parser(__doc__, sgd=True)
    add = parser.add_argument
    add("--own-lr", type=common.positive, default=0.01, help="step size of v_i")
    add("--lam", type=common.nonnegative, default=0.01, help="pull towards w")
    args = parser.parse_args(argv)
    run = common.Run(__file__, args)
    net = run.net
    state = run.state(w=net.initial(), v={})

    for _ in run.rounds():
        selected = run.select()
        uploads = run.map(client_update, selected, net, state.w, state.v, args)
        state.w = common.average(uploads, [client.n for client in selected])
        run.evaluate(lambda client: personal(client, net, state.w, state.v, args))
    return run.outcome()


if __name__ == "__main__":
    main()
