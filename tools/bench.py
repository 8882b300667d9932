"""Time rounds, scoring included: the scripts, and FedAvg as it is usually written.

Contenders take turns, one round in a fresh process each, so that a machine's slow spell hits all of
them. Flags that are not listed here go to every contender:

    python tools/bench.py --dataset cifar10 --only plain fedavg

Run it on idle cores, on Linux or macOS.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parent.parent
CONTENDERS = "plain fedavg fedprox fedper fedrep fedproto fedmto apfl perfedavg pfedme".split()
SCRIPTS = {name: f"{name}.py" for name in CONTENDERS} | {"plain": "tools/benchmark/plain.py"}
SCRIPTS |= {name: f"extras/{name}.py" for name in ("local", "finetuned", "ditto", "fedala")}
ACCURACY_GAP = 3  # points that the plain loop, whose batch order differs, may lie from fedavg


def one_more_turn(
    name: str, rounds: int, flags: list[str], folder: Path, root: Path
) -> dict[str, float]:
    """The last of its rounds, so that the others can warm a GPU up."""
    command = [sys.executable, str(root / SCRIPTS[name]), *flags]
    command += ["--rounds", str(rounds), "--out", str(folder)]
    env = os.environ | {"PYTHONPATH": str(root)}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=env) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(1)  # the contender has said why
    row = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    return row | {"peak": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9}


def spread(values: list[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def ratio(ours: list[dict[str, float]], theirs: list[dict[str, float]]) -> str:
    return spread([a["seconds"] / b["seconds"] for a, b in zip(ours, theirs, strict=True)], 2)


def main(argv: list[str] | None = None) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=formatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=list(SCRIPTS), default=CONTENDERS, help="fedavg always runs")
    add("--rounds", type=int, default=5, help="rounds to time (default: 5)")
    add("--warm-up", type=int, default=0, help="rounds before each timed one (default: 0)")
    add("--against", type=Path, help="another checkout, whose scripts take turns with ours")
    args, flags = parser.parse_known_args(argv)
    if args.rounds < 1 or args.warm_up < 0:
        sys.exit("error: --rounds must be at least 1, and --warm-up at least 0")
    names = [name for name in SCRIPTS if name in [*args.only, "fedavg"]]
    rows: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    theirs: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    sides = [(rows, ROOT, "")] + ([(theirs, args.against, " there")] if args.against else [])
    turns = [(name, kept, root, mark) for name in names for kept, root, mark in sides]
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(1, args.rounds + 1):
            for name, kept, root, mark in turns if number % 2 else reversed(turns):
                row = one_more_turn(
                    name, number * (1 + args.warm_up), flags, Path(scratch, name + mark), root
                )
                kept[name].append(row)
                print(f"round {number}: {name}{mark} {row['seconds']:.1f} s", file=sys.stderr)

    header = ["", "seconds: median (range)", "in FedAvg rounds", "accuracy", "peak memory, GB"]
    if args.against:
        header.append("in the other checkout's rounds")
    table = [header, ["---"] * len(header)]
    for name, timed in rows.items():
        cells = [name, spread([row["seconds"] for row in timed], 2), ratio(timed, rows["fedavg"])]
        cells += [f"{timed[-1]['accuracy']:.1f}", f"{max(row['peak'] for row in timed):.2f}"]
        table.append([*cells, ratio(timed, theirs[name])] if args.against else cells)
    print("\n".join(f"| {' | '.join(cells)} |" for cells in table))
    plain, ours = (rows.get(name, rows["fedavg"])[-1]["accuracy"] for name in ("plain", "fedavg"))
    if abs(plain - ours) > ACCURACY_GAP:
        sys.exit(
            f"error: plain and fedavg ended over {ACCURACY_GAP} points apart: their work differs"
        )


if __name__ == "__main__":
    main()
