"""The flags that all scripts share, and the number types for their own."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn, TypeVar

from .errors import fail

T = TypeVar("T")
SPLITS = ["dirichlet", "pathological", "iid", "quantity", "given"]


def flag_type(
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
positive = flag_type(float, "above 0 and at most 1e12", lambda value: 0 < value <= 1e12)
nonnegative = flag_type(float, "from 0 to 1e12", lambda value: 0 <= value <= 1e12)
share = flag_type(float, "from 0 to 1", lambda value: 0 <= value <= 1)


class Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        return action.help if action.default is None else super()._get_help_string(action)


class Origin(NamedTuple):
    """How a command line was parsed."""

    argv: list[str]
    defaults: dict[str, Any]


class Settings(argparse.Namespace):
    """Parsed flags. Their origin is in a slot, so `vars(args)` holds the settings alone."""

    __slots__ = ("_origin",)
    _origin: Origin


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        fail(message)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_args(args, namespace)  # typed Any, since each script has its own flags

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        argv = [str(word) for word in (sys.argv[1:] if args is None else args)]
        parsed, rest = super().parse_known_args(argv, namespace or Settings())
        if isinstance(parsed, Settings):
            parsed._origin = Origin(argv, {key: self.get_default(key) for key in vars(parsed)})
        return parsed, rest


def origin(args: argparse.Namespace) -> Origin:
    """A Namespace that was made by hand has no command line, and the shared defaults."""
    if hasattr(args, "_origin"):
        return args._origin
    return Origin([], vars(script_parser("", ["cnn"], "cpu").parse_args([])))


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def add_data_flags(parser: Parser) -> None:
    add = parser.add_argument_group("data and split").add_argument
    add(
        "--dataset",
        default="sample",
        help="sample, mnist, fashion-mnist, cifar10, cifar100, an image folder or an .npz file",
    )
    add("--data-dir", default="data", help="where torchvision keeps and downloads its data sets")
    add("--image-size", type=count, help="side to resize to (default: 32 for picture files)")
    add("--split", choices=SPLITS, help="(default: given if the data has clients, else dirichlet)")
    add("--beta", type=positive, default=0.1, help="Dirichlet concentration: smaller is more skew")
    add("--classes-per-client", type=count, default=2, help="for the pathological split")
    add("--noise", type=nonnegative, default=0.0, help="the last client's pixel noise, on 0-1")
    add("--clients", type=count, default=20, help="number of clients, unless the split is given")
    add("--seed", type=whole, default=0, help="decides everything random")
    add("--validate", action="store_true", help="score on a fifth of the training data, not test")


def script_parser(description: str | None, models: Iterable[str], device: str) -> Parser:
    parser = Parser(description=description, formatter_class=Help, allow_abbrev=False)
    add_data_flags(parser)

    add = parser.add_argument_group("training").add_argument
    add("--fraction", type=share, default=1.0, help="share of clients each round, at least one")
    add("--rounds", type=count, default=100, help="communication rounds")
    add("--local-epochs", type=count, default=1, help="passes over a client's data each round")
    add("--batch-size", type=count, default=10, help="samples per step")
    add("--lr", type=positive, default=0.005, help="step size of SGD")
    add("--model", choices=list(models), default="cnn", help="backbone")

    add = parser.add_argument_group("the run").add_argument
    add("--device", default=device, help="cpu, cuda or cuda:N; a GPU if there is one")
    add("--workers", type=count, help="clients at once (default: the usable cores, 1 on a GPU)")
    add("--eval-every", type=count, default=1, help="rounds between scores; the last is scored")
    add("--out", help="run folder, continued if it holds a run (default: a new one under runs/)")
    add("--name", help="the row that this run fills in a report (default: the script's name)")
    add("--save-models", action="store_true", help="write each client's last model to models.pt")
    return parser


def settle(args: argparse.Namespace, shared: Parser, algorithm: str, cores: int) -> None:
    """Fill in what the flags left open. `load_data` settles what depends on the data."""
    for key, default in vars(shared.parse_args([])).items():
        vars(args).setdefault(key, default)  # a Namespace that was made by hand may lack some
    args.workers = args.workers or (1 if str(args.device).startswith("cuda") else cores)
    args.name = args.name or algorithm
    stamp = time.strftime("%Y%m%d-%H%M%S")
    args.out = args.out or f"runs/{algorithm}-{stamp}-{os.urandom(2).hex()}"
