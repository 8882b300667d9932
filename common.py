"""All that the scripts share, in the order of the flow. It knows no algorithm.

    messages    errors in one line, and notes
    the door    the one place that reaches the optional fedmto_support/
    settings    the flags of every script
    data        loading, identical pictures, scaling and augmenting
    splits      the test set, and each client's share of the rest
    backbones   the networks that --model names
    the vector  a backbone as functions of one flat vector of parameters
    clients     a client's batches and its optimiser
    rounds      Run: select clients, map an update over them, evaluate
    scores      a row of metrics, and what is printed

This file and any one script run alone, on the data sets that torchvision downloads.
"""

import argparse
import copy
import hashlib
import io
import json
import math
import os
import re
import shlex
import shutil
import signal
import sys
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager, redirect_stderr
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy import torchvision  # it takes seconds; `lazy` needs Python 3.15

Flags = str | list[str] | None  # what a script's main takes; None is the command line
PerClient = dict[int, Tensor]  # what stays on the clients, by client.id, once they have trained
Row = dict[str, Any]  # the scores of one round
Backbone = Callable[[Sequence[int], int], nn.Module]  # from the input's shape and the classes

# ----------------------------------------------------------------------------------------- messages


class Refusal(SystemExit, Exception):
    """Uncaught, it ends with one line and no traceback. A sweep can catch it as an Exception."""


def fail(message: str) -> NoReturn:
    raise Refusal("error: " + " ".join(message.split())) from None


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Make a Refusal of the optional layer's errors, and of memory that runs out."""
    signs = "out of memory|can't allocate memory|not enough memory|bad_alloc|_ALLOC_FAILED"
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error
        in_torch = isinstance(cause, RuntimeError) and re.search(signs, str(cause))
        if in_torch or isinstance(cause, MemoryError):
            flags = "--image-size, --clients, --fraction, --workers or --batch-size"
            fail(f"memory ran out: lower {flags}")
        if isinstance(error, SystemExit):
            raise Refusal(error.code) from None
        raise


def say(text: str, end: str = "\n") -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(text, end=end, flush=True)
    except BrokenPipeError:  # the reader has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for Python's last flush
        sys.exit(141)  # as if by SIGPIPE


def note(text: str) -> None:
    say(f"note: {text}")


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def few(names: Sequence[str]) -> str:
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return ", ".join(names[:5]) + more


# ----------------------------------------------------------------------------------------- the door
# fedmto_support/ adds your own data, pretrained networks, the embedded sample and run folders.
# Nothing outside this section uses it, and it decides no number on the downloaded data sets.

layer: Any = import_module("fedmto_support") if find_spec("fedmto_support") else None
CORES: int = layer.CORES if layer else os.process_cpu_count() or 1
LAYER_FLAGS = "--layout --columns --labels --pixel-range --pretrained --finetune --finetune-clip"
LAYER_FLAGS += " --out --name --save-models --mix-code"


def needs_layer(what: str, advice: str = "") -> NoReturn:
    fail(f"{what} needs the folder fedmto_support/ beside common.py{advice}")


class MissingFlag(argparse.Action):
    def __call__(self, *_: Any, **__: Any) -> None:
        needs_layer(self.option_strings[0])


def add_layer_flags(parser: Parser) -> None:
    if layer:
        return layer.add_flags(parser)
    for flag in LAYER_FLAGS.split():
        parser.add_argument(flag, action=MissingFlag, nargs="*", help=argparse.SUPPRESS)


@one_line_errors()
def stored_settings(out: str | None) -> dict[str, Any]:
    """The settings that the folder `out` keeps, unless a flag says otherwise."""
    return layer.stored_settings(out) if out else {}


def read_dataset(args: Settings) -> Data:
    """A download, the sample or a user's files; with --pretrained, also that network's part."""

    def downloaded() -> dict[str, Any]:
        return download(args.dataset, args.data_dir)._asdict()

    is_download = args.dataset in DOWNLOADS
    if layer:
        settings = {key: vars(args)[key] for key in layer.LOADING}
        return Data(
            **layer.load_data(args.dataset, downloaded if is_download else None, **settings)
        )
    if not is_download:
        needs_layer(f"--dataset {args.dataset}", f": without it, pass {' or '.join(DOWNLOADS)}")
    return Data(**downloaded())


def folder_for(script: str, args: Settings, data: Data, parts: Parts) -> Any:
    """Where the run is kept. Nothing is written before it is opened."""
    if not layer:
        return NoFolder()
    test, validation = named_sets(data, args)
    arrays = data._asdict() | {"used_test": test, "used_validation": validation}
    facts = describe(data, parts, args)
    return layer.folder_for(script, __file__, vars(args), args.command_line, facts, arrays, parts)


class NoFolder:
    """Without the layer, a run only prints its scores."""

    path = None
    name = None
    how_to_continue = "interrupted"

    @contextmanager
    def opened(self) -> Iterator[dict[str, Any]]:
        yield {}

    def record(self, *_: Any) -> None:
        pass

    amend = mark_diverged = record


@one_line_errors()
def read_metrics(folder: Path | str) -> list[Row]:
    """The scores in a run folder."""
    return layer.read_metrics(folder) if layer else needs_layer("read_metrics")


# ----------------------------------------------------------------------------------------- settings


def flag_type[T](
    kind: Callable[[str], T], wanted: str, allowed: Callable[[T], bool]
) -> Callable[[str], T]:
    def number(text: str) -> T:
        if not allowed(kind(text)):  # NaN fails every comparison
            raise argparse.ArgumentTypeError(f"must be {wanted}, not {text}")
        return kind(text)

    number.__name__ = kind.__name__  # argparse says "invalid int value"
    return number


count = flag_type(int, "at least 1", lambda value: value >= 1)
whole = flag_type(int, "from 0 to 2^32 - 1", lambda value: 0 <= value < 2**32)
image_side = flag_type(int, "from 1 to 4096", lambda value: 1 <= value <= 4096)
positive = flag_type(float, "above 0 and at most 1e12", lambda value: 0 < value <= 1e12)
nonnegative = flag_type(float, "from 0 to 1e12", lambda value: 0 <= value <= 1e12)
share = flag_type(float, "from 0 to 1", lambda value: 0 <= value <= 1)
below_one = flag_type(float, "from 0 to below 1", lambda value: 0 <= value < 1)
factor = flag_type(float, "above 0 and at most 1", lambda value: 0 < value <= 1)

FOLDS = [0, 1, 2, 3]
SPLITS = {  # the settings that each reads
    "dirichlet": {"clients", "beta"},
    "quantity": {"clients", "beta"},
    "pathological": {"clients", "classes_per_client"},
    "iid": {"clients"},
    "given": set(),
}


def add_data_flags(parser: Parser) -> None:
    add = parser.add_argument_group("data").add_argument
    sources = f"sample, {', '.join(DOWNLOADS)}, a folder, a table or an .npz"
    add("--dataset", default="sample", help=sources)
    add("--data-dir", default="data", help="where downloads and cached features are kept")
    add("--image-size", type=image_side, help="side to resize to (default: 32 for picture files)")

    add = parser.add_argument_group("split").add_argument
    add("--split", choices=SPLITS, help="(default: given if the data names clients, or dirichlet)")
    add("--clients", type=count, default=20, help="number of clients, unless the data names them")
    add("--beta", type=positive, default=0.1, help="Dirichlet concentration: smaller is more skew")
    add("--classes-per-client", type=count, default=2, help="for the pathological split")
    add("--noise", type=nonnegative, default=0.0, help="the last client's pixel noise, on 0-1")
    add("--seed", type=whole, default=0, help="decides everything random but the test set")
    add("--validate", action="store_true", help="score validation samples, and no test sample")
    add("--pool", action="store_true", help="split all samples, then draw each client's test set")
    add(
        "--fold",
        type=lambda text: int(text) if text.isdecimal() else text,
        choices=[*FOLDS, "random", "none"],
        help="the quarter of your data to test on; none trains on all of it (default: 0)",
    )


def make_parser(description: str | None, sgd: bool = False) -> Parser:
    """The flags of every script. With `sgd`, also those that act through client.sgd."""
    parser = Parser(description)
    add_data_flags(parser)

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
        add("--momentum", type=below_one, help="of SGD; it starts afresh each round")
        add("--weight-decay", type=nonnegative, help="of SGD")
        add("--lr-decay", type=factor, help="multiplies the step size after each round")

    add = parser.add_argument_group("the machine").add_argument
    device = "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", default=device, help="cpu, cuda, cuda:N or mps; cuda if there is one")
    add("--workers", type=count, help="clients at once (default: the cores; 8 or 1 on a GPU)")
    add("--dry-run", action="store_true", help="print the settings as JSON, and stop")

    add_layer_flags(parser)
    return parser


class Settings(argparse.Namespace):
    """Parsed flags. The words that they came from lie in a slot, so that vars() omits them."""

    __slots__ = ("command_line",)
    command_line: list[str]

    def __init__(self, command_line: Sequence[str] = (), /, **values: Any) -> None:
        super().__init__(**values)
        self.command_line = list(command_line)


def updated(args: Settings, **changes: Any) -> Settings:
    """A copy, since settings never change once a run has them."""
    return Settings(args.command_line, **vars(args) | changes)


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def was_given(args: argparse.Namespace, key: str) -> bool:
    return any(word.partition("=")[0] == flag_name(key) for word in args.command_line)


def note_unused(args: argparse.Namespace, reason: str, *keys: str) -> None:
    """Say which of these settings were given, though they have no effect."""
    given = [flag_name(key) for key in keys if was_given(args, key)]
    if given:
        verb = "is" if len(given) == 1 else "are"
        note(f"{' and '.join(given)} {verb} ignored {reason}")


