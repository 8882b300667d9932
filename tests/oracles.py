"""Each algorithm again, slowly: float64, ordinary modules, and autograd on the objective written out.

An oracle takes from the script's run only its flags, first weights, selected clients and batches. It yields, for every
round, the scored modules and the state. `off` names one term to leave out, which shows how much that term matters.
"""

from collections import OrderedDict
from copy import deepcopy
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
from torch import nn


class World:
    def __init__(self, seen, off=None):
        self.run, self.args, self.selected, self.off = seen.run, seen.run.args, seen.selected, off
        self.everyone = range(len(self.run.clients))
        act, pool = (nn.Tanh, nn.AvgPool2d) if self.args.model == "smooth" else (nn.ReLU, nn.MaxPool2d)
        convolutions = [nn.Conv2d(1, 16, 5), act(), pool(2), nn.Conv2d(16, 32, 5), act(), pool(2)]
        if self.args.model == "smooth":  # tanh and averaging do not commute, as ReLU and the maximum do
            convolutions = [convolutions[i] for i in (0, 2, 1, 3, 5, 4)]
        body = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(128, 128), act())
        self.first = nn.Sequential(OrderedDict(body=body, head=nn.Linear(128, 10))).double()
        self.first.load_state_dict(self.run.net.module(self.run.net.initial()).state_dict())

    def on(self, term):
        return self.off != term

    def rounds(self):
        for number, selected in enumerate(self.selected, 1):
            self.run.schedule.round, self.optimizers = number, {}
            yield selected

    def data(self, i):
        return self.run.clients[i].x.cpu().double(), self.run.clients[i].y.cpu()

    def batches(self, i, epochs=None, stream="main"):
        for x, y in self.run.clients[i].batches(self.args.local_epochs if epochs is None else epochs, stream):
            yield x.cpu().double(), y.cpu()

    def average(self, modules):
        sizes = {i: len(self.data(i)[1]) if self.on("weighting") else 1 for i in modules}
        return blend([(sizes[i] / sum(sizes.values()), module) for i, module in modules.items()])

    def lr(self, first):
        return first * self.args.lr_decay ** ((self.run.round - 1) * self.on("lr decay"))

    def step(self, module, grads, lr):
        """One step of a torch.optim.SGD that lasts for this module and round."""
        if module not in self.optimizers:
            momentum, decay = self.args.momentum * self.on("momentum"), self.args.weight_decay * self.on("decay")
            self.optimizers[module] = torch.optim.SGD(module.parameters(), self.lr(lr), momentum, weight_decay=decay)
        for parameter, grad in zip(module.parameters(), grads, strict=True):
            parameter.grad = grad
        self.optimizers[module].step()

    def descend(self, module, loss, lr):
        self.step(module, gradient(module, loss), lr)

    def local_sgd(self, i, w, penalty=lambda module: 0, lr=None):
        w_i = deepcopy(w)
        for x, y in self.batches(i):
            self.descend(w_i, ce(w_i, x, y) + penalty(w_i), lr or self.args.lr)
        return w_i

    def own_sgd(self, i, v_i, w):
        """The personal update of Ditto and FedMTO."""
        lam = self.args.lam * self.on("regulariser")
        lr = self.args.own_lr if self.on("own step") else self.args.lr
        return self.local_sgd(i, v_i, lambda module: lam * half_distance(module, w), lr)

    def with_fitted_head(self, i, module):
        module = deepcopy(module)
        for x, y in self.batches(i, self.args.head_epochs * self.on("head epochs"), "head"):
            self.descend(module.head, ce(module, x, y), self.args.lr)
        return module

    def adapted(self, i, w):
        module = deepcopy(w)
        for x, y in islice(self.batches(i, 99, "adapt"), self.args.adapt_steps * self.on("adaptation")):
            descend(module, ce(module, x, y), self.args.inner_lr)
        return module

    def scored(self, kept, newcomer, w):
        """A client that has never trained gets newcomer(i)."""
        return [kept[i] if i in kept else newcomer(i) if self.on("new client") else w for i in self.everyone]


def ce(module, x, y):
    return F.cross_entropy(module(x), y)


def gradient(module, loss):
    return torch.autograd.grad(loss, list(module.parameters()))


def move(module, direction, size):
    with torch.no_grad():
        for parameter, part in zip(module.parameters(), direction, strict=True):
            parameter += size * part
    return module


def descend(module, loss, lr):
    return move(module, gradient(module, loss), -lr)


def blend(terms):
    result = deepcopy(terms[0][1])
    result.load_state_dict({key: sum(c * m.state_dict()[key] for c, m in terms) for key in result.state_dict()})
    return result


