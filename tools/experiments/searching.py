"""The search, one flag at a time on validation data. Its only state is its run folders."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean

from fedmto_support import storage
from fedmto_support.messages import blame, fail, note, say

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
        if not shared["loss"] < RUINED * math.log(len(run.data["classes"])):
            return "ruined the shared model"
    return ""


def best_accuracy(run: Result) -> float:
    return run.best["accuracy"] if run.scored else 0


def protocol(job: Job) -> Choice:
    """A step size that wins for one network or batch size says little about another."""
    network = job.args.pretrained or job.args.model
    return {"--model": network, "--batch-size": job.args.batch_size}


def shown(choice: Choice) -> str:
    words = {True: "on", False: "off"}
    return " ".join(f"{k} {words[v] if isinstance(v, bool) else v}" for k, v in choice.items())


@dataclass
class BestSettings:
    """What a search found for each row, and the protocol that it was made for."""

    rows: dict[str, Choice] = field(default_factory=dict)
    made_for: dict[str, Choice] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path | None, rows: list[Row]) -> BestSettings:
        """Those of a finished search, but for rows that now try other flags or values."""
        if path is None:
            return cls()
        with blame(path, "WINNERS must name the search.json of a finished search"):
            found = json.loads(path.read_bytes())
            best = cls(found["rows"], found["made_for"])
        for row in rows:
            won = best.rows.get(row.name, {})
            if any(flag not in won or won[flag] not in tried for flag, tried in row.search.items()):
                best.rows.pop(row.name, None)
                best.made_for.pop(row.name, None)
        return best

    def of(self, row: Row) -> Choice:
        return self.rows.get(row.like, {}) | self.rows.get(row.name, {})

    def check(self, row: Row, job: Job) -> None:
        made_for = self.made_for.get(row.like or row.name, {})
        if not made_for.items() <= protocol(job).items():
            fail(
                f"{job.folder} has {shown(protocol(job))}, and the search was made for "
                f"{shown(made_for)}: pass --search, or search in an experiment of its own"
            )


class Search:
    """It goes as far as the finished runs allow. `waiting` then holds what it needs next."""

    def __init__(self, maker: Maker, known: BestSettings, checker: Checker, folder: Path) -> None:
        self.maker = maker
        self.checker = checker
        self.folder = folder
        self.plan = maker.experiment.search
        self.seed = maker.experiment.seeds[0]
        self.jobs: dict[Path, Job] = {}
        self.waiting: dict[Path, Job] = {}
        self.best = BestSettings(dict(known.rows), dict(known.made_for))
        self.edges: list[str] = []
        self.table = Table("search", CAPTION, [["", "flags", "accuracy", "note"]])
        for row in sorted(maker.experiment.rows, key=lambda row: bool(row.like)):
            waits_for_another = self.best.rows.get(row.like) == {}
            if row.search and row.name not in known.rows and not waits_for_another:
                self.best.rows[row.name] = self.tune(row)

    def runs(self, row: Row, choice: Choice, settings: list[Setting]) -> list[Result] | None:
        """One in each setting, or None while any is lacking."""
        jobs = []
        values = "".join(f"{flag}-{value}" for flag, value in choice.items()).replace("/", "_")
        choice = self.best.rows.get(row.like, {}) | choice
        for setting in settings:
            last = [*self.plan.flags, "--validate"]
            folder = self.folder
            if setting not in self.plan.on:
                last += ["--rounds", str(self.plan.probe_rounds)]
                folder = folder / "probes" / setting.name
            elif len(settings) > 1:
                folder /= setting.name
            folder /= f"{row.slug}{values}-seed{self.seed}"
            job = self.maker.job(row, setting, self.seed, folder, choice, last)
            fixed = {flag: value for flag, value in protocol(job).items() if flag not in choice}
            self.best.made_for.setdefault(row.name, fixed)
            jobs.append(self.jobs.setdefault(folder, job))
        todo = self.checker.todo(jobs)
        self.waiting |= {job.folder: job for job in todo}
        return None if todo else [result for job in jobs if (result := self.checker.result(job))]

    def tune(self, row: Row) -> Choice:
        """{} while runs are lacking. A flag that has not had its turn stays at its first value."""
        chosen: Choice = {flag: values[0] for flag, values in row.search.items()}
        for flag, values in row.search.items():
            choices = [chosen | {flag: value} for value in values]
            trials = [self.runs(row, choice, self.plan.on) or [] for choice in choices]
            if not all(trials):
                return {}
            faults = [fault_of(runs) for runs in trials]
            scores = [fmean(map(best_accuracy, runs)) for runs in trials]
            for best in sorted(range(len(values)), key=lambda i: -scores[i]):  # a tie to the first
                fault = faults[best] or self.probe(row, choices[best])
                if fault is None:
                    return {}
                faults[best] = fault
                if not fault:
                    break
            else:
                fail(
                    f"every value of {flag} is out for {row.name} ({faults[0]}): try smaller steps"
                )
            chosen = choices[best]

            notes = [f"out: {fault}" if fault else "" for fault in faults]
            are_numbers = all(type(value) in (int, float) for value in values)
            if are_numbers and len(values) > 1 and chosen[flag] in (min(values), max(values)):
                notes[best] = f"at the edge of {flag}"
                self.edges.append(f"{row.name} won with {flag} {chosen[flag]}")
            self.table.bold |= {(len(self.table.rows) + best, column) for column in (1, 2)}
            for choice, score, remark in zip(choices, scores, notes, strict=True):
                self.table.rows.append([row.name, shown(choice), f"{score:.2f}", remark])
        return chosen

    def probe(self, row: Row, choice: Choice) -> str | None:
        """What a brief run in the other settings shows against this choice; None while it lacks."""
        settings = [setting for setting in self.plan.probes if row.name not in setting.without]
        runs = self.runs(row, choice, settings)
        if runs is None:
            return None
        for setting, run in zip(settings, runs, strict=True):
            if fault := fault_of([run]):
                return f"{fault} in {setting.name}"
        return ""

    def write(self) -> None:
        best = json.dumps(asdict(self.best), indent=2) + "\n"
        files = {"search.md": as_markdown(self.table), "search.json": best}
        storage.write({self.folder / name: text.encode() for name, text in files.items()})
        say(f"wrote {self.folder / 'search.md'} and search.json")
        for edge in self.edges:
            note(f"{edge}, at the edge of its values")