def split_flags(flags: str | Iterable[Any]) -> list[str]:
    """In a string, quotes group words, and a backslash is a Windows path's."""
    if isinstance(flags, str):
        return [word.replace("\0", "\\") for word in shlex.split(flags.replace("\\", "\0"))]
    return [str(word) for word in flags]


class Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        return action.help if action.default is None else super()._get_help_string(action)


class Parser(argparse.ArgumentParser):
    """It gives Settings, takes one string of flags too, and ends a mistake with one line."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=Help, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        fail(message)

    def add_argument(self, *names: Any, **details: Any) -> argparse.Action:
        try:
            return super().add_argument(*names, **details)
        except argparse.ArgumentError:
            fail(f"{names[0]} is a flag of every script: give this script's own another name")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        given = split_flags(sys.argv[1:] if args is None else args)
        words: list[str] = []
        for word in given:
            if words and re.match(r"-\d+=", word):  # a value that argparse would take for a flag
                words[-1] += f"={word}"
            else:
                words.append(word)
        parsed, unknown = super().parse_known_args(words, namespace or Settings(given))

        stored = stored_settings(vars(parsed).get("out"))
        kept = {key: stored[key] for key in vars(parsed) if key in stored}
        if not kept:
            return parsed, unknown
        settings, unknown = super().parse_known_args(words, Settings(given, **kept))
        changed = [key for key in kept if vars(settings)[key] != vars(parsed)[key]]
        if changed:
            values = ", ".join(
                f"{flag_name(key)} {kept[key]}".removesuffix(" True") for key in changed
            )
            note(f"{parsed.out} keeps the settings that it stored: {values}")
        return settings, unknown


def checked(args: argparse.Namespace) -> Settings:
    """The settings, unless two flags contradict each other."""
    if not isinstance(args, Settings):
        fail('settings must come from common.make_parser("").parse_args([...])')
    if args.device.startswith("mps") and args.workers not in (None, 1):
        fail("--device mps aborts with two threads: pass --workers 1")
    if args.join_round and not args.new_clients:
        fail("--join-round needs --new-clients")
    if args.join_round and args.join_round > args.rounds:
        note(f"--join-round {args.join_round} lies past --rounds {args.rounds}, so nobody joins")
    if args.validate and args.keep_best:
        fail("--keep-best picks a round by the samples that --validate scores: pass only one")
    if args.fold == "none" and (args.validate or args.keep_best or args.pool):
        fail("--fold none trains on every sample, so it takes no --validate, --keep-best or --pool")
    if args.finetune and (not args.pretrained or was_given(args, "model")):
        fail("--finetune needs --pretrained, whose network takes the place of --model")
    if not args.finetune:
        note_unused(args, "without --finetune", "finetune_clip")
    if args.pretrained and not args.finetune:
        refuse_pixel_flags(args)
    return args


def refuse_pixel_flags(args: Settings) -> None:
    asked = [flag_name(key) for key in ("augment", "noise") if vars(args)[key]]
    if was_given(args, "model") and args.model in PIXEL_MODELS:
        asked.append(f"--model {args.model}")
    if asked:
        fail(f"{asked[0]} needs pixels, and this run trains on features")


def settled(args: Settings, data: Data) -> Settings:
    """The settings with all that the data decides."""
    split = split_of(data, args.split)
    unread = {"clients", "beta", "classes_per_client"} - SPLITS[split]
    note_unused(args, f"with the {split} split", *sorted(unread))
    changes: dict[str, Any] = {"split": split}

    if split == "given":
        if data.client is None:
            fail(f"--split given needs data that names its clients, and {args.dataset} does not")
        changes["clients"] = len(np.unique(data.client))
        uses_validation = data.validation is not None and (args.validate or args.keep_best)
        if data.test is not None and not uses_validation:
            note_unused(args, "for clients that have their own test samples", "pool")
            changes["pool"] = None  # it makes no difference
    elif data.client is not None:
        note(f"the data's own clients are ignored: --split is {split}")

    if args.fold != "none" and (args.pool or data.test is not None):
        reason = "with --pool" if args.pool else "for data that has its own test set"
        note_unused(args, reason, "fold")
        changes["fold"] = "random"  # as whatever is still drawn will be
    elif args.fold is None:
        changes["fold"] = "random" if args.dataset == "sample" else 0  # the sample has no order

    if data.backbone:
        changes["model"] = "pretrained"
        changes["image_size"] = data.side
    elif inputs_of(data).ndim == 2:
        refuse_pixel_flags(args)
        if args.model in PIXEL_MODELS:
            changes["model"] = "features"
    args = updated(args, **changes)
    return updated(args, workers=args.workers or default_workers(args, data))


def default_workers(args: Settings, data: Data) -> int:
    if args.device.startswith("cpu"):
        return CORES
    return 8 if is_light_for_cuda(args, data) else 1


def is_light_for_cuda(args: Settings, data: Data) -> bool:
    """Whether a step of one of our own networks would leave most of a GPU idle."""
    if not args.device.startswith("cuda") or args.batch_size > 256:
        return False
    side = args.image_size or max(data.x.shape[1:3])
    return args.model == "features" or (args.model in ("cnn", "small") and side <= 64)


def generator(seed: int, round: int, client: int, stream: str) -> np.random.Generator:
    """All randomness. No draw depends on an earlier one, so threads and resuming change nothing."""
    return np.random.default_rng([seed, round, client, zlib.crc32(stream.encode())])


# --------------------------------------------------------------------------------------------- data

DOWNLOADS = {  # torchvision's name for each
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
LIMIT_GIB = 16
PADDING = 4  # the black border from which --augment crops
Mask = np.ndarray | None  # [N], true or false


class Data(NamedTuple):
    x: np.ndarray  # [N, H, W, C] on a 0-255 scale, or [N, D] features
    y: np.ndarray  # [N], an index into classes
    classes: list[str]
    test: Mask = None  # the data's own test samples
    # These come with a user's data:
    validation: Mask = None  # its own validation samples
    client: np.ndarray | None = None  # [N], its own clients
    ids: Mapping[str, np.ndarray] = {}  # [N] for each kind of group, such as patient; "" is unknown
    origin: np.ndarray | None = None  # [N], each sample's file, or its row in the arrays
    features: np.ndarray | None = None  # [N, D] from a frozen network, to train on in place of x
    backbone: Backbone | None = None  # a pretrained network to train
    side: int | None = None  # of the pictures that it takes
    about: Mapping[str, Any] = {}  # for the run folder
    # load_data adds these:
    group: np.ndarray | None = None  # [N], the first sample of each one's group, if any has two
    grouping: str = ""  # that in words
    digest: bytes = b""  # of x


def load_data(args: Settings) -> Data:
    data = read_dataset(args)
    side = data.side or args.image_size
    if side and inputs_of(data).ndim == 4:
        gib = 4 * len(data.x) * data.x.shape[3] * side**2 / 2**30
        if gib > LIMIT_GIB:
            fail(f"--image-size {side} takes {gib:,.1f} GiB, over the limit of {LIMIT_GIB} GiB")
    if data.origin is None:
        data = data._replace(origin=np.arange(len(data.y)))
    data = with_groups(data._replace(x=np.ascontiguousarray(data.x)), args)
    return data._replace(digest=hashlib.sha256(data.x.data).digest())


def download(name: str, root: str) -> Data:
    source = getattr(torchvision.datasets, DOWNLOADS[name])
    log = sys.stderr if sys.stderr.isatty() else io.StringIO()  # no progress bar in a log
    try:
        with redirect_stderr(log):
            train = source(root, train=True, download=True)
            test = source(root, train=False, download=True)
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2]  # the lines before it list the mirrors
        advice = download_advice(name, source, Path(root))
        fail(f"--dataset {name} failed to download or load: {cause[:160]}. {advice}")
    x = np.concatenate([np.asarray(train.data), np.asarray(test.data)])
    y = np.concatenate([np.asarray(train.targets), np.asarray(test.targets)])
    x = x.reshape(*x.shape[:3], -1)  # grey pictures get a channel
    return Data(x, y, list(train.classes), test=np.arange(len(y)) >= len(train))


def download_advice(name: str, source: Any, root: Path) -> str:
    if "cifar" in name:
        return f"Put {source.filename} in {root}"
    place = root / DOWNLOADS[name] / "raw"
    files = [file for file, _ in source.resources]
    if all((place / file).with_suffix("").exists() for file in files):  # never checked again
        return f"Delete the files in {place} that end in -ubyte, and they are made again"
    return f"Put {', '.join(files)} in {place}"


def inputs_of(data: Data) -> np.ndarray:
    return data.x if data.features is None else data.features


def split_of(data: Data, split: str | None) -> str:
    return split or ("dirichlet" if data.client is None else "given")


def named_sets(data: Data, args: Settings) -> tuple[Mask, Mask]:
    """The data's own test and validation samples, where this run uses them."""
    if args.fold == "none":
        return None, None
    if args.pool:
        keeps_test = split_of(data, args.split) == "given"
        return (data.test if keeps_test else None), None
    return data.test, (data.validation if args.validate or args.keep_best else None)


def first_equal(keys: Iterable[object]) -> np.ndarray:
    """For each key, the index of the first that equals it. "" equals nothing."""
    first: dict[object, int] = {}
    return np.array([i if key == "" else first.setdefault(key, i) for i, key in enumerate(keys)])


def connected(links: list[np.ndarray]) -> np.ndarray:
    """For each sample, the first that any chain of these links leads to."""
    group = np.arange(len(links[0]))
    while True:
        before = group
        for link in links:
            least = group.copy()
            np.minimum.at(least, link, group)
            group = least[link]
        group = group[group]
        if np.array_equal(group, before):
            return group


def select_samples(data: Data, rows: np.ndarray) -> Data:
    fields = data._asdict().items()
    arrays = {key: value[rows] for key, value in fields if isinstance(value, np.ndarray)}
    return data._replace(**arrays, ids={kind: ids[rows] for kind, ids in data.ids.items()})


