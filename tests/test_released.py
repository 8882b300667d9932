"""The two promises: programs written against the release keep working, and its run folders keep opening."""

import importlib
import json
import runpy
import shutil
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import report
import torch

import common
import interface
from helpers import ROOT, launch, recipe, scores

RELEASED = ROOT / "tests/released"
RECIPES = "tests/released/recipes.md"
NAMES, FLAGS, SCORES = (json.loads((RELEASED / f"{name}.json").read_text()) for name in ("names", "flags", "scores"))
SETTING = "--model small --image-size 16 --clients 2 --beta 1 --rounds 4 --batch-size 750 --lr 0.1 --device cpu".split()
# At a step size of 0.1, these runs magnify one CPU's rounding into a 0.7% change of the loss.
TWO_ROUNDS = [*SETTING, *"--batch-size 250 --rounds 2 --lr 0.03 --out run".split()]


def assert_scores(folder, expected):
    """To rounding, which differs between CPUs."""
    for ours, theirs in zip(scores(folder), expected, strict=True):
        assert ours["accuracy"] == pytest.approx(theirs["accuracy"], abs=0.5)
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=2e-3) and ours["bytes"] == theirs["bytes"]


def users_copy(script, old="", new=""):
    source = (RELEASED / f"scripts/{script}.py").read_text()
    assert old in source
    Path("mine.py").write_text(source.replace(old, new))
    return runpy.run_path("mine.py")["main"]


def test_a_folder_stopped_midway_continues_to_the_released_scores(capsys):
    shutil.copytree(RELEASED / "midway", "run")
    launch("fedmto --out run", *SETTING)
    assert "continuing after round 2" in capsys.readouterr().out
    assert_scores("run", SCORES["unbroken"])


def test_the_report_reads_released_folders(no_figures):
    for name in "midway", "finished":
        shutil.copytree(RELEASED / name, f"runs/{name}")
    report.main(["runs"])
    final = Path("runs/tables/final.csv").read_text("utf-8-sig")
    assert f"FedPer,{scores('runs/finished')[-1]['accuracy']:.2f}" in final and "FedMTO,unfinished" in final


@pytest.mark.parametrize("script", sorted(SCORES.keys() - {"unbroken"}))
def test_a_released_command_gives_its_scores(script):
    launch(script, *TWO_ROUNDS)
    assert_scores("run", SCORES[script])


@pytest.mark.parametrize("script", ["fedavg", "fedmto", "fedproto"])
def test_a_users_copy_of_a_script_gives_its_scores(script):
    users_copy(script)(TWO_ROUNDS)
    assert_scores("run", SCORES[script])


@pytest.mark.parametrize("module", NAMES)
def test_every_name_takes_its_arguments(module):
    for name, released in NAMES[module].items():
        value = attrgetter(name)(importlib.import_module(module))
        if released is not None:
            ours = interface.arguments(value)
            for old, new in zip(released, ours[: len(released)], strict=True):
                assert old[:2] == new[:2] and new[2] >= old[2], name
            assert all(optional or kind.startswith("VAR") for _, kind, optional in ours[len(released) :]), name


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_keeps_its_default_and_choices(command):
    ours = interface.flags_of(command)
    for flag, (default, choices) in FLAGS[command].items():
        assert ours[flag][0] == default and set(ours[flag][1]) >= set(choices), flag


def test_the_recipes_for_arrays(arrays):
    exec(recipe(RECIPES, "From arrays to a run"), {"images": arrays["x"], "labels": arrays["y"]})
    assert [len(row["total"]) for row in scores(*Path("runs").iterdir())] == [5, 5]
    columns = {"images": arrays["x"], "labels": arrays["y"], "owners": np.arange(200) % 2}
    names = {f"train_{k}": v[10:] for k, v in columns.items()} | {f"test_{k}": v[:10] for k, v in columns.items()}
    exec(recipe(RECIPES, "Keep your own test set"), names)
    launch("fedproto --dataset mine.npz --model small --rounds 1 --save-models --out runs/mine")
    names = {"images": arrays["x"][:10:2, :, :, None]}
    exec(recipe(RECIPES, "Predict with a saved model") + recipe(RECIPES, "With FedProto's prototypes"), names)
    [row] = scores("runs/mine")
    assert row["total"] == [5, 5] and names["predicted"].count(str(arrays["y"][0])) == row["correct"][0]


def test_the_recipe_that_exports_a_split():
    exec(recipe(RECIPES, "Export a split"), {})
    for dataset in "split.npz", "sample":
        launch(f"fedper --model small --rounds 1 --fraction 0.1 --device cpu --dataset {dataset} --out {dataset}-run")
    assert scores("split.npz-run") == scores("sample-run")


def test_the_recipe_for_a_new_method():
    lines = recipe(RECIPES, "A new method", "diff").splitlines()
    old, new = ("\n".join(line[1:] for line in lines if not line.startswith(sign)) for sign in "+-")
    assert old in (ROOT / "fedavg.py").read_text()
    users_copy("fedavg", old, new)([*TWO_ROUNDS, "--server-momentum", "0"])
    assert_scores("run", SCORES["fedavg"])


def test_the_recipe_for_momentum():
    main = "def main("
    users_copy("fedavg", main, recipe(RECIPES, "Momentum and weight decay") + main)(TWO_ROUNDS)
    assert scores("run")[0]["loss"] != pytest.approx(SCORES["fedavg"][0]["loss"], rel=0.01)


def test_the_recipe_for_a_backbone(tiny, monkeypatch):
    monkeypatch.setattr(common, "MODELS", dict(common.MODELS))
    exec(recipe(RECIPES, "A new backbone"), dict(vars(common)))
    launch("fedavg --model resnet18 --rounds 1 --fraction 0 --batch-size 64 --lr 0.001 --out run", *tiny)
    assert len(torch.load("run/checkpoint.pt", weights_only=True)["state"]["w"]) > 11_000_000


def test_a_users_tool_still_gets_common_from_results():
    assert importlib.import_module("results").common is common
