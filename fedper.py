"""FedPer: Arivazhagan et al., 2019.
"Federated Learning with Personalization Layers"

w is the server's model, w_i is its body under client i's own head, and g is a batch's
cross-entropy gradient.

    client   w_i -= lr * g(w_i); the head stays on the client
    server   body of w = the average of the bodies, weighted by training samples
    scored   the new body under the client's head; a client that has never trained first fits one

Departures, beside the shared ones in docs/algorithms.md:
the personal part is always the last layer, and all heads start from the same weights. The paper's
optional epoch on the head alone, before each update, is left out; fedrep.py has such epochs.
"""

from argparse import Namespace

import torch
from torch import Tensor

import common
from common import Client, Net, PerClient


def with_own_head(client: Client, net: Net, w: Tensor, heads: PerClient) -> Tensor:
    """The server's body under the client's own head, which starts as the server's."""
    return torch.cat([w[net.body], heads.get(client.id, w[net.head])])


def train_head(client: Client, net: Net, w_i: Tensor, args: Namespace) -> None:
    h_i = w_i[net.head]  # a view: its steps change w_i
    sgd = client.sgd(h_i, args.lr)
    features = net.features(w_i, client.x)  # once, since the body is frozen
    for z, y in client.batches(args.head_epochs, "head", (features, client.y)):
        sgd.step(net.head_grad(h_i, z, y))


def client_update(client: Client, net: Net, w: Tensor, heads: PerClient, args: Namespace) -> Tensor:
    w_i = with_own_head(client, net, w, heads)
    sgd = client.sgd(w_i, args.lr)
    for x, y in client.batches(args.local_epochs):
        sgd.step(net.grad(w_i, x, y))
    heads[client.id] = w_i[net.head].clone()  # a view would keep all of w_i in memory
    return w_i[net.body]


def personal(client: Client, net: Net, w: Tensor, heads: PerClient, args: Namespace) -> Tensor:
    w_i = with_own_head(client, net, w, heads)
    if client.id not in heads:
        train_head(client, net, w_i, args)
    return w_i


def main(argv: common.Flags = None) -> common.Outcome:
    parser = common.make_parser(__doc__, sgd=True)
    parser.add_argument(
        "--head-epochs", type=common.whole, default=5, help="on a new client's head"
    )
    args = parser.parse_args(argv)
    run = common.Run(__file__, args)
    net = run.net
    state = run.state(w=net.initial(), heads={})

    for _ in run.rounds():
        selected = run.select()
        uploads = run.map(client_update, selected, net, state.w, state.heads, args)
        state.w[net.body] = common.average(uploads, [client.n for client in selected])
        run.evaluate(lambda client: personal(client, net, state.w, state.heads, args))
    return run.outcome()


if __name__ == "__main__":
    main()
