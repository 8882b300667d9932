"""What every script shares, in the order that a reader meets it. It knows no algorithm.

    Client     one client's data, and its batches
    SGD        a step on a flat vector
    Net        a backbone as functions of one flat vector of parameters
    average    the server's weighted mean
    Run        one experiment: select clients, map an update over them, evaluate, count rounds
    splits     how the samples are dealt to the clients
    backbones  the networks that --model names

Files, flags and the machine are in fedmto_support/, which no result needs you to read.
"""

import argparse
import math
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedmto_support import config, console, flags, logbook, machine, views
from fedmto_support.datasets import augment
from fedmto_support.datasets.base import Data, Parts, index_labels, to_input
from fedmto_support.exports import *  # noqa: F403  the flags' number types, load_data, read_metrics
from fedmto_support.exports import AMD_AVX512, CORES, Outcome, fail, load_data

T = TypeVar("T")
PerClient = dict[int, Tensor]  # what stays on the clients, by client.id, once they have trained
CHECKPOINT_SECONDS = 30


def make_parser(description: str | None, sgd: bool = False) -> flags.Parser:
    """The flags of every script. With `sgd`, also those that act through client.sgd."""
    return flags.script_parser(description, MODELS, machine.default_device(), sgd)


def generator(seed: int, round: int, client: int, stream: str) -> np.random.Generator:
    """All randomness. No draw depends on an earlier one, so threads and resuming change nothing."""
    return np.random.default_rng([seed, round, client, zlib.crc32(stream.encode())])


class Client:
    """One client's data, on the device. Scripts use the training part: x [n, C, H, W] and y [n]."""

    def __init__(
        self, run: "Run", id: int, name: str, data: Data, train: np.ndarray, test: np.ndarray
    ) -> None:
        self.run, self.id, self.name, self.n = run, id, name, len(train)
        self.x, self.y = self._tensors(data, train, "training noise")
        self._test = self._tensors(data, test, "test noise")  # for Run.evaluate alone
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
        augmented = data[0].ndim == 4 and self.run.options["augment"]  # images, not features
        crop_rng = self.rng(f"{stream} crops")
        for _ in range(epochs):
            order = torch.from_numpy(rng.permutation(n)).to(self.y.device)
            crops = augment.draw_crops(data[0], crop_rng) if augmented else None
            for rows in order[: n - n % size].view(-1, size):  # the rest waits for another shuffle
                self.run.net.check_stop()
                x, *rest = (tensor[rows] for tensor in data)
                yield (x if crops is None else augment.crop(x, crops[rows]), *rest)

    def sgd(self, w: Tensor, lr: float) -> "SGD":
        """A fresh optimiser of w, with --momentum, --weight-decay and this round's --lr-decay."""
        options = self.run.options
        lr *= options["lr_decay"] ** (self.run.round - 1)
        return SGD(w, lr, options["momentum"], options["weight_decay"])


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
        self._views = views.Views(module, device, AMD_AVX512)
        self.classes, self.width = module.head.weight.shape
        self.size = sum(self._views.sizes)
        cut = self.size - self.classes * (self.width + 1)  # the head is a matrix, then a bias
        self.body, self.head = slice(0, cut), slice(cut, self.size)
        self.stop = threading.Event()

    def initial(self) -> Tensor:
        return views.flatten(self._views.parameters).detach()

    def grad(
        self, w: Tensor, x: Tensor, y: Tensor, *, loss: Callable[..., Tensor] | None = None
    ) -> Tensor:
        """A fresh gradient at w of the mean cross-entropy, or of loss(logits, features, y)."""
        self.check_stop()
        module, parameters = self._views.of(w)
        z = module.body(x)  # [batch, width]
        value = loss(module.head(z), z, y) if loss else F.cross_entropy(module.head(z), y)
        return views.flatten(torch.autograd.grad(value, parameters, materialize_grads=True))

    @torch.no_grad()
    def features(self, w: Tensor, x: Tensor) -> Tensor:
        """[len(x), width]: the output of w's body, in pieces that fit a CPU's cache."""
        pieces = x.split(64 if x.is_cpu else 1024)
        return torch.cat([self.module(w).body(piece) for piece in pieces])

    def logits(self, h: Tensor, z: Tensor) -> Tensor:
        """[len(z), classes]: the head h on the features z."""
        return F.linear(z, h[: -self.classes].view(self.classes, -1), h[-self.classes :])

    def head_grad(self, h: Tensor, z: Tensor, y: Tensor) -> Tensor:
        """The gradient at the head h of the mean cross-entropy, in closed form."""
        error = (self.logits(h, z).softmax(1) - F.one_hot(y, self.classes)) / len(y)
        return torch.cat([(error.T @ z).flatten(), error.sum(0)])

    def module(self, w: Tensor) -> Any:
        """This thread's nn.Module, with views of w as its parameters until the next call."""
        self.check_stop()
        return self._views.of(w)[0]

    def check_stop(self) -> None:
        if self.stop.is_set():
            raise KeyboardInterrupt  # Ctrl-C reaches only the main thread: workers end themselves