def half_distance(module, anchor):
    return sum(((p - q.detach()) ** 2).sum() for p, q in zip(module.parameters(), anchor.parameters(), strict=True)) / 2


def assemble(body, head):
    return deepcopy(nn.Sequential(OrderedDict(body=body, head=head)))


def fedprox(world):
    w, mu = world.first, getattr(world.args, "mu", 0) * world.on("proximal")
    for selected in world.rounds():
        w = world.average({i: world.local_sgd(i, w, lambda m, w=w: mu * half_distance(m, w)) for i in selected})
        yield [w for _ in world.everyone], {"w": w}


fedavg = fedprox


def fedper(world, train=World.local_sgd):
    w, heads = world.first, {}
    for selected in world.rounds():
        own = heads if world.on("own head") else {}
        trained = {i: train(world, i, assemble(w.body, own.get(i, w.head))) for i in selected}
        heads.update({i: module.head for i, module in trained.items()})
        w = assemble(world.average(trained).body, w.head)
        kept = {i: assemble(w.body, head) for i, head in heads.items()}
        yield world.scored(kept, partial(world.with_fitted_head, module=w), w), {"w": w, "heads": heads}


def fedrep(world):
    def train(world, i, module):
        module = world.with_fitted_head(i, module)
        for x, y in world.batches(i):
            world.descend(module.body if world.on("frozen head") else module, ce(module, x, y), world.args.lr)
        return module

    return fedper(world, train)


def perfedavg(world):
    w, args = world.first, world.args
    for selected in world.rounds():
        trained = {}
        for i in selected:
            w_i = trained[i] = deepcopy(w)
            streams = [world.batches(i, stream=name) for name in ("main", "inner", "hessian")]
            for main, inner, third in zip(*streams, strict=True):
                ahead = deepcopy(w_i)
                descend(ahead, ce(ahead, *inner), args.inner_lr * world.on("inner step"))
                u = gradient(ahead, ce(ahead, *main))
                if args.hessian_free and world.on("hessian"):
                    sides = move(deepcopy(w_i), u, 0.001), move(deepcopy(w_i), u, -0.001)
                    plus, minus = (gradient(side, ce(side, *third)) for side in sides)
                    u = [g - args.inner_lr * (a - b) / 0.002 for g, a, b in zip(u, plus, minus, strict=True)]
                world.step(w_i, u, args.lr)
        w = world.average(trained)
        yield [world.adapted(i, w) for i in world.everyone], {"w": w}


def pfedme(world):
    w, theta, args = world.first, {}, world.args

    def train(i):
        w_i, theta_i = deepcopy(w), deepcopy(w)
        for x, y in world.batches(i):
            for _ in range(args.inner_steps if world.on("inner steps") else 1):
                pull = args.lam * world.on("proximal") * half_distance(theta_i, w_i)
                world.descend(theta_i, ce(theta_i, x, y) + pull, args.inner_lr)
            descend(w_i, args.lam * half_distance(w_i, theta_i), args.lr)
        return w_i, theta_i

    for selected in world.rounds():
        trained = {}
        for i in selected:
            trained[i], theta_i = train(i)
            theta[i] = trained[i] if world.on("scores w_i") else theta_i
        s = args.server_mix if world.on("server mix") else 1
        w = blend([(1 - s, w), (s, world.average(trained))])
        yield world.scored(theta, lambda i: train(i)[0], w), {"w": w, "theta": theta}


def apfl(world):
    w, v, a, args = world.first, {}, {}, world.args
    own_lr = args.own_lr if args.own_lr and world.on("own step") else args.lr

    def newcomer(i):
        v_i, shared = deepcopy(w), w.state_dict()
        for x, y in world.batches(i):
            mixed = {key: args.alpha * own + (1 - args.alpha) * shared[key] for key, own in v_i.named_parameters()}
            world.descend(v_i, F.cross_entropy(torch.func.functional_call(w, mixed, x), y), own_lr)
        return blend([(args.alpha, v_i), (1 - args.alpha, w)])

    for selected in world.rounds():
        trained = {}
        for i in selected:
            w_i = trained[i] = deepcopy(w)
            v.setdefault(i, deepcopy(w))
            a.setdefault(i, torch.tensor(args.alpha, dtype=torch.float64))
            for step, (x, y) in enumerate(world.batches(i)):
                a_i, shared = a[i].clone().requires_grad_(), w_i.state_dict()
                mixed = {key: a_i * own + (1 - a_i) * shared[key] for key, own in v[i].named_parameters()}
                loss = F.cross_entropy(torch.func.functional_call(w_i, mixed, x), y)
                grad_a, *grad_v = torch.autograd.grad(loss, [a_i, *v[i].parameters()])
                world.step(v[i], grad_v, own_lr * world.on("personal step"))
                if step == 0 or not world.on("once a round"):
                    a[i] = a[i] - world.lr(args.lr) * grad_a * world.on("alpha step")
                a[i] = a[i].clamp(0, 1) if world.on("clip") else a[i]
                world.descend(w_i, ce(w_i, x, y), args.lr)
        w = world.average(trained)
        kept = {i: blend([(a[i], v[i]), (1 - a[i], w)]) for i in v}
        yield world.scored(kept, newcomer, w), {"w": w, "v": v, "a": a}


