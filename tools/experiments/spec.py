"""An experiment's file: its rows, settings and seeds. docs/experiments.md describes it."""

import re
import runpy
from dataclasses import dataclass, field, fields
from importlib import import_module
from pathlib import Path
from typing import Any

from common import split_flags
from fedmto_support.messages import blame, fail

from .. import ROOT
from .scripts import started_as

Choice = dict[str, Any]  # a value for each searched flag
PROFILES = Path(__file__).resolve().parent.parent / "profiles"
NAMES = {"EXTENDS", "FLAGS", "ROWS", "SETTINGS", "SEEDS", "SEARCH", "WINNERS", "FOLDS"}
RESERVED = {"--out", "--name", "--seed"}  # each run gets its own


@dataclass
class Row:
    name: str
    script: Path
    flags: list[str] = field(default_factory=list)
    search: dict[str, list[Any]] = field(default_factory=dict)
    like: str = ""  # the row whose best settings it takes, before any search of its own
    cost: float = 1  # of a round, in FedAvg's

    @property
    def slug(self) -> str:
        return re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", self.name)


@dataclass
class Setting:
    name: str
    flags: list[str] = field(default_factory=list)
    without: list[str] = field(default_factory=list)  # rows
    flags_of: dict[str, list[str]] = field(default_factory=dict)  # a row, in this setting alone
    seeds: list[int] = field(default_factory=list)  # in place of the experiment's
    partition: Path | None = None
    seconds: float = 0  # of a FedAvg round on one core
    paper: str = ""  # the paper's data set that it stands for
    named: bool = True  # in a report, by its name and not by its data and split


@dataclass
class Search:
    flags: list[str] = field(default_factory=list)
    on: list[Any] = field(default_factory=list)  # settings; in a file, also their names
    probes: list[Any] = field(default_factory=list)
    probe_rounds: int = 2


@dataclass
class Experiment:
    name: str
    flags: list[str]
    rows: list[Row]
    settings: list[Setting]
    seeds: list[int]
    search: Search
    best_settings: Path | None  # the search.json of a finished search
    folds: bool  # test on every fold, and then train on all the data


def profiles() -> list[str]:
    return sorted(path.stem for path in PROFILES.glob("[a-z]*.py"))


def words_of(flags: str | list[Any]) -> list[str]:
    words = split_flags(flags)
    if taken := RESERVED & {word.partition("=")[0] for word in words}:
        raise ValueError(f"{min(taken)} is set for each run, and cannot be among the flags")
    return words


def passed_on(flags: list[str]) -> list[str]:
    with blame("the command line"):
        return words_of(flags)


def find_script(name: str, beside: Path) -> Path:
    """Beside the experiment, or else one of ours, in a checkout or installed."""
    extra = name.removeprefix("extras/")
    for path in beside / name, ROOT / name, ROOT / "fedmto_extras" / extra, ROOT / "extras" / extra:
        if path.is_file():
            return path
    raise ValueError(f"there is no script {name} beside it or among ours")


def build(kind: Any, given: dict[str, Any], beside: Path) -> Any:
    known = [each.name for each in fields(kind)]
    if not isinstance(given, dict) or not given.keys() <= set(known):
        raise ValueError(f"a {kind.__name__.lower()} takes {', '.join(known)}, not {given!r}")
    values: dict[str, Any] = given | {"flags": words_of(given.get("flags", ""))}
    for key in values.keys() & {"without", "seeds", "on", "probes"}:
        if not isinstance(values[key], list):
            raise ValueError(f"{key} must be a list, not {values[key]!r}")
    for flag, tried in values.get("search", {}).items():
        if not (flag.startswith("--") and isinstance(tried, list) and tried):
            raise ValueError(f'search must be like {{"--lr": [0.01, 0.1]}}, not {values["search"]}')
        if flag in {word.partition("=")[0] for word in values["flags"]} | RESERVED:
            raise ValueError(f"{flag} is both searched and fixed")
    if "flags_of" in values:
        values["flags_of"] = {row: words_of(flags) for row, flags in values["flags_of"].items()}
    if "name" in values:
        values["name"] = str(values["name"])
    if "script" in values:
        values["script"] = find_script(values["script"], beside)
    if "partition" in values:
        values["partition"] = beside / values["partition"]
    return kind(**values)


