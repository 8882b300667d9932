"""Whether a job's folder holds what the job would compute now."""

import io
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import common
from fedmto_support import LOADING
from fedmto_support.folder import identity, records, source
from fedmto_support.folder.records import State
from fedmto_support.folder.run_folder import RunFolder, locked
from fedmto_support.messages import InputError, blame, fail, note

from ..reporting.runs import Result
from .jobs import Job

# The settings that decide what common.load_data gives.
DECIDE_DATA = [*LOADING, "dataset", "split", "validate", "keep_best"]


class Checker:
    """With `look_only` it takes a folder's word for its settings, and moves nothing."""

    def __init__(self, out: Path, keep_finished: bool = False, look_only: bool = False) -> None:
        self.out = out
        self.keep_finished = keep_finished
        self.look_only = look_only
        self._loaded: set[str] = set()
        self._latest: dict[str, common.Data] = {}  # one, since each may take gigabytes
        self._planned: dict[str, RunFolder] = {}
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 10**9}"
        self._aside = out / ".replaced" / stamp

    def data(self, job: Job) -> common.Data:
        """Loading it here also downloads and encodes it just once, and on all cores."""
        key = data_key(job)
        if key not in self._latest:
            self._latest.clear()
            with (
                redirect_stdout(io.StringIO()),
                common.one_line_errors(),
            ):  # the logs have the notes
                self._latest[key] = common.load_data(common.updated(job.args, workers=None))
            self._loaded.add(key)
        return self._latest[key]

    def planned(self, job: Job) -> RunFolder:
        """The folder as the job would describe it."""
        if job.line not in self._planned:
            data = self.data(job)
            with redirect_stdout(io.StringIO()):
                args = common.settled(job.args, data)
                parts = common.partition(data, args)
            self._planned[job.line] = common.folder_for(job.script, args, data, parts)
        return self._planned[job.line]

    def result(self, job: Job) -> Result | None:
        config = records.read_config(job.folder)
        return Result(config, records.read_metrics(job.folder), job.folder) if config else None

    def succeeded(self, job: Job) -> bool:
        result = self.result(job)
        return result is not None and self.is_done(job, result) and not result.diverged

    def is_outdated(self, job: Job, result: Result) -> bool:
        if self.keep_finished and (result.finished or result.diverged):
            return False
        now = result.config | {"code": source.describe(Path(job.script), Path(common.__file__))}
        is_mixed = result.config["code"].get("source_changed", False)
        return is_mixed or bool(identity.differences(result.config, now, "code"))

    def conflict(self, job: Job, result: Result) -> str:
        if result.reached > job.args.rounds:
            return f"was run with --rounds {result.reached}"
        if self.look_only:
            return ""
        planned = self.planned(job)
        renaming = identity.renaming(result.config, planned.config) if result.finished else ""
        return planned.conflict(result.config) or planned.later_flag(result.config) or renaming

    def is_done(self, job: Job, result: Result) -> bool:
        if result.settings["name"] != job.args.name:
            return False
        if result.diverged:  # it would only do so again
            return True
        lacks_models = job.args.save_models and not (job.folder / "models.pt").exists()
        is_whole = result.state is State.FINISHED and not lacks_models
        return is_whole and result.reached == job.args.rounds and not job.unfinished.exists()

    def todo(self, jobs: Sequence[Job]) -> list[Job]:
        """The jobs that are left. Runs of other code move aside, and of other settings stop it."""
        left = []
        outdated = []
        stale = []
        for job in sorted(jobs, key=data_key):
            if not self.look_only and data_key(job) not in self._loaded:
                self.data(job)  # bad data is no fault of a folder's
            try:
                result = self.result(job)
            except InputError as error:
                stale.append(str(error).removeprefix("error: "))
                continue
            if result and self.is_outdated(job, result):
                outdated.append(job)
            elif result and (conflict := self.conflict(job, result)):
                stale.append(f"{job.folder} {conflict}")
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

    def release_data(self) -> None:
        self._latest.clear()

    def move_aside(self, jobs: list[Job]) -> None:
        for job in jobs:
            place = self._aside / job.folder.relative_to(self.out)
            with blame(f"cannot move {job.folder} to {place}"):
                with locked(job.folder):  # refuses a run that is still going
                    place.parent.mkdir(parents=True, exist_ok=True)
                job.folder.rename(place)
        note(
            f"the code has changed since {len(jobs)} runs, such as {jobs[0].folder}, so they are "
            f"redone, and the old ones move to {self._aside}. --keep-finished keeps finished ones"
        )


def data_key(job: Job) -> str:
    return repr([vars(job.args)[key] for key in DECIDE_DATA])
