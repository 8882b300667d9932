"""A round of each script, scoring included, beside FedAvg as it is usually written."""

import json
import sys
from collections import defaultdict
from pathlib import Path

from .. import ROOT
from .timing import Turn, peak, print_table, ratio, seconds, timed

CONTENDERS = "plain fedavg fedprox fedper fedrep fedproto fedmto apfl perfedavg pfedme".split()
SCRIPTS = {name: f"{name}.py" for name in CONTENDERS} | {"plain": "tools/benchmark/plain.py"}
EXTRAS = "local finetuned pooled ditto fedala fedpac fednova fedasync kafal".split()
SCRIPTS |= {name: f"extras/{name}.py" for name in EXTRAS}
ACCURACY_GAP = 3  # points that the plain loop, whose batch order differs, may lie from fedavg


def last_round(root: Path, words: list[str], rounds: int, out: Path) -> tuple[Turn, float]:
    """Its time and accuracy. The rounds before it can warm a GPU up."""
    process = timed(root, [*words, "--rounds", str(rounds), "--out", str(out)])
    row = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    return Turn(row["seconds"], process.gigabytes), row["accuracy"]


def compare(
    only: list[str], flags: list[str], turns: int, warm_up: int, other: Path | None, scratch: Path
) -> None:
    """`other` is a checkout whose scripts take turns with ours."""
    names = [name for name in SCRIPTS if name in [*only, "fedavg"]]
    roots = {"here": ROOT} | ({"there": other} if other else {})
    order = [(name, side) for name in names for side in roots]
    times = defaultdict(list)
    accuracy = {}
    for number in range(1, turns + 1):
        for name, side in order if number % 2 else reversed(order):
            words = [SCRIPTS[name], *flags]
            rounds = number * (1 + warm_up)
            turn, accuracy[name, side] = last_round(
                roots[side], words, rounds, scratch / side / name
            )
            times[name, side].append(turn)
            print(f"turn {number}: {name} {side} {turn.seconds:.1f} s", file=sys.stderr)

    header = ["", "seconds: median (range)", "in FedAvg rounds", "accuracy", "peak memory, GB"]
    rows = []
    for name in names:
        ours = times[name, "here"]
        cost = ratio(ours, times["fedavg", "here"])
        rows.append([name, seconds(ours), cost, f"{accuracy[name, 'here']:.1f}", peak(ours)])
        if other:
            rows[-1].append(ratio(ours, times[name, "there"]))
    print_table([*header, "in the other checkout's rounds"] if other else header, rows)
    if "plain" in names:
        if abs(accuracy["plain", "here"] - accuracy["fedavg", "here"]) > ACCURACY_GAP:
            sys.exit(f"error: plain and fedavg ended over {ACCURACY_GAP} points apart")
