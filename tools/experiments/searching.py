"""The search, one flag at a time on validation data. Its only state is its run folders."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from fedmto_support import writing
from fedmto_support.console import note, say
from fedmto_support.errors import blame, fail

from ..reporting.markup import Table, as_markdown
from ..reporting.runs import Result
from .checks import Checker
from .jobs import Job, Maker
from .spec import Choice, Row, Setting

RUINED = 2  # a shared model's loss, in that of answering every class alike
CAPTION = "Validation accuracy in the best round, %"


def fault_of(runs: Sequence[Result]) -> str:
    """Why these runs rule a value out, or ""."""
    if any(run.diverged or run.blown_up for run in runs):
        return "blew up"
    for run in runs:
        shared = run.metrics[-1].get("also", {}).get("shared", {"loss": 0})
        if not shared["loss"] < RUINED * math.log(len(run.config["classes"])):
            return "ruined the shared model"
    return ""


def protocol(job: Job) -> Choice:
    """A step size that wins for one network or batch size says little about another."""
    network = job.args.pretrained or job.args.model
    return {"--model": network, "--batch-size": job.args.batch_size}


def shown(choice: Choice) -> str:
    words = {True: "on", False: "off"}
    return " ".join(f"{k} {words[v] if isinstance(v, bool) else v}" for k, v in choice.items())


@dataclass
class Winners:
    rows: dict[str, Choice] = field(default_factory=dict)
    made_for: dict[str, Choice] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path | None, rows: list[Row]) -> "Winners":
        """Those of a finished search, but for rows that now try other flags or values."""
        if path is None:
            return cls()
        with blame(path, "WINNERS must name the search.json of a finished search"):
            found = json.loads(path.read_bytes())
            if found.get("shared"):
                fail(
                    f"{path} has shared winners: move {shown(found['shared'])} from there to FLAGS"
                )
            winners = cls(found["rows"], found["made_for"])
        for row in rows:
            won = winners.rows.get(row.name, {})
            if any(flag not in won or won[flag] not in tried for flag, tried in row.search.items()):
                winners.rows.pop(row.name, None)
                winners.made_for.pop(row.name, None)
        return winners

    def of(self, row: Row) -> Choice:
        return self.rows.get(row.like or row.name, {})

    def check(self, row: Row, job: Job) -> None:
        made_for = self.made_for.get(row.like or row.name, {})
        if not made_for.items() <= protocol(job).items():
            fail(
                f"{job.folder} has {shown(protocol(job))}, and the search was made for "
                f"{shown(made_for)}: pass --search, or search in an experiment of its own"
            )


class Search:
    """It goes as far as the finished runs allow. `waiting` then holds what it needs next."""

    def __init__(self, maker: Maker, known: Winners, checker: Checker, folder: Path) -> None:
        self.maker, self.checker, self.folder = maker, checker, folder
        self.plan, self.seed = maker.experiment.search, maker.experiment.seeds[0]
        self.jobs, self.waiting = dict[Path, Job](), dict[Path, Job]()
        self.winners, self.edges = Winners(dict(known.rows), dict(known.made_for)), list[str]()
        self.table = Table("search", CAPTION, [["", "flags", "accuracy", "note"]], set())
        for row in maker.experiment.rows:
            if row.search and row.name not in known.rows:
                self.winners.rows[row.name] = self.tune(row)

    def runs(self, row: Row, choice: Choice, settings: list[Setting]) -> list[Result] | None:
        """One in each setting, or None while any is lacking."""
        jobs, values = [], "".join(f"{k}-{v}" for k, v in choice.items()).replace("/", "_")
        for setting in settings:
            last, folder = [*self.plan.flags, "--validate"], self.folder
            if setting not in self.plan.on:
                last += ["--rounds", str(self.plan.probe_rounds)]
                folder = folder / "probes" / setting.name
            elif len(settings) > 1:
                folder /= setting.name
            folder /= f"{row.slug}{values}-seed{self.seed}"
            job = self.maker.job(row, setting, self.seed, folder, choice, last)
            fixed = {flag: value for flag, value in protocol(job).items() if flag not in choice}
            self.winners.made_for.setdefault(row.name, fixed)
            jobs.append(self.jobs.setdefault(folder, job))
        todo = self.checker.todo(jobs)
        self.waiting |= {job.folder: job for job in todo}
        return None if todo else [result for job in jobs if (result := self.checker.result(job))]

    def tune(self, row: Row) -> Choice:
        """A flag that has not had its turn stays at its first value, which also wins a tie."""
        probed = [setting for setting in self.plan.probes if row.name not in setting.without]
        chosen: dict[str, Any] = {flag: values[0] for flag, values in row.search.items()}
        for flag, values in row.search.items():
            choices = [chosen | {flag: value} for value in values]
            trials = [self.runs(row, choice, self.plan.on) or [] for choice in choices]
            if not all(trials):
                return {}
            notes = [fault and f"out: {fault}" for fault in map(fault_of, trials)]
            scores = [
                fmean(r.best["accuracy"] if r.metrics else 0 for r in runs) for runs in trials
            ]
            for best in sorted(range(len(values)), key=lambda i: -scores[i]):
                if not notes[best]:
                    if (probes := self.runs(row, choices[best], probed)) is None:
                        return {}
                    pairs = zip(probed, probes, strict=True)
                    faults = [f"{f} in {s.name}" for s, run in pairs if (f := fault_of([run]))]
                    if not faults:
                        break
                    notes[best] = f"out: {faults[0]}"
            else:
                fail(f"every value of {flag} is out for {row.name} ({notes[0]}): try smaller steps")
            chosen = choices[best]
            numbers = all(type(value) in (int, float) for value in values)
            if numbers and len(values) > 1 and chosen[flag] in (min(values), max(values)):
                notes[best] = f"at the edge of {flag}"
                self.edges.append(f"{row.name} won with {flag} {chosen[flag]}")
            self.table.bold |= {(len(self.table.rows) + best, column) for column in (1, 2)}
            for choice, score, remark in zip(choices, scores, notes, strict=True):
                self.table.rows.append([row.name, shown(choice), f"{score:.2f}", remark])
        return chosen

    def write(self) -> None:
        table, winners = as_markdown(self.table), json.dumps(asdict(self.winners), indent=2) + "\n"
        files = {"search.md": table, "search.json": winners}
        writing.write({self.folder / name: text.encode() for name, text in files.items()})
        say(f"wrote {self.folder / 'search.md'} and search.json")
        for edge in self.edges:
            note(f"{edge}, at the edge of its values")
