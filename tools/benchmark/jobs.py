"""Every job but a round, through its real command, at a usual size and at ten times that."""

import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from .. import ROOT
from .timing import Turn, peak, print_table, ratio, seconds, timed

FOLDER = "--dataset ../scans --layout client/class"
FROZEN = f"{FOLDER} --pretrained resnet18.a1_in1k --image-size 64"
IMAGE_FOLDER = "tools/benchmark/image_folder.py ../scans 32"
TIMM = "tools/benchmark/image_folder.py ../scans 64 resnet18.a1_in1k"
TRAIN = f"fedavg.py {FROZEN} --rounds 1 --save-models --out run"
STUDY = f"tools/experiment.py sites {FROZEN} --data cache-of-the-study --out study"


class Job(NamedTuple):
    command: str
    baseline: str = ""
    needs: str = ""  # a command that must have run before it


JOBS = {
    "folder": Job(f"tools/export.py {FOLDER} --out folder.npz", IMAGE_FOLDER),
    "table": Job("tools/export.py --dataset ../scans.csv --out table.npz", IMAGE_FOLDER),
    "npz": Job("tools/export.py --dataset ../scans.npz --out arrays.npz"),
    "encode": Job(f"tools/export.py {FROZEN} --out features.npz", TIMM),
    "predict": Job("tools/predict.py run ../scans --client north", TIMM, needs=TRAIN),
    "export": Job("tools/predict.py run --client north --export model.pt2", needs=TRAIN),
    "sites": Job(STUDY),
    "report": Job("tools/report.py study", needs=STUDY),
}


def one_turn(jobs: list[Job], folder: Path, backwards: bool) -> dict[str, Turn]:
    """Each command once, in a new folder beside the pictures, so that no cache is left over."""
    folder.mkdir()
    ours = [command for job in jobs for command in (job.needs, job.command)]
    theirs = [job.baseline for job in jobs]
    times = {}
    for command in dict.fromkeys(filter(None, theirs + ours if backwards else ours + theirs)):
        times[command] = timed(ROOT, command.split(), folder)
        print(f"{times[command].seconds:6.1f} s  {command}", file=sys.stderr)
    return times


def compare(only: list[str], pictures: int, side: int, turns: int, scratch: Path) -> None:
    jobs = {name: job for name, job in JOBS.items() if name in only or not only}
    sizes = [pictures, 10 * pictures]
    times = defaultdict(list)
    for size in sizes:
        folder = scratch / str(size)
        folder.mkdir()
        timed(ROOT, ["tools/benchmark/pictures.py", str(size), str(side)], folder)
        for number in range(turns):
            found = one_turn([*jobs.values()], folder / f"turn{number}", number % 2 == 1)
            for command, turn in found.items():
                times[command, size].append(turn)

    rows = []
    for name, job in jobs.items():
        for size in sizes:
            ours = times[job.command, size]
            theirs = times[job.baseline, size]
            beside = [ratio(ours, theirs), peak(theirs)] if theirs else ["", ""]
            rows.append([name, f"{size:,}", seconds(ours), peak(ours), *beside])
    header = ["", "pictures", "seconds: median (range)", "peak memory, GB"]
    print_table([*header, "in the baseline's time", "the baseline's memory, GB"], rows)
