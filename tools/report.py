"""Write tables and figures into a folder of runs, or beside an archive of runs."""

import argparse
import os
import re
import sys
import tarfile
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

if not __package__:  # run as a file, which starts again as a module of its checkout
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(import_module("tools.report").main())

from fedmto_support import writing
from fedmto_support.console import say
from fedmto_support.errors import blame, fail
from fedmto_support.flags import Parser, flag_type

from .profiles import _paper_report
from .reporting import sites
from .reporting.markup import as_csv, as_latex, as_markdown
from .reporting.runs import arrange, read_runs
from .reporting.tables import all_tables

SIGNATURE = "Written by `tools/report.py`."
INTRO = f"""# Results

{SIGNATURE} With several seeds, a cell is the mean ± the standard deviation over
seeds, and bold marks the best of a column and all that the seeds cannot tell from it: those within
the 95% interval of their paired difference. A method at or below the floor is never bold.
"""
LISTING = "tables/files.txt"  # what the last report wrote, which alone the next may replace
REMOVABLE = r"(tables/)?[\w-]+\.(csv|tex|png|pdf)"


def add_flags(parser: argparse.ArgumentParser) -> None:
    percent = flag_type(float, "a percentage above 1", lambda value: 1 < value <= 100)
    parser.add_argument("--target", type=percent, help="add rounds and upload to this accuracy")


def replace(folder: Path, files: dict[str, bytes]) -> None:
    """All of the last report or none of it, and nothing else."""
    with blame(f"cannot read the last report in {folder}"):
        index, listing = folder / "tables.md", folder / LISTING
        ours = index.exists() and SIGNATURE.encode() in index.read_bytes()
        listed = set(listing.read_text("utf-8").splitlines()) if listing.exists() else set()
    for name in files:
        known = ours if name == index.name else name in listed or (ours and not listed)
        if os.path.lexists(folder / name) and not known:
            fail(f"{folder / name} is not from a report, and would be overwritten: move it away")
    files[LISTING] = "".join(f"{name}\n" for name in sorted(files)).encode()
    writing.write({folder / name: content for name, content in files.items()})
    with blame(f"cannot clear {folder} of its last report"):
        for name in listed - files.keys():
            if re.fullmatch(REMOVABLE, name):
                (folder / name).unlink(missing_ok=True)


def write(runs: Path, folder: Path, target: float | None) -> None:
    columns = arrange(read_runs(runs))
    tables, named = all_tables(columns, target), list(filter(sites.described, columns))
    for i, column in enumerate(named, 1):
        tables += sites.site_tables(column, f"-{i}" if named[1:] else "")
    if papers := [column for column in columns if column.paper]:
        tables += _paper_report.tables(papers)
    texts = {"tables.md": "\n".join([INTRO, *map(as_markdown, tables)])}
    for table in tables:
        texts[f"tables/{table.name}.csv"] = "\N{BYTE ORDER MARK}" + as_csv(table)
        texts[f"tables/{table.name}.tex"] = as_latex(table)
    files = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    drawn = "for figures, pip install matplotlib and run this again"
    if find_spec("matplotlib"):
        from .reporting.figures import draw_all

        files |= draw_all(columns, _paper_report.FIGURES)
        drawn = "the figures are beside it"
    replace(folder, files)
    say(f"wrote {folder / 'tables.md'}, and CSV and LaTeX in {folder / 'tables'}; {drawn}")


def main(argv: list[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("folder", type=Path, help="searched for runs at any depth; or a .tar.xz")
    add_flags(parser)
    args = parser.parse_args(argv)
    if not args.folder.is_file():
        return write(args.folder, args.folder, args.target)
    with tempfile.TemporaryDirectory() as scratch:
        with blame(f"cannot unpack {args.folder}"), tarfile.open(args.folder) as archive:
            archive.extractall(scratch, filter="data")
        write(Path(scratch), args.folder.parent, args.target)


if __name__ == "__main__":
    main()
