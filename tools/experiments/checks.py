"""Whether a job's folder holds what the job would compute now."""

import io
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

from fedmto_support import config
from fedmto_support.console import note
from fedmto_support.errors import Refusal, blame, fail
from fedmto_support.folder import Folder
from fedmto_support.records import Config, read_metrics, source_fingerprint

from ..reporting.runs import Result
from .jobs import Job

# The flags that decide what is loaded, and the settings that the data decides.
LOADING = "dataset data_dir image_size layout columns pixel_range pretrained finetune".split()
LOADING += "split pool validate keep_best clients new_clients model augment noise".split()
DECIDED = "split", "clients", "pool", "model", "image_size"


class Checker:
    """With `look_only` it takes a folder's word for its settings, and moves nothing."""

    def __init__(self, out: Path, keep_finished: bool = False, look_only: bool = False) -> None:
        self.out, self.keep_finished, self.look_only = out, keep_finished, look_only
        self._surveys, self._source = dict[str, Config](), cache(source_fingerprint)
        self._aside = (
            out / ".replaced" / f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 10**9}"
        )

    def survey(self, args: Namespace) -> Config:
        """What the data decides. Loading it here also downloads it just once."""
        key = repr([vars(args)[name] for name in LOADING])
        if key not in self._surveys:
            with redirect_stdout(io.StringIO()):  # the runs' logs have the notes
                args, data = config.with_data(args)
            self._surveys[key] = config.identify(data, args) | {k: vars(args)[k] for k in DECIDED}
        return self._surveys[key]

    def result(self, job: Job) -> Result | None:
        if not (old := Folder(job.folder).read_config()):
            return None
        diverged = (job.folder / "diverged.txt").exists()
        wanted = old | {"rounds": job.args.rounds}
        return Result(wanted, read_metrics(job.folder), diverged, job.folder)

    def succeeded(self, job: Job) -> bool:
        return bool((result := self.result(job)) and result.finished)

    def is_outdated(self, job: Job, result: Result) -> bool:
        if self.keep_finished and (result.finished or result.diverged):
            return False
        now = self._source(job.call[0])
        return result.config.get("source_changed") or result.config["source_fingerprint"] != now

    def difference(self, job: Job, result: Result) -> str:
        if result.reached > job.args.rounds:
            return f"was run with --rounds {result.reached}"
        if self.look_only:
            return ""
        new = config.settings_of(*job.call) | {"settings": list(vars(job.args))}
        new |= self.survey(job.args)
        names = result.finished and config.renamed(result.config, new)
        return config.conflict(result.config, new) or names or ""

    def is_done(self, job: Job, result: Result) -> bool:
        """A run that diverged would only do so again."""
        models = (job.folder / "models.pt").exists() or not job.args.save_models
        ended = result.diverged or (result.finished and models)
        return ended and result.config["name"] == job.args.name

    def todo(self, jobs: Sequence[Job]) -> list[Job]:
        """The jobs that are left. Runs of other code move aside, and of other settings stop it."""
        left, outdated, stale = [], [], []
        for job in jobs:
            if not self.look_only:
                self.survey(job.args)  # bad data is no fault of a folder's
            try:
                result = self.result(job)
            except Refusal as refusal:
                stale.append(str(refusal).removeprefix("error: "))
                continue
            if result and self.is_outdated(job, result):
                outdated.append(job)
            elif result and (difference := self.difference(job, result)):
                stale.append(f"{job.folder} {difference}")
            elif result and self.is_done(job, result):
                continue
            left.append(job)
        if stale:
            for line in stale[1:]:
                print(f"stale: {line}", file=sys.stderr)
            those = "that folder" if len(stale) == 1 else f"these {len(stale)} folders"
            fail(f"{stale[0]}: undo the change, move {those} away, or choose another OUT")
        if outdated and not self.look_only:
            self.move_aside(outdated)
        return left

    def move_aside(self, jobs: list[Job]) -> None:
        for job in jobs:
            place = self._aside / job.folder.relative_to(self.out)
            with blame(f"cannot move {job.folder} to {place}"):
                with Folder(job.folder).locked():  # refuses a run that is still going
                    place.parent.mkdir(parents=True, exist_ok=True)
                job.folder.rename(place)
        note(
            f"the code has changed since {len(jobs)} runs, such as {jobs[0].folder}, so they are "
            f"redone, and the old ones move to {self._aside}. --keep-finished keeps finished ones"
        )
