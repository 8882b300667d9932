"""FedProto: Tan et al., "FedProto: Federated Prototype Learning across Heterogeneous Clients", 2022.

No weights travel. Client i keeps a model v_i, which starts as the shared first model w. z is a sample's features,
and the prototype C[k] is the server's mean feature of class k.

    client   v_i -= lr * the gradient of cross-entropy + lam * mean((z - C[y]) ** 2), where C[y] exists
             it uploads the mean feature and the count of each class that it holds
    server   C[k] = the average of the means, weighted by their counts; unchanged if nobody sent class k
    scored   the nearest C[k] among the client's training classes, or v_i's head with --predict head

Departures: the paper's equation 6 also divides by the number of clients. A client none of whose classes has a
prototype yet predicts with its head. The loss that is reported is always the head's.
"""

from argparse import Namespace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import Client, Net, PerClient


def client_update(
    client: Client, net: Net, w: Tensor, v: PerClient, C: Tensor, known: Tensor, args: Namespace
) -> tuple[Tensor, Tensor, Tensor]:
    def loss(logits: Tensor, z: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(logits, y) + args.lam * (known[y, None] * (z - C[y]) ** 2).mean()

    v_i = v.setdefault(client.id, w.clone())
    for x, y in client.batches(args.local_epochs):
        v_i.sub_(net.grad(v_i, x, y, loss=loss), alpha=args.lr)
    features, held = net.features(v_i, client.x), client.counts.nonzero().flatten()
    return held, torch.stack([features[client.y == k].mean(0) for k in held]), client.counts[held]


def server_update(C: Tensor, known: Tensor, uploads: list[tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    sums, totals = torch.zeros_like(C), C.new_zeros(len(C))  # [classes, width], [classes]
    for held, means, counts in uploads:
        sums[held] += counts[:, None] * means
        totals[held] += counts
    sent = totals > 0
    return torch.where(sent[:, None], sums / totals[:, None], C), known | sent


def nearest(C: Tensor, known: Tensor, client: Client, logits: Tensor, z: Tensor) -> Tensor:
    candidates = (known & (client.counts > 0)).nonzero().flatten()
    return candidates[torch.cdist(z, C[candidates]).argmin(1)] if len(candidates) else logits.argmax(1)


def main(argv: list[str] | None = None) -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--lam", type=common.nonnegative, default=1.0, help="pull of features towards prototypes")
    parser.add_argument("--predict", choices=["prototype", "head"], default="prototype", help="how to classify")
    args = parser.parse_args(argv)
    run = common.Run(__file__, args)
    net = run.net
    state = run.state(w=net.initial(), v={})
    state.C = torch.zeros(net.classes, net.width, device=args.device)
    state.known = torch.zeros(net.classes, dtype=torch.bool, device=args.device)

    for _ in run.rounds():
        selected = run.select()
        uploads = run.map(client_update, selected, net, state.w, state.v, state.C, state.known, args)
        state.C, state.known = server_update(state.C, state.known, uploads)
        predict = partial(nearest, state.C, state.known) if args.predict == "prototype" else None
        save = {"prototypes": state.C, "candidates": torch.stack([state.known & (c.counts > 0) for c in run.clients])}
        run.evaluate(lambda client: state.v.get(client.id, state.w), predict, save=save)


if __name__ == "__main__":
    main()
