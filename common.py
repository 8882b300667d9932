"""What every script shares, in the order that a reader meets it. It knows no algorithm.

    flags      the protocol's defaults
    Client     one client's data, and its batches
    SGD        a step on a flat vector
    Net        a backbone as functions of one flat vector of parameters
    average    the server's weighted mean
    Run        one experiment: select clients, map an update over them, evaluate, count rounds
    splits     how the test set is set aside, and the samples are dealt to the clients
    backbones  the networks that --model names

Files and the machine are in fedmto_support/, which no result needs you to read.
"""

import math
import zlib
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedmto_support import config, dealing, flags, logbook, machine, views
from fedmto_support.datasets import augment, encoder
from fedmto_support.datasets.base import Data, Part, Parts, index_labels, own_sides, to_input
from fedmto_support.errors import Refusal, fail, memory_guard  # noqa: F401
from fedmto_support.flags import count, nonnegative, note_unused, positive, share, whole  # noqa: F401
from fedmto_support.records import Outcome, read_metrics  # noqa: F401

T = TypeVar("T")
PerClient = dict[int, Tensor]  # what stays on the clients, by client.id, once they have trained
Answers = tuple[Tensor, Tensor, Tensor]  # one client's true labels, answers and logits


def make_parser(description: str | None, sgd: bool = False) -> flags.Parser:
    """The flags of every script. With `sgd`, also those that act through client.sgd."""
    parser = flags.Parser(description)
    flags.add_data_flags(parser)
    add_split_flags(parser)
    add = parser.add_argument_group("training").add_argument
    add("--rounds", type=count, default=40, help="communication rounds")
    add("--fraction", type=share, default=1.0, help="share of clients each round, at least one")
    add("--local-epochs", type=count, default=1, help="passes over a client's data each round")
    add("--batch-size", type=count, default=32, help="samples per step")
    add("--lr", type=positive, default=0.05, help="step size of SGD")
    add("--model", choices=list(MODELS), default="cnn", help="backbone")
    add("--augment", action="store_true", help="crop and flip training batches")
    add("--new-clients", type=whole, default=0, help="the last so many wait, and are scored apart")
    add("--join-round", type=count, help="the round from which new clients train (default: never)")
    add("--eval-every", type=count, default=1, help="rounds between scores; the last is scored")
    add("--keep-best", action="store_true", help="let validation samples pick the round")
    parser.set_defaults(momentum=0.0, weight_decay=0.0, lr_decay=1.0)
    if sgd:
        add("--momentum", type=flags.below_one, help="of SGD; it starts afresh each round")
        add("--weight-decay", type=nonnegative, help="of SGD")
        add("--lr-decay", type=flags.factor, help="multiplies the step size after each round")
    flags.add_run_flags(parser, machine.default_device())
    return parser


def add_split_flags(parser: flags.Parser) -> None:
    add = parser.add_argument_group("split").add_argument
    add("--split", choices=config.SPLIT_FLAGS, help="(default: given if named, else dirichlet)")
    add("--clients", type=count, default=20, help="number of clients, unless the data names them")
    add("--beta", type=positive, default=0.1, help="Dirichlet concentration: smaller is more skew")
    add("--classes-per-client", type=count, default=2, help="for the pathological split")
    add("--noise", type=nonnegative, default=0.0, help="the last client's pixel noise, on 0-1")
    add("--seed", type=whole, default=0, help="decides everything random but the test set")
    add("--validate", action="store_true", help="score validation samples, and no test sample")
    add("--pool", action="store_true", help="deal all samples, then draw each client's test set")


def generator(seed: int, round: int, client: int, stream: str) -> np.random.Generator:
    """All randomness. No draw depends on an earlier one, so threads and resuming change nothing."""
    return np.random.default_rng([seed, round, client, zlib.crc32(stream.encode())])