def with_groups(data: Data, args: Settings) -> Data:
    """A group is never parted: one patient's samples, say, or identical pictures."""
    copies = first_equal(hashlib.sha256(sample).digest() for sample in data.x)
    test, _ = named_sets(data, args)
    if test is not None and data.origin is not None:
        seen = test & np.isin(copies, copies[~test])
        if seen.any():
            twins = data.origin[copies == copies[seen][0]]
            example = f"such as {twins[0]} and {twins[-1]}"
            if np.array_equal(seen, test):
                fail(f"every test picture of {args.dataset} copies a training one, {example}")
            note(f"test pictures that copy training ones are left out: {seen.sum():,}, {example}")
            data = select_samples(data, ~seen)
            copies = first_equal(copies[~seen].tolist())
    relabelled = (data.y != data.y[copies]).sum()
    if relabelled:
        note(f"{relabelled:,} pictures have another label than an identical one")

    test, validation = named_sets(data, args)
    links = {kind: first_equal(ids.tolist()) for kind, ids in data.ids.items()}
    for name, mask in ("test", test), ("validation", validation):
        for kind, link in links.items():
            if mask is not None and (mask != mask[link]).any():
                parted = data.ids[kind][mask != mask[link]][0]
                fail(
                    f"the {kind} {parted} of {args.dataset} has {name} samples and others: "
                    "move them into one set, or give different ids to different groups"
                )
    links["identical pictures"] = copies
    group = connected(list(links.values()))

    if validation is not None:
        seen = validation & np.isin(group, group[~validation])
        if seen.any():
            note(f"{seen.sum():,} validation pictures join the training data, which has copies")
            unseen = validation & ~seen
            data = data._replace(validation=unseen if unseen.any() else None)
    alone = np.arange(len(group))
    kinds = [kind for kind, link in links.items() if (link != alone).any()]
    if not kinds:
        return data
    grouping = f"{len(np.unique(group)):,}, by {' and '.join(kinds)}"
    return data._replace(group=group, grouping=grouping)


def to_input(images: np.ndarray, side: int | None = None) -> Tensor:
    """[N, H, W, C] on a 0-255 scale -> [N, C, H, W] in [-1, 1], still channels-last in memory.

    Features [N, D] become [N, D, 1, 1], so that a script need not tell them from images.
    """
    if images.ndim == 2:
        return torch.tensor(images, dtype=torch.float32)[:, :, None, None]
    resize = side and images.shape[1:3] != (side, side)
    if resize and len(images) > 1 and images.size > 2**26:  # or full-size floats would fill memory
        return torch.cat([to_input(half, side) for half in np.array_split(images, 2)])
    x = torch.tensor(np.ascontiguousarray(images), dtype=torch.float32)
    x = x.div_(127.5).sub_(1).permute(0, 3, 1, 2)
    return F.interpolate(x, side, mode="bilinear", antialias=True) if resize else x


def draw_crops(x: Tensor, rng: np.random.Generator) -> Tensor:
    """--augment. [N, H + W]: the rows and then the columns to take from each padded image.

    They are drawn for a whole epoch, so that no step waits for a copy to the device.
    """
    n, _, height, width = x.shape
    top, left = rng.integers(2 * PADDING + 1, size=(2, n, 1))
    flip = rng.random((n, 1)) < 0.5
    rows = top + np.arange(height)
    columns = left + np.where(flip, np.arange(width)[::-1], np.arange(width))
    return torch.from_numpy(np.hstack([rows, columns])).to(x.device)


def crop(x: Tensor, crops: Tensor) -> Tensor:
    rows, columns = crops.split(x.shape[2:], dim=1)
    padded = F.pad(x, [PADDING] * 4, value=-1).permute(0, 2, 3, 1)  # [N, H + 8, W + 8, C]
    images = torch.arange(len(x), device=x.device)
    cropped = padded[images[:, None, None], rows[:, :, None], columns[:, None, :]]
    return cropped.permute(0, 3, 1, 2)


# ------------------------------------------------------------------------------------------- splits


class Part(NamedTuple):
    """One client's samples. With --validate, its validation samples stand in for the test set."""

    train: np.ndarray
    test: np.ndarray
    validation: np.ndarray


Parts = dict[str, Part]  # by the client's name


def partition(data: Data, args: Settings) -> Parts:
    """Set the test samples aside, and then share the rest out among the clients.

    Every draw is over groups, by default of one sample. A group's first sample stands for it.
    """
    nothing = np.zeros(len(data.y), bool)
    group = np.arange(len(data.y)) if data.group is None else data.group
    first, group = np.unique(group, return_inverse=True)
    site, names = index_labels(np.zeros_like(data.y) if data.client is None else data.client)
    needs_validation = args.validate or args.keep_best

    test, validation = named_sets(data, args)
    if args.fold in FOLDS:
        test = blocks(data.y, site, group, len(FOLDS)) == args.fold
        if needs_validation:
            validation = nothing.copy()
            validation[~test] = blocks(data.y[~test], site[~test], group[~test], 5) == 0
    elif test is None and args.fold != "none" and not args.pool:
        test = random_quarter(data.y[first], site[first])[group]

    owner = site
    if args.split != "given":
        held_out = [mask[first] for mask in (test, validation) if mask is not None]
        owner = assign_clients(data.y[first], held_out, args)[group]
        names = [str(i) for i in range(args.clients)]

    def draw_from_each_client(among: np.ndarray, part: float, stream: str) -> np.ndarray:
        drawn = np.zeros(len(first), bool)
        free = np.flatnonzero(among[first])
        for client, members in enumerate(indices_by_value(owner[first[free]])):
            places = generator(args.seed, 0, client, stream).permutation(len(members))
            drawn[free[members]] = places < max(1, round(part * len(members)))
        return drawn[group]

    if test is None:
        test = draw_from_each_client(~nothing, 1 / 4, "test") if args.pool else nothing
    if validation is None:
        validation = nothing
    if needs_validation:
        has_none = ~np.isin(owner, owner[validation])
        validation = validation | draw_from_each_client(~test & has_none, 1 / 5, "validate")
    train = ~test & ~validation
    if args.validate:
        test = validation
        validation = nothing

    parts = {}
    for name, rows in zip(names, indices_by_value(owner), strict=True):
        parts[name] = Part(rows[train[rows]], rows[test[rows]], rows[validation[rows]])
    check_parts(parts, args)
    # A site that has only test samples can never train, so it goes last, with the new clients.
    return dict(sorted(parts.items(), key=lambda item: len(item[1].train) == 0))


def check_parts(parts: Parts, args: Settings) -> None:
    """A site may lack a test set or a training set. A simulated client may not."""
    training = [name for name, part in parts.items() if len(part.train)]
    for name, part in parts.items():
        complete = len(part.train) and (len(part.test) or args.fold == "none")
        if args.split != "given" and not complete:
            sizes = f"{len(part.train)} samples to train on and {len(part.test)} to score"
            fail(f"client {name} of {args.dataset} has {sizes}: pass fewer --clients")
    if not training:
        fail(f"{args.dataset} has too few samples or groups to leave any for training")
    if args.new_clients >= len(training):
        fail(f"--new-clients {args.new_clients} leaves none of {len(training)} clients to train")
    regular = [parts[name] for name in training[: len(training) - args.new_clients]]
    if args.keep_best and not any(len(part.validation) for part in regular):
        fail("--keep-best needs validation samples at a client that trains")
    if args.fold != "none" and not any(len(part.test) for part in parts.values()):
        fail(f"{args.dataset} has too few samples or groups to fill --fold {args.fold}")


def index_labels(labels: Any) -> tuple[np.ndarray, list[str]]:
    names, indices = np.unique(labels, return_inverse=True)
    return indices, [str(name) for name in names]


def indices_by_value(values: np.ndarray) -> list[np.ndarray]:
    """The indices of the 0s, of the 1s, and so on."""
    return np.split(values.argsort(kind="stable"), np.bincount(values).cumsum()[:-1])


def blocks(y: np.ndarray, site: np.ndarray, group: np.ndarray, parts: int) -> np.ndarray:
    """Each sample's block. The groups of each site and class are cut, in order, into `parts`.

    People order their files by patient, slide or time, so neighbours are related and a random
    pick would leak. A group of several classes counts for its rarest, so that every block has it.
    """
    _, first, group = np.unique(group, return_index=True, return_inverse=True)
    classes = y.max() + 1
    groups_with = np.bincount(np.unique(group * classes + y) % classes)  # each class
    by_rarity = np.lexsort((y, groups_with[y], group))
    label = y[by_rarity[np.searchsorted(group[by_rarity], np.arange(len(first)))]]
    site = site[first]

    block = np.zeros(len(first), int)
    of_class = np.zeros((classes, parts), int)  # the groups in each block so far
    of_site = np.zeros((site.max() + 1, parts), int)
    strata = indices_by_value(index_labels(label * len(of_site) + site)[0])
    for members in sorted(strata, key=lambda members: len(members) < parts):
        k = label[members[0]]
        s = site[members[0]]
        for place, member in enumerate(members):
            if len(members) >= parts:
                block[member] = (2 * place + 1) * parts // (2 * len(members))
            else:  # too few for every block: first where the class is lacking, and then the site
                block[member] = np.lexsort((of_class[k], of_site[s], of_class[k] > 0))[0]
            of_class[k, block[member]] += 1
            of_site[s, block[member]] += 1
    return block[group]


def random_quarter(y: np.ndarray, site: np.ndarray) -> np.ndarray:
    """A quarter of each site, evenly over its classes. No flag has a say in it."""
    order = np.lexsort((generator(0, 0, 0, "quarter").random(len(y)), y))
    test = np.zeros(len(y), bool)
    for members in filter(len, indices_by_value(site[order])):
        size = max(1, round(len(members) / 4))
        evenly_spaced = (2 * np.arange(size) + 1) * len(members) // (2 * size)
        test[order[members[evenly_spaced]]] = True
    return test


