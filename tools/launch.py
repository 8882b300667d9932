"""Run shell commands from standard input, as tools/experiment.py runs an experiment's jobs.

Each line is an estimate in core-seconds, a tab, and a command that runs a script with --out.
"""

import queue
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import checkout  # noqa: F401
import common
from experiments import jobs, running
from experiments.checks import Checker
from experiments.running import devices  # noqa: F401
from fedmto_support.console import say


def split(command: str) -> list[str]:
    """Only bash reads all of its own quoting."""
    printed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"], text=True)
    return printed.split("\0")[:-1]


@dataclass
class Job:
    seconds: int
    command: str
    flags: dict[str, str]

    @classmethod
    def parse(cls, line: str) -> "Job":
        seconds, command = line.rstrip("\n").split("\t", 1)
        words, flags = split(command)[2:], {}
        for word, after in zip(words, [*words[1:], "--"], strict=True):
            if word.startswith("--"):
                flags[word[2:].replace("-", "_")] = "True" if after.startswith("--") else after
        return cls(int(seconds), command, flags)

    @property
    def folder(self) -> Path:
        return Path(self.flags["out"])

    def finished(self, checker: Checker | None = None) -> bool:
        """A run with other flags goes to its script, which refuses it by name."""
        checker, job = (
            checker or Checker(load_data=False),
            jobs.Job(split(self.command), self.folder),
        )
        try:
            result = checker.result(job)
        except common.Refusal:
            return False
        return bool(result and result.finished and checker.done(job, result))

    def in_a_shell(self) -> jobs.Job:
        return jobs.Job(["bash", "-c", self.command], self.folder)


def run_job(job: Job, free: "queue.SimpleQueue[str]") -> str:
    return running.run_one(job.in_a_shell(), free)


def main() -> None:
    parser = common.Parser(description=__doc__)
    parser.add_argument("--list", action="store_true", help="print the commands and run nothing")
    parser.add_argument("--jobs", type=common.whole, default=0, help="0 is one per GPU or core")
    parser.add_argument("--title", default="runs")
    args = parser.parse_args()
    listed = sorted(map(Job.parse, sys.stdin), key=lambda job: -job.seconds)
    if args.list:
        say("\n".join(job.command.strip() for job in listed))
        return
    checker, slots = Checker(), running.slots(args.jobs)
    todo = [job for job in listed if not job.finished(checker)]
    seconds = sum(job.seconds for job in todo)
    running.announce(args.title, len(todo), len(listed), len(slots), seconds)
    if failed := running.run_all([job.in_a_shell() for job in todo], slots):
        common.fail(f"{len(failed)} of {len(todo)} runs failed; each has a .log beside its folder")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("interrupted; the same command continues", file=sys.stderr)
        sys.exit(130)
