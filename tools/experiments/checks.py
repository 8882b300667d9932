"""Whether a job's folder holds what the job would compute now."""

import copy
import io
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import common
from fedmto_support import config, console
from fedmto_support.flags import options_of
from fedmto_support.folder import Folder
from fedmto_support.records import source_fingerprint
from results import Result

from .jobs import Job

SURVEYED = ("data_fingerprint", "stored_shape", "image_size", "split", "clients")


class Checker:
    """With `load_data` false it takes a folder's word for the data, and loads none."""

    def __init__(self, load_data: bool = True) -> None:
        self.load_data, self._surveys = load_data, dict[str, dict[str, Any]]()
        self._edited, self._warned = set[str](), set[str]()

    def survey(self, args: Any) -> dict[str, Any]:
        """What the data settles. Each data set loads once, which also downloads it once."""
        reading = [options_of(args)[key] for key in ("layout", "columns", "pixel_range")]
        key = repr([args.dataset, args.data_dir, args.image_size, *reading])
        if key not in self._surveys:
            console.progress(f"reading {args.dataset}")
            probe = copy.copy(args)
            probe.split = None
            with redirect_stdout(io.StringIO()):  # the runs' logs have the notes
                data = common.load_data(probe)
            found: dict[str, Any] = {"data_fingerprint": config.data_fingerprint(data, args.pool)}
            found["stored_shape"] = list(data.x.shape[1:])
            self._surveys[key] = {name: (vars(probe) | found)[name] for name in SURVEYED}
        return self._surveys[key]

    def result(self, job: Job) -> Result | None:
        """What the folder holds, if anything. A run of something else is refused by name."""
        old, args = Folder(job.folder).read_config(), job.args
        data = self.survey(args) if self.load_data else old
        if not old:
            return None
        new = config.settings_of(args) | {"algorithm": config.algorithm_of(job.call[0])}
        new |= {"data_fingerprint": data["data_fingerprint"], "split": args.split or data["split"]}
        new["image_size"] = args.image_size or data["image_size"]
        new["stored_shape"] = data.get("stored_shape", [])  # which an older folder lacks
        if new["split"] == "given":
            new["clients"] = data["clients"]
        diverged = (job.folder / "diverged.txt").exists()
        wanted = old | {"rounds": args.rounds}
        result = Result(wanted, common.read_metrics(job.folder), diverged, job.folder)
        difference = config.conflict(old, new, args)
        if result.reached > args.rounds:
            difference = difference or f"was run with --rounds {result.reached}, not {args.rounds}"
        if difference:
            common.fail(f"{job.folder} {difference}")
        return result

    def edited(self, job: Job, result: Result) -> bool:
        then = result.config["source_fingerprint"]
        return result.config.get("source_changed", False) or then != source_fingerprint(job.call[0])

    def done(self, job: Job, result: Result | None) -> bool:
        """A run that diverged would only do so again, unless its source has changed."""
        if result is None or result.config["name"] != (job.args.name or result.config["algorithm"]):
            return False
        if result.diverged:
            return not self.edited(job, result)
        return result.finished and result.config["save_models"] >= job.args.save_models

    def todo(self, jobs: Sequence[Job]) -> list[Job]:
        """The jobs that are left. It names every stale folder before anything runs."""
        left, stale = [], []
        for job in jobs:
            if self.load_data:
                self.survey(job.args)  # bad data is no fault of a folder's
            try:
                result = self.result(job)
            except common.Refusal as refusal:
                stale.append(str(refusal).removeprefix("error: "))
                continue
            if not self.done(job, result):
                left.append(job)
            if result and self.edited(job, result):
                self._edited.add(str(job.folder))
        if stale:
            for line in stale[1:]:
                print(f"stale: {line}", file=sys.stderr)
            those = "that folder" if len(stale) == 1 else f"these {len(stale)} folders"
            common.fail(f"{stale[0]}: undo the change, delete {those}, or choose another OUT")
        return left

    def warn_of_edits(self) -> None:
        """Once for each run that `todo` has met."""
        if edited := sorted(self._edited - self._warned):
            self._warned |= set(edited)
            console.warn(
                "the source has changed since the runs below, which are kept. To redo "
                "them, delete their folders or choose another OUT:\n  " + "\n  ".join(edited)
            )
