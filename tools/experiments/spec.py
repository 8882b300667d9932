"""An experiment's file: its rows, settings and seeds. docs/experiments.md describes it."""

import re
import runpy
import shlex
import sys
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

from checkout import ROOT
from fedmto_support.errors import blame, fail

T = TypeVar("T")
Choice = dict[str, Any]  # a value for each searched flag
PROFILES = Path(__file__).parent.parent / "profiles"
NAMES = {"FLAGS", "ROWS", "SETTINGS", "SEEDS", "SEARCH", "WINNERS"}
RESERVED = {"--out", "--name", "--seed"}  # each run gets its own


@dataclass
class Row:
    name: str
    script: Path
    flags: list[str] = field(default_factory=list)
    search: dict[str, list[Any]] = field(default_factory=dict)
    like: str = ""  # the row whose winners it takes
    cost: float = 1  # of a round, in FedAvg's

    @property
    def slug(self) -> str:
        return re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", self.name)


@dataclass
class Setting:
    name: str
    flags: list[str] = field(default_factory=list)
    without: list[str] = field(default_factory=list)  # rows
    seeds: list[int] = field(default_factory=list)  # in place of the experiment's
    partition: Path | None = None
    seconds: float = 0  # of a FedAvg round on one core


@dataclass
class Search:
    flags: list[str] = field(default_factory=list)
    on: list[str] = field(default_factory=list)  # settings
    shared: dict[str, list[Any]] = field(default_factory=dict)
    judges: list[str] = field(default_factory=list)  # the rows that pick the shared values
    probe_rounds: int = 2
    only: bool = False
    probes: list[str] = field(default_factory=list)  # settings; none stands for all


@dataclass
class Experiment:
    path: Path
    flags: list[str]
    rows: list[Row]
    settings: list[Setting]
    seeds: list[int]
    search: Search
    winners: Path | None


def profiles() -> list[str]:
    return sorted(path.stem for path in PROFILES.glob("[a-z]*.py"))


def words_of(flags: str | list[Any]) -> list[str]:
    if isinstance(flags, str):  # quotes group words, and a backslash is a Windows path's
        flags = shlex.split(flags.replace("\\", "\0"))
    words = [str(word).replace("\0", "\\") for word in flags]
    if taken := RESERVED & {word.partition("=")[0] for word in words}:
        raise ValueError(f"{min(taken)} is set for each run, and cannot be among the flags")
    return words


def find_script(name: str, beside: Path) -> Path:
    """Beside the experiment, or else one of ours, in a checkout or installed."""
    extra = name.removeprefix("extras/")
    for path in beside / name, ROOT / name, ROOT / "fedmto_extras" / extra, ROOT / "extras" / extra:
        if path.is_file():
            return path
    raise ValueError(f"there is no script {name} beside it or among ours")


def build(kind: Any, given: dict[str, Any], beside: Path) -> Any:
    known = {each.name: each for each in fields(kind)}
    if not isinstance(given, dict) or not given.keys() <= known.keys():
        raise ValueError(f"a {kind.__name__.lower()} takes {', '.join(known)}, not {given!r}")
    values: dict[str, Any] = given | {"flags": words_of(given.get("flags", ""))}
    for key in values.keys() & {"without", "seeds", "on", "probes", "judges"}:
        if not isinstance(values[key], list):
            raise ValueError(f"{key} must be a list, not {values[key]!r}")
    for key in values.keys() & {"search", "shared"}:
        for flag, tried in values[key].items():
            if not (flag.startswith("--") and isinstance(tried, list) and tried):
                raise ValueError(f'{key} must be like {{"--lr": [0.01, 0.1]}}, not {values[key]}')
            if flag in {word.partition("=")[0] for word in values["flags"]} | RESERVED:
                raise ValueError(f"{flag} is both searched and fixed")
    if "name" in values:
        values["name"] = str(values["name"])
    if "script" in values:
        values["script"] = find_script(values["script"], beside)
    if "partition" in values:
        values["partition"] = beside / values["partition"]
    return kind(**values)


def check_names(experiment: Experiment) -> None:
    rows, settings, search = experiment.rows, experiment.settings, experiment.search
    for folders in [row.slug for row in rows], [setting.name for setting in settings]:
        if not folders or len({name.casefold() for name in folders}) < len(folders):
            raise ValueError("ROWS and SETTINGS each need one entry or more, with distinct names")
    for setting in settings:
        parts = Path(setting.name).parts
        if not parts or Path(setting.name).anchor or {"..", "search"} & set(parts):
            raise ValueError(f"the setting's name {setting.name!r} cannot be its folder in OUT")
    named = [*search.judges, *(row.like for row in rows if row.like)]
    named += [name for setting in settings for name in setting.without]
    unknown = set(named) - {row.name for row in rows}
    if unknown := unknown | {*search.on, *search.probes} - {setting.name for setting in settings}:
        raise ValueError(f"it names {min(unknown)}, which is not among its rows or settings")
    for row in rows:
        if row.like and (row.search or any(r.like for r in rows if r.name == row.like)):
            raise ValueError(f"{row.name} must search, or be like a row that does, and not both")
    searched = set(search.on or [settings[0].name])
    if search.probes and (not search.probe_rounds or searched & set(search.probes)):
        raise ValueError("probes would not run on a searched setting, or with probe_rounds of 0")
    if bool(search.shared) != bool(search.judges):
        raise ValueError("a shared search needs both shared and judges")


def load(name: str) -> Experiment:
    path = PROFILES / f"{name}.py" if name in profiles() else Path(name).expanduser().absolute()
    if not path.is_file():
        fail(f"{name} is not a file, or one of {', '.join(profiles())}")
    with blame(name), mock.patch.object(sys, "path", [str(path.parent), *sys.path]):
        found = runpy.run_path(str(path))
        if "ROWS" not in found:
            raise ValueError("it has no ROWS: a method's script is a row of an experiment's file")
        if unknown := {key for key in found if key.isupper()} - NAMES:
            raise ValueError(f"{min(unknown)} is not one of {', '.join(sorted(NAMES))}")
        experiment = Experiment(
            path,
            words_of(found.get("FLAGS", "")),
            [build(Row, row, path.parent) for row in found["ROWS"]],
            [build(Setting, s, path.parent) for s in found.get("SETTINGS", [{"name": "all"}])],
            list(found.get("SEEDS", [0])),
            build(Search, found.get("SEARCH", {}), path.parent),
            path.parent / found["WINNERS"] if "WINNERS" in found else None,
        )
        if not experiment.seeds:
            raise ValueError("SEEDS is empty")
        check_names(experiment)
    return experiment