def search_of(given: dict[str, Any], settings: list[Setting], beside: Path) -> Search:
    """With its settings written out. By default it is on the first, and probes all others."""

    def setting(entry: Any) -> Setting:
        if isinstance(entry, dict):
            return build(Setting, entry, beside)
        if named := [setting for setting in settings if setting.name == entry]:
            return named[0]
        raise ValueError(f"it names {entry}, which is not among its settings")

    search = build(Search, given, beside)
    on = [setting(entry) for entry in search.on] or settings[:1]
    probes = [setting(entry) for entry in search.probes]
    if probes and (not search.probe_rounds or any(probe in on for probe in probes)):
        raise ValueError("probes would not run on a searched setting, or with probe_rounds of 0")
    probes = [probe for probe in probes or settings if probe not in on and search.probe_rounds]
    return Search(search.flags, on, probes, search.probe_rounds)


def check_names(rows: list[Row], settings: list[Setting], search: Search) -> None:
    for folders in [row.slug for row in rows], [setting.name for setting in settings]:
        if not folders or len({name.casefold() for name in folders}) < len(folders):
            raise ValueError("ROWS and SETTINGS each need one entry or more, with distinct names")
    for setting in [*settings, *search.on, *search.probes]:
        parts = Path(setting.name).parts
        is_taken = any(part == "search" or part.startswith(".") for part in parts)
        if not parts or Path(setting.name).anchor or is_taken:
            raise ValueError(f"the setting's name {setting.name!r} cannot be its folder in OUT")
    named = {row.like for row in rows if row.like}
    named |= {name for setting in settings for name in [*setting.without, *setting.flags_of]}
    if unknown := named - {row.name for row in rows}:
        raise ValueError(f"it names {min(unknown)}, which is not among its rows")
    for row in rows:
        if any(other.like for other in rows if other.name == row.like):
            raise ValueError(f"{row.name} is like {row.like}, which is itself like another row")
        if row.search and any(row.name in setting.flags_of for setting in search.on):
            raise ValueError(f"{row.name} cannot be searched on a setting that has flags_of it")


def read(name: str, beside: Path) -> tuple[Path, dict[str, Any]]:
    """The file and its names, over those of the file that it extends. Rows and flags add up."""
    path = PROFILES / f"{name}.py" if name in profiles() else beside / Path(name).expanduser()
    if not path.is_file():
        fail(f"{name} is not a file, or one of {', '.join(profiles())}")
    if path.resolve().parent == PROFILES:
        found = vars(import_module(f"..profiles.{path.stem}", __package__))
    else:
        with started_as([str(path)]):
            found = runpy.run_path(str(path))
    found = {key: value for key, value in found.items() if key.isupper()}
    if not found.keys() & {"ROWS", "EXTENDS"}:
        raise ValueError("it has no ROWS: a method's script is a row of an experiment's file")
    if unknown := found.keys() - NAMES:
        raise ValueError(f"{min(unknown)} is not one of {', '.join(sorted(NAMES))}")
    base = read(found["EXTENDS"], path.parent)[1] if "EXTENDS" in found else {}
    rows = [build(Row, row, path.parent) for row in found.get("ROWS", [])]
    found["ROWS"] = base.get("ROWS", []) + rows
    found["FLAGS"] = base.get("FLAGS", []) + words_of(found.get("FLAGS", ""))
    if "SETTINGS" in found:
        found["SETTINGS"] = [build(Setting, setting, path.parent) for setting in found["SETTINGS"]]
    if found.get("WINNERS"):
        found["WINNERS"] = path.parent / found["WINNERS"]
    return path, base | found


def load(name: str) -> Experiment:
    with blame(name):
        path, found = read(name, Path.cwd())
        rows = found["ROWS"]
        settings = found.get("SETTINGS", [Setting("all", named=False)])
        search = search_of(found.get("SEARCH", {}), settings, path.parent)
        check_names(rows, settings, search)
        if not (seeds := list(found.get("SEEDS", [0]))):
            raise ValueError("SEEDS is empty")
    folds = bool(found.get("FOLDS"))
    best_settings = found.get("WINNERS")
    return Experiment(
        path.stem, found["FLAGS"], rows, settings, seeds, search, best_settings, folds
    )
