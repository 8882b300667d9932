"""The flags that all scripts share."""

import argparse
import os
import time
from collections.abc import Iterable

from .console import note
from .options import DATA_OPTIONS, OPTIONS, SGD_OPTIONS, TRAINING_OPTIONS, Options
from .parsing import (
    Help,
    Origin,
    Parser,
    count,
    flag_name,
    nonnegative,
    positive,
    share,
    whole,
)

SPLITS = ["dirichlet", "pathological", "iid", "quantity", "given"]


def add_data_flags(parser: Parser) -> None:
    group = parser.add_argument_group("data and split")
    for key, details in DATA_OPTIONS.items():
        parser.offer(group, key, details)
    add = group.add_argument
    add(
        "--dataset",
        default="sample",
        help="sample, mnist, fashion-mnist, cifar10, cifar100, a folder, a .csv or an .npz",
    )
    add("--data-dir", default="data", help="where torchvision keeps and downloads its data sets")
    add("--image-size", type=count, help="side to resize to (default: 32 for picture files)")
    add("--split", choices=SPLITS, help="(default: given if the data has clients, else dirichlet)")
    add("--beta", type=positive, default=0.1, help="Dirichlet concentration: smaller is more skew")
    add("--classes-per-client", type=count, default=2, help="for the pathological split")
    add("--noise", type=nonnegative, default=0.0, help="the last client's pixel noise, on 0-1")
    add("--clients", type=count, default=20, help="number of clients, unless the split is given")
    add("--seed", type=whole, default=0, help="decides everything random")
    add(
        "--pool", action="store_true", help="deal all samples, then draw each client's test quarter"
    )
    add("--validate", action="store_true", help="score on a fifth of the training data, not test")


def script_parser(description: str | None, models: Iterable[str], device: str, sgd: bool) -> Parser:
    parser = Parser(
        description=description,
        formatter_class=Help,
        allow_abbrev=False,
        conflict_handler="resolve",  # a script may add an option's name after a first parse
    )
    add_data_flags(parser)

    group = parser.add_argument_group("training")
    for key, details in (TRAINING_OPTIONS | (SGD_OPTIONS if sgd else {})).items():
        parser.offer(group, key, details)
    reason = "needs a script that steps with client.sgd and says make_parser(..., sgd=True)"
    parser.declined = {flag_name(key): reason for key in SGD_OPTIONS}
    add = group.add_argument
    add("--fraction", type=share, default=1.0, help="share of clients each round, at least one")
    add("--rounds", type=count, default=100, help="communication rounds")
    add("--local-epochs", type=count, default=1, help="passes over a client's data each round")
    add("--batch-size", type=count, default=10, help="samples per step")
    add("--lr", type=positive, default=0.005, help="step size of SGD")
    add("--model", choices=list(models), default="cnn", help="backbone")

    add = parser.add_argument_group("the run").add_argument
    add("--device", default=device, help="cpu, cuda, cuda:N or mps; cuda if there is one")
    add("--workers", type=count, help="clients at once (default: the usable cores, 1 on a GPU)")
    add("--eval-every", type=count, default=1, help="rounds between scores; the last is scored")
    add("--out", help="run folder, continued if it holds a run (default: a new one under runs/)")
    add("--name", help="the row that this run fills in a report (default: the script's name)")
    add("--save-models", action="store_true", help="write each client's last model to models.pt")
    return parser


def settle(args: argparse.Namespace, shared: Parser, algorithm: str, cores: int) -> None:
    """Fill in what the flags left open. `load_data` settles what depends on the data."""
    for key, default in vars(shared.parse_args([])).items():
        if key not in OPTIONS:
            vars(args).setdefault(key, default)  # a Namespace that was made by hand may lack some
    args.workers = args.workers or (cores if str(args.device).startswith("cpu") else 1)
    args.name = args.name or algorithm
    stamp = time.strftime("%Y%m%d-%H%M%S")
    args.out = args.out or f"runs/{algorithm}-{stamp}-{os.urandom(2).hex()}"


def origin(args: argparse.Namespace) -> Origin:
    """A Namespace that was made by hand has no command line, and the shared defaults."""
    if hasattr(args, "_origin"):
        return args._origin
    return script_parser("", ["cnn"], "cpu", sgd=True).parse_args([])._origin


def options_of(args: argparse.Namespace) -> Options:
    ours = origin(args).options & vars(args).keys()
    return Options({key: getattr(args, key) for key in ours}, strict=hasattr(args, "_origin"))


def was_given(args: argparse.Namespace, key: str) -> bool:
    if not hasattr(args, "_origin"):
        default = origin(args).defaults.get(key)
        return default is not None and getattr(args, key, default) != default
    return any(word.partition("=")[0] == flag_name(key) for word in args._origin.argv)


def note_unused(args: argparse.Namespace, reason: str, *keys: str) -> None:
    """Say which of these settings were given, though they have no effect."""
    if given := [flag_name(key) for key in keys if was_given(args, key)]:
        note(f"{' and '.join(given)} {'are' if given[1:] else 'is'} ignored {reason}")
