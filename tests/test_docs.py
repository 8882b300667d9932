"""The recipes in the docs, run as they stand."""

import importlib
import json
import re
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import common
from helpers import NINE, ROOT, SCRIPTS, launch, load, make_run, recipe, record, refusal, scores


def test_the_readme_shows_the_real_diff():
    printed = subprocess.run(["diff", "fedavg.py", "fedprox.py"], cwd=ROOT, capture_output=True, text=True).stdout
    assert printed and printed in (ROOT / "README.md").read_text("utf-8")


def test_the_lines_beside_the_equations_are_fedmtos():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/fedmto.md").read_text("utf-8"), re.DOTALL)
    source = (ROOT / "fedmto.py").read_text()
    assert blocks and all(line.strip() in source for block in blocks for line in block.splitlines())


def test_every_script_is_installed_as_a_command():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    commands = {name.removeprefix("fedmto-") for name in project["project"]["scripts"]}
    assert commands >= {name.removeprefix("extras.") for name in SCRIPTS}
    packages = {
        path.parent.relative_to(ROOT).as_posix()
        for top in ("tools", "fedmto_support")
        for path in ROOT.glob(f"{top}/**/*.py")
    }
    assert {
        name.replace("fedmto_tools", "tools").replace(".", "/") for name in project["tool"]["setuptools"]["packages"]
    } >= packages
    assert set(project["tool"]["setuptools"]["py-modules"]) >= {"common", *NINE}


def test_from_arrays_to_a_run(arrays):
    exec(recipe("docs/data.md", "From arrays to a run"), {"images": arrays["x"], "labels": arrays["y"]})
    assert [len(row["total"]) for row in scores(*Path("runs").iterdir())] == [5, 5]


def test_keep_your_own_test_set(arrays):
    columns, held = {"images": arrays["x"], "labels": arrays["y"], "owners": np.arange(200) % 2}, np.arange(200) < 10
    names = {f"train_{k}": v[~held] for k, v in columns.items()} | {f"test_{k}": v[held] for k, v in columns.items()}
    exec(recipe("docs/data.md", "Keep your own test set"), names)
    first = make_run("--dataset", "mine.npz").clients[0]
    assert first.n == 95 and torch.equal(first._test[0].cpu(), common.to_input(arrays["x"][:10:2, :, :, None]))


@pytest.mark.parametrize("library", ["PFLlib", "LEAF"])
def test_another_librarys_files_are_refused_by_name_and_converted(library, arrays):
    x, y = np.pad(arrays["x"][:24], ((0, 0), (4, 4), (4, 4))), np.arange(24) % 3
    for part, first in ("train", 0), ("test", 12):
        Path("theirs", part).mkdir(parents=True)
        own = {i: slice(first + 6 * i, first + 6 * i + 6) for i in range(2)}
        if library == "PFLlib":
            for i, rows in own.items():
                np.savez(f"theirs/{part}/{i}", data={"x": (x[rows, None] / 127.5 - 1).astype("f4"), "y": y[rows]})
        else:
            users = {i: {"x": (x[r].reshape(6, -1) / 255).tolist(), "y": y[r].tolist()} for i, r in own.items()}
            Path(f"theirs/{part}/all.json").write_text(json.dumps({"users": list(own), "user_data": users}))
    for path in "theirs", "theirs/train", next(Path("theirs/train").iterdir()):
        assert library in refusal("fedavg", "--dataset", path)
    exec(recipe("docs/data.md", f"From {library}"), {"folder": Path("theirs")})
    data = load("converted.npz")
    assert np.array_equal(data.x[..., 0], x) and np.array_equal(data.y, y)
    assert data.client.astype(int).tolist() == ([0] * 6 + [1] * 6) * 2 and data.test.tolist() == [0] * 12 + [1] * 12


@pytest.mark.parametrize("script", ["fedmto", "perfedavg"])
def test_a_saved_model_predicts_as_it_was_scored(script, tiny, arrays):
    np.savez("mine.npz", **arrays, client=np.arange(200) // 70, test=np.arange(200) % 2 == 0)
    launch(script, *tiny, "--dataset", "mine.npz", "--fraction", 1, "--save-models", "--out", "runs/mine")
    names = {"images": arrays["x"][:70:2, :, :, None]}
    exec(recipe("docs/data.md", "Predict with a saved model"), names)
    assert (names["predicted"] == arrays["y"][:70:2].astype(str)).sum() == scores("runs/mine")[-1]["correct"][0] > 0


def test_a_copied_script_is_a_new_method(tiny, monkeypatch):
    lines = recipe("docs/extending.md", "A new method", "diff").splitlines()
    old, new = ("\n".join(line[1:] for line in lines if not line.startswith(sign)) for sign in "+-")
    Path("fedavgm.py").write_text((ROOT / "fedavg.py").read_text().replace(old, new))
    monkeypatch.syspath_prepend(Path.cwd())
    importlib.invalidate_caches()
    without, plain, own = (record(name, *tiny) for name in ("fedavgm --server-momentum 0", "fedavg", "fedavgm"))
    assert torch.allclose(without.scored[-1], plain.scored[-1], atol=1e-5)
    assert not torch.allclose(own.scored[-1], plain.scored[-1], atol=1e-3) and own.config["name"] == "fedavgm"


def test_a_new_backbone(tiny, monkeypatch):
    monkeypatch.setattr(common, "MODELS", dict(common.MODELS))
    exec(recipe("docs/extending.md", "A new backbone"), dict(vars(common)))
    first, *_, last = launch("fedrep --model mlp", *tiny).metrics
    assert last["loss"] < first["loss"]


def test_a_method_in_a_notebook_cell_needs_no_file():
    names = {}
    exec(recipe("docs/extending.md", "A method in a notebook"), names)
    run = names["run"].outcome()
    assert run.config["name"] == "mine" and run.metrics == common.read_metrics(str(run.folder))
    assert run.metrics[-1]["accuracy"] > 30


def test_a_sweep_outlives_a_bad_setting(capsys):
    names = {}
    exec(recipe("docs/extending.md", "From Python"), names)
    assert list(names["runs"]) == [0.03] and "stopped being finite" in capsys.readouterr().out
