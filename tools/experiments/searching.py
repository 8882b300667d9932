"""The search, one flag at a time on validation data. Its only state is its run folders."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import common
from markup import Table, as_markdown
from results import Result

from .checks import Checker
from .jobs import Job, Maker
from .spec import Choice, Row, Setting

OUT = -math.inf  # the score of a value that blew up
CAPTION = "Validation accuracy in the best round, %"


def score_of(runs: Sequence[Result]) -> float:
    if any(run.diverged or run.blown_up for run in runs):
        return OUT
    return fmean(run.best["accuracy"] for run in runs)


def protocol(job: Job) -> Choice:
    """A step size that wins for one network or batch size says little about another."""
    return {"--model": job.args.model, "--batch-size": job.args.batch_size}


@dataclass
class Winners:
    shared: Choice = field(default_factory=dict)
    rows: dict[str, Choice] = field(default_factory=dict)
    made_for: dict[str, Choice] = field(default_factory=dict)  # by row; "" is for the shared

    @classmethod
    def read(cls, path: Path, rows: list[Row]) -> "Winners":
        with common.blame(path, "WINNERS must name the search.json of a finished search"):
            winners = cls(**json.loads(path.read_bytes()))
        for row in rows:
            found = winners.rows.get(row.name, {})
            for flag, values in row.search.items():
                if flag not in found or found[flag] not in values:
                    common.fail(f"{path} did not search these values of {flag} for {row.name}")
        return winners

    def of(self, row: Row) -> Choice:
        return self.rows.get(row.like or row.name, {})

    def check(self, row: Row, job: Job) -> None:
        for key in {"", row.like or row.name} & self.made_for.keys():
            if not self.made_for[key].items() <= protocol(job).items():
                common.fail(
                    f"{job.folder} has {shown(protocol(job))}, and the search was made for "
                    f"{shown(self.made_for[key])}: search again, in an experiment of its own"
                )


def shown(choice: Choice) -> str:
    words = {True: "on", False: "off"}
    return " ".join(f"{k} {words[v] if isinstance(v, bool) else v}" for k, v in choice.items())


class Search:
    """It goes as far as the finished runs allow. `waiting` then holds what it needs next."""

    def __init__(self, maker: Maker, checker: Checker, folder: Path, seeds: list[int]) -> None:
        self.maker, self.checker, self.folder, self.seeds = maker, checker, folder, seeds
        self.plan, settings = maker.experiment.search, maker.experiment.settings
        self.on = [s for s in settings if s.name in self.plan.on] or settings[:1]
        probed = [s for s in settings if s.name in self.plan.probes] or settings
        self.probed = [s for s in probed if s not in self.on and self.plan.probe_rounds]
        self.jobs, self.waiting = dict[Path, Job](), dict[Path, Job]()
        self.winners = Winners()
        self.table = Table("search", CAPTION, [["", "flags", "accuracy", "note"]], set())

        rows = maker.experiment.rows
        if self.plan.shared:
            judges = [row for row in rows if row.name in self.plan.judges]
            self.winners.shared = self.tune(judges, self.plan.shared, shared=True)
        if not self.waiting:
            for row in rows:
                if row.search:
                    self.winners.rows[row.name] = self.tune([row], row.search, shared=False)

    def runs(self, rows: list[Row], choice: Choice, shared: bool, setting: Setting) -> list[Result]:
        """One for each row and seed, or none while any is lacking."""
        last, folder, seeds = [*self.plan.flags, "--validate"], self.folder, self.seeds
        if setting not in self.on:
            last += ["--rounds", str(self.plan.probe_rounds)]
            folder, seeds = folder / "probes" / setting.name, seeds[:1]
        elif len(self.on) > 1:
            folder /= setting.name
        values = "".join(f"{flag}-{value}" for flag, value in choice.items()).replace("/", "_")
        choices = (choice, {}) if shared else (self.winners.shared, choice)
        jobs = []
        for row, seed in ((row, seed) for row in rows for seed in seeds):
            path = folder / f"{row.slug}{values}-seed{seed}"
            job = self.maker.job(row, setting, seed, path, *choices, last)
            fixed = {k: v for k, v in protocol(job).items() if k not in choice | self.plan.shared}
            self.winners.made_for.setdefault("" if shared else row.name, fixed)
            jobs.append(self.jobs.setdefault(path, job))
        todo = self.checker.todo(jobs)
        self.waiting |= {job.folder: job for job in todo}
        return [] if todo else [result for job in jobs if (result := self.checker.result(job))]

    def tune(self, rows: list[Row], knobs: dict[str, list[Any]], shared: bool) -> Choice:
        """A flag that has not had its turn stays at its first value, which also wins a tie."""
        name = " and ".join(row.name for row in rows)
        others = [s for s in self.probed if rows[0].name not in s.without]
        chosen = {flag: values[0] for flag, values in knobs.items()}
        for flag, values in knobs.items():
            choices = [chosen | {flag: value} for value in values]
            trials = [[self.runs(rows, c, shared, s) for s in self.on] for c in choices]
            if not all(map(all, trials)):
                return {}
            scores = [score_of([run for runs in trial for run in runs]) for trial in trials]
            notes = {}
            for best in sorted(range(len(values)), key=lambda i: -scores[i]):
                if scores[best] == OUT:
                    common.fail(f"{name} blew up with every value of {flag}: try smaller steps")
                probes = {s.name: self.runs(rows, choices[best], shared, s) for s in others}
                if not all(probes.values()):
                    return {}
                unstable = [setting for setting, runs in probes.items() if score_of(runs) == OUT]
                if not unstable:
                    break
                notes[best] = f"out: blew up in {', '.join(unstable)}"
            chosen = choices[best]
            numbers = all(type(value) in (int, float) for value in values)
            if numbers and len(values) > 1 and chosen[flag] in (min(values), max(values)):
                notes[best] = f"at the edge of {flag}"
            for i, (choice, score) in enumerate(zip(choices, scores, strict=True)):
                add_trial(self.table, name, choice, score, i == best, notes.get(i, ""))
        return chosen

    def write(self) -> None:
        with common.blame(f"cannot write into {self.folder}"):
            (self.folder / "search.md").write_bytes(as_markdown(self.table).encode())
            text = json.dumps(asdict(self.winners), indent=2) + "\n"
            (self.folder / "search.json").write_bytes(text.encode())


def add_trial(table: Table, name: str, choice: Choice, score: float, won: bool, note: str) -> None:
    if won:
        table.bold |= {(len(table.rows), 1), (len(table.rows), 2)}
    table.rows.append([name, shown(choice), "blew up" if score == OUT else f"{score:.2f}", note])
