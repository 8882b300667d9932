"""Write tables, figures and a scorecard of the paper's claims into a folder of runs."""

import argparse
import gc
import importlib.util
import re
from pathlib import Path

import checkout  # noqa: F401
from claims import scorecard
from fedmto_support.console import few, note, say
from fedmto_support.errors import blame
from fedmto_support.parsing import Parser, flag_type
from markup import as_csv, as_latex, as_markdown
from results import arrange, read_runs
from tables import all_tables

INTRO = """# Results

Written by `tools/report.py`. With several seeds, a cell is the mean ± the standard deviation over
seeds. Bold marks the best of a column that is wholly run, and all within the seeds' margin of it.
A best round is picked by the very accuracy that it reports, so it is optimistic.
"""
WRITTEN = "tables/files.txt"  # what the last report wrote, so that the next can clear it away
OURS = (
    r"(tables/[\w-]+\.(csv|tex)|(figure\d|curves|ablation|labels|clients|splits)-[\w-]*\.(png|pdf))"
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    percent = flag_type(float, "a percentage above 1", lambda value: 1 < value <= 100)
    parser.add_argument("--repeats", type=Path, help="a folder with more seeds, for their spread")
    parser.add_argument("--target", type=percent, help="add rounds and upload to this accuracy")


def clear_obsolete(folder: Path, written: list[Path]) -> None:
    """Only files that a report is known to have written are deleted."""
    names, listing = {path.relative_to(folder).as_posix() for path in written}, folder / WRITTEN
    before = listing.read_text("utf-8").splitlines() if listing.exists() else []
    beside = (
        path.relative_to(folder).as_posix()
        for path in [*folder.glob("*"), *folder.glob("tables/*")]
    )
    strays = []
    for name in sorted(name for name in beside if re.fullmatch(OURS, name) and name not in names):
        if name in before:
            (folder / name).unlink()
        else:
            strays.append(name)
    if strays:
        note(f"these are not from this report, and may be obsolete: {few(strays)}")
    listing.write_bytes("".join(f"{name}\n" for name in sorted(names)).encode())


def write(folder: Path, repeats: Path | None = None, target: float | None = None) -> None:
    runs = read_runs(folder)
    columns = arrange(runs)
    repeated = arrange(runs + read_runs(repeats)) if repeats else columns
    tables = all_tables(columns, repeated, target)
    if claims := scorecard(columns, repeated):
        tables.append(claims)
    files = {folder / "tables.md": "\n".join([INTRO, *map(as_markdown, tables)]).encode()}
    for table in tables:
        files[folder / f"tables/{table.name}.csv"] = as_csv(table).encode("utf-8-sig")
        files[folder / f"tables/{table.name}.tex"] = as_latex(table).encode()
    with blame(f"cannot write into {folder}"):
        (folder / "tables").mkdir(exist_ok=True)
        for path, content in files.items():
            path.write_bytes(content)
        say(f"wrote {folder / 'tables.md'}, and CSV and LaTeX in {folder / 'tables'}")
        drawn = []
        if importlib.util.find_spec("matplotlib"):
            from figures import draw_all

            drawn = draw_all(columns, folder)
            say(f"wrote, as PNG and PDF, {', '.join(path.stem for path in drawn[::2])}")
        else:
            say("for the figures, pip install matplotlib and run this again")
        clear_obsolete(folder, [*files, *drawn])


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="searched for run folders at any depth")
    add_flags(parser)
    args = parser.parse_args(argv)
    gc.disable()  # it would search all the metrics again and again, for a third of the time
    try:
        write(args.folder, args.repeats, args.target)
    finally:
        gc.enable()


if __name__ == "__main__":
    main()