def assign_clients(y: np.ndarray, held_out: list[np.ndarray], args: Settings) -> np.ndarray:
    """Each sample's client. The sets `held_out`, test first, follow the training shares."""
    rng = generator(args.seed, 0, 0, "split")
    train = np.ones(len(y), bool)
    for mask in held_out:
        train &= ~mask
    most = train.sum() // 2
    if held_out:
        most = min(most, held_out[0].sum())
    if args.clients > most:
        fail(f"--clients {args.clients} is too many: {len(y):,} samples or groups allow {most:,}")

    owner = np.zeros(len(y), int)
    labels, _ = index_labels(y[train])
    if args.split == "iid":
        owner[train] = rng.permutation(len(labels)) % args.clients
    elif args.split == "pathological":
        owner[train] = pathological(labels, args.clients, args.classes_per_client, rng)
    elif args.split == "dirichlet":
        owner[train] = dirichlet(labels, args.clients, args.beta, rng)
    else:  # quantity skew is the same draw, blind to labels
        owner[train] = dirichlet(np.zeros_like(labels), args.clients, args.beta, rng)

    counts = np.zeros((y.max() + 1, args.clients))
    np.add.at(counts, (y[train], owner[train]), 1)
    for mask in held_out:
        owner[mask] = in_proportion(y[mask], counts, rng)
    return owner


