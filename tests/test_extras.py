"""What is particular to each method under extras/."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import common
from extras.fedpac import minimise_on_simplex
from helpers import record


@pytest.mark.parametrize("seed", range(30))
def test_fedpacs_weights_meet_the_optimality_conditions(seed):
    rng = np.random.default_rng(seed)
    size, rank = rng.integers(1, 30, 2)
    D = rng.normal(rng.uniform(0, 2), 1, (size, rank)) * 10 ** rng.uniform(-3, 3)
    P = torch.tensor(D @ D.T + np.diag(rng.uniform(0, 1, size)) * D.var() * rng.choice([0, 0.01, 10]))
    a = minimise_on_simplex(P)
    slack = (P @ a - a @ P @ a) / P.diagonal().max()  # 0 where a weight is used, and no less where it is not
    assert a.min() >= 0 and float(a.sum()) == pytest.approx(1) and slack.min() > -1e-8 and slack[a > 0].max() < 1e-8


@pytest.mark.parametrize("split, equal", [("iid", True), ("dirichlet", False)])
def test_fednova_is_fedavg_when_steps_are_equal(split, equal, tiny):
    nova, avg = (record(script, *tiny, "--split", split).scored[-1] for script in ("extras.fednova", "fedavg"))
    assert torch.allclose(nova, avg, atol=1e-5) == equal


def test_with_unequal_steps_fedavg_misses_the_optimum_and_fednova_comes_closer(monkeypatch):
    """Blind to the images, the best model predicts the pooled class shares: 75% and 25%."""

    def blind(shape, classes):
        body = nn.Sequential(nn.Flatten(), nn.Threshold(9, 0))
        return nn.Sequential(OrderedDict(body=body, head=nn.Linear(1, classes)))

    monkeypatch.setitem(common.MODELS, "blind", blind)
    y = np.repeat([0, 1], [16, 6])
    np.savez("two.npz", x=np.arange(22).reshape(22, 1, 1), y=y, client=y, test=np.isin(np.arange(22), [0, 21]))
    flags = "--dataset two.npz --model blind --batch-size 5 --lr 0.1 --rounds 150 --eval-every 150".split()
    avg, nova = (float(record(s, *flags).scored[-1][0, -2:].softmax(0)[0]) for s in ("fedavg", "extras.fednova"))
    assert abs(avg - 0.75) > 0.1 and abs(nova - 0.75) < 0.02


def test_kafal_never_reads_a_label_that_it_has_not_asked_for(arrays, tiny):
    layout = {"x": arrays["x"], "client": np.arange(200) % 4, "test": np.arange(200) % 5 == 0}
    command = "extras.kafal --dataset data.npz --rounds 6 --rounds-per-cycle 2 --device cpu"
    np.savez("data.npz", y=arrays["y"], **layout)
    honest = record(command, *tiny)
    assert [row["extra"]["labelled"] for row in honest.metrics] == [0.1, 0.1, 0.15, 0.15, 0.2, 0.2]
    y = arrays["y"].copy()
    for i, known in honest.states[-1]["labels"].items():
        never_asked = np.flatnonzero((layout["client"] == i) & ~layout["test"])[known.numpy() == -1]
        y[never_asked] = (y[never_asked] + 3) % 10
    np.savez("data.npz", y=y, **layout)
    assert (y != arrays["y"]).sum() == 128
    assert torch.equal(torch.stack(record(command, *tiny).scored), torch.stack(honest.scored))
