"""Run folders that a release wrote open in this one, and --pool gives that release's scores."""

import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import common
from helpers import ROOT, contents, launch, load, predictions, refusal, save, scores, site_pictures, table
from tools import predict, report

RELEASED = ROOT / "tests/released"
FIRST, SECOND, THIRD = (
    json.loads((RELEASED / f"{name}/scores.json").read_text()) for name in ("b36f7e0", "b5bc68f", "7d5d26a")
)
SCANS = "--dataset scans --layout client/group/class --image-size 16 --model small --device cpu"
SETTING = "--model small --image-size 16 --clients 2 --beta 1 --rounds 4 --batch-size 750 --lr 0.1 --device cpu".split()
THEN = "--first-weight 1.0 --score combined --own-lr 0.03"


def assert_scores(ours, expected):
    """To rounding, which differs between CPUs."""
    for row, theirs in zip(ours, expected, strict=True):
        assert row["accuracy"] == pytest.approx(theirs["accuracy"], abs=max(0.5, 100 / sum(row["total"])))
        assert row["loss"] == pytest.approx(theirs["loss"], rel=2e-3) and row["bytes"] == theirs["bytes"]


@pytest.mark.parametrize(
    "folder, unbroken", [("b36f7e0/midway", FIRST["unbroken"]), ("b5bc68f/fedmto", SECOND["fedmto"])]
)
def test_a_folder_in_format_1_continues_under_the_settings_that_it_stored(folder, unbroken, capsys):
    shutil.copytree(RELEASED / folder, "run")
    assert "--lr 0.1" in refusal("fedmto --out run --lr 0.2", *SETTING)
    launch("fedmto --out run --rounds 3", *SETTING)
    launch("fedmto --out run", *SETTING)
    out = capsys.readouterr().out
    assert "continuing after round 2" in out and "--score combined" in out and "--own-lr 0.1" in out
    assert_scores(scores("run"), unbroken)


@pytest.mark.parametrize("script", ["fedmto", "extras.ditto", "perfedavg"])
def test_a_folder_in_format_2_continues_with_its_own_command_defaults_and_split(script):
    name = script.removeprefix("extras.")
    site_pictures()
    shutil.copytree(RELEASED / "7d5d26a" / name, "run")
    importlib.import_module(script).main(f"{SCANS} --out run")
    assert_scores(scores("run"), THIRD[name])
    assert json.loads(Path("run/config.json").read_text())["format"] == 3


def test_fine_tuning_continues_with_the_same_server_and_is_marked_for_its_new_rule(no_figures):
    site_pictures()
    shutil.copytree(RELEASED / "7d5d26a/finetuned", "runs/old")
    launch(f"extras.finetuned {SCANS} --adapt-steps 1 --inner-lr 0.01 --out runs/old")
    plain = launch(
        f"extras.finetuned {SCANS} --adapt-steps 1 --rounds 4 --lr 0.005 --batch-size 10 --fold random --out new"
    )
    assert_scores(scores("runs/old"), THIRD["finetuned"][:2] + plain.metrics[2:])
    report.main(["runs"])
    assert "mixed code" in table("final")[1][1]


def test_a_finished_folder_opens_but_refuses_a_flag_that_its_script_has_since_gained():
    site_pictures()
    shutil.copytree(RELEASED / "7d5d26a/finetuned", "run")
    config = Path("run/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rounds": 2}))
    before = contents("run")
    assert "before its script had --adapt-steps" in refusal(f"extras.finetuned {SCANS} --out run --adapt-steps=5")
    opened = importlib.import_module("extras.finetuned").main(f"{SCANS} --out run")
    assert_scores(opened.metrics, THIRD["finetuned"][:2])
    assert before.items() <= contents("run").items()


def test_a_finished_folder_in_format_2_keeps_its_best_round_and_its_models(no_figures, capsys):
    site_pictures()
    shutil.copytree(RELEASED / "7d5d26a/best", "runs/old")
    before, rows = contents("runs/old"), scores("runs/old")
    best = max(rows, key=lambda row: row["validation"]["accuracy"])
    launch(f"fedavg {SCANS} --out runs/old")
    assert (
        f"by validation   {best['round']}" in capsys.readouterr().out and before.items() <= contents("runs/old").items()
    )
    report.main(["runs"])
    assert table("final")[1][1] == f"{best['accuracy']:.2f}"
    capsys.readouterr()
    answers = [row for row in predictions("runs/old") if row["client"] == "Oslo"]
    predict.main(["runs/old", "--client", "Oslo", *(row["image"] for row in answers)])
    assert capsys.readouterr().out.splitlines() == [f"{row['image']}\t{row['predicted']}" for row in answers]


def test_a_released_run_that_was_stopped_before_its_results_is_completed():
    site_pictures()
    shutil.copytree(RELEASED / "7d5d26a/best", "run")
    for name in "models.pt", "checkpoint.pt", "predictions.csv":
        Path("run", name).unlink()
    launch(f"fedavg {SCANS} --out run")
    assert_scores(scores("run"), THIRD["best"])
    assert Path("run/models.pt").exists() and predictions("run")


@pytest.mark.parametrize("script", ["apfl", "pfedme", "fedproto"])
def test_a_corrected_method_continues_under_its_new_rule(script):
    """With one batch a round and all clients selected, the old and the new rules train alike."""
    shutil.copytree(RELEASED / "b5bc68f" / script, "run")
    before = scores("run")
    launch(f"{script} --out run", *SETTING)
    assert scores("run")[:2] == before
    assert_scores(scores("run")[2:], launch(f"{script} --pool", *SETTING).metrics[2:])


@pytest.mark.parametrize("script, folder", [("apfl", "b5bc68f/apfl"), ("fedmto", "b5bc68f/fedmto")])
def test_a_released_run_took_its_personal_steps_at_lr_and_continues_at_no_other(script, folder):
    shutil.copytree(RELEASED / folder, "run")
    assert "was run with --own-lr 0.1" in refusal(f"{script} --out run --own-lr 0.01", *SETTING)
    assert launch(f"{script} --out run --own-lr 0.1 --rounds 3", *SETTING).config["own_lr"] == 0.1


@pytest.fixture
def kinds(arrays):
    (x, y), i = arrays.values(), np.arange(200)
    test = i % 4 == 0
    np.savez("own-test", x=x, y=y, test=test)
    np.savez("keras", x_train=x[~test], y_train=y[~test], x_test=x[test], y_test=y[test])
    np.savez("sites", x=x, y=y, client=i % 3, test=test)
    np.savez("patients", x=x, y=y, client=i // 100, group=i // 2)


@pytest.mark.parametrize("kind, flags", [("own-test", "--pool"), ("keras", "--pool"), ("sites", "")])
def test_a_folder_shares_a_cell_with_new_runs_of_its_split_and_continues(kind, flags, kinds, no_figures):
    shutil.copytree(RELEASED / "b5bc68f" / kind, "runs/old")
    command = f"fedavg --dataset {kind}.npz --lr 0.03"
    launch(f"{command} {flags} --rounds 2 --seed 1 --out runs/new", *SETTING)
    if kind != "own-test":  # whose unused array entered the old fingerprint
        report.main(["runs"])
        assert "±" in table("final")[1][1] and len(table("final")[0]) == 2
    launch(f"{command} --out runs/old", *SETTING)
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
        common.make_parser("").parse_args("--clients 2 --beta 1 --split dirichlet --pool"),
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
    launch(f"{script} {flags}" + " --adapt-steps 1" * (script == "perfedavg"), *SETTING)
    assert_scores(scores(Path("run")), FIRST[script])
