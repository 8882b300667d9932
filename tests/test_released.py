"""Run folders that a release wrote open in this one, and --pool gives that release's scores."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import common
from helpers import ROOT, launch, load, refusal, save, scores, table
from tools import predict, report

RELEASED = ROOT / "tests/released"
FIRST, SECOND = (json.loads((RELEASED / f"{name}/scores.json").read_text()) for name in ("b36f7e0", "b5bc68f"))
SETTING = "--model small --image-size 16 --clients 2 --beta 1 --rounds 4 --batch-size 750 --lr 0.1 --device cpu".split()
THEN = "--first-weight 1.0 --score combined"


def assert_scores(ours, expected):
    """To rounding, which differs between CPUs."""
    for row, theirs in zip(ours, expected, strict=True):
        assert row["accuracy"] == pytest.approx(theirs["accuracy"], abs=max(0.5, 100 / sum(row["total"])))
        assert row["loss"] == pytest.approx(theirs["loss"], rel=2e-3) and row["bytes"] == theirs["bytes"]


def advice(command):
    """The flags that a refusal asks for."""
    return shlex.split(refusal(command, *SETTING).split("was run with ")[1].split(": match it")[0])


@pytest.mark.parametrize(
    "folder, unbroken", [("b36f7e0/midway", FIRST["unbroken"]), ("b5bc68f/fedmto", SECOND["fedmto"])]
)
def test_one_line_gives_every_flag_with_which_a_folder_continues(folder, unbroken, capsys):
    shutil.copytree(RELEASED / folder, "run")
    flags = advice("fedmto --out run")
    assert sorted(flags) == sorted(["--pool", *THEN.split()])
    launch("fedmto --out run --rounds 3", *SETTING, *flags)
    launch("fedmto --out run", *SETTING, *flags)
    assert "continuing after round 2" in capsys.readouterr().out
    assert_scores(scores("run"), unbroken)


@pytest.mark.parametrize("script", ["apfl", "pfedme", "fedproto"])
def test_a_corrected_method_continues_under_its_new_rule(script):
    """With one batch a round and all clients selected, the old and the new rules train alike."""
    shutil.copytree(RELEASED / "b5bc68f" / script, "run")
    before = scores("run")
    assert advice(f"{script} --out run") == ["--pool"]
    launch(f"{script} --pool --out run", *SETTING)
    assert scores("run")[:2] == before
    assert_scores(scores("run")[2:], launch(f"{script} --pool", *SETTING).metrics[2:])


@pytest.fixture
def kinds(arrays):
    (x, y), i = arrays.values(), np.arange(200)
    test = i % 4 == 0
    np.savez("own-test", x=x, y=y, test=test)
    np.savez("keras", x_train=x[~test], y_train=y[~test], x_test=x[test], y_test=y[test])
    np.savez("sites", x=x, y=y, client=i % 3, test=test)
    np.savez("patients", x=x, y=y, client=i // 100, group=i // 2)


@pytest.mark.parametrize("kind, flags", [("own-test", "--pool"), ("keras", "--pool"), ("sites", "")])
def test_a_folder_needs_pool_only_where_that_makes_a_difference(kind, flags, kinds, no_figures):
    shutil.copytree(RELEASED / "b5bc68f" / kind, "runs/old")
    command = f"fedavg --dataset {kind}.npz --lr 0.03"
    assert not flags or advice(f"{command} --out runs/old") == [flags]
    launch(f"{command} {flags} --rounds 2 --seed 1 --out runs/new", *SETTING)
    if kind != "own-test":  # whose unused array entered the old fingerprint
        report.main(["runs"])
        assert "±" in table("final")[1][1] and len(table("final")[0]) == 2
    launch(f"{command} {flags} --out runs/old", *SETTING)
    assert_scores(scores("runs/old"), SECOND[kind])


def test_a_run_that_parted_groups_reports_and_predicts_but_does_not_continue(kinds, arrays, no_figures, capsys):
    shutil.copytree(RELEASED / "b5bc68f/patients", "runs/old")
    assert "other groups" in refusal("fedavg --dataset patients.npz --lr 0.03 --pool --out runs/old", *SETTING)
    report.main(["runs"])
    assert table("final")[1] == ["FedAvg", f"{scores('runs/old')[-1]['accuracy']:.2f}"]
    save("a.png", arrays["x"][0])
    predict.main(["runs/old", "--client", "0", "a.png"])
    assert capsys.readouterr().out.splitlines()[-1] in [f"a.png\t{k}" for k in range(10)]


def test_the_report_reads_the_first_releases_folders_beside_new_ones(no_figures):
    for name in "midway", "finished":
        shutil.copytree(RELEASED / "b36f7e0" / name, f"runs/{name}")
    launch("fedper --pool --seed 1 --out runs/new", *SETTING)
    launch("fedper --pool --seed 1 --out runs/other --momentum 0.5", *SETTING)
    report.main(["runs"])
    cells = dict(table("final"))
    mean = (scores("runs/finished")[-1]["accuracy"] + scores("runs/new")[-1]["accuracy"]) / 2
    assert cells["FedPer (momentum 0.0)"].startswith(f"{mean:.2f} ±") and "unfinished" in cells["FedMTO"]
    assert "1 of 2 seeds" in cells["FedPer (momentum 0.5)"]


def test_the_first_releases_models_predict_as_they_were_scored(capsys):
    shutil.copytree(RELEASED / "b36f7e0/finished", "run")
    data, args = (
        load("sample"),
        common.make_parser("").parse_args("--clients 2 --beta 1 --split dirichlet --pool".split()),
    )
    rows = common.partition(data, args)["0"].test
    for i in rows:
        save(f"{i}.png", data.x[i, ..., 0])
    predict.main(["run", "--client", "0", *(f"{i}.png" for i in rows)])
    names = [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()]
    right = (np.array(data.classes)[data.y[rows]] == names).sum()
    assert right == pytest.approx(scores("run")[-1]["correct"][0], abs=1)


@pytest.mark.parametrize("script", sorted(FIRST.keys() - {"unbroken", "apfl", "pfedme"}))
def test_with_pool_a_method_whose_rule_stands_gives_the_released_scores(script):
    """At a step size of 0.1, these runs would magnify one CPU's rounding into 0.7% of the loss."""
    flags = "--batch-size 250 --rounds 2 --lr 0.03 --pool --out run " + THEN * (script == "fedmto")
    launch(f"{script} {flags}", *SETTING)
    assert_scores(scores(Path("run")), FIRST[script])
