"""A parser with one-line errors, its number types, and the flags for files and the machine."""

import argparse
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from .console import note
from .errors import fail

T = TypeVar("T")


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
below_one = flag_type(float, "from 0 to below 1", lambda value: 0 <= value < 1)
factor = flag_type(float, "above 0 and at most 1", lambda value: 0 < value <= 1)
finite = flag_type(float, "from -1e12 to 1e12", lambda value: abs(value) <= 1e12)


class Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        return action.help if action.default is None else super()._get_help_string(action)


class Settings(argparse.Namespace):
    """Parsed flags. What they came from lies in slots, so that vars() has the values alone."""

    __slots__ = ("_words", "_parsed")
    _words: list[str]
    _parsed: "Settings"  # the script's own, of which these are a copy


def updated(args: argparse.Namespace, **changes: Any) -> Settings:
    """A copy, since settings never change once they are parsed."""
    if not isinstance(args, Settings):
        fail('settings must come from common.make_parser("").parse_args([...])')
    copy = Settings(**vars(args) | changes)
    copy._words, copy._parsed = args._words, getattr(args, "_parsed", args)
    return copy


class Parser(argparse.ArgumentParser):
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
        settings = namespace or Settings()
        settings._words = [str(word) for word in (sys.argv[1:] if args is None else args)]
        return super().parse_known_args(settings._words, settings)


def add_data_flags(parser: Parser) -> None:
    add = parser.add_argument_group("data").add_argument
    sources = "sample, mnist, fashion-mnist, cifar10, cifar100, a folder, a table or an .npz"
    add("--dataset", default="sample", help=sources)
    add("--data-dir", default="data", help="where downloads and cached features are kept")
    add("--layout", help="a folder's levels, as in client/group/class (default: class, or refuse)")
    add("--columns", help="a table's headers, as in image=file,label=dx (default: image, label...)")
    add("--image-size", type=count, help="side to resize to (default: 32 for picture files)")
    add_pixel_range(add, "0 1, -1 1 or 0 255, the first that fits")


def add_pixel_range(add: Callable[..., Any], default: str) -> None:
    meaning = f"the values of black and white (default: {default})"
    add("--pixel-range", type=finite, nargs=2, metavar=("LOW", "HIGH"), help=meaning)


def add_run_flags(parser: Parser, device: str) -> None:
    add = parser.add_argument_group("a pretrained network").add_argument
    add("--pretrained", help="a timm model's name or folder: train on its features (default: none)")
    add("--finetune", action="store_true", help="train that network itself")

    add = parser.add_argument_group("the run").add_argument
    add("--device", default=device, help="cpu, cuda, cuda:N or mps; cuda if there is one")
    add("--workers", type=count, help="clients at once (default: the usable cores, 1 on a GPU)")
    add("--out", help="run folder, continued if it holds a run (default: a new one under runs/)")
    add("--name", help="the row that this run fills in a report (default: the script's name)")
    add("--save-models", action="store_true", help="write each client's model to models.pt")
    add("--mix-code", action="store_true", help="continue a run that other code began")
    add("--dry-run", action="store_true", help="print the settings as JSON, and stop")


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def was_given(args: argparse.Namespace, key: str) -> bool:
    return any(word.partition("=")[0] == flag_name(key) for word in args._words)


def note_unused(args: argparse.Namespace, reason: str, *keys: str) -> None:
    """Say which of these settings were given, though they have no effect."""
    if given := [flag_name(key) for key in keys if was_given(args, key)]:
        note(f"{' and '.join(given)} {'are' if given[1:] else 'is'} ignored {reason}")
