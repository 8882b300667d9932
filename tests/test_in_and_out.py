"""tools/export.py and tools/predict.py."""

import json
import os
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import common
from helpers import ROOT, launch, load, predictions, record, refusal, same, save
from tools import export, predict

TRAINING = "fedper --model small --rounds 1 --batch-size 32 --device cpu"
SAVING = "--model small --rounds 1 --lr 0.03 --clients 2 --split iid --save-models --out run --device cpu"


@pytest.mark.parametrize(
    "flags",
    [
        "--dataset floats.npz --clients 12 --seed 3",
        "--dataset floats.npz --clients 5 --split pathological --noise 0.1 --validate --image-size 16",
        "--dataset floats.npz --clients 5 --pool --validate",
        "--dataset tree --layout client/class --image-size 16",
        "--dataset sides.npz --clients 3 --validate",
        "--dataset sides.npz --clients 3",
    ],
)
def test_an_export_runs_to_the_same_scores(flags, arrays, capsys):
    np.savez("floats.npz", x=np.sqrt(arrays["x"] / 255), y=arrays["y"] * 3)  # as text, 12 sorts before 3
    np.savez(
        "sides.npz", **arrays, group=np.arange(200) // 2, split=np.repeat(["train", "val", "train", "test"] * 25, 2)
    )
    for i in range(0, 200, 5):
        save(f"tree/site {i % 3}/{arrays['y'][i]}/{i}.png", arrays["x"][i])
    export.main(["--out", "split.npz", *flags.split()])
    again = shlex.split(capsys.readouterr().out.split("run it with: ")[1])
    ours, theirs = record(TRAINING, *again), record(TRAINING, *flags.split())
    assert ours.metrics == theirs.metrics
    assert all(ours.config[key] == theirs.config[key] for key in ("classes", "client_names"))
    before = load("split.npz")
    with pytest.raises(SystemExit, match="not exist yet"):
        export.main(["--out", "split.npz"])
    assert same(load("split.npz"), before)


@pytest.mark.parametrize(
    "error, told", [(OSError("No space left"), "No space left"), (MemoryError(), "memory ran out")]
)
@pytest.mark.parametrize("place", ["os.fsync", "common.partition"])
def test_a_failed_export_says_why_and_leaves_nothing(place, error, told, monkeypatch):
    def failing(*_):
        raise error if place == "os.fsync" else MemoryError

    monkeypatch.setattr(place, failing)
    with pytest.raises(SystemExit, match=told if place == "os.fsync" else "memory ran out"):
        export.main(["--out", "split.npz"])
    assert not os.listdir()


def assert_predicts_as_scored(client, file_of, capsys, *flags, export=False):
    """`file_of` gives the picture that a row of predictions.csv names."""
    rows = [row for row in predictions("run") if row["client"] == client]
    paths, expected = (
        [str(file_of(row["image"])) for row in rows],
        np.array([[*row.values()][4:] for row in rows], float),
    )
    capsys.readouterr()
    predict.main(["run", "--client", client, *paths, "--probabilities", *flags, *["--export", "model.pt2"] * export])
    header, *lines = (line.split("\t") for line in capsys.readouterr().out.splitlines())
    assert header[2:] == [*rows[0]][4:] and [line[1] for line in lines] == [row["predicted"] for row in rows]
    assert np.allclose(np.array([line[2:] for line in lines], float), expected, atol=1e-5)
    if export:
        beside, x = {"classes.json": ""}, torch.tensor(np.array([Image.open(path).convert("RGB") for path in paths]))
        model = torch.export.load("model.pt2", extra_files=beside).module()
        (answers, p), classes = model(x), json.loads(beside["classes.json"])
        assert [classes[k] for k in answers] == [row["predicted"] for row in rows] and np.allclose(
            p, expected, atol=1e-3
        )
        assert model(x[:1])[0] == answers[0]


@pytest.mark.parametrize(
    "script, data, export",
    [
        ("fedmto", "grey.npz", False),
        ("fedmto", "grey.npz --image-size 16", True),
        ("fedproto", "tree", True),
        ("fedproto --predict head", "tree", False),
        ("fedavg", "unit.npz --pixel-range 0 1", False),
        ("fedavg", "signed.npz --pixel-range -2 3", False),
    ],
)
def test_a_prediction_is_the_one_that_was_scored(script, data, export, arrays, capsys):
    for name, x in {"grey": arrays["x"], "unit": arrays["x"] / 255, "signed": arrays["x"] / 51 - 2}.items():
        np.savez(name, x=x, y=arrays["y"])
    paths = [f"tree/{label}/{i}.png" for i, label in enumerate(arrays["y"])]
    for path, image in zip(paths, arrays["x"], strict=True):
        save(path, image)
    launch(f"{script} --dataset {data} {SAVING}")
    assert_predicts_as_scored("1", lambda name: paths[int(name)] if name.isdigit() else name, capsys, export=export)


