"""The recipes in the docs, run as they stand."""

import importlib
import json
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import common
from helpers import NINE, ROOT, SCRIPTS, launch, load, predictions, recipe, record, refusal, scores
from tools import predict, report


def test_the_readme_shows_the_real_diff():
    printed = subprocess.run(["diff", "fedavg.py", "fedprox.py"], cwd=ROOT, capture_output=True, text=True).stdout
    assert printed and printed in (ROOT / "README.md").read_text()


def test_the_readme_shows_the_committed_answers():
    shown = re.findall(r"^> (- Site .*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert shown and set(shown) <= set((ROOT / "results/sites/tables.md").read_text().splitlines())


def test_the_labs_commands_draw_its_pictures():
    text = (ROOT / "docs/lab.md").read_text()
    for words in map(str.split, re.findall("^python (.*)", text, re.MULTILINE)):
        quicker = ["--rounds", "1", "--image-size", "16"] * ("--out" in words)
        importlib.import_module(words[0].removesuffix(".py").replace("/", ".")).main(words[1:] + quicker)
    assert all((ROOT / name).exists() for pair in re.findall(r"^diff (\S+) (\S+)", text, re.MULTILINE) for name in pair)
    names = {}
    exec(recipe("docs/lab.md", "4. See what the weights learn").replace("--rounds 20", "--rounds 2"), names)
    assert names["weights"].shape == (50, 10) and names["weights"].max() > 0
    assert all(Path(name).exists() for name in re.findall(r'[`"]([\w/-]+\.png)', text))


def test_a_sweep_gives_a_sensitivity_plot():
    names = {}
    exec(re.sub(r'(--rounds |== ")10', r"\g<1>1", recipe("docs/report.md", "A sensitivity plot")), names)
    assert names["lams"] == [0.001, 0.01, 0.1, 1] and Path("sensitivity.png").exists()
    assert float(names["rows"][-1]["loss"]) == pytest.approx(scores("runs/lam/1")[-1]["loss"])


def test_the_lines_beside_the_equations_are_fedmtos():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/fedmto.md").read_text(), re.DOTALL)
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
    assert project["project"]["dependencies"][:3] == (ROOT / "requirements.txt").read_text().split()
    assert set(project["tool"]["setuptools"]["py-modules"]) >= {"common", *NINE}


def test_from_arrays_to_a_run(arrays):
    exec(recipe("docs/data.md", "From arrays to a run"), {"images": arrays["x"], "labels": arrays["y"]})
    assert [len(row["total"]) for row in scores(*Path("runs").iterdir())] == [5, 5]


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
    exec(recipe("docs/models.md", "Predict with a saved model"), names)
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


def test_an_exported_model_and_a_warm_start(tiny, arrays, monkeypatch):
    monkeypatch.setattr(common, "MODELS", dict(common.MODELS))
    first = launch("fedavg --save-models --out runs/mine", *tiny).metrics[-1]
    names = {"flags": [*tiny[:2], "--clients", 5, "--rounds", 1, "--lr", 1e-9, "--own-lr", 1e-9]}
    exec(recipe("docs/models.md", "Start from a saved model"), names)
    assert names["run"].metrics[0]["loss"] == pytest.approx(first["loss"], rel=1e-4)

    predict.main("runs/mine --client 0 --export model.pt2".split())
    rows = predictions("runs/mine")
    names = {"pictures": torch.tensor(arrays["x"][[int(row["image"]) for row in rows], :, :, None].repeat(3, 3))}
    exec(recipe("docs/models.md", "On torch alone"), names)
    assert names["predicted"] == [row["predicted"] for row in rows]


@pytest.mark.parametrize(
    "page", ["README.md", "CHANGELOG.md", *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]
)
def test_links_lead_somewhere(page):
    prose = "".join((ROOT / page).read_text().split("```")[::2])
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        name, _, anchor = target.partition("#")
        path = (ROOT / page).parent / name if name else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target


@pytest.mark.parametrize("archive", sorted(ROOT.glob("results/*/runs.tar.xz")), ids=lambda path: path.parent.name)
def test_committed_tables_follow_from_their_archive(archive, no_figures):
    report.main([shutil.copy(archive, "runs.tar.xz")])
    assert Path("tables.md").read_text() == archive.with_name("tables.md").read_text()
