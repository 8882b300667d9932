"""The report and run_all.sh, on made-up runs whose right answers are known."""

import csv
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bench
import claims
import figures
import report
import search
from helpers import ROOT, launch
from launch import Job
from results import KNOWN, arrange, read_runs

CONFIG = {"format": 1, "dataset": "mnist", "data_fingerprint": "a", "shape": [1, 28, 28], "classes": list("0123456789")}
CONFIG |= {"split": "dirichlet", "beta": 0.1, "classes_per_client": 2, "noise": 0, "clients": 2, "fraction": 1.0}
CONFIG |= {"model": "small", "batch_size": 32, "local_epochs": 1, "rounds": 5, "validate": False, "lr": 0.03, "seed": 0}
CONFIG |= {"label_counts": [[1] * 10, [2] * 10]}
CIFAR = {"dataset": "stand-in", "data_fingerprint": "b", "shape": [3, 32, 32]}
SPLITS = [{"split": "pathological"}, {"beta": 0.1}, {"beta": 0.3}, {"beta": 0.5}]


def fake(name, curve, std=5, diverged=False, **settings):
    folder = Path("runs", f"{len(list(Path().glob('runs/*'))):03}")
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | {"name": name} | settings))
    curve = curve if isinstance(curve, list) else [curve] * 5
    row = {"std": std, "worst10": 1, "seconds": 2, "bytes": 3e6}
    rows = [row | {"round": i, "accuracy": accuracy} for i, accuracy in enumerate(curve, 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if diverged:
        (folder / "diverged.txt").touch()


def table(name):
    return list(csv.reader(Path(f"runs/tables/{name}.csv").read_text("utf-8-sig").splitlines()))


def test_cells_are_means_over_seeds_and_gaps_are_marked(no_figures, capsys):
    fake("fedavg", [1, 60, 3, 4, 50])
    fake("fedavg", [1, 2, 3, 64, 54], seed=1)
    fake("fedper", 90)
    fake("apfl", [95], diverged=True)
    fake("fedrep", [99, 99])
    report.main(["runs"])
    assert dict(table("table4")[1:]) == {
        "FedAvg": "62.00 ± 2.83",
        "FedPer": "90.00 (1 of 2 seeds; missing)",
        "FedRep": "missing, unfinished",
        "APFL": "diverged, missing",
    }
    assert table("final")[1][1] == "52.00 ± 2.83" and table("upload")[1][1] == "3.00 ± 0.00"
    assert "| FedAvg | **62.00 ± 2.83** |" in Path("runs/tables.md").read_text("utf-8")
    assert "pip install matplotlib" in capsys.readouterr().out
    assert not Path("runs/tables/scorecard.csv").exists()  # four methods cannot test the paper's claims


@pytest.mark.parametrize(
    "other",
    [{"data_fingerprint": "z"}, {"beta": 0.2}, {"split": "iid"}, {"clients": 3}, {"fraction": 0.5}, {"model": "cnn"}]
    + [{"batch_size": 1}, {"local_epochs": 2}, {"rounds": 4}, {"noise": 0.1}, {"validate": True}, {"lr": 0.1}],
)
def test_unlike_runs_never_share_a_cell(other):
    fake("fedavg", 10)
    fake("fedavg", 20, seed=1, **other)
    columns = arrange(read_runs(Path("runs")))
    assert len({column.title for column in columns}) == (1 if "lr" in other else 2)
    assert [len(cell) for column in columns for cell in column.cells.values()] == [1, 1]


def test_a_users_name_stays_text_and_the_same_runs_give_the_same_bytes(tiny):
    launch("fedavg --out runs/mine", *tiny, "--name", r"=a_b|$\x{$&")
    outputs = []
    for _ in range(2):
        report.main(["runs"])
        outputs.append({path: path.read_bytes() for path in Path("runs").rglob("*.*")})
    assert outputs[0] == outputs[1] and Path("runs/curves-tiny-npz.png") in outputs[0]
    assert table("table4")[1][0] == r"'=a_b|$\x{$&"
    assert r"| =a\_b\|\$\\x{\$\& |" in Path("runs/tables.md").read_text("utf-8")
    assert r"=a\_b\textbar{}\$\textbackslash{}x\{\$\& &" in Path("runs/tables/table4.tex").read_text("utf-8")


def test_a_users_methods_look_unlike_every_known_one():
    rows = [*KNOWN, "mine", "mine too"]
    for name in rows:
        fake(name, 50)
    [axis] = figures.curves(arrange(read_runs(Path("runs"))), rows, rows, "title").axes
    assert len({line.get_color() for line in axis.lines}) == len(rows)


def fake_grid(change, seeds=(0,)):
    """A grid that bears the paper out, but for `change`, which is added to a row's accuracy."""
    for seed in seeds:
        for data, leads in ({}, [11.9, 5.17, 3.6, 2.1]), (CIFAR, [20, 19, 15, 11]):
            for j, split in enumerate(SPLITS):
                ours = 90 + 3 * seed - (0.01 if data else 0) * j
                for name in KNOWN[:13]:
                    behind = {"FedMTO": 0, "BaseMTO2": 0, "Local": 11, "BaseMTO1": 9}.get(name, [4, 3, 5, 7][j])
                    behind = leads[j] if name in KNOWN[:2] else behind
                    curve = [ours - behind + step for step in change.get(name, [0] * 5)]
                    fake(name, curve, std=3 if name == "FedMTO" else 5, seed=seed, **data, **split)
    columns = arrange(read_runs(Path("runs")))
    return {row[0]: row[4] for row in claims.scorecard(columns, columns).rows[1:]}


@pytest.mark.parametrize(
    "change, claim, verdict",
    [
        ({}, "C4", "holds"),
        ({}, "C5", "holds"),
        ({}, "C6", "holds"),
        ({}, "C7", "holds"),
        ({}, "C9", "holds"),
        ({}, "C10", "holds"),
        ({"FedAvg": [-50] * 5}, "C3", "holds in direction"),
        ({"APFL": [3.5] * 5}, "C4", "too close to call"),
        ({"APFL": [4.5] * 5}, "C4", "does not hold"),
        ({"BaseMTO2": [2] * 5}, "C10", "does not hold"),
        ({"Local": [0, 0, 0, 0, 1]}, "C9", "not testable at this length"),
        ({"Local": [0]}, "C8", "lacks finished runs"),
    ],
)
def test_verdicts(change, claim, verdict):
    assert fake_grid(change)[claim] == verdict


def test_differences_are_paired_by_seed():
    """Seeds lie 3 points apart, but within each seed BaseMTO1 is exactly 0.1 ahead."""
    assert fake_grid({"BaseMTO1": [-1.9] * 5}, seeds=(0, 1, 2))["C8"] == "holds"


def test_the_search_picks_by_the_mean_and_never_a_diverged_value(capsys):
    for lr, fedavg, local in (0.01, 50, 60), (0.03, 49, 63), (0.1, 80, 80):
        fake("FedAvg", fedavg, lr=lr, validate=True)
        fake("Local", local, lr=lr, lam=0, validate=True, diverged=lr == 0.1)
        fake("FedProx", 1 / lr, mu=lr, validate=True)
    search.main(["runs", "--shared-lr"])
    assert capsys.readouterr().out == "0.03\n"
    search.main(["runs"])
    assert "| FedProx | **--mu 0.01** | **100.00** |" in Path("runs/search.md").read_text()


def run_all(*words, **env):
    env = os.environ | {"PYTHON": sys.executable} | env
    return subprocess.run(["bash", ROOT / "run_all.sh", *words], env=env, capture_output=True, text=True)


def test_the_list_is_96_runs_a_seed_and_paths_stay_whole():
    odd = "my data/$(touch oops); 'x'"
    commands = [shlex.split(line) for line in run_all("--list", CIFAR=odd, OUT="a b", SEEDS="0 1").stdout.splitlines()]
    assert len({command[-1] for command in commands}) == len(commands) == 192
    assert sum(odd in command for command in commands) == 104 and commands[0][-1].startswith("a b/cifar10/")
    assert "pFedMe" in commands[0] and not list(Path().iterdir())


def test_the_list_is_the_protocol_of_the_committed_runs():
    """A flag that changes in run_all.sh must not leave results behind that it would no longer compute."""
    short = ROOT / "results/short"
    listed = run_all("--list", OUT=str(short), CIFAR="CIFAR-10 (JPEG copy)").stdout.splitlines()
    jobs = {job.folder: job for job in (Job.parse(f"0\t{line}") for line in listed)}
    committed = list(short.rglob("config.json"))
    assert committed
    for path in committed:
        config, job = json.loads(path.read_text()), jobs[path.parent]
        assert job.finished(), path
        assert config.get("no_combine", False) == ("no_combine" in job.flags), path
        assert config["data_dir"] == job.flags["data_dir"], path


def test_the_committed_tables_and_the_docs_follow_from_the_committed_runs(no_figures):
    committed = ROOT / "results/short"
    shutil.copytree(committed, "runs", ignore=shutil.ignore_patterns("tables*", "*.png", "*.pt"))
    report.main(["runs", "--repeats", str(ROOT / "results/seeds")])
    text = Path("runs/tables.md").read_text("utf-8")
    assert text == (committed / "tables.md").read_text("utf-8")
    headline = text.split("## Table 4")[1].split("\n\n")[1].split("\n", 1)[1]
    assert headline in (ROOT / "README.md").read_text("utf-8")
    page = (ROOT / "docs/results.md").read_text("utf-8")
    told = [line.split(" | ")[2].strip("*") for line in page.splitlines() if re.match(r"\| C\d", line)]
    assert len(told) == 10 and told == [row[4] for row in table("scorecard")[1:]]


def test_the_launcher_skips_finished_runs_and_outlives_a_failure(tiny):
    launch("fedavg --out done", *tiny)
    lines = ""
    for python, flags in ("false", "--out done"), ("false", "--out done --lr 0.5"), (sys.executable, "--out new"):
        words = [python, ROOT / "fedavg.py", *tiny, "--name", "fedavg", "--seed", 0, *flags.split()]
        lines += f"1\t{shlex.join(map(str, words))}\n"
    command = [sys.executable, ROOT / "tools/launch.py", "--jobs", "1"]
    done = subprocess.run(command, input=lines, capture_output=True, text=True)
    assert done.returncode == 1 and "2 of 3 runs to do" in done.stdout and "1 of 2 runs failed" in done.stderr
    assert read_runs(Path("new"))[0].finished


def test_the_benchmarks_plain_loop_does_the_same_work(tiny, capsys):
    """With whole-client batches the order of samples cannot matter, so the two must agree."""
    bench.main([*map(str, tiny), *"--only plain --rounds 1 --fraction 1 --batch-size 200 --local-epochs 5".split()])
    plain, ours = (line.split("|")[4] for line in capsys.readouterr().out.splitlines()[2:])
    assert plain == ours