class Client:
    """One client's data, on the device. Scripts use the training part: x [n, C, H, W] and y [n]."""

    def __init__(self, run: "Run", id: int, name: str, data: Data, part: Part) -> None:
        self.run, self.id, self.name, self.n = run, id, name, len(part.train)
        self.x, self.y = self._tensors(data, part.train, "training noise")
        self._test = self._tensors(data, part.test, "test noise")  # for Run.evaluate alone
        self._validation = self._tensors(data, part.validation, "validation noise")  # likewise
        self.counts = self.y.bincount(minlength=len(data.classes))  # training samples per class

    def _tensors(self, data: Data, samples: np.ndarray, stream: str) -> tuple[Tensor, Tensor]:
        args = self.run.args
        x = to_input(data.x[samples], args.image_size)
        if args.noise:  # doubled, since our pixels span 2
            noise = torch.from_numpy(self.rng(stream).standard_normal(x.shape, np.float32))
            x += 2 * args.noise * self.id / max(1, args.clients - 1) * noise
        y = torch.tensor(data.y[samples], dtype=torch.int64)
        return x.to(args.device), y.to(args.device)

    def rng(self, stream: str) -> np.random.Generator:
        return generator(self.run.args.seed, self.run.round, self.id, stream)

    def batches(
        self, epochs: int, stream: str = "main", data: Sequence[Tensor] = ()
    ) -> Iterator[tuple[Tensor, ...]]:
        """Full batches of (x, y), or of the rows of `data`. A side pass names its own stream."""
        data, rng = data or (self.x, self.y), self.rng(stream)
        n = len(data[0])
        size = min(self.run.args.batch_size, n)
        augmented = data[0].ndim == 4 and self.run.args.augment  # images, not features
        crop_rng = self.rng(f"{stream} crops")
        for _ in range(epochs):
            order = machine.send(rng.permutation(n), self.y.device)
            crops = augment.draw_crops(data[0], crop_rng) if augmented else None
            for rows in order[: n - n % size].view(-1, size):  # the rest waits for another shuffle
                self.run.net.views.check_stop()
                x, *rest = (tensor[rows] for tensor in data)
                yield (x if crops is None else augment.crop(x, crops[rows]), *rest)

    def sgd(self, w: Tensor, lr: float) -> "SGD":
        """A fresh optimiser of w, with --momentum, --weight-decay and this round's --lr-decay."""
        args = self.run.args
        return SGD(w, lr * args.lr_decay ** (self.run.round - 1), args.momentum, args.weight_decay)


class SGD:
    """torch.optim.SGD for one vector w, which it changes in place."""

    def __init__(self, w: Tensor, lr: float, momentum: float = 0, weight_decay: float = 0) -> None:
        self.w, self.lr, self.momentum, self.weight_decay = w, lr, momentum, weight_decay
        self.velocity = torch.zeros_like(w) if momentum else None

    def step(self, g: Tensor, times: Tensor | None = None) -> None:
        """By default w -= lr * g. With the scalar `times`, the gradient is times * g."""
        if times is not None:
            if not self.momentum and not self.weight_decay:
                self.w.addcmul_(times, g, value=-self.lr)  # with no temporary vector
                return
            g = times * g
        if self.weight_decay:
            g = g.add(self.w, alpha=self.weight_decay)
        if self.velocity is not None:
            g = self.velocity.mul_(self.momentum).add_(g)
        self.w.sub_(g, alpha=self.lr)


