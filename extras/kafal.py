"""KAFAL: Cao et al., 2023.
"Knowledge-Aware Federated Active Learning with Non-IID Data"

w is the server's model and w_i is client i's copy of it, which it keeps as v_i. A client knows only
the labels that it has asked for: 10% at first, and 5% more in each later cycle. n counts them by
class. Each cycle restarts w.

    pick     the samples with the largest symmetric KL between softmax(logits + lam * log n) of v_i
             and of w
    client   w_i -= lr * the gradient of nu * cross-entropy(logits + log n) + (1 - nu) * distilling
             distilling = mean(weight * KL(w's prediction || w_i's)), on unlabelled pairs that are
             mixed by Beta(2, 2); not in a cycle's first round, since w knows nothing yet
             weight is proportional to 1 / n of the class that w predicts, mixed like the samples
    server   w = the average of the w_i, weighted by labelled samples
    scored   w

Departures, beside the shared ones in docs/algorithms.md:
a cycle restarts from the same first weights and lasts 10 rounds, and an epoch covers the labelled
samples. The authors' code trains every client in a cycle's last round, and takes the weight from
predictions on the mixed images. It averages the KL over classes, where we sum, so with ten classes
ours weighs distilling ten times as heavily.
"""

from argparse import Namespace

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import Client, Net, PerClient

UNKNOWN = -1


def ask(client: Client, labels: PerClient, share: float, priority: Tensor) -> None:
    """Label the unlabelled samples of highest priority. Nothing else here reads client.y."""
    known = labels.setdefault(client.id, torch.full_like(client.y, UNKNOWN))
    ties = client.rng("picks").permutation(client.n)  # they fall at random
    order = torch.from_numpy(ties).to(known.device)
    order = order[priority[order].argsort(descending=True, stable=True)]
    rows = order[known[order] == UNKNOWN][: max(1, round(share * client.n))]
    known[rows] = client.y[rows]


def logits_of(net: Net, w: Tensor, x: Tensor) -> Tensor:
    return net.logits(w[net.head], net.features(w, x))


def pick(
    client: Client, net: Net, w: Tensor, v: PerClient, labels: PerClient, args: Namespace
) -> None:
    priority = client.x.new_zeros(client.n)
    if args.pick == "disagreement" and client.id in v:
        n = (labels[client.id] - UNKNOWN).bincount(minlength=net.classes + 1)[1:]
        logits = (logits_of(net, model, client.x)[:, n > 0] for model in (v[client.id], w))
        p, q = ((each + args.lam * n[n > 0].log()).log_softmax(1) for each in logits)
        priority = ((p.exp() - q.exp()) * (p - q)).sum(1)  # KL(p || q) + KL(q || p)
    ask(client, labels, args.label_step if client.id in labels else args.first_labels, priority)


def distillation_grad(
    net: Net, w_i: Tensor, w: Tensor, x: Tensor, weight: Tensor, mix: Tensor
) -> Tensor:
    """Each sample is mixed with its neighbour in the batch, by the shares `mix`."""
    x = x.lerp(x.roll(1, 0), mix[:, None, None, None])
    weight = weight.lerp(weight.roll(1, 0), mix)

    def loss(logits: Tensor, z: Tensor, teacher: Tensor) -> Tensor:  # the KL, less a constant
        return (weight * F.cross_entropy(logits, teacher, reduction="none")).mean()

    return net.grad(w_i, x, logits_of(net, w, x).softmax(1), loss=loss)


def client_update(
    client: Client,
    net: Net,
    w: Tensor,
    v: PerClient,
    labels: PerClient,
    distil: bool,
    args: Namespace,
) -> Tensor:
    def balanced(logits: Tensor, z: Tensor, y: Tensor) -> Tensor:
        return args.nu * F.cross_entropy(logits + n.log(), y)

    w_i = v[client.id] = w.clone()
    asked = labels[client.id] != UNKNOWN
    labelled = (client.x[asked], labels[client.id][asked])
    rest = client.x[~asked]
    n = labelled[1].bincount(minlength=net.classes)
    rng = client.rng("mix")
    distil = distil and len(rest) > 0
    if distil:
        rarity = torch.where(n > 0, 1 / n, 0)
        weights = (rarity / rarity.sum())[logits_of(net, w, rest).argmax(1)]
        steps = args.local_epochs * max(1, len(labelled[1]) // args.batch_size)
        unlabelled = client.batches(steps, "unlabelled", (rest, weights))  # as many epochs suffice
        shape = steps, min(args.batch_size, len(rest))
        mixes = iter(w.new_tensor(rng.beta(2, 2, shape)))  # at once, so that no step waits for them
    sgd = client.sgd(w_i, args.lr)
    for x, y in client.batches(args.local_epochs, data=labelled):
        g = net.grad(w_i, x, y, loss=balanced)
        if distil:
            x_u, weight = next(unlabelled)
            g.add_(distillation_grad(net, w_i, w, x_u, weight, next(mixes)), alpha=1 - args.nu)
        sgd.step(g)
    return w_i


def main(argv: common.Flags = None) -> common.Outcome:
    parser = common.make_parser(__doc__, sgd=True)
    add = parser.add_argument
    add("--pick", choices=["disagreement", "random"], default="disagreement", help="what to label")
    add("--rounds-per-cycle", type=common.count, default=10, help="rounds between picks")
    add("--first-labels", type=common.share, default=0.1, help="share of labels known at first")
    add("--label-step", type=common.share, default=0.05, help="share asked for in each later cycle")
    add("--lam", type=common.nonnegative, default=1.0, help="weight of the label counts in picking")
    add("--nu", type=common.share, default=0.5, help="weight of the labelled loss")
    args = parser.parse_args(argv)
    run = common.Run(__file__, args)
    net = run.net
    state = run.state(w=net.initial(), v={}, labels={})

    for _ in run.rounds():
        selected = run.select()
        new_cycle = (run.round - 1) % args.rounds_per_cycle == 0
        if new_cycle:
            run.map(pick, run.clients, net, state.w, state.v, state.labels, args)
            state.w = net.initial()
            state.v = {}
        uploads = run.map(
            client_update, selected, net, state.w, state.v, state.labels, not new_cycle, args
        )
        asked = [int((state.labels[client.id] != UNKNOWN).sum()) for client in run.clients]
        state.w = common.average(uploads, [asked[client.id] for client in selected])
        extra = {"labelled": sum(asked) / sum(client.n for client in run.clients)}
        run.evaluate(lambda client: state.w, extra=extra)
    return run.outcome()


if __name__ == "__main__":
    main()
