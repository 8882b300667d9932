import sys

import numpy as np
import pytest
from torch import nn

import common
from fedmto_support.datasets.kinds import SAMPLE


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def arrays():
    """200 of the sample's images, cropped to 20x20."""
    with np.load(SAMPLE) as sample:
        return {"x": sample["x"][::15, 4:24, 4:24], "y": np.unique(sample["y"], return_inverse=True)[1][::15]}


@pytest.fixture(scope="session")
def tiny(arrays, tmp_path_factory):
    """Flags for three quick rounds with uneven clients, part of them selected."""
    path = tmp_path_factory.mktemp("data") / "tiny.npz"
    np.savez(path, **arrays)
    return ["--dataset", path, *"--model small --clients 5 --fraction 0.6 --rounds 3 --batch-size 8 --lr 0.03".split()]


@pytest.fixture
def smooth(monkeypatch):
    """Flags for a backbone without kinks, on which finite differences converge."""

    def build(shape, classes):
        module = common.small(shape, classes)
        for i, layer in enumerate(module.body):
            module.body[i] = {nn.ReLU: nn.Tanh(), nn.MaxPool2d: nn.AvgPool2d(2)}.get(type(layer), layer)
        return module

    monkeypatch.setitem(common.MODELS, "smooth", build)
    return ["--model", "smooth"]


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