class Net:
    """A backbone as functions of a vector w: w[net.body] extracts, and w[net.head] classifies."""

    def __init__(self, module: Any, shape: Sequence[int], device: str) -> None:
        views.check_backbone(module, shape)
        self.views = views.Views(module, device)
        self.classes, self.width = module.head.weight.shape
        self.size = sum(self.views.sizes)
        cut = self.size - self.classes * (self.width + 1)  # the head is a matrix, then a bias
        self.body, self.head = slice(0, cut), slice(cut, self.size)

    def initial(self) -> Tensor:
        return views.flatten(self.views.parameters).detach()

    def grad(
        self, w: Tensor, x: Tensor, y: Tensor, *, loss: Callable[..., Tensor] | None = None
    ) -> Tensor:
        """A fresh gradient at w of the mean cross-entropy, or of loss(logits, features, y)."""
        module, parameters = self.views.of(w)
        z = module.body(x)  # [batch, width]
        value = loss(module.head(z), z, y) if loss else F.cross_entropy(module.head(z), y)
        return views.flatten(torch.autograd.grad(value, parameters, materialize_grads=True))

    @torch.no_grad()
    def features(self, w: Tensor, x: Tensor) -> Tensor:
        """[len(x), width]: the output of w's body."""
        return torch.cat([self.module(w).body(piece) for piece in machine.pieces(x)])

    def logits(self, h: Tensor, z: Tensor) -> Tensor:
        """[len(z), classes]: the head h on the features z."""
        return F.linear(z, h[: -self.classes].view(self.classes, -1), h[-self.classes :])

    def head_grad(self, h: Tensor, z: Tensor, y: Tensor) -> Tensor:
        """The gradient at the head h of the mean cross-entropy, in closed form."""
        error = (self.logits(h, z).softmax(1) - F.one_hot(y, self.classes)) / len(y)
        return torch.cat([(error.T @ z).flatten(), error.sum(0)])

    def module(self, w: Tensor) -> Any:
        """This thread's nn.Module, with views of w as its parameters until the next call."""
        return self.views.of(w)[0]


