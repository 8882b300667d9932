"""tools/export.py and tools/predict.py."""

import shlex
import shutil
from pathlib import Path

import export
import numpy as np
import predict
import pytest
import torch

import common
from helpers import ROOT, launch, load, record, same, save, scores

TRAINING = "fedper --model small --rounds 1 --batch-size 32 --device cpu"


@pytest.mark.parametrize(
    "flags",
    [
        "--dataset floats.npz --clients 12 --seed 3",
        "--dataset floats.npz --clients 5 --split pathological --noise 0.1 --validate --image-size 16",
        "--dataset tree --layout client/class --image-size 16",
    ],
)
def test_an_export_runs_to_the_same_scores(flags, arrays, capsys):
    np.savez("floats.npz", x=np.sqrt(arrays["x"] / 255), y=arrays["y"] * 3)  # as text, 12 sorts before 3
    for i in range(0, 200, 5):
        save(f"tree/site {i % 3}/{arrays['y'][i]}/{i}.png", arrays["x"][i])
    export.main(["--out", "split.npz", *flags.split()])
    again = shlex.split(capsys.readouterr().out.split("run it with: ")[1])
    ours, theirs = record(TRAINING, *again), record(TRAINING, *flags.split())
    assert ours.metrics == theirs.metrics
    assert all(ours.run.config[key] == theirs.run.config[key] for key in ("classes", "client_names"))
    before = load("split.npz")
    with pytest.raises(SystemExit, match="not exist yet"):
        export.main(["--out", "split.npz"])
    assert same(load("split.npz"), before)


@pytest.mark.parametrize("script", ["fedmto", "fedproto", "fedproto --predict head"])
@pytest.mark.parametrize("data", ["grey.npz", "grey.npz --image-size 16", "tree --layout client/split/class"])
def test_a_prediction_is_the_one_that_was_scored(script, data, arrays, capsys):
    x, y, client, test = *arrays.values(), np.arange(200) % 2, np.arange(200) % 5 == 0
    np.savez("grey.npz", x=x, y=y, client=client, test=test)
    paths = np.array([f"tree/{client[i]}/{'test' if test[i] else 'train'}/{y[i]}/{i}.png" for i in range(200)])
    for path, image in zip(paths, x, strict=True):
        save(path, image)
    seen = record(f"{script} --dataset {data} --model small --rounds 1 --lr 0.03 --save-models --out run --device cpu")
    own = test & (client == 1)
    inputs = torch.cat([predict.prepared(path, seen.run.config) for path in paths[own]])
    assert sorted(inputs.flatten(1).tolist()) == sorted(seen.run.clients[1]._test[0].flatten(1).tolist())
    capsys.readouterr()
    predict.main(["run", "--client", "1", *paths[own]])
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert sum(Path(path).parent.name == name for path, name in lines) == scores("run")[-1]["correct"][1] > 0


def test_a_released_folder_predicts(capsys):
    shutil.copytree(ROOT / "tests/released/finished", "run")
    args = common.make_parser("").parse_args("--clients 2 --beta 1".split())
    data = common.load_data(args)
    rows = common.partition(data, args)["0"][1]
    for i in rows:
        save(f"{i}.png", data.x[i, ..., 0])
    predict.main(["run", "--client", "0", *(f"{i}.png" for i in rows)])
    names = [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()]
    assert (np.array(data.classes)[data.y[rows]] == names).sum() == pytest.approx(
        scores("run")[-1]["correct"][0], abs=1
    )


def test_predict_names_what_is_lacking(tiny):
    launch("fedavg --rounds 1 --save-models --out run", *tiny)
    for run, client, cause in ("gone", "0", "--save-models"), ("run", "9", "0, 1, 2, 3, 4"), ("run", "0", "a.png"):
        with pytest.raises(SystemExit, match=cause):
            predict.main([run, "--client", client, "a.png"])
