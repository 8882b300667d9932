"""Oracles for the methods under extras/, in the manner of oracles.py."""

from copy import deepcopy
from functools import partial
from itertools import combinations
from statistics import pstdev

import torch
import torch.nn.functional as F

from oracles import assemble, blend, ce, combined, fit_weights, half_distance


def local(world):
    v = {}
    for selected in world.rounds():
        own = v if world.on("own model") else {}
        v.update({i: world.local_sgd(i, own.get(i, world.first)) for i in selected})
        yield world.scored(v, partial(world.local_sgd, w=world.first), world.first), {"w": world.first, "v": v}


def finetuned(world):
    w = world.first
    for selected in world.rounds():
        w = world.average({i: world.local_sgd(i, w) for i in selected})
        yield [world.adapted(i, w) for i in world.everyone], {"w": w}


def pooled(world):
    w = deepcopy(world.first)
    for selected in world.rounds():
        parts = map(world.data, world.everyone if world.on("everyone") else selected)
        x, y = (torch.cat(part) for part in zip(*parts, strict=True))
        first = world.run.clients[0]
        for (rows,) in first.batches(world.args.local_epochs, data=[torch.arange(len(y)).to(first.y)]):
            world.descend(w, ce(w, x[rows.cpu()], y[rows.cpu()]), world.args.lr)
        yield [w for _ in world.everyone], {"w": w}


def ditto(world):
    w, v = world.first, {}
    for selected in world.rounds():
        v.update({i: world.own_sgd(i, v.get(i, w), w) for i in selected})
        w = world.average({i: world.local_sgd(i, w) for i in selected})
        yield world.scored(v, partial(world.own_sgd, v_i=w, w=w), w), {"w": w, "v": v}


def fedala(world):
    w, heads, A, args = world.first, {}, {}, world.args

    def start(i):
        client, losses = world.run.clients[i], []
        share = round(client.n * (args.weight_share if world.on("share") else 1))
        rows = torch.tensor(client.rng("share").permutation(client.n)[:share])
        x, y = (tensor[rows] for tensor in world.data(i))
        weights = A.get(i, [torch.ones_like(parameter) for parameter in w.head.parameters()])
        while len(losses) < (args.max_weight_epochs if i not in A and world.on("first fit") else 1):
            order = client.batches(1, f"head {len(losses)}", [torch.arange(share).to(client.y)])
            weights = fit_weights(world, heads[i], weights, w, ((x[b.cpu()], y[b.cpu()]) for (b,) in order))
            losses.append(ce(combined(heads[i], weights, w), x, y).item())
            if len(losses) > 10 and pstdev(losses[-10:]) < args.threshold and world.on("settling"):
                break
        return combined(heads[i], weights, w), weights

    for selected in world.rounds():
        trained = {}
        for i in selected:
            w_i = w
            if i in heads:
                w_i, A[i] = start(i)
            trained[i] = world.local_sgd(i, w_i)
            heads[i] = trained[i].head
        w = world.average(trained)
        yield [start(i)[0] if i in heads else w for i in world.everyone], {"w": w, "heads": heads, "A": A}


def fednova(world):
    w, args = world.first, world.args
    for selected in world.rounds():
        trained, tau = {}, {}
        for i in selected:
            drawn = world.run.clients[i].rng("epochs").integers(1, args.max_epochs + 1)
            batches = list(world.batches(i, drawn if world.on("drawn epochs") else None))
            rho, steps = args.momentum, len(batches)  # the paper's closed form for momentum
            tau[i] = (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho) if world.on("normalisation") else 1
            trained[i] = deepcopy(w)
            for x, y in batches:
                world.descend(trained[i], ce(trained[i], x, y), args.lr)
        p = {i: len(world.data(i)[1]) / sum(len(world.data(j)[1]) for j in selected) for i in selected}
        factor = {i: sum(p[j] * tau[j] for j in selected) * p[i] / tau[i] for i in selected}
        w = blend([(1 - sum(factor.values()), w), *((factor[i], trained[i]) for i in selected)])
        yield [w for _ in world.everyone], {"w": w}


def fedasync(world):
    models, args = [world.first], world.args
    for selected in world.rounds():
        for i in world.run.rng("arrivals").permutation(selected):
            k = world.run.clients[i].rng("staleness").integers(min(args.max_staleness, len(models) - 1) + 1)
            old = models[-1 - k * world.on("staleness")]
            w_i = world.local_sgd(i, old, lambda m, old=old: args.rho * world.on("proximal") * half_distance(m, old))
            s = 1
            if args.weighting == "polynomial" and world.on("discount"):
                s = 1 / (k + 1) ** 0.5
            if args.weighting == "hinge" and k > 4 and world.on("discount"):
                s = 1 / (10 * (k - 4) + 1)
            a = s * (args.alpha if world.on("mixing") else 1)
            models.append(blend([(1 - a, models[-1]), (a, w_i)]))
        yield [models[-1] for _ in world.everyone], {"w": models[-1], "older": models[-2::-1][: args.max_staleness]}


def try_every_face(P):
    """The minimum of a @ P @ a on the simplex is the stationary point of one of its faces."""
    points = []
    for face in (list(face) for size in range(len(P)) for face in combinations(range(len(P)), size + 1)):
        a = torch.zeros(len(P)).double()
        a[face] = P[face][:, face].inverse().sum(1)
        points.append(a / a.sum())
    return min((a for a in points if (a >= 0).all()), key=lambda a: a @ P @ a)