def fedproto(world):
    v, prototypes, latest, args = {}, {}, {}, world.args

    def train(i, start):
        v_i = deepcopy(start)
        for x, y in world.batches(i):
            z = v_i.body(x)
            pairs = [(z_j, prototypes[k]) for z_j, k in zip(z, y.tolist(), strict=True) if k in prototypes]
            pull = sum(F.mse_loss(*pair) for pair in pairs) / len(y) * world.on("prototype term")
            world.descend(v_i, F.cross_entropy(v_i.head(z), y) + args.lam * pull, args.lr)
        return v_i

    for selected in world.rounds():
        for i in selected:
            v_i = v[i] = train(i, v.get(i, world.first))
            x, y = world.data(i)
            latest[i] = {k: v_i.body(x[y == k]).detach() for k in sorted(set(y.tolist()))}
        received = {}
        for i in latest if world.on("older uploads") else selected:
            for k, z in latest[i].items():
                received.setdefault(k, []).append(z if world.on("weighting") else z.mean(0, keepdim=True))
        prototypes = prototypes | {k: torch.cat(features).mean(0) for k, features in received.items()}
        C = torch.stack([prototypes.get(k, torch.zeros(128).double()) for k in range(10)])
        known = torch.tensor([k in prototypes for k in range(10)])
        sent = {i: [[*own], [z.mean(0) for z in own.values()], [*map(len, own.values())]] for i, own in latest.items()}
        state = {"w": world.first, "v": v, "C": C, "known": known, "latest": sent}
        yield world.scored(v, partial(train, start=world.first), world.first), state


def mix(own, weights, shared):
    """The weight and bias of two heads, mixed."""
    parts = zip(own.parameters(), weights, shared.parameters(), strict=True)
    return [h_i.detach() + weight * (h - h_i).detach() for h_i, weight, h in parts]


def combined(own, weights, w):
    module = deepcopy(w)
    module.head.load_state_dict(dict(zip(["weight", "bias"], mix(own, weights, w.head), strict=True)))
    return module


def fit_weights(world, own, weights, w, batches):
    for x, y in batches:
        weights = [weight.detach().requires_grad_() for weight in weights]
        grads = torch.autograd.grad(F.cross_entropy(F.linear(w.body(x), *mix(own, weights, w.head)), y), weights)
        weights = [(weight - world.args.weight_lr * g).detach() for weight, g in zip(weights, grads, strict=True)]
        weights = [weight.clamp(min=0) if world.on("lower clip") else weight for weight in weights]
        weights = [weight.clamp(max=1) if world.on("upper clip") else weight for weight in weights]
    return weights


def fedmto(world):
    w, v, A, args = world.first, {}, {}, world.args

    def fitted(i, v_i, A_i, term):
        return fit_weights(world, v_i.head, A_i, w, world.batches(i, args.weight_epochs * world.on(term), "head"))

    def both_stages(i):
        v_i, A_i = v.get(i, w), None
        if not args.no_combine:
            first = args.first_weight if world.on("first weight") else 1
            A_i = A.get(i, [torch.full_like(parameter, first) for parameter in w.head.parameters()])
            A_i = fitted(i, v_i, A_i, "weight step")
            v_i = combined(v_i.head, A_i, w) if world.on("initialisation") else v_i
        return world.own_sgd(i, v_i, w), A_i

    def reading(i, v_i, A_i):
        if args.no_combine or args.score == "updated":
            return v_i
        return combined(v_i.head, fitted(i, v_i, A_i, "fitted score") if args.score == "fitted" else A_i, w)

    for selected in world.rounds():
        for i in selected:
            v[i], A_i = both_stages(i)
            A |= {i: A_i} if A_i else {}
        w = world.average({i: world.local_sgd(i, w) for i in selected})
        kept = {i: reading(i, v[i], A.get(i)) for i in v}
        yield world.scored(kept, lambda i: reading(i, *both_stages(i)), w), {"w": w, "v": v, "A": A}
