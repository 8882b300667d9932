"""Installed as fedmto_tools. Its modules import each other by bare name, as when run as files."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