def average(vectors: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    result, total = torch.zeros_like(vectors[0]), sum(weights)
    for vector, weight in zip(vectors, weights, strict=True):
        result.add_(vector, alpha=weight / total)
    return result


class Run:
    """The clients, the network and the folder of one experiment, which is named after `script`."""

    @machine.on_interrupt("interrupted before training began")
    @machine.memory_guard()
    def __init__(self, script: str, args: argparse.Namespace) -> None:
        self.args, self.algorithm, self.round = args, config.algorithm_of(script), 0
        flags.settle(args, make_parser(None), self.algorithm, CORES)
        machine.check_device(args.device)
        machine.configure_process()

        data = load_data(args)
        parts = partition(data, args)
        self.clients = [Client(self, i, name, data, *parts[name]) for i, name in enumerate(parts)]
        self.options = flags.options_of(args)
        self.options.check_new_clients(len(parts), args.rounds)
        self.new_clients = self.clients[len(parts) - self.options["new_clients"] :]
        self.own_test = data.test is not None and (args.split == "given" or not args.pool)
        shape = list(self.clients[0].x.shape[1:])  # [C, H, W]
        with torch.random.fork_rng(devices=[]):  # the seed alone decides the first weights
            torch.default_generator.manual_seed(args.seed)
            self.net = Net(MODELS[args.model](shape, len(data.classes)), shape, args.device)

        self.folder, self.settings = Path(args.out).expanduser(), config.settings_of(args)
        self.config = config.describe(script, args, data, parts, shape)
        old = self.clients[: len(parts) - len(self.new_clients)]
        guessed = [int((c._test[1] == c.counts.argmax()).sum()) for c in old]
        self.config["floor"] = 100 * sum(guessed) / sum(len(c._test[1]) for c in old)
        self._state = argparse.Namespace()
        self._logbook = logbook.Logbook(self.folder, self.config, args, self._state, self.net)
        self._workers = machine.Workers(args.workers, self.net.stop)
        self._row: dict[str, Any] = {}  # this round's scores
        self._bytes = 0  # and its uploads

    def state(self, **initial: Any) -> argparse.Namespace:
        """All that outlasts a round: tensors and numbers, or lists and dicts of them."""
        vars(self._state).update(initial)
        return self._state

    def rng(self, stream: str) -> np.random.Generator:
        return generator(self.args.seed, self.round, len(self.clients), stream)

    def _joined(self) -> int:
        """How many clients may train in this round. New clients are the last."""
        waiting = self.round < (self.options["join_round"] or math.inf)
        return len(self.clients) - (len(self.new_clients) if waiting else 0)

    def select(self) -> list[Client]:
        size = max(1, round(self.args.fraction * self._joined()))
        drawn = self.rng("select").choice(self._joined(), size, replace=False)
        return [self.clients[i] for i in sorted(drawn)]

    def map(self, update: Callable[..., T], clients: Sequence[Client], *args: Any) -> list[T]:
        """update(client, *args) for each client, side by side. Returned tensors are uploads."""
        uploads = self._workers.each(f"round {self.round}: training", update, clients, *args)
        for client, upload in zip(clients, uploads, strict=True):
            tensors = logbook.tensors_in(upload)
            if tensors and client.id >= self._joined():
                fail("--new-clients needs a script that trains only the clients of run.select()")
            self._bytes += sum(tensor.nbytes for tensor in tensors)
            self._logbook.watch(tensors)
        return uploads

    def evaluate(
        self,
        model_of: Callable[[Client], Tensor],
        predict: Callable[[Client, Tensor, Tensor], Tensor] | None = None,
        extra: dict[str, float] | None = None,
        save: dict[str, Tensor] | None = None,
    ) -> None:
        """Score each client on its test data with model_of(client).

        predict(client, logits, features) replaces the largest logit, `extra` holds the method's
        own figures, and --save-models keeps `save` beside the weights.
        """
        last = self.round == self.args.rounds
        if self.round % self.args.eval_every and not last:
            return
        models: dict[Client, Any] = {}

        def score(client: Client) -> tuple[np.ndarray, np.ndarray, float]:
            w, (x, y) = model_of(client), client._test
            z = self.net.features(w, x)
            logits = self.net.logits(w[self.net.head], z)
            guess = predict(client, logits, z) if predict else logits.argmax(1)
            if last and self.args.save_models:
                models[client] = {k: v.cpu() for k, v in self.net.module(w).state_dict().items()}
            loss = F.cross_entropy(logits, y, reduction="sum")
            return guess.cpu().numpy(), y.cpu().numpy(), float(loss)

        scores = self._workers.each(f"round {self.round}: scoring", score, self.clients)
        old = len(self.clients) - len(self.new_clients)
        self._row = {"round": self.round, **summarise(scores[:old])}
        if self.new_clients:
            self._row["new"] = summarise(scores[old:])
        if extra:
            self._row["extra"] = extra
        if models and math.isfinite(self._row["loss"]):
            self._logbook.save_models({c.name: models[c] for c in self.clients}, save or {})

    def rounds(self) -> Iterator[int]:
        """The rounds still to do, from 1. It restores the state first, and records each round."""
        new = [client.name for client in self.new_clients]
        with self._logbook.opened(self.own_test, new) as done, closing(self._workers):
            self.round = done
            for number in range(done + 1, self.args.rounds + 1):
                self.round, self._row, self._bytes = number, {}, 0
                yield number
                self.options.refuse_unread()
                self._logbook.end_round(number, self._row, self._bytes, CHECKPOINT_SECONDS)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return self._logbook.rows

    def outcome(self) -> Outcome:
        """The metrics, config and folder, without the data, so that a sweep can keep many."""
        return Outcome.of(self.metrics, self.config, self.folder)


def summarise(scores: Sequence[tuple[np.ndarray, np.ndarray, float]]) -> dict[str, Any]:
    """The metrics, from each client's answers, true labels and summed loss."""
    guesses, labels, losses = zip(*scores, strict=True)
    correct = np.array([(guess == y).sum() for guess, y, _ in scores])
    total, loss = np.array([len(y) for y in labels]), np.array(losses)
    guess, y = np.concatenate(guesses), np.concatenate(labels)
    each = 100 * correct / total
    return {
        "accuracy": 100 * correct.sum() / total.sum(),
        "balanced": 100 * np.mean([(guess[y == k] == k).mean() for k in np.unique(y)]),
        "mean": each.mean(),
        "std": each.std(),
        "worst10": np.sort(each)[: math.ceil(len(each) / 10)].mean(),
        "correct": correct.tolist(),
        "total": total.tolist(),
        "loss": loss.sum() / total.sum(),
    }


# ------------------------------------------------------------------------------------------- splits


def partition(data: Data, args: argparse.Namespace) -> Parts:
    """For each client's name, the samples that it trains on and those that it is scored on."""
    n, given = len(data.y), args.split == "given"
    if given and data.client is None:
        fail(f"--split given needs data that names its clients, and {args.dataset} does not")
    test, held = data.test, np.zeros(n, bool)
    if args.pool and not given:
        test = None
    elif not args.pool and test is None:
        test = fixed_quarter(data)
    if args.validate and not args.pool and data.validation is not None:
        held = data.validation

    if given:
        owner, names = index_labels(data.client)
    else:
        owner = owners(data.y, [] if test is None else [test, held], args)
        names = [str(i) for i in range(args.clients)]

    def hold_out(samples: np.ndarray, part: float, client: int, stream: str) -> tuple[Any, Any]:
        places = generator(args.seed, 0, client, stream).permutation(len(samples))
        held = places < max(1, round(part * len(samples)))
        return samples[~held], samples[held]

    parts = {}
    by_client = np.split(owner.argsort(kind="stable"), np.bincount(owner).cumsum()[:-1])
    for i, samples in enumerate(by_client):
        if test is None:
            train, scored = hold_out(samples, 1 / 4, i, "test")
        else:
            train, scored = samples[test[samples] == 0], samples[test[samples] == 1]
        if held[train].any():
            train, scored = train[~held[train]], train[held[train]]
        elif args.validate:
            train, scored = hold_out(train, 1 / 5, i, "validate")
        if not len(train) or not len(scored):
            kind = "--validate" if args.validate else "test"
            sizes = f"{len(train)} training and {len(scored)} {kind} samples"
            fail(f"client {names[i]} of {args.dataset} has {sizes}, and needs at least one of each")
        parts[names[i]] = train, scored
    return parts


def fixed_quarter(data: Data) -> np.ndarray:
    """A quarter of each named client, evenly over its classes. No flag has a say in it."""
    site = np.zeros_like(data.y) if data.client is None else index_labels(data.client)[0]
    order = np.lexsort((generator(0, 0, 0, "quarter").random(len(site)), data.y, site))
    test = np.zeros(len(site), bool)
    for own in np.split(order, np.bincount(site).cumsum()[:-1]):
        size = max(1, round(len(own) / 4))
        test[own[(2 * np.arange(size) + 1) * len(own) // (2 * size)]] = True
    return test


def owners(y: np.ndarray, aside: list[np.ndarray], args: argparse.Namespace) -> np.ndarray:
    """Each sample's client. Those set `aside` follow the shares that the others were dealt in."""
    rng, train = generator(args.seed, 0, 0, "split"), ~sum(aside, np.zeros(len(y), bool))
    if args.clients > min([train.sum() // 2, *(test.sum() for test in aside[:1])]):
        fail(f"--clients {args.clients} is too many for {len(y)} samples: each client needs two")
    owner, labels = np.zeros(len(y), int), np.unique(y[train], return_inverse=True)[1]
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
        owner[side] = follow(y[side], counts, rng)
    return owner


def follow(y: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Deal each class in proportion to counts [classes, clients], and leave no client empty."""
    amounts = shared_out(np.bincount(y, minlength=len(counts)), counts + 1e-9)
    for client in np.flatnonzero(amounts.sum(0) == 0):
        spare = amounts * (amounts.sum(0) > 1)
        if spare.any():  # it takes one sample, of its commonest class that another can spare
            k = np.where(spare.any(1), counts[:, client], -1).argmax()
            amounts[k, [spare[k].argmax(), client]] += -1, 1
    return deal(y, amounts, rng)


def shared_out(totals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[classes, clients]: whole numbers that follow the weights and sum to each class's total."""
    shares = weights / weights.sum(1, keepdims=True)
    return np.diff(np.rint(shares.cumsum(1) * totals[:, None]).astype(int), prepend=0)


def dirichlet(y: np.ndarray, clients: int, beta: float, rng: np.random.Generator) -> np.ndarray:
    """Each class is shared out by one draw from Dirichlet(beta)."""
    totals = np.bincount(y)[:, None]
    shares = rng.dirichlet(np.full(clients, beta), len(totals))  # [classes, clients]
    cuts = np.rint(shares.cumsum(1) * totals).astype(int)
    owner = deal(y, np.diff(cuts, prepend=0), rng)

    # Small clients are topped up from the largest. Unlike drawing again, that always ends.
    least = max(2, min(40, len(y) // (4 * clients)))
    sizes = np.bincount(owner, minlength=clients)
    held = np.split(np.lexsort((rng.random(len(y)), owner)), sizes.cumsum()[:-1])  # shuffled
    needy = np.flatnonzero(sizes < least)
    for client in np.repeat(needy, least - sizes[needy]):  # once for each sample that it lacks
        largest = sizes.argmax()
        sizes[largest] -= 1
        owner[held[largest][sizes[largest]]] = client
    if len(needy):
        some = f"{len(needy)} of {clients} clients"
        console.note(f"{some} were topped up to {least} samples from the largest ones")
    return owner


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
    return deal(y, amounts + rest, rng)


def deal(y: np.ndarray, amounts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give client i amounts[k, i] random samples of class k, and return each sample's owner."""
    rank = np.lexsort((rng.random(len(y)), y)).argsort()  # by class, and at random within a class
    return np.concatenate([np.repeat(np.arange(len(row)), row) for row in amounts])[rank]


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


MODELS: dict[str, Callable[[Sequence[int], int], nn.Module]] = {
    "cnn": cnn,
    "small": small,
    "resnet18-gn": resnet18_gn,
}
