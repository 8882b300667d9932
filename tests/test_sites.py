"""The study of sites: its intervals by simulation, and the whole of it on made-up features."""

import shlex
from pathlib import Path

import numpy as np
import pytest

from helpers import launch, predictions, table
from test_experiments import no_variables, study  # noqa: F401
from tools import experiment, predict, report
from tools.reporting import intervals

SITES = 300


def simulate(rng, sizes, alone, joint, shots=1, named=True):
    """One site's gain. `sizes` counts each class's patients, and the others give each method's recalls.

    A method gets all of a patient's pictures right or all wrong.
    """
    labels = np.repeat(np.arange(len(sizes)), sizes)
    hits = [rng.random(len(labels)) < np.array(recalls)[labels] for recalls in (alone, joint)]
    pictures = np.repeat(np.arange(len(labels)), rng.integers(1, 2 * shots, len(labels)))
    groups = pictures if named else intervals.runs_of_neighbours(labels[pictures])
    return intervals.gain((hits[1].astype(int) - hits[0])[pictures], labels[pictures], groups)


@pytest.mark.parametrize(
    "site",
    [
        dict(sizes=[150], alone=[0.8], joint=[0.8]),
        dict(sizes=[12], alone=[0.5], joint=[0.5]),
        dict(sizes=[10, 10], alone=[0.7, 0.7], joint=[0.7, 0.7], shots=20),
        dict(sizes=[30, 30], alone=[0.7, 0.7], joint=[0.7, 0.7], shots=8, named=False),
        dict(sizes=[150, 3], alone=[0.7, 0.6], joint=[0.9, 0.4]),  # it trades the rare class away
        dict(sizes=[150, 1], alone=[0.9, 0.5], joint=[0.9, 0.5]),
    ],
)
def test_a_method_no_better_than_training_alone_gains_at_one_site_in_twenty_at_most(site, monkeypatch):
    monkeypatch.setattr(intervals, "DRAWS", 500)
    rng = np.random.default_rng(0)
    assert sum(simulate(rng, **site).verdict == "gains" for _ in range(SITES)) <= SITES / 20


def test_a_true_gain_is_covered_and_mostly_found(monkeypatch):
    monkeypatch.setattr(intervals, "DRAWS", 500)
    rng = np.random.default_rng(0)
    gains = [simulate(rng, [200, 100], [0.7, 0.6], [0.85, 0.75]) for _ in range(SITES)]
    assert np.mean([gain.low <= 15 <= gain.high for gain in gains]) > 0.92
    assert np.mean([gain.verdict == "gains" for gain in gains]) > 0.9


def test_noise_has_an_auc_of_50_whatever_each_sites_prevalence(no_figures):
    rng, site = np.random.default_rng(0), np.arange(1200) % 2
    np.savez("noise.npz", x=rng.normal(size=(1200, 8)), y=rng.random(1200) < np.where(site, 0.9, 0.1), client=site)
    for fold in range(4):
        launch(f"extras.local --dataset noise.npz --rounds 2 --fold {fold} --out runs/{fold}")
    report.main(["runs"])
    assert all(40 < float(row[3]) < 60 for row in table("auc")[1:]) and len(table("auc")) == 5
    assert sum(int(row[2]) for row in table("recall")[1:]) == 1200


@pytest.mark.parametrize("own_test", [False, True])
def test_the_study_tests_every_sample_once_and_leaves_each_site_a_model(own_test, study, capsys):  # noqa: F811
    """The small site cannot learn its task alone, and the large one has it too."""
    rng = np.random.default_rng(0)
    site = np.array(["=large"] * 1200 + ["small"] * 120)
    y = np.arange(1320) % 3
    x = rng.normal(size=(1320, 200)) + 0.22 * rng.normal(size=(3, 200))[y]
    test = {"test": np.arange(1320) % 2 == 0} if own_test else {}
    np.savez("two.npz", x=x, y=y, client=site, classes=["a", "b", "c"], **test)
    experiment.main("sites --dataset two.npz --rounds 4 --jobs 1".split())
    out = capsys.readouterr().out

    rows = [row for folder in Path("runs/sites/all").glob("FedMTO-*/") for row in predictions(folder)]
    assert sorted(int(row["image"]) for row in rows) == list(range(0, 1320, 1 + own_test))
    header, large, small = table("sites", "runs/sites")
    right = [row["label"] == row["predicted"] for row in rows if row["client"] == "small"]
    assert header[3:] == ["Local", "FedAvg", "FedAvg+FT", "FedMTO", "Pooled"] and large[0] == "'=large"
    assert small[6].startswith(f"{100 * np.mean(right):.1f} (+") and small[4].endswith("gains)")
    assert "cannot tell" in large[4]
    assert Path("runs/sites/tables.md").read_text().split("## ")[1].startswith("The answer")

    answer, command = out.splitlines()[-2:]
    _, _, folder, client, _ = shlex.split(command)
    assert answer.startswith(f"small gains by joining. Take {Path(folder).name}:")
    np.savez("new.npz", x=x[-120:])
    predict.main([folder, client, "new.npz"])
    answers = [line[-1] for line in capsys.readouterr().out.splitlines()]
    assert np.mean(np.array(answers) == np.array(["a", "b", "c"])[y[-120:]]) > 0.8
