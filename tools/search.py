"""Write search.md from the runs of `bash run_all.sh tune` alone, without their experiment."""

from collections import defaultdict
from pathlib import Path

import checkout  # noqa: F401
import common
from experiments.searching import CAPTION, OUT, add_trial, score_of
from fedmto_support.console import say
from markup import Table, as_markdown
from results import Result, differing, read_runs

SHARED = ("FedAvg", "Local")  # their mean picks the shared --lr
KNOBS = ("lr", "mu", "head_epochs", "inner_lr", "alpha", "lam", "weight_lr")


def trials(runs: list[Result]) -> tuple[str, dict[float, float | None]]:
    """The flag that was varied, and each value's score, or None if a run blew up."""
    varied = differing(runs, [key for key in KNOBS if all(key in run.config for run in runs)])
    ended = all(run.config["validate"] and (run.finished or run.diverged) for run in runs)
    if len(varied) != 1 or not ended:
        common.fail("the search is unfinished, or its folder holds other runs")
    [key], by_value = varied, defaultdict(list)
    for run in sorted(runs, key=lambda run: run.config[key]):
        by_value[run.config[key]].append(run)
    scores = {value: score_of(same) for value, same in by_value.items()}
    return "--" + key.replace("_", "-"), {v: None if s == OUT else s for v, s in scores.items()}


def winner(scores: dict[float, float | None]) -> float:
    return max(scores, key=lambda value: scores[value] or 0)


def main(argv: list[str] | None = None) -> None:
    parser = common.Parser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shared-lr", action="store_true", help="only print the shared winner")
    args = parser.parse_args(argv)
    both = " and ".join(SHARED)
    groups = defaultdict[str, list[Result]](list, {both: []})
    for run in read_runs(args.folder):
        groups[both if run.config["name"] in SHARED else run.config["name"]].append(run)
    if len(groups[both]) < 6:
        common.fail("the search's first stage, for the shared --lr, is unfinished")
    if args.shared_lr:
        say(str(winner(trials(groups[both])[1])))
        return
    table = Table("search", CAPTION, [["", "flags", "accuracy", "note"]], set())
    for name, runs in groups.items():
        flag, scores = trials(runs)
        for value, score in scores.items():
            won = value == winner(scores)
            add_trial(table, name, {flag: f"{value:g}"}, OUT if score is None else score, won, "")
    (args.folder / "search.md").write_bytes(as_markdown(table).encode())
    say(as_markdown(table))


if __name__ == "__main__":
    main()
