"""FedRep: Collins et al., 2021.
"Exploiting Shared Representations for Personalized Federated Learning"

w is the server's model, w_i is its body under client i's own head, and g is a batch's
cross-entropy gradient.

    client   head of w_i -= lr * g(w_i) for head_epochs, with the body frozen
             body of w_i -= lr * g(w_i) for local_epochs, with the head frozen
             the head stays on the client
    server   body of w = the average of the bodies, weighted by training samples
    scored   the new body under the client's head

Departures, beside the shared ones in docs/algorithms.md:
the paper trains the head for 10 epochs. The authors' code has momentum and weight decay, and tunes
the head again at the end.
"""

from argparse import Namespace

import torch
from torch import Tensor

import common
from common import Client, Net, PerClient


def personal(client: Client, net: Net, w: Tensor, heads: PerClient) -> Tensor:
    """The server's body under the client's own head, which starts as the server's."""
    return torch.cat([w[net.body], heads.get(client.id, w[net.head])])


def client_update(client: Client, net: Net, w: Tensor, heads: PerClient, args: Namespace) -> Tensor:
    w_i = personal(client, net, w, heads)
    h_i = w_i[net.head]  # views: their steps change w_i
    head_sgd, body_sgd = client.sgd(h_i, args.lr), client.sgd(w_i[net.body], args.lr)
    features = net.features(w_i, client.x)  # once, since the body is frozen
    for z, y in client.batches(args.head_epochs, "head", (features, client.y)):
        head_sgd.step(net.head_grad(h_i, z, y))
    for x, y in client.batches(args.local_epochs):
        body_sgd.step(net.grad(w_i, x, y)[net.body])
    heads[client.id] = w_i[net.head].clone()  # a view would keep all of w_i in memory
    return w_i[net.body]


def main(argv: list[str] | None = None) -> common.Outcome:
    parser = common.make_parser(__doc__, sgd=True)
    parser.add_argument("--head-epochs", type=common.whole, default=5, help="epochs on the head")
    args = parser.parse_args(argv)
    run = common.Run(__file__, args)
    net = run.net
    state = run.state(w=net.initial(), heads={})

    for _ in run.rounds():
        selected = run.select()
        uploads = run.map(client_update, selected, net, state.w, state.heads, args)
        state.w[net.body] = common.average(uploads, [client.n for client in selected])
        run.evaluate(lambda client: personal(client, net, state.w, state.heads))
    return run.outcome()


if __name__ == "__main__":
    main()
