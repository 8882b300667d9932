"""Every script, end to end on the sample, must beat guessing each client's commonest class."""

import json
from pathlib import Path

import pytest

from helpers import SCRIPTS, launch, scores

# Points above the guess, which is strong under label skew, and near 10% with even labels.
MARGIN = {"dirichlet": 10, "iid": 30}


@pytest.mark.parametrize("split", MARGIN)
@pytest.mark.parametrize("script", SCRIPTS)
def test_script_learns(script, split, tmp_path):
    flags = "--model small --clients 5 --beta 0.3 --rounds 3 --batch-size 32 --lr 0.05".split()
    flags += ["--image-size", "16"]
    if script == "extras.kafal":  # with a tenth of the labels, an epoch is a tenth of the steps
        flags += ["--local-epochs", "10"]
    launch(script, *flags, "--split", split, "--out", tmp_path)
    counts = json.loads(Path(tmp_path, "config.json").read_text())["label_counts"]
    guess = 100 * sum(map(max, counts)) / sum(map(sum, counts))
    assert scores(tmp_path)[-1]["accuracy"] > guess + MARGIN[split]