def dirichlet(y: np.ndarray, clients: int, beta: float, rng: np.random.Generator) -> np.ndarray:
    """Each class is shared out by one draw from Dirichlet(beta), and tiny clients are topped up."""
    totals = np.bincount(y)
    shares = rng.dirichlet(np.full(clients, beta), len(totals))  # [classes, clients]
    owner = hand_out(y, whole_amounts(totals, shares), rng)
    least = max(2, min(40, len(y) // (4 * clients)))
    return top_up(owner, clients, least, rng)


def pathological(y: np.ndarray, clients: int, each: int, rng: np.random.Generator) -> np.ndarray:
    """Each client holds exactly `each` classes, in unequal amounts, and every class is held."""
    totals = np.bincount(y)
    impossible = f"--classes-per-client {each} is impossible with --clients {clients}"
    fewest = math.ceil(len(totals) / clients)
    if not fewest <= each <= len(totals):
        fail(f"{impossible}: to use all {len(totals)} classes, pass from {fewest} to {len(totals)}")

    least = 2 if each == 1 else 1  # a client needs a sample to train on and one to test on
    amounts = np.zeros((len(totals), clients), np.int64)
    taken = np.zeros_like(totals)
    for client in range(clients):  # takes the classes held least so far, of those with samples left
        picks = np.lexsort((rng.random(len(totals)), taken, taken + least > totals))[:each]
        amounts[picks, client] = least
        taken[picks] += least
    if (taken > totals).any() or not taken.all():
        fail(f"{impossible}: a class has too few samples, {totals.min()} in the smallest")

    weights = np.where(amounts > 0, rng.uniform(0.2, 1, amounts.shape), 0)
    rest = rng.multinomial(totals - taken, weights / weights.sum(1, keepdims=True))
    return hand_out(y, amounts + rest, rng)


def whole_amounts(totals: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """[classes, clients]: whole numbers that follow the shares and sum to each class's total."""
    ends = np.rint(shares.cumsum(1) * totals[:, None]).astype(int)
    return np.diff(ends, prepend=0)


def hand_out(y: np.ndarray, amounts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give client i amounts[k, i] random samples of class k, and return each sample's client."""
    rank = np.lexsort((rng.random(len(y)), y)).argsort()  # by class, and at random within a class
    clients = np.concatenate([np.repeat(np.arange(len(row)), row) for row in amounts])
    return clients[rank]


def top_up(owner: np.ndarray, clients: int, least: int, rng: np.random.Generator) -> np.ndarray:
    """Small clients take samples from the largest. Unlike drawing again, that always ends."""
    sizes = np.bincount(owner, minlength=clients)
    shuffled = np.lexsort((rng.random(len(owner)), owner))
    samples_of = np.split(shuffled, sizes.cumsum()[:-1])
    small = np.flatnonzero(sizes < least)
    for client in np.repeat(small, least - sizes[small]):  # once for each sample that it lacks
        largest = sizes.argmax()
        sizes[largest] -= 1
        owner[samples_of[largest][sizes[largest]]] = client
    if len(small):
        how_many = f"{len(small)} of {clients} clients"
        note(f"{how_many} were topped up to {least} samples from the largest")
    return owner


def in_proportion(y: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Share each class out as counts [classes, clients] has it, and leave no client empty."""
    weights = counts + 1e-9  # a class that nobody trains on is shared evenly
    totals = np.bincount(y, minlength=len(counts))
    amounts = whole_amounts(totals, weights / weights.sum(1)[:, None])
    for client in np.flatnonzero(amounts.sum(0) == 0):
        spare = np.where(amounts.sum(0) > 1, amounts, 0)
        if spare.any():  # it takes one sample, of its commonest class that another can spare
            k = np.where(spare.any(1), counts[:, client], -1).argmax()
            amounts[k, spare[k].argmax()] -= 1
            amounts[k, client] += 1
    return hand_out(y, amounts, rng)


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
    for part in module.modules():
        if isinstance(part, nn.Conv2d | nn.Linear) and part.bias is not None:
            nn.init.kaiming_normal_(part.weight, nonlinearity="relu")
            nn.init.zeros_(part.bias)
    return module


def resnet18_gn(shape: Sequence[int], classes: int) -> nn.Module:
    """ResNet-18 with GroupNorm in two groups, since BatchNorm has state that no average covers."""
    body = torchvision.models.resnet18(norm_layer=lambda channels: nn.GroupNorm(2, channels))
    if max(shape[1:]) <= 64:  # the usual stem would leave a quarter of each side
        body.conv1 = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False)
        body.maxpool = nn.Identity()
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


PIXEL_MODELS = ["cnn", "small", "resnet18-gn"]
MODELS: dict[str, Backbone] = {
    "cnn": cnn,
    "small": small,
    "resnet18-gn": resnet18_gn,
    "features": features,
}


def check_backbone(module: Any, shape: Sequence[int]) -> None:
    """A model must be a function of its parameters and one sample, and of nothing else."""
    parts = dict(module.named_children()) | dict(module.named_parameters(recurse=False))
    if set(parts) != {"body", "head"}:
        fail(f"--model has the parts {', '.join(sorted(parts))}, and needs just body and head")
    trained = [parameter for parameter in module.head.parameters() if parameter.requires_grad]
    if type(module.head) is not nn.Linear or len(trained) != 2:
        fail("--model needs a head of one trained nn.Linear with a bias: move the rest to body")
    for part in module.modules():
        is_batch_norm = isinstance(part, nn.modules.batchnorm._BatchNorm)
        if is_batch_norm and (part.training or not part.track_running_stats):
            fail("--model has BatchNorm, which makes a score depend on the batch: use GroupNorm")

    random_state = torch.get_rng_state()
    buffers = copy.deepcopy(list(module.buffers()))
    try:
        with torch.no_grad(), one_line_errors():
            module.head(module.body(torch.ones(2, *shape)))
    except (RuntimeError, ValueError, AssertionError) as error:
        fail(f"--model does not take samples of shape {list(shape)}: {str(error)[:160]}")
    if not torch.equal(random_state, torch.get_rng_state()):
        fail("--model has dropout or another random layer, whose generator threads would share")
    if not all(map(torch.equal, buffers, module.buffers(), strict=True)):
        fail("--model has buffers that change as it runs, which no average would include")


# --------------------------------------------------------------------------------------- the vector


class Net:
    """A backbone as functions of a vector w: w[net.body] extracts, and w[net.head] classifies."""

    def __init__(self, module: Any, shape: Sequence[int], device: str, replayed: int = 0) -> None:
        """A batch size in `replayed` turns on use_matmul, and a CUDA graph for such batches."""
        check_backbone(module, shape)
        self._replayed = replayed
        self._template = copy.deepcopy(module).to(device, memory_format=torch.channels_last)
        self._parameters = trained_parameters(self._template)
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self._thread = threading.local()
        self.stop = Stop()

        self.classes, self.width = module.head.weight.shape
        self.size = sum(self._sizes)
        body_size = self.size - self.classes * (self.width + 1)  # the head is a matrix and a bias
        self.body = slice(0, body_size)
        self.head = slice(body_size, self.size)

    def initial(self) -> Tensor:
        return flatten(self._parameters).detach()

    def grad(
        self, w: Tensor, x: Tensor, y: Tensor, *, loss: Callable[..., Tensor] | None = None
    ) -> Tensor:
        """A fresh gradient at w of the mean cross-entropy, or of loss(logits, features, y)."""
        if loss or not self._replayed or len(x) != self._replayed:
            return self._autograd(w, x, y, loss)
        graphs = vars(self._thread).setdefault("graphs", {})
        kind = torch.cuda.current_stream(w.device), x.shape, y.shape
        if kind not in graphs:
            graphs[kind] = Graph(self._autograd, w, x, y)
        return graphs[kind](w, x, y)

    def _autograd(
        self, w: Tensor, x: Tensor, y: Tensor, loss: Callable[..., Tensor] | None = None
    ) -> Tensor:
        with self._borrowed(w) as (module, parameters):
            z = module.body(x)  # [batch, width]
            logits = module.head(z)
            value = loss(logits, z, y) if loss else F.cross_entropy(logits, y)
            return flatten(torch.autograd.grad(value, parameters, materialize_grads=True))

    @torch.no_grad()
    def features(self, w: Tensor, x: Tensor) -> Tensor:
        """[len(x), width]: the output of w's body."""
        if not len(x):
            return x.new_zeros(0, self.width)
        outputs = []
        for piece in pieces(x):
            with self._borrowed(w) as (module, _):
                outputs.append(module.body(piece))
        return torch.cat(outputs)

    def head_parts(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """A head, or anything shaped like one, as a matrix [classes, width] and a bias."""
        return h[: -self.classes].view(self.classes, -1), h[-self.classes :]

    def logits(self, h: Tensor, z: Tensor) -> Tensor:
        """[len(z), classes]: the head h on the features z."""
        return F.linear(z, *self.head_parts(h))

    def head_grad(self, h: Tensor, z: Tensor, y: Tensor) -> Tensor:
        """The gradient at the head h of the mean cross-entropy, in closed form."""
        error = (self.logits(h, z).softmax(1) - F.one_hot(y, self.classes)) / len(y)
        return torch.cat([(error.T @ z).flatten(), error.sum(0)])

    def module(self, w: Tensor) -> Any:
        """A new nn.Module, whose parameters are views of w."""
        tensors = [*self._template.parameters(), *self._template.buffers()]
        stand_ins = {id(tensor): tensor for tensor in tensors}  # so that no tensor is copied
        stand_ins |= {id(parameter): nn.Parameter(parameter.data) for parameter in self._parameters}
        module = copy.deepcopy(self._template, stand_ins)
        self._point(trained_parameters(module), w)
        if AMD_AVX512 and w.is_cpu:
            module.apply(use_onednn)
        if ONLY_AVX2 and w.is_cpu:
            module.apply(use_fourier)
        if self._replayed:
            module.apply(use_matmul)
        return module

    def _point(self, parameters: list[Tensor], w: Tensor) -> None:
        for parameter, piece in zip(parameters, w.split(self._sizes), strict=True):
            parameter.data = piece.as_strided(parameter.shape, parameter.stride())

    @contextmanager
    def _borrowed(self, w: Tensor) -> Iterator[tuple[Any, list[Tensor]]]:
        """A module on w and its parameters. Each thread keeps its modules, as making one is slow.

        A loss that calls the net again, as distillation does, gets a second module.
        """
        self.stop.check()
        idle = vars(self._thread).setdefault("idle", [])
        if not idle:
            module = self.module(w)
            idle.append((module, trained_parameters(module)))
        module, parameters = idle.pop()
        if parameters[0].data_ptr() != w.data_ptr():  # after a step in place, the views still hold
            self._point(parameters, w)
        yield module, parameters
        idle.append((module, parameters))


def trained_parameters(module: Any) -> list[Tensor]:
    """In the order of the vector."""
    body = [parameter for parameter in module.body.parameters() if parameter.requires_grad]
    return [*body, module.head.weight, module.head.bias]


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Convolutions are fastest channels-last, so that is how their weights lie in the vector."""
    return torch.cat([(t.movedim(1, -1) if t.ndim == 4 else t).flatten() for t in tensors])


def pieces(x: Tensor) -> Sequence[Tensor]:
    """Of a size that fits a CPU's cache, or whose activations fit a small GPU."""
    return x.split(64 if x.is_cpu else max(1, 2**24 // x[:1].nbytes))


def average(vectors: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    result = torch.zeros_like(vectors[0])
    total = sum(weights)
    for vector, weight in zip(vectors, weights, strict=True):
        result.add_(vector, alpha=weight / total)
    return result


class Graph:
    """A function's CUDA kernels, recorded once. Python starts them slower than they run."""

    def __init__(self, function: Callable[..., Tensor], *inputs: Tensor) -> None:
        self._inputs = [tensor.detach().clone() for tensor in inputs]
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.device_of(inputs[0]):
            function(*self._inputs)  # libraries set themselves up in a first call
            torch._C._cuda_clearCublasWorkspaces()  # or graphs would share scratch memory
            with torch.cuda.graph(
                self._graph, stream=torch.cuda.Stream(), capture_error_mode="relaxed"
            ):
                self._output = function(*self._inputs)
            torch._C._cuda_clearCublasWorkspaces()

    def __call__(self, *inputs: Tensor) -> Tensor:
        for recorded, given in zip(self._inputs, inputs, strict=True):
            recorded.copy_(given.detach())
        self._graph.replay()
        return self._output.clone()


def is_plain_5x5(part: Any) -> bool:
    if type(part) is not nn.Conv2d or part.kernel_size != (5, 5) or part.groups != 1:
        return False
    return part.padding == (0, 0) and part.stride == part.dilation == (1, 1)


def use_matmul(part: Any) -> None:
    """cuDNN's gradient of our narrow, channels-last convolutions takes three times as long."""
    if is_plain_5x5(part):
        vars(part)["forward"] = partial(matmul_forward, part)


def matmul_forward(part: nn.Conv2d, x: Tensor) -> Tensor:
    if not torch.is_grad_enabled():  # the patches of a whole test set would fill memory
        return nn.Conv2d.forward(part, x)
    patches = x.movedim(-3, -1).unfold(-3, 5, 1).unfold(-3, 5, 1)  # [N, H - 4, W - 4, C, 5, 5]
    filters = part.weight.movedim(1, -1).flatten(1)
    return F.linear(patches.movedim(-3, -1).flatten(-3), filters, part.bias).movedim(-1, -3)


ONLY_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"  # as on CPUs without AVX-512


def use_fourier(part: Any) -> None:
    if is_plain_5x5(part) and part.in_channels >= 32:  # narrower ones gain under a tenth
        vars(part)["forward"] = partial(fourier_forward, part)


def fourier_forward(part: nn.Conv2d, x: Tensor) -> Tensor:
    """A convolution as a product of spectra, which takes a third of the multiplications.

    Three phases p of each frequency keep the numbers real: over p = 0, 120 and 240 degrees,
    cos(p + a) * cos(p + b) * cos(p + c) sums to 3/4 * cos(a + b + c).
    """
    side = x.shape[-1]
    if x.shape[2:] != (side, side) or not 12 <= side <= 30 or len(x) < 16:  # the range that gains
        return nn.Conv2d.forward(part, x)
    frequencies = math.ceil(side / 2)
    wave = torch.arange(3 * frequencies, dtype=torch.float64)[:, None]
    phase = wave * 2 * math.pi / 3
    angle = (wave // 3 + 0.5) * math.pi / frequencies * torch.arange(side)  # [waves, side]
    minus = torch.cos(phase - angle).to(x)
    plus = torch.cos(phase + angle).to(x)
    inverse = plus[:, :-4].T * 4 / (3 * frequencies)

    images = transformed(minus, x.permute(2, 3, 0, 1))  # [waves, waves, N, in]
    filters = transformed(plus[:, :5], part.weight.permute(2, 3, 1, 0))  # [waves, waves, in, out]
    y = transformed(inverse, images @ filters)
    if part.bias is not None:
        y = y + part.bias
    return y.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def transformed(matrix: Tensor, x: Tensor) -> Tensor:
    """The matrix applied along each of x's first two axes."""
    along_first = (matrix @ x.flatten(1)).unflatten(1, (len(x), -1))
    return (matrix @ along_first).unflatten(2, x.shape[2:])


# torch's default for linear layers, MKL, leaves AVX-512 unused on AMD's CPUs. oneDNN uses it.
CPU_INFO = Path("/proc/cpuinfo").read_text().split() if sys.platform == "linux" else []
AMD_AVX512 = "AuthenticAMD" in CPU_INFO and "avx512f" in CPU_INFO


def use_onednn(part: Any) -> None:
    if type(part) is nn.Linear and part.weight.numel() > 2**18:  # smaller ones gain nothing
        vars(part)["forward"] = partial(onednn_forward, part)


def onednn_forward(part: nn.Linear, x: Tensor) -> Tensor:
    return OneDnnLinear.apply(x, part.weight, part.bias)


class OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        try:
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        except AttributeError, RuntimeError:  # the operator is private, and may change or go
            return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        rows = g.flatten(0, -2)  # [samples, outputs]
        grad_x = OneDnnLinear.apply(g, weight.T, None)
        grad_weight = OneDnnLinear.apply(rows.T, x.flatten(0, -2).T, None)
        grad_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias


# ------------------------------------------------------------------------------------------ clients


@dataclass
class Schedule:
    """How every client trains, and the round that they are in."""

    seed: int
    batch_size: int
    augment: bool
    momentum: float
    weight_decay: float
    lr_decay: float
    stop: Stop
    round: int = 0


class Client:
    """One client's training data, on the device: x [n, C, H, W] and y [n]."""

    def __init__(
        self, id: int, name: str, x: Tensor, y: Tensor, classes: int, schedule: Schedule
    ) -> None:
        self.id = id
        self.name = name
        self.x = x
        self.y = y
        self.n = len(y)
        self.counts = y.bincount(minlength=classes)  # training samples per class
        self._schedule = schedule

    def rng(self, stream: str) -> np.random.Generator:
        return generator(self._schedule.seed, self._schedule.round, self.id, stream)

    def batches(
        self, epochs: int, stream: str = "main", data: Sequence[Tensor] = ()
    ) -> Iterator[tuple[Tensor, ...]]:
        """Full batches of (x, y), or of the rows of `data`. A side pass names its own stream."""
        data = data or (self.x, self.y)
        n = len(data[0])
        if not n:
            return
        size = min(self._schedule.batch_size, n)
        augmented = self._schedule.augment and data[0].ndim == 4  # images, not features
        order_rng = self.rng(stream)
        crop_rng = self.rng(f"{stream} crops")
        for _ in range(epochs):
            order = torch.from_numpy(order_rng.permutation(n))
            order = order.to(self.y.device, non_blocking=self.y.is_cuda)
            crops = draw_crops(data[0], crop_rng) if augmented else None
            for rows in order[: n - n % size].view(-1, size):  # the rest waits for another shuffle
                self._schedule.stop.check()
                x, *rest = (tensor[rows] for tensor in data)
                yield (x if crops is None else crop(x, crops[rows]), *rest)

    def sgd(self, w: Tensor, lr: float) -> SGD:
        """A fresh optimiser of w, with --momentum, --weight-decay and this round's --lr-decay."""
        schedule = self._schedule
        decayed = lr * schedule.lr_decay ** (schedule.round - 1)
        return SGD(w, decayed, schedule.momentum, schedule.weight_decay)


class SGD:
    """torch.optim.SGD for one vector w, which it changes in place."""

    def __init__(self, w: Tensor, lr: float, momentum: float = 0, weight_decay: float = 0) -> None:
        self.w = w
        self.lr = lr
        self.momentum = momentum
        self.weight_decay = weight_decay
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


def tensors_for(
    client: int, rows: np.ndarray, stream: str, data: Data, args: Settings
) -> tuple[Tensor, Tensor]:
    """These samples on the device, with the client's --noise."""
    x = to_input(inputs_of(data)[rows], args.image_size)
    if args.noise:
        noise = generator(args.seed, 0, client, stream).standard_normal(x.shape, np.float32)
        deviation = 2 * args.noise * client / max(1, args.clients - 1)  # our pixels span 2
        x += deviation * torch.from_numpy(noise)
    y = torch.tensor(data.y[rows], dtype=torch.int64)
    return x.to(args.device), y.to(args.device)


# ------------------------------------------------------------------------------------------- rounds


class Outcome(NamedTuple):
    """A finished run, without its data, so that a sweep can keep many."""

    metrics: list[Row]
    config: dict[str, Any]  # its settings, and the facts of its data
    folder: Path | None


class Run:
    """The clients, the network and the folder of one experiment, which is named after `script`."""

    def __init__(self, script: str, args: argparse.Namespace) -> None:
        self._parsed = args
        self._algorithm = Path(script).stem
        self._state = argparse.Namespace()
        self._phase = "before"  # then "inside" the loop, and "after" it or "left" early
        settings = checked(args)
        if settings.dry_run:
            say(json.dumps({"script": script, "settings": vars(settings)}, default=str))
            sys.exit()
        with on_interrupt("interrupted before training began"), one_line_errors():
            prepare_device(settings.device, was_given(settings, "device"))
            data = load_data(settings)
            self.args = settled(settings, data)
            parts = partition(data, self.args)
            self._facts = describe(data, parts, self.args)
            self._folder = folder_for(script, self.args, data, parts)
            if self._folder.path:
                self.args = updated(self.args, out=str(self._folder.path))
            self._build(data, parts)

    def _build(self, data: Data, parts: Parts) -> None:
        args = self.args
        shape = self._facts["shape"]
        with torch.random.fork_rng(devices=[]):  # the seed alone decides the first weights
            torch.default_generator.manual_seed(args.seed)
            module = (data.backbone or MODELS[args.model])(shape, len(data.classes))
            replayed = args.batch_size if is_light_for_cuda(args, data) else 0
            self.net = Net(module, shape, args.device, replayed)
        self.schedule = Schedule(
            args.seed,
            args.batch_size,
            args.augment,
            args.momentum,
            args.weight_decay,
            args.lr_decay,
            self.net.stop,
        )

        self.clients: list[Client] = []
        self._test_sets = []  # which only evaluate sees
        self._validation_sets = []
        for i, (name, part) in enumerate(parts.items()):
            x, y = tensors_for(i, part.train, "training noise", data, args)
            self.clients.append(Client(i, name, x, y, len(data.classes), self.schedule))
            self._test_sets.append(tensors_for(i, part.test, "test noise", data, args))
            validation = tensors_for(i, part.validation, "validation noise", data, args)
            self._validation_sets.append(validation)
        self._regular = len(parts) - self._facts["scored_apart"]  # the new clients come last

        first = self.clients[0]
        if not first.x.is_cpu:
            batch = slice(args.batch_size)
            check_gradient(self.net, Net(module, shape, "cpu"), first.x[batch], first.y[batch])
        self._workers = Workers(args.workers, args.device, self.net.stop)
        self._history = History(args.eval_every, float(self.net.initial().abs().max()))

    @property
    def round(self) -> int:
        return self.schedule.round

    def state(self, **initial: Any) -> argparse.Namespace:
        """All that outlasts a round: tensors and numbers, or lists and dicts of them."""
        vars(self._state).update(initial)
        return self._state

    def rng(self, stream: str) -> np.random.Generator:
        return generator(self.args.seed, self.round, len(self.clients), stream)

    def members(self) -> list[Client]:
        """The clients that may train in this round: all but the new ones that still wait."""
        if self.args.join_round and self.round >= self.args.join_round:
            return [client for client in self.clients if client.n]
        return self.clients[: self._regular]

    def select(self) -> list[Client]:
        members = self.members()
        size = max(1, round(self.args.fraction * len(members)))
        drawn = self.rng("select").choice(len(members), size, replace=False)
        return [members[i] for i in sorted(drawn)]

    def map[T](self, update: Callable[..., T], clients: Sequence[Client], *args: Any) -> list[T]:
        """update(client, *args) for each client, side by side. Returned tensors are uploads."""
        uploads = self._workers.each(f"round {self.round}: training", update, clients, *args)
        if self._phase == "inside":
            members = set(self.members())
            for client, upload in zip(clients, uploads, strict=True):
                if client not in members and tensors_in(upload):
                    fail("--new-clients needs a script that trains only those of run.select()")
            self._history.uploaded += sum(tensor.nbytes for tensor in tensors_in(uploads))
        return uploads

    def rounds(self) -> Iterator[int]:
        """The rounds still to do, from 1. It restores the state first, and records each round."""
        interrupt = on_interrupt(self._folder.how_to_continue)
        with one_line_errors(), interrupt, self._folder.opened() as saved, closing(self._workers):
            self._restore(saved)
            print_header(self._to_print(), self.net.size, self._folder.path)
            self._settings_at_start = dict(vars(self._parsed))
            done = self.round
            began = time.perf_counter()
            try:
                self._phase = "inside"
                for number in range(done + 1, self.args.rounds + 1):
                    self.schedule.round = number
                    self._history.begin_round()
                    yield number
                    self._end_round()
                    pace = (time.perf_counter() - began) / (number - done)
                    print_round(number, self.args.rounds, self._history, pace)
            finally:
                self._phase = "left"
        self._phase = "after"
        print_result(self._to_print(), self._history.rows)

    def _restore(self, saved: dict[str, Any]) -> None:
        self.schedule.round = saved.get("round", 0)
        self._state_is_lost = self.round > 0 and "state" not in saved
        state = vars(self._state)
        for key, value in saved.pop("state", {}).items():
            if isinstance(state.get(key), dict) and isinstance(value, dict):
                state[key].clear()  # and filled in place, so that a defaultdict stays one
                state[key].update(value)
            else:
                state[key] = value
        self._history.restore(saved, goes_on=self.round < self.args.rounds)

    def _end_round(self) -> None:
        args = self.args
        history = self._history
        for key, value in list(self._settings_at_start.items()):
            if vars(self._parsed).get(key) is not value:
                del self._settings_at_start[key]  # once is enough
                warn(f"args.{key} changed, which the run does not see: use run.state")

        w = vars(self._state).get("w")  # by convention, the server's model
        if isinstance(w, Tensor) and w.numel():
            history.largest = max(history.largest, float(w.abs().max()))
            if args.validate and history.lacks_shared_score() and self._is_trained_whole(w):
                self.evaluate(lambda _: w, name="shared")  # since adapting can hide its ruin
        self._check_health()
        history.end_round(self.round)

        checkpoint = history.carried() | {"round": self.round, "state": vars(self._state)}
        self._folder.record(checkpoint, history.result)

    def _is_trained_whole(self, w: Tensor) -> bool:
        """FedPer's server has no head of its own, and Local's never changes."""
        first = self.net.initial()
        return w.shape == first.shape and not torch.equal(w[self.net.head], first[self.net.head])

    def _check_health(self) -> None:
        """End a run that is no longer finite, and warn of one that has blown up."""
        advice = f"try a --lr below {self.args.lr:g}"
        total = sum(tensor.sum() for tensor in tensors_in(vars(self._state)))
        if not math.isfinite(total + self._history.row.get("loss", 0)):
            self._folder.mark_diverged(self.round)
            fail(f"a model or loss stopped being finite in round {self.round}: {advice}")
        sign = self._history.first_blow_up()
        if sign:
            warn(f"a model blew up in round {self.round}, to {sign}: {advice}")

    @one_line_errors()
    def evaluate(
        self,
        model_of: Callable[[Client], Tensor],
        predict: Callable[[Client, Tensor, Tensor], Tensor] | None = None,
        extra: Mapping[str, Any] | None = None,
        save: dict[str, Tensor] | None = None,
        name: str = "",
    ) -> None:
        """Score each client on its test data with model_of(client).

        predict(client, logits, features) replaces the largest logit, `extra` holds the method's
        own figures, and --save-models keeps `save` beside the weights. A second score in one round
        needs a `name`, under which it stands beside the first. After the loop, a score without a
        name becomes the run's result.
        """
        if not self._is_due(name):
            return
        args = self.args
        keep_models = args.save_models and (self.round >= args.rounds or args.keep_best)

        def answers(client: Client, w: Tensor, x: Tensor, y: Tensor) -> Answers:
            z = self.net.features(w, x)
            logits = self.net.logits(w[self.net.head], z)
            guesses = predict(client, logits, z) if predict else logits.argmax(1)
            return y, guesses, logits

        def score(client: Client) -> tuple[Answers, Any, Any, Tensor]:
            w = model_of(client)
            test = answers(client, w, *self._test_sets[client.id])
            validation = model = None
            if args.keep_best:
                validation = answers(client, w, *self._validation_sets[client.id])
            if keep_models and not name:
                model = cpu_copies(self.net.module(w).state_dict())
            return test, validation, model, torch.stack(w.aminmax()).abs().max()

        scores = self._workers.each(f"round {self.round}: scoring", score, self.clients)
        test, validation, models, largest = zip(*scores, strict=True)
        self._history.largest = max(self._history.largest, float(torch.stack(largest).max()))

        row = summarise(test[: self._regular])
        if self._regular < len(self.clients):
            row["new"] = summarise(test[self._regular :])
        if args.keep_best:
            row["validation"] = summarise(validation[: self._regular])
        if extra:
            row["extra"] = {key: as_number(key, value) for key, value in extra.items()}
        result = {"answers": test, "models": models, "save": cpu_copies(save or {})}
        if self._phase == "inside":
            self._history.add_score(name, row, result)
        else:
            self._record_late_score(name, row, result)

    def _is_due(self, name: str) -> bool:
        """Whether to take this score now. One that could not be recorded is an error."""
        if self._phase == "before":
            fail("run.evaluate comes before the first round, where no score is kept: move it down")
        if self._phase == "left":
            fail(f"the loop was left in round {self.round}, so no later score is kept: let it end")
        if self._phase == "inside" and self.round % self.args.eval_every:
            if self.round < self.args.rounds:
                return False
        if name in self._history.names:
            fail(f"round {self.round} is scored twice: to keep both, give the second a name=")
        if self._phase == "after":
            self._history.names.add(name)
            if self._history.has_late_score(name):  # the folder held it already
                return False
            if self._state_is_lost:
                fail(f"{self._folder.path} has no checkpoint to score: choose another --out")
        return True

    def _record_late_score(self, name: str, row: Row, result: Result) -> None:
        if not math.isfinite(row.get("loss", 0)):
            self._folder.mark_diverged(self.round)
            fail(f"the score after round {self.round} is not finite: try a smaller step")
        self._history.add_late_score(self.round, name, row)
        self._folder.amend(self._history.rows, {} if name else result)
        print_result(self._to_print(), self._history.rows)

    def _to_print(self) -> dict[str, Any]:
        """The facts come last, since a script may have a flag of the same name."""
        return {**vars(self.args), **self._facts, "algorithm": self._algorithm}

    def outcome(self) -> Outcome:
        name = self._folder.name or self._algorithm
        config = {"algorithm": self._algorithm, **self._facts, **vars(self.args), "name": name}
        return Outcome(self._history.rows, config, self._folder.path)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def cpu_copies(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Copies that later rounds cannot change."""
    return {
        key: cpu_copies(value) if isinstance(value, dict) else value.detach().to("cpu", copy=True)
        for key, value in tensors.items()
    }


def as_number(key: str, value: Any) -> float:
    try:
        return value if type(value) is int else float(value)
    except TypeError, ValueError, RuntimeError:
        fail(f"extra={{{key!r}: ...}} must be one number")


def prepare_device(device: str, chosen: bool) -> None:
    """Check the device, and make every setting that reaches the rest of the process."""
    builds = "pip's torch needs NVIDIA's driver 580 or later, and on Windows has no CUDA"
    builds += ": pytorch.org has other builds"
    if not chosen and not torch.cuda.is_available() and shutil.which("nvidia-smi"):
        note(f"this machine has NVIDIA's driver, but torch finds no GPU that it can use. {builds}")
    try:
        torch.ones(1, device=device).cpu()
    except Exception as error:
        if "no kernel image" in str(error):
            fail(
                f"this build of torch, {torch.__version__}, has no kernels for --device {device}: "
                "pass --device cpu. A V100, P100 or GTX 10xx is too old for it"
            )
        advice = builds if "cuda" in device else ""
        fail(f"--device {device} is not available: {str(error)[:160]}. {advice}")
    torch.set_num_threads(1)  # a step is too small to share: each core takes a client instead
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.deterministic = True
    torch.backends.cuda.enable_mem_efficient_sdp(False)  # its gradient is not deterministic


def check_gradient(net: Net, on_cpu: Net, x: Tensor, y: Tensor) -> None:
    """Some devices have had faults with weights that are strided views, as ours are."""
    found = net.grad(net.initial(), x, y).cpu()
    expected = on_cpu.grad(on_cpu.initial(), x.cpu(), y.cpu())
    if not (found - expected).norm() <= 0.02 * expected.norm():  # rounding can cross a kink
        fail(f"--device {x.device} computes another gradient than the CPU: pass --device cpu")


@contextmanager
def on_interrupt(message: str) -> Iterator[None]:
    """Make Ctrl-C end with this line and no traceback, wherever the script is."""
    if threading.current_thread() is not threading.main_thread():  # which alone may set a handler
        yield
        return
    before = signal.signal(signal.SIGINT, lambda *_: sys.exit(message))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


class Stop(threading.Event):
    """Ctrl-C reaches only the main thread, so the workers look here and end themselves."""

    def check(self) -> None:
        if self.is_set():
            raise KeyboardInterrupt


def start_worker(threads: list[threading.Thread]) -> None:
    torch.set_num_threads(1)
    threads.append(threading.current_thread())


class Workers:
    """Threads that take a client each. On CUDA they are streams, which one thread fills."""

    def __init__(self, count: int, device: str, stop: Stop) -> None:
        on_cuda = device.startswith("cuda")
        self._streams = [torch.cuda.Stream(device) for _ in range(count)] if on_cuda else []
        self._count = 1 if on_cuda else count
        self._stop = stop
        self._threads: list[threading.Thread] = []
        self._pool = self._new_pool()

    def _new_pool(self) -> ThreadPoolExecutor:  # its threads start with its first jobs
        return ThreadPoolExecutor(self._count, initializer=start_worker, initargs=(self._threads,))

    @one_line_errors()
    def each[T](
        self, doing: str, job: Callable[..., T], clients: Sequence[Client], *args: Any
    ) -> list[T]:
        """job(client, *args) for each client, in the clients' order."""
        largest_first = sorted(clients, key=lambda client: -client.n)  # so that all end together
        self._wait_for_streams()
        futures = {c: self._pool.submit(self._do, job, c, *args) for c in largest_first}
        for done, future in enumerate(as_completed(futures.values()), 1):
            future.result()
            if sys.stdout.isatty():
                say(f"{doing} {done:,}/{len(clients):,}".ljust(30), end="\r")
        self._wait_for_streams()
        return [futures[client].result() for client in clients]

    def _do[T](self, job: Callable[..., T], client: Client, *args: Any) -> T:
        """A client keeps to one stream, or torch could reuse memory that another still reads."""
        if not self._streams:
            return job(client, *args)
        with torch.cuda.stream(self._streams[client.id % len(self._streams)]):
            return job(client, *args)

    def _wait_for_streams(self) -> None:
        if self._streams:
            torch.cuda.synchronize(self._streams[0].device)

    def close(self) -> None:
        self._stop.set()
        self._pool.shutdown(cancel_futures=True)
        while self._threads:  # the pool never learns of a thread whose start Ctrl-C cut short
            self._threads.pop().join()
        self._wait_for_streams()
        self._stop.clear()
        self._pool = self._new_pool()


# ------------------------------------------------------------------------------------------- scores

Answers = tuple[Tensor, Tensor, Tensor]  # one client's true labels, guesses and logits
Result = dict[str, Any]  # behind a score: each client's answers and model, and the method's tensors
BLOWN_UP = 100  # a weight or a mean loss above this; healthy runs stay under 10 and 25


def summarise(answers: Sequence[Answers]) -> Row:
    """These clients' scores. `balanced` is the mean recall of the classes in their samples."""
    labels, guesses, logits = zip(*answers, strict=True)
    total = np.array([len(y) for y in labels])
    y = torch.cat(labels).cpu().numpy()
    right = torch.cat(guesses).cpu().numpy() == y
    correct = np.array([hits.sum() for hits in np.split(right, total.cumsum()[:-1])])
    row: Row = {"correct": correct.tolist(), "total": total.tolist()}
    if not len(y):
        return row

    each = 100 * correct[total > 0] / total[total > 0]
    recalls = [right[y == k].mean() for k in np.unique(y)]
    losses = [F.cross_entropy(*pair, reduction="sum") for pair in zip(logits, labels, strict=True)]
    scores = {
        "accuracy": 100 * correct.sum() / total.sum(),
        "balanced": 100 * np.mean(recalls),
        "mean": each.mean(),
        "std": each.std(),
        "worst10": np.sort(each)[: math.ceil(len(each) / 10)].mean(),
        "loss": np.sum(torch.stack(losses).tolist()) / total.sum(),
    }
    if len(recalls) < logits[0].shape[1]:
        row["balanced_over"] = len(recalls)
    return {key: float(value) for key, value in scores.items()} | row


@dataclass
class History:
    """The rows of scores so far, and the one that this round is filling."""

    eval_every: int
    first_weight: float  # the largest, which in a pretrained network may be large
    rows: list[Row] = field(default_factory=list)
    row: Row = field(default_factory=dict)
    names: set[str] = field(default_factory=set)  # of this round's scores; the main one is ""
    result: Result = field(default_factory=dict)  # of the latest round, or the best one
    best: Result = field(default_factory=dict)  # with --keep-best
    largest: float = 0  # weight, since the last scored round
    uploaded: int = 0  # bytes, in this round
    began: float = 0
    seconds: float = 0
    warned: bool = False

    def restore(self, saved: dict[str, Any], goes_on: bool) -> None:
        self.rows = saved.get("rows", [])
        self.best = saved.get("best", {})
        self.largest = saved.get("largest", 0)
        if goes_on:  # an earlier end was scored only for being the end
            self.rows = [row for row in self.rows if row["round"] % self.eval_every == 0]

    def carried(self) -> dict[str, Any]:
        return {"rows": self.rows, "best": self.best, "largest": self.largest}

    def begin_round(self) -> None:
        self.row = {}
        self.result = {}
        self.uploaded = 0
        self.began = time.perf_counter()

    def add_score(self, name: str, scores: Row, result: Result) -> None:
        self.names.add(name)
        if name:
            self.row.setdefault("also", {})[name] = scores
        else:
            self.row |= scores
            self.result = result

    def lacks_shared_score(self) -> bool:
        return "" in self.names and "shared" not in self.names

    def blow_up(self) -> str:
        """What has grown too large, or ""."""
        if self.row.get("loss", 0) > BLOWN_UP:
            return f"loss {self.row['loss']:.3g}"
        if self.largest > max(BLOWN_UP, 10 * self.first_weight):
            return f"a weight of {self.largest:.3g}"
        return ""

    def first_blow_up(self) -> str:
        sign = "" if self.warned else self.blow_up()
        self.warned = self.warned or bool(sign)
        return sign

    def end_round(self, number: int) -> None:
        self.seconds = time.perf_counter() - self.began
        self.names = set()
        if not self.row:
            return
        row = {"round": number, **self.row, "seconds": self.seconds, "bytes": self.uploaded}
        if self.blow_up():
            row["blown_up"] = True
        if "validation" in row:
            row["best_round"] = self._best_round(row)
            if row["best_round"] != number:
                self.result = self.best
        if number % self.eval_every == 0:
            self.best = self.result if "validation" in row else {}
            self.largest = 0
        self.rows.append(row)

    def _best_round(self, row: Row) -> int:
        """By balanced accuracy, which ignoring a rare class cannot win. A tie goes to the later."""
        earlier = [other for other in self.rows if "best_round" in other]
        best = result_row(earlier) if earlier else row
        is_better = row["validation"]["balanced"] >= best["validation"]["balanced"]
        return row["round"] if is_better else best["round"]

    def has_late_score(self, name: str) -> bool:
        return bool(self.rows) and name in self.rows[-1].get("after", [])

    def add_late_score(self, number: int, name: str, scores: Row) -> None:
        """It joins the last round's row. Without a name it takes the place of that round's own."""
        if not self.rows or self.rows[-1]["round"] != number:
            self.rows.append({"round": number, "seconds": self.seconds, "bytes": self.uploaded})
        row = self.rows[-1]
        row.setdefault("after", []).append(name)
        if name:
            row.setdefault("also", {})[name] = scores
            return
        if "total" in row:
            row.setdefault("also", {})["last round"] = {k: row[k] for k in scores if k in row}
        row.pop("best_round", None)
        row |= scores


def result_row(rows: list[Row]) -> Row:
    """The last round's, or with --keep-best the one that validation picked."""
    number = rows[-1].get("best_round", rows[-1]["round"])
    return next(row for row in rows if row["round"] == number)


def describe(data: Data, parts: Parts, args: Settings) -> dict[str, Any]:
    """The facts of a run's data, for its header and its folder."""

    def class_counts(rows: np.ndarray) -> np.ndarray:
        return np.bincount(data.y[rows], minlength=len(data.classes))

    train = np.array([class_counts(part.train) for part in parts.values()])  # [clients, classes]
    test = np.array([class_counts(part.test) for part in parts.values()])
    validation = np.array([class_counts(part.validation) for part in parts.values()])
    scored_apart = args.new_clients + int((train.sum(1) == 0).sum())
    regular = slice(len(parts) - scored_apart)
    majority = np.where(train.any(1), train.argmax(1), train.sum(0).argmax())
    majority_correct = test[np.arange(len(parts)), majority]
    has_pixels = inputs_of(data).ndim == 4
    return {
        "classes": data.classes,
        "shape": list(to_input(inputs_of(data)[:1], args.image_size).shape[1:]),  # [C, H, W]
        "pixels": [float(data.x.min()), float(data.x.max())] if has_pixels else None,
        "groups": data.grouping,
        "scored_on": describe_test_set(data, args),
        "client_names": list(parts),
        "scored_apart": scored_apart,
        "label_counts": (train + test + validation).tolist(),
        "test_counts": test.tolist(),
        "untrained_classes": [data.classes[k] for k in np.flatnonzero(train.sum(0) == 0)],
        "floor": float(100 * majority_correct[regular].sum() / max(1, test[regular].sum())),
        "floor_correct": majority_correct.tolist(),
    }


def describe_test_set(data: Data, args: Settings) -> str:
    test, validation = named_sets(data, args)
    held_out = "a random fifth of the training samples"
    if args.fold == "none":
        return "all are trained on"
    if args.fold in FOLDS:
        scored = f"block {args.fold} of 0 to 3, of each site's and class's samples in order"
        held_out = "the first fifth of each site's and class's training samples"
    elif test is not None:
        scored = "the data's own test samples"
    elif args.pool:
        scored = "a quarter of each client, drawn by the seed"
    else:
        scored = "a fixed random quarter"
    if validation is not None:
        held_out = "the data's own validation samples"
    if args.keep_best:
        return f"{scored}; {held_out} pick the round"
    return held_out if args.validate else scored


def print_header(config: dict[str, Any], parameters: int, folder: Path | None) -> None:
    def with_counts(names: list[str], counts: np.ndarray) -> str:
        return few([f"{name} ({n:,})" for name, n in zip(names, counts, strict=True)])

    counts = np.array(config["label_counts"])
    tested = np.array(config["test_counts"])
    sizes = counts.sum(1)
    classes = config["classes"]
    clients = config["client_names"]
    dataset = Path(config["dataset"]).name
    say(f"{config['algorithm']} on {dataset}: {counts.sum():,} images, {len(classes)} classes")
    say(f"classes  {with_counts(classes, counts.sum(0))}")
    if config["pixels"]:
        shape = "x".join(map(str, config["shape"]))
        say("pixels   {}, from {:.3g} to {:.3g} of 0-255".format(shape, *config["pixels"]))
    else:
        say(f"input    {config['shape'][0]:,} features, from {config['pretrained'] or 'the file'}")
    if config["groups"]:
        say(f"groups   {config['groups']}; none is parted")
    elif config["fold"] in FOLDS:
        say("groups   none known; neighbours are held out together")

    split = config["split"]
    if split == "pathological":
        split += f", {config['classes_per_client']} classes each"
    elif "beta" in SPLITS[split]:
        split += f", beta {config['beta']:g}"
    say(f"split    {split}; {len(sizes)} clients of {sizes.min():,} to {sizes.max():,} images")
    say(f"clients  {with_counts(clients, sizes)}")
    if config["scored_apart"]:
        joining = f"from round {config['join_round']}" if config["join_round"] else "never"
        say(f"new      {few(clients[-config['scored_apart'] :])}: scored apart, trained {joining}")
    say(f"scored   {tested.sum():,} images: {config['scored_on']}")
    if tested[: len(clients) - config["scored_apart"]].any():
        say(f"majority {config['floor']:.2f}, from always answering each client's commonest class")
    machine = f"device {config['device']}, workers {config['workers']}"
    say(f"model    {config['model']}, {parameters:,} parameters; {machine}")
    if folder:
        say(f"folder   {folder}")

    untested = [name for name, n in zip(classes, tested.sum(0), strict=True) if not n]
    if untested and tested.any():
        note(f"no score covers {few(untested)}, of which no sample or group is held out")
    if config["untrained_classes"]:
        note(f"no client trains on {few(config['untrained_classes'])}, for lack of other groups")


def format_scores(row: Row) -> list[str]:
    texts = []
    if "accuracy" in row:
        over = f" (of {row['balanced_over']} classes only)" if "balanced_over" in row else ""
        texts.append(f"accuracy {row['accuracy']:5.2f}")
        if "balanced" in row:
            texts.append(f"balanced {row['balanced']:5.2f}{over}")
        texts.append(f"std {row['std']:5.2f}")
        texts.append(f"loss {row['loss']:.3f}")
    others = {key: row[key] for key in ("validation", "new") if key in row} | row.get("also", {})
    for name, scores in others.items():
        if "accuracy" in scores:
            texts.append(f"{name} {scores['accuracy']:5.2f}")
    return texts + [f"{key} {value:.3g}" for key, value in row.get("extra", {}).items()]


def print_round(number: int, rounds: int, history: History, pace: float) -> None:
    left = round(pace * (rounds - number))
    timing = f"{history.seconds:.1f} s  {left // 3600}:{left // 60 % 60:02}:{left % 60:02} left"
    say("  ".join([f"round {number:3}/{rounds}", *format_scores(history.row), timing]))


def print_result(config: dict[str, Any], rows: list[Row]) -> None:
    """The run's result, after a line for each client if the data names them."""
    if not rows:
        return
    row = result_row(rows)
    if config["split"] == "given" and "total" in row and config["fold"] != "none":
        correct = row["correct"] + row.get("new", {}).get("correct", [])
        for i, name in enumerate(config["client_names"][:30]):
            say(f"client {name}: {format_client(config, i, correct[i])}")
    title = "best round by validation" if "best_round" in row else "final round"
    if "after" in row:
        title = "after round"
    say("  ".join([f"{title} {row['round']:3}", *format_scores(row)]))


def format_client(config: dict[str, Any], client: int, correct: int) -> str:
    counts = config["test_counts"][client]
    total = sum(counts)
    if not total:
        return "no test samples"
    majority = 100 * config["floor_correct"][client] / total
    text = f"{100 * correct / total:5.2f} on {total:,} images, majority class {majority:5.2f}"
    absent = [name for name, n in zip(config["classes"], counts, strict=True) if not n]
    return f"{text}; none of {few(absent)}" if absent else text