def fedpac(world):
    w, heads, centroids, args = world.first, {}, {}, world.args
    for selected in world.rounds():
        trained, H, V, received = {}, {}, {}, {}
        for i in selected:
            module = trained[i] = assemble(w.body, heads.get(i, w.head))
            images, labels = world.data(i)
            own = {k: module.body(images[labels == k]).detach() for k in set(labels.tolist())}
            q = {k: len(z) / len(labels) for k, z in own.items()}
            H[i] = torch.cat([q[k] * own[k].mean(0) if k in own else torch.zeros(128) for k in range(10)])
            V[i] = sum(q[k] * (z**2).sum(1).mean() - q[k] ** 2 * (z.mean(0) ** 2).sum() for k, z in own.items())
            V[i] = V[i] / len(labels) if world.on("variance") else 1e-9
            target = {k: z.mean(0) for k, z in own.items()} | (centroids if world.on("centroids") else {})
            for x, y in world.batches(i, 1, "head"):
                world.descend(module.head, ce(module, x, y), args.head_lr * world.on("head epoch"))
            for x, y in world.batches(i):
                pull = F.mse_loss(module.body(x), torch.stack([target[k] for k in y.tolist()]))
                world.descend(module.body, ce(module, x, y) + args.lam * world.on("alignment") * pull, args.lr)
            for k in own:
                received.setdefault(k, []).append(module.body(images[labels == k]).detach())
        w = assemble(world.average(trained).body, w.head)
        centroids |= {k: torch.cat(features).mean(0) for k, features in received.items()}
        for i in selected:
            P = [[V[j] * (j == m) + (H[i] - H[j]) @ (H[i] - H[m]) for m in selected] for j in selected]
            a = try_every_face(torch.tensor(P))
            heads[i] = blend([(a_j, trained[j].head) for a_j, j in zip(a, selected, strict=True)])
        C = torch.stack([centroids.get(k, torch.zeros(128).double()) for k in range(10)])
        state = {"w": w, "heads": heads, "C": C, "known": torch.tensor([k in centroids for k in range(10)])}
        yield [assemble(w.body, heads.get(i, w.head)) for i in world.everyone], state


def kafal(world):
    w, v, asked, args = world.first, {}, {i: [] for i in world.everyone}, world.args

    def counts(i):
        return torch.tensor([world.data(i)[1][asked[i]].tolist().count(k) for k in range(10)]).double()

    def disagreement(i, x):
        if i not in v or args.pick == "random" or not world.on("picking"):
            return 0
        n = counts(i)
        p, q = ((n**args.lam * model(x[None])[0].detach().exp())[n > 0] for model in (v[i], w))
        p, q = p / p.sum(), q / q.sum()
        return float((p * (p / q).log()).sum() + (q * (q / p).log()).sum())

    def rows(i, epochs, stream, pool):
        client = world.run.clients[i]
        return (batch.cpu() for (batch,) in client.batches(epochs, stream, [torch.tensor(sorted(pool)).to(client.y)]))

    for number, selected in enumerate(world.rounds()):
        if number % args.rounds_per_cycle == 0:
            for i in world.everyone:
                x = world.data(i)[0]
                rest = [j for j in world.run.clients[i].rng("picks").permutation(len(x)).tolist() if j not in asked[i]]
                rest.sort(key=lambda j, i=i, x=x: -disagreement(i, x[j]))
                asked[i] += rest[: max(1, round(len(x) * (args.label_step if number else args.first_labels)))]
            w, v = world.first if world.on("restart") else w, {}
        for i in selected:
            (x, y), n, rng, v[i] = world.data(i), counts(i), world.run.clients[i].rng("mix"), deepcopy(w)
            unlabelled = rows(i, 999, "unlabelled", set(range(len(y))) - set(asked[i]))
            class_weight = (n.sum() / n).nan_to_num(posinf=0)
            for batch in rows(i, args.local_epochs, "main", asked[i]):
                odds = v[i](x[batch]).exp() * (n if world.on("balance") else 1)
                loss = -args.nu * (odds[range(len(batch)), y[batch]] / odds.sum(1)).log().mean()
                if number % args.rounds_per_cycle and world.on("distillation"):
                    a = x[next(unlabelled)]
                    b, mix = torch.cat([a[-1:], a[:-1]]), torch.tensor(rng.beta(2, 2, len(a))) * world.on("mixing")
                    mixed = torch.stack([(1 - t) * one + t * other for t, one, other in zip(mix, a, b, strict=True)])
                    weight = (1 - mix) * class_weight[w(a).argmax(1)] + mix * class_weight[w(b).argmax(1)]
                    teacher, student = (model(mixed).softmax(1) for model in (w, v[i]))
                    kl = (teacher * (teacher / student).log()).sum(1)
                    loss = loss + (1 - args.nu) * (weight / class_weight.sum() * kl).mean()
                world.descend(v[i], loss, args.lr)
        w = blend([(len(asked[i]) / sum(len(asked[j]) for j in selected), v[i]) for i in selected])
        labels = {i: [k if j in asked[i] else -1 for j, k in enumerate(world.data(i)[1].tolist())] for i in asked}
        yield [w for _ in world.everyone], {"w": w, "v": v, "labels": labels}
