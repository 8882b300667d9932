"""Write tables and figures into a folder of runs, or beside an archive of runs."""

import argparse
import os
import re
import sys
import tarfile
import tempfile
from collections.abc import Container
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

if not __package__:  # run as a file, which starts again as a module of its checkout
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(import_module("tools.report").main())

from fedmto_support import storage
from fedmto_support.messages import blame, fail, say

from . import Parser
from .profiles import _paper_report
from .reporting import sites, tidy, verdicts
from .reporting.columns import arrange
from .reporting.markup import as_csv, as_latex, as_markdown
from .reporting.runs import read_runs
from .reporting.tables import all_tables
lazy from .reporting.figures import draw_all  # matplotlib is optional

SIGNATURE = "Written by `tools/report.py`."
ENDING = f"""{SIGNATURE} A ± is the standard deviation over seeds or folds, and
`tables/scores.csv` has every score as a number.
"""
BOM = "\N{BYTE ORDER MARK}"  # by which a spreadsheet knows UTF-8
LISTING = "tables/files.txt"  # what the last report wrote, which alone the next may replace
REMOVABLE = r"(tables/)?[\w-]+\.(csv|tex|png|pdf)"


def percentage(text: str) -> float:
    if not 1 < float(text) <= 100:
        raise argparse.ArgumentTypeError(f"must be a percentage above 1, not {text}")
    return float(text)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", type=percentage, help="add rounds and upload to this accuracy")


def replace(folder: Path, files: dict[str, bytes]) -> None:
    """All of the last report or none of it, and nothing else."""
    index = folder / "tables.md"
    listing = folder / LISTING
    with blame(f"cannot read the last report in {folder}"):
        ours = index.exists() and SIGNATURE.encode() in index.read_bytes()
        listed = set(listing.read_text("utf-8").splitlines()) if listing.exists() else set()
    for name in files:
        known = ours if name == index.name else name in listed or (ours and not listed)
        if os.path.lexists(folder / name) and not known:
            fail(f"{folder / name} is not from a report, and would be overwritten: move it away")
    files[LISTING] = "".join(f"{name}\n" for name in sorted(files)).encode()
    storage.write({folder / name: content for name, content in files.items()})
    with blame(f"cannot clear {folder} of its last report"):
        for name in listed - files.keys():
            if re.fullmatch(REMOVABLE, name):
                (folder / name).unlink(missing_ok=True)


def write(
    runs: Path, folder: Path, target: float | None, without_seeds: Container[int] = ()
) -> list[verdicts.Answer]:
    """It gives each site's answer, where the data names its clients."""
    columns = arrange(read_runs(runs, without_seeds))
    for column in columns:
        column.planned_repeats = {
            (seed, fold) for seed, fold in column.planned_repeats if seed not in without_seeds
        }
    studies = list(filter(None, map(sites.study_of, columns)))
    sections = ["# Results\n"]
    answers = []
    tables = []
    for number, study in enumerate(studies, 1):
        if found := verdicts.answers(study):
            sections.append(verdicts.as_markdown(study, found))
            answers += found
        tables += verdicts.tables(study, f"-{number}" if len(studies) > 1 else "")
    tables += all_tables(columns, target)
    if papers := [column for column in columns if column.paper]:
        tables += _paper_report.tables(papers)

    texts = {"tables.md": "\n".join([*sections, *map(as_markdown, tables), ENDING])}
    texts["tables/scores.csv"] = BOM + tidy.as_csv(columns)
    for table in tables:
        texts[f"tables/{table.name}.csv"] = BOM + as_csv(table)
        texts[f"tables/{table.name}.tex"] = as_latex(table)
    files = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    drawn = "for figures, pip install matplotlib and run this again"
    if find_spec("matplotlib"):
        files |= draw_all(columns, studies, _paper_report.FIGURES)
        drawn = "the figures are beside it"
    replace(folder, files)
    say(f"wrote {folder / 'tables.md'}, and CSV and LaTeX in {folder / 'tables'}; {drawn}")
    return answers


def main(argv: list[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("folder", type=Path, help="searched for runs at any depth; or a .tar.xz")
    add_flags(parser)
    args = parser.parse_args(argv)
    if not args.folder.is_file():
        write(args.folder, args.folder, args.target)
        return
    with tempfile.TemporaryDirectory() as scratch:
        with blame(f"cannot unpack {args.folder}"), tarfile.open(args.folder) as archive:
            archive.extractall(scratch, filter="data")
        write(Path(scratch), args.folder.parent, args.target)


if __name__ == "__main__":
    main()
