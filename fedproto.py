"""FedProto: Tan et al., 2022.
"FedProto: Federated Prototype Learning across Heterogeneous Clients"

No weights travel. Client i keeps a model v_i, which starts as the shared first model w. z is a
sample's features, and the prototype C[k] is the server's mean feature of class k.

    client   v_i -= lr * the gradient of cross-entropy + lam * mean((z - C[y]) ** 2), if C[y] exists
             it uploads the mean feature and the count of each class that it holds
    server   C[k] = the average of the means in every client's latest upload, weighted by counts
    scored   the nearest C[k] among the client's training classes, or v_i's head (--predict head);
             a client that has never trained takes this update on a copy

Departures, beside the shared ones in docs/algorithms.md:
the paper's penalty is the distance from a client's class means to C. We take each sample's, as the
authors' code does, which also draws a class together. The paper predicts among all classes,
and we among the client's own, as that code does. Its equation 6 also divides by the number of
clients. Their code averages unweighted, collects features during training, has momentum, and uses
lam = 0.1 on CIFAR-10. The authors select every client, so that the latest uploads are the round's,
and start a new client from a pretrained network. Here a client none of whose classes has a
prototype yet predicts with its head, and the reported loss is always the head's.
"""

from argparse import Namespace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import Client, Net, PerClient


def train(
    client: Client, net: Net, v_i: Tensor, C: Tensor, known: Tensor, args: Namespace
) -> Tensor:
    def loss(logits: Tensor, z: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(logits, y) + args.lam * (known[y, None] * (z - C[y]) ** 2).mean()

    sgd = client.sgd(v_i, args.lr)
    for x, y in client.batches(args.local_epochs):
        sgd.step(net.grad(v_i, x, y, loss=loss))
    return v_i


def client_update(
    client: Client, net: Net, w: Tensor, v: PerClient, C: Tensor, known: Tensor, args: Namespace
) -> tuple[Tensor, Tensor, Tensor]:
    v_i = train(client, net, v.setdefault(client.id, w.clone()), C, known, args)
    features = net.features(v_i, client.x)
    held = client.counts.nonzero().flatten()  # its classes
    means = torch.stack([features[client.y == k].mean(0) for k in held])
    return held, means, client.counts[held]


def server_update(
    C: Tensor, known: Tensor, uploads: list[tuple[Tensor, Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    sums = torch.zeros_like(C)  # [classes, width]
    totals = C.new_zeros(len(C))
    for held, means, counts in uploads:
        sums[held] += counts[:, None] * means
        totals[held] += counts
    sent = totals > 0
    return torch.where(sent[:, None], sums / totals[:, None], C), known | sent


def personal(
    client: Client, net: Net, w: Tensor, v: PerClient, C: Tensor, known: Tensor, args: Namespace
) -> Tensor:
    return v[client.id] if client.id in v else train(client, net, w.clone(), C, known, args)


def nearest(C: Tensor, known: Tensor, client: Client, logits: Tensor, z: Tensor) -> Tensor:
    candidates = (known & (client.counts > 0)).nonzero().flatten()
    if not len(candidates):
        return logits.argmax(1)
    return candidates[torch.cdist(z, C[candidates]).argmin(1)]


def main(argv: common.Flags = None) -> common.Outcome:
    parser = common.make_parser(__doc__, sgd=True)
    add = parser.add_argument
    add("--lam", type=common.nonnegative, default=1.0, help="pull of z towards C[y]")
    add("--predict", choices=["prototype", "head"], default="prototype", help="how to classify")
    args = parser.parse_args(argv)
    run = common.Run(__file__, args)
    net = run.net
    state = run.state(w=net.initial(), v={}, latest={})
    state.C = torch.zeros(net.classes, net.width, device=args.device)
    state.known = torch.zeros(net.classes, dtype=torch.bool, device=args.device)

    for _ in run.rounds():
        selected = run.select()
        uploads = run.map(
            client_update, selected, net, state.w, state.v, state.C, state.known, args
        )
        state.latest.update(zip([client.id for client in selected], uploads, strict=True))
        state.C, state.known = server_update(state.C, state.known, [*state.latest.values()])
        predict = partial(nearest, state.C, state.known) if args.predict == "prototype" else None
        candidates = torch.stack([state.known & (client.counts > 0) for client in run.clients])
        save = {"prototypes": state.C, "candidates": candidates}
        run.evaluate(
            lambda client: personal(client, net, state.w, state.v, state.C, state.known, args),
            predict,
            save=save,
        )
    return run.outcome()


if __name__ == "__main__":
    main()
