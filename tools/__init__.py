"""The five commands, and their parts. Installed, this package is fedmto_tools."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path


def script() -> None:
    """An installed script's command. It drops what main returns, which would be its status."""
    name = Path(sys.argv[0]).stem.removeprefix("fedmto-")
    extra = f"fedmto_extras.{name}"
    import_module(extra if find_spec(extra) else name).main()