def average(vectors: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    result, total = torch.zeros_like(vectors[0]), sum(weights)
    for vector, weight in zip(vectors, weights, strict=True):
        result.add_(vector, alpha=weight / total)
    return result


class Run:
    """The clients, the network and the folder of one experiment, which is named after `script`."""

    @machine.on_interrupt("interrupted before training began")
    @memory_guard()
    def __init__(self, script: str, args: Namespace) -> None:
        args = config.settle(script, args)
        machine.prepare(args.device, flags.was_given(args, "device"))
        args, data = config.with_data(args)
        self.args, self.round, parts = args, 0, partition(data, args)
        inputs = encoder.features_of(data, args) if encoder.is_frozen(args) else data
        self.clients = [Client(self, i, name, inputs, parts[name]) for i, name in enumerate(parts)]
        self._old = len(parts) - args.new_clients  # the new clients are the last

        x, y = self.clients[0].x[: args.batch_size], self.clients[0].y[: args.batch_size]
        build = encoder.backbone(args.pretrained) if args.finetune else MODELS[args.model]
        shape = list(x.shape[1:])  # [C, H, W]
        with torch.random.fork_rng(devices=[]):  # the seed alone decides the first weights
            torch.default_generator.manual_seed(args.seed)
            module = build(shape, len(data.classes))
            self.net = Net(module, shape, args.device)
        if not x.is_cpu:
            views.check_gradient(self.net, Net(module, shape, "cpu"), x, y)

        facts = config.describe(script, args, data, parts, shape) | self._floor()
        images = [data.names_of(part.test) for part in parts.values()]
        self._log = logbook.Logbook(args, facts, images, self.net.initial(), self.net.body.stop)
        self._workers = machine.Workers(args.workers, self.net.views.stop)
        self._state = Namespace()
        self._row: dict[str, Any] = {}  # this round's scores
        self._scored: logbook.Scored = {}  # and the answers and models behind them

    def _floor(self) -> dict[str, Any]:
        """The score of always answering each client's commonest training class."""
        hits = [(client._test[1] == client.counts.argmax()).cpu() for client in self.clients]
        floor = 100 * float(torch.cat(hits[: self._old]).double().mean())
        return {"floor": floor, "floor_correct": [int(own.sum()) for own in hits]}

    def state(self, **initial: Any) -> Namespace:
        """All that outlasts a round: tensors and numbers, or lists and dicts of them."""
        vars(self._state).update(initial)
        return self._state

    def rng(self, stream: str) -> np.random.Generator:
        return generator(self.args.seed, self.round, len(self.clients), stream)

    def _joined(self) -> int:
        """How many clients may train in this round."""
        return self._old if self.round < (self.args.join_round or math.inf) else len(self.clients)

    def members(self) -> list[Client]:
        """The clients that may train in this round: all but the new ones that still wait."""
        return self.clients[: self._joined()]

    def select(self) -> list[Client]:
        size = max(1, round(self.args.fraction * self._joined()))
        drawn = self.rng("select").choice(self._joined(), size, replace=False)
        return [self.clients[i] for i in sorted(drawn)]

    def map(self, update: Callable[..., T], clients: Sequence[Client], *args: Any) -> list[T]:
        """update(client, *args) for each client, side by side. Returned tensors are uploads."""
        uploads = self._workers.each(f"round {self.round}: training", update, clients, *args)
        waiting = [u for c, u in zip(clients, uploads, strict=True) if c.id >= self._joined()]
        if logbook.tensors_in(waiting):
            fail("--new-clients needs a script that trains only the clients of run.select()")
        self._log.count(uploads)
        return uploads

    def evaluate(
        self,
        model_of: Callable[[Client], Tensor],
        predict: Callable[[Client, Tensor, Tensor], Tensor] | None = None,
        extra: dict[str, float] | None = None,
        save: dict[str, Tensor] | None = None,
        name: str = "",
    ) -> None:
        """Score each client on its test data with model_of(client).

        predict(client, logits, features) replaces the largest logit, `extra` holds the method's
        own figures, and --save-models keeps `save` beside the weights. A second score in one round
        needs a `name`, under which it stands beside the first.
        """
        args, last = self.args, self.round == self.args.rounds
        if self.round % args.eval_every and not last:
            return
        if name in self._row.get("also", {}) or (not name and "loss" in self._row):
            fail(f"round {self.round} is scored twice: to keep both, give the second a name=")

        def answer(client: Client, w: Tensor, x: Tensor, y: Tensor) -> Answers:
            z = self.net.features(w, x)
            logits = self.net.logits(w[self.net.head], z)
            return y, predict(client, logits, z) if predict else logits.argmax(1), logits

        def score(client: Client) -> tuple[Answers, Any, Any]:
            w, keep = model_of(client), args.save_models and (last or args.keep_best)
            held = answer(client, w, *client._validation) if args.keep_best else None
            model = logbook.on_cpu(self.net.module(w).state_dict()) if keep else None
            return answer(client, w, *client._test), held, model

        scores = self._workers.each(f"round {self.round}: scoring", score, self.clients)
        test, held, models = zip(*scores, strict=True)
        if name:
            self._row.setdefault("also", {})[name] = summarise(test[: self._old])
            return
        self._row |= summarise(test[: self._old])
        if args.new_clients:
            self._row["new"] = summarise(test[self._old :])
        if args.keep_best:
            self._row["validation"] = summarise(held[: self._old])
        if extra:
            self._row["extra"] = extra
        self._scored = {"answers": test, "models": models, "save": logbook.on_cpu(save or {})}

    def rounds(self) -> Iterator[int]:
        """The rounds still to do, from 1. It restores the state first, and records each round."""
        with self._log.opened() as checkpoint, closing(self._workers):
            state, self.round = vars(self._state), checkpoint["round"]
            state.update(checkpoint.pop("state"))
            for number in range(self.round + 1, self.args.rounds + 1):
                self.round, self._row = number, {}
                yield number
                if self.args.validate and self._log.has_shared_model(self._row, state):
                    self.evaluate(lambda _: state["w"], name="shared")  # adapting can hide its ruin
                self._log.end_round(number, self._row, self._scored, state)

    def outcome(self) -> Outcome:
        return Outcome(self._log.rows, self._log.config, self._log.folder.path)


def summarise(answers: Sequence[Answers]) -> dict[str, Any]:
    """A row of metrics. `balanced` is the mean recall of the classes that have samples."""
    total = np.array([len(y) for y, _, _ in answers])
    losses = torch.stack([F.cross_entropy(logits, y, reduction="sum") for y, _, logits in answers])
    y, guess = (torch.cat([own[i] for own in answers]).cpu().numpy() for i in (0, 1))
    correct = np.array([own.sum() for own in np.split(guess == y, total.cumsum()[:-1])])
    each = 100 * correct / total
    return {
        "accuracy": 100 * correct.sum() / total.sum(),
        "balanced": 100 * np.mean([(guess[y == k] == k).mean() for k in np.unique(y)]),
        "mean": each.mean(),
        "std": each.std(),
        "worst10": np.sort(each)[: math.ceil(len(each) / 10)].mean(),
        "correct": correct.tolist(),
        "total": total.tolist(),
        "loss": np.sum(losses.tolist()) / total.sum(),
    }


# ------------------------------------------------------------------------------------------- splits


def partition(data: Data, args: Namespace) -> Parts:
    """Each client's samples, by its name. Every draw is over groups, by default of one sample."""
    group = np.arange(len(data.y)) if data.group is None else data.group
    first, group = np.unique(group, return_inverse=True)  # a group's first sample stands for it
    site, names = index_labels(np.zeros_like(data.y) if data.client is None else data.client)
    y, (test, held) = data.y[first], own_sides(data, args)
    if test is None and not args.pool:
        test = fixed_quarter(y, site[first])[group]

    owner = site
    if args.split != "given":
        owner = owners(y, [side[first] for side in (test, held) if side is not None], args)[group]
        names = [str(i) for i in range(args.clients)]

    def hold_out(among: np.ndarray, part: float, stream: str) -> np.ndarray:
        drawn, free = np.zeros(len(first), bool), np.flatnonzero(among[first])
        for i, own in enumerate(dealing.by_value(owner[first[free]])):
            places = generator(args.seed, 0, i, stream).permutation(len(own))
            drawn[free[own]] = places < max(1, round(part * len(own)))
        return drawn[group]

    test = hold_out(np.ones(len(group), bool), 1 / 4, "test") if test is None else test
    held = np.zeros_like(test) if held is None else held
    if args.validate or args.keep_best:  # a fifth, of the clients that have none of their own
        held = held | hold_out(~test & ~np.isin(owner, owner[held]), 1 / 5, "validate")
    sides = {"training": ~test & ~held, "test": test, "validation": held}
    if not args.keep_best:
        del sides["test" if args.validate else "validation"]
    return dealing.as_parts(owner, names, sides, args.dataset)


def fixed_quarter(y: np.ndarray, site: np.ndarray) -> np.ndarray:
    """A quarter of each site, evenly over its classes. No flag has a say in it."""
    order = np.lexsort((generator(0, 0, 0, "quarter").random(len(y)), y))
    test = np.zeros(len(y), bool)
    for own in filter(len, dealing.by_value(site[order])):
        size = max(1, round(len(own) / 4))
        test[order[own[(2 * np.arange(size) + 1) * len(own) // (2 * size)]]] = True
    return test


def owners(y: np.ndarray, aside: list[np.ndarray], args: Namespace) -> np.ndarray:
    """Each sample's client. Those set `aside` follow the shares that the others were dealt in."""
    rng, train = generator(args.seed, 0, 0, "split"), ~sum(aside, np.zeros(len(y), bool))
    most = min([train.sum() // 2, *(test.sum() for test in aside[:1])])
    if args.clients > most:
        fail(f"--clients {args.clients} is too many: {len(y):,} samples or groups allow {most:,}")
    owner, labels = np.zeros(len(y), int), index_labels(y[train])[0]
    if args.split == "iid":
        owner[train] = rng.permutation(len(labels)) % args.clients
    elif args.split == "pathological":
        owner[train] = pathological(labels, args.clients, args.classes_per_client, rng)
    else:  # quantity skew is the same draw, blind to labels
        skewed = labels if args.split == "dirichlet" else np.zeros_like(labels)
        owner[train] = dirichlet(skewed, args.clients, args.beta, rng)
    counts = np.zeros((y.max() + 1, args.clients))
    np.add.at(counts, (y[train], owner[train]), 1)
    for side in aside:
        owner[side] = dealing.follow(y[side], counts, rng)
    return owner


def dirichlet(y: np.ndarray, clients: int, beta: float, rng: np.random.Generator) -> np.ndarray:
    """Each class is shared out by one draw from Dirichlet(beta), and tiny clients are topped up."""
    totals = np.bincount(y)
    amounts = dealing.shared_out(totals, rng.dirichlet(np.full(clients, beta), len(totals)))
    least = max(2, min(40, len(y) // (4 * clients)))
    return dealing.top_up(dealing.deal(y, amounts, rng), clients, least, rng)


def pathological(y: np.ndarray, clients: int, each: int, rng: np.random.Generator) -> np.ndarray:
    """Each client holds exactly `each` classes, in unequal amounts, and every class is held."""
    totals = np.bincount(y)
    impossible = f"--classes-per-client {each} is impossible with --clients {clients}"
    fewest = math.ceil(len(totals) / clients)
    if not fewest <= each <= len(totals):
        fail(f"{impossible}: to use all {len(totals)} classes, pass from {fewest} to {len(totals)}")
    least = 2 if each == 1 else 1  # a client needs a sample to train on and one to test on
    amounts = np.zeros((len(totals), clients), np.int64)
    dealt = np.zeros_like(totals)
    for client in range(clients):  # takes the classes held least so far, of those with samples left
        picks = np.lexsort((rng.random(len(totals)), dealt, dealt + least > totals))[:each]
        amounts[picks, client] = least
        dealt[picks] += least
    if (dealt > totals).any() or not dealt.all():
        fail(f"{impossible}: a class has too few samples, {totals.min()} in the smallest")
    weights = rng.uniform(0.2, 1, amounts.shape) * (amounts > 0)
    rest = rng.multinomial(totals - dealt, weights / weights.sum(1, keepdims=True))
    return dealing.deal(y, amounts + rest, rng)


# ---------------------------------------------------------------------------------------- backbones


def cnn(
    shape: Sequence[int], classes: int, a: int = 32, b: int = 64, features: int = 512
) -> nn.Module:
    """The CNN of McMahan et al., without padding, with a and b channels."""
    height, width = (((side - 4) // 2 - 4) // 2 for side in shape[1:])
    if min(height, width) < 1:
        fail(f"images of {shape[1]}x{shape[2]} are too small for this --model: try --image-size 16")
    body = nn.Sequential(
        nn.Conv2d(shape[0], a, 5),
        nn.MaxPool2d(2),  # before ReLU, which is the same function for less work
        nn.ReLU(),
        nn.Conv2d(a, b, 5),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.ReLU(),
        nn.Linear(b * height * width, features),
        nn.ReLU(),
    )
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(features, classes)))


def small(shape: Sequence[int], classes: int) -> nn.Module:
    """A narrower cnn for CPUs, with He initialisation because it learns sooner."""
    module = cnn(shape, classes, 16, 32, 128)
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)
    return module


def resnet18_gn(shape: Sequence[int], classes: int) -> nn.Module:
    """ResNet-18 with GroupNorm in two groups, since BatchNorm has state that no average covers."""
    import torchvision  # here, because importing it takes seconds

    body = torchvision.models.resnet18(norm_layer=lambda channels: nn.GroupNorm(2, channels))
    if max(shape[1:]) <= 64:  # the usual stem would leave a quarter of each side
        body.conv1, body.maxpool = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False), nn.Identity()
    else:
        body.conv1 = nn.Conv2d(shape[0], 64, 7, stride=2, padding=3, bias=False)
    body.fc = nn.Identity()
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(512, classes)))


def features(shape: Sequence[int], classes: int) -> nn.Module:
    """For the output of a frozen network: each vector is scaled to mean 0 and variance 1."""
    size = math.prod(shape)
    scale = nn.LayerNorm(size, elementwise_affine=False)
    body = nn.Sequential(nn.Flatten(), scale, nn.Linear(size, 256), nn.ReLU())
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(256, classes)))


MODELS: dict[str, Callable[[Sequence[int], int], nn.Module]] = {
    "cnn": cnn,
    "small": small,
    "resnet18-gn": resnet18_gn,
    "features": features,
}
