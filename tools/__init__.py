"""The five commands, and their parts. Installed, this package is fedmto_tools."""

import argparse
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from fedmto_support.messages import fail

ROOT = Path(__file__).resolve().parents[1]  # where the scripts lie


class Parser(argparse.ArgumentParser):
    """A tool's flags. Unlike common.Parser it needs no torch, which takes seconds to import."""

    def __init__(self, description: str | None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, formatter_class=formatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        fail(message)


def script() -> None:
    """An installed script's command. It drops what main returns, which would be its status."""
    name = Path(sys.argv[0]).stem.removeprefix("fedmto-")
    extra = f"fedmto_extras.{name}"
    import_module(extra if find_spec(extra) else name).main()
