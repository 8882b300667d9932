"""An argument parser with one-line errors, and number types for its flags."""

import argparse
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar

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
finite = flag_type(float, "from -1e12 to 1e12", lambda value: abs(value) <= 1e12)


class Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        return action.help if action.default is None else super()._get_help_string(action)


class Origin(NamedTuple):
    """How a command line was parsed."""

    argv: list[str]
    defaults: dict[str, Any]
    options: set[str]  # the shared options that the script left to us


class Settings(argparse.Namespace):
    """Parsed flags. Their origin is in a slot, so `vars(args)` holds the settings alone."""

    __slots__ = ("_origin",)
    _origin: Origin


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


class Parser(argparse.ArgumentParser):
    declined: Mapping[str, str] = {}  # for a flag that this script lacks, the reason
    _offered: tuple[tuple[Any, str, dict[str, Any]], ...] = ()
    _options: tuple[argparse.Action, ...] = ()

    def offer(self, group: Any, key: str, details: dict[str, Any]) -> None:
        """Add a flag when parsing begins, unless the script has its own of that name by then."""
        self._offered += ((group, key, details),)

    def error(self, message: str) -> NoReturn:
        fail(message)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, rest = self.parse_known_args(args, namespace)
        for flag in (word.partition("=")[0] for word in rest):
            if flag in self.declined:
                fail(f"{flag} {self.declined[flag]}")
        if rest:
            fail(f"unrecognized arguments: {' '.join(rest)}")
        return parsed

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        for group, key, details in self._offered:
            if not any(key == a.dest or flag_name(key) in a.option_strings for a in self._actions):
                if self.get_default(key) is not None:  # from set_defaults
                    details = details | {"default": self.get_default(key)}
                self._options += (group.add_argument(flag_name(key), **details),)
        argv = [str(word) for word in (sys.argv[1:] if args is None else args)]
        parsed, rest = super().parse_known_args(argv, namespace or Settings())
        if isinstance(parsed, Settings):
            defaults = {key: self.get_default(key) for key in vars(parsed)}
            options = {action.dest for action in self._options if action in self._actions}
            parsed._origin = Origin(argv, defaults, options)
        return parsed, rest