def test_an_exported_model_needs_only_torch(tiny):
    launch(f"fedavg {SAVING}", *tiny)
    predict.main(["run", "--client", "0", "--export", "model.pt2"])
    code = "import sys, torch; sys.modules.update(common=None, fedmto_support=None, tools=None);"
    code += "print(torch.export.load('model.pt2').module()(torch.zeros(3, 50, 70, 3).byte())[1].shape)"
    assert "[3, 10]" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_a_run_on_an_export_of_deep_pictures_reads_such_pictures(arrays, capsys):
    for i in range(0, 200, 5):
        save(f"deep/{i % 2}/{i}.png", arrays["x"][i].astype(np.uint16) * 16)
    flags = "--dataset deep --pixel-range 0 4080 --clients 2".split()
    export.main([*flags, "--out", "split.npz"])
    launch(f"fedavg --dataset split.npz {SAVING}")
    files = load(*flags[1:]).origin
    assert_predicts_as_scored("0", lambda row: files[int(row)], capsys)
    with pytest.raises(SystemExit, match="outside --pixel-range"):
        predict.main(["run", "--client", "0", "deep", "--pixel-range", "0", "300"])
    predict.main(["run", "--client", "0", "deep"])
    assert sorted(line.split("\t")[0] for line in capsys.readouterr().out.splitlines()) == sorted(map(str, files))


def test_a_run_on_features_predicts_from_features(capsys):
    np.savez("features.npz", x=np.random.default_rng(0).normal(size=(40, 6)), y=np.arange(40) % 2)
    launch(f"fedavg --dataset features.npz {SAVING} --model features")
    capsys.readouterr()
    predict.main(["run", "--client", "0", "features.npz"])
    answers = [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()]
    assert all(answers[int(row["image"])] == row["predicted"] for row in predictions("run"))


def test_a_backbone_of_the_users_script_predicts(tiny, arrays, monkeypatch, capsys):
    monkeypatch.setattr(common, "MODELS", dict(common.MODELS))
    added = "common.MODELS['thin'] = lambda shape, classes: common.cnn(shape, classes, 4, 4, 8)\ndef main("
    Path("thin.py").write_text((ROOT / "fedavg.py").read_text().replace("def main(", added))
    monkeypatch.syspath_prepend(Path.cwd())
    launch(f"thin {SAVING} --model thin", *tiny)
    del common.MODELS["thin"]
    for i, image in enumerate(arrays["x"]):
        save(f"{i}.png", image)
    with pytest.raises(SystemExit, match="--script"):
        predict.main(["run", "--client", "0", "0.png"])
    assert_predicts_as_scored("0", "{}.png".format, capsys, "--script", "thin.py")


def test_saved_models_follow_their_run(arrays, capsys):
    for i in range(0, 200, 5):
        save(f"tree/{'ab'[i % 2]}/{i}.png", arrays["x"][i])
    launch(f"fedavg --dataset tree {SAVING}")
    first = Path("run/models.pt").read_bytes()
    Path("tree/b").rename("tree/c")
    assert "classes a, b" in refusal(f"fedavg --dataset tree {SAVING}")
    launch(f"fedavg --dataset tree {SAVING} --rounds 2".replace("--save-models", ""))
    assert_predicts_as_scored("0", Path, capsys)
    assert "p_c" in predictions("run")[0]
    Path("run/models.pt").write_bytes(first)  # as an earlier release would have left it
    with pytest.raises(SystemExit, match="from round 1, and the run has gone on"):
        predict.main(["run", "--client", "0", "tree"])


def test_predict_names_what_is_lacking(tiny):
    launch("fedavg --rounds 1 --save-models --out run", *tiny)
    for run, client, cause in ("gone", "0", "--save-models"), ("run", "9", "0, 1, 2, 3, 4"), ("run", "0", "a.png"):
        with pytest.raises(SystemExit, match=cause):
            predict.main([run, "--client", client, "a.png"])


@pytest.mark.parametrize(
    "convert, flags",
    [
        (lambda x: x / 127.5 - 1, ""),
        (lambda x: np.sqrt(x / 255), "--image-size 16"),
        (lambda x: x.astype(np.uint16) * 16, "--pixel-range 0 4080"),
        (lambda x: x // 2, "--pixel-range 0 127"),
    ],
)
def test_predict_and_an_export_scale_arrays_as_the_run_did(convert, flags, arrays, capsys):
    x = convert(np.where(np.arange(200)[:, None, None] % 2, arrays["x"], 128 + arrays["x"] // 2))
    np.savez("data.npz", x=x, y=arrays["y"])
    launch(f"fedavg --dataset data.npz {SAVING} {flags}")
    rows = [row for row in predictions("run") if row["client"] == "0" and int(row["image"]) % 2 == 0]
    bright = x[[int(row["image"]) for row in rows]]  # which alone would fit another scale
    np.savez("bright.npz", x=bright)
    capsys.readouterr()
    predict.main("run --client 0 bright.npz --probabilities --export model.pt2".split())
    printed = [line.split("\t")[2:] for line in capsys.readouterr().out.splitlines()[1:]]
    _, exported = torch.export.load("model.pt2").module()(torch.tensor(bright[..., None].repeat(3, 3)))
    expected = np.array([[*row.values()][4:] for row in rows], float)
    assert np.allclose(np.array(printed, float), expected, atol=1e-5) and np.allclose(exported, expected, atol=1e-3)
    with zipfile.ZipFile("model.pt2") as archive:
        text = b"".join(map(archive.read, archive.namelist()))
    assert not any(os.fsencode(path) in text for path in (ROOT, Path.cwd(), sys.prefix))
