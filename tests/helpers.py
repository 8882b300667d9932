"""Run a script in this process and see what it did."""

import copy
import csv
import importlib
import re
import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import common

ROOT = Path(__file__).parent.parent
# Named, not found, so that a user's own script beside them fails no test.
NINE = "apfl fedavg fedmto fedper fedproto fedprox fedrep perfedavg pfedme".split()
EXTRAS = "ditto fedala fedasync fednova fedpac finetuned kafal local pooled".split()
SCRIPTS = [*NINE, *(f"extras.{name}" for name in EXTRAS)]
OPTIONS = "--momentum 0.5 --weight-decay 0.001 --lr-decay 0.9 --augment --new-clients 1 --join-round 3".split()
ADAPTING = ["perfedavg", "extras.finetuned"]
FEWER = {"extras.fedala": ["--max-weight-epochs", 2], "pfedme": ["--inner-steps", 1]}
FEWER["extras.kafal"] = ["--rounds-per-cycle", 2, "--first-labels", 0.5]


def launch(command, *flags):
    """`command` is a script and its own flags, which win over the shared `flags`."""
    script, *own = command.split()
    quicker = ["--adapt-steps", "2"] if script in ADAPTING else []
    return importlib.import_module(script).main([*quicker, *map(str, flags), *own])


def record(command, *flags):
    """The run, its metrics, and for each round the selected clients, the state and each client's scored model."""
    seen, evaluate = SimpleNamespace(selected=[], states=[], scored=[]), common.Run.evaluate

    def spy(run, model_of, *args, **kwargs):
        if kwargs.get("name"):
            return evaluate(run, model_of, *args, **kwargs)
        seen.run = run
        seen.selected.append([client.id for client in run.select()])
        seen.states.append(copy.deepcopy(vars(run.state())))
        seen.scored.append(torch.stack([model_of(client) for client in run.clients]))
        evaluate(run, model_of, *args, **kwargs)

    with mock.patch.object(common.Run, "evaluate", spy):
        _, seen.config, seen.folder = launch(command, *flags)
    seen.metrics = scores(seen.folder)
    return seen


def scores(folder):
    """The metrics, without the one that depends on the clock."""
    return [{key: row[key] for key in row if key != "seconds"} for row in common.read_metrics(Path(folder))]


def saved_models(folder):
    return torch.load(f"{folder}/models.pt", weights_only=True)["clients"]


def make_run(*flags):
    return common.Run(__file__, common.make_parser("").parse_args([*map(str, flags)]))


def held_out(run, client):
    """A client's test images and labels."""
    return run._test_sets[client.id]


def predictions(folder):
    with open(Path(folder, "predictions.csv"), encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def refusal(command, *flags):
    """The one line that a script ends with."""
    with pytest.raises(SystemExit) as caught:
        launch(command, *flags)
    assert isinstance(caught.value.code, str) and "\n" not in caught.value.code
    return caught.value.code


def recipe(page, heading, language="python"):
    """The first code block under a heading of the docs."""
    text = (ROOT / page).read_text().split(f"# {heading}\n")[1]
    return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1]


def load(dataset, *flags):
    return common.load_data(common.checked(common.make_parser("").parse_args(["--dataset", dataset, *flags])))


def save(path, image, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def same(a, b):
    """Whether two loaded data sets are equal in all that a run reads."""
    fields = "x y classes client test validation group".split()
    return all(np.array_equal(getattr(a, field), getattr(b, field)) for field in fields)


def table(name, folder="runs"):
    """One of a report's tables."""
    return list(csv.reader(Path(folder, f"tables/{name}.csv").read_text("utf-8-sig").splitlines()))


def edited(script, old, new):
    """The main of a user's changed copy of a script."""
    source = (ROOT / f"{script}.py").read_text()
    assert old in source
    Path("mine.py").write_text(source.replace(old, new))
    return runpy.run_path("mine.py")["main"]


def site_pictures(folder="scans"):
    """Two sites that each count 16 patients from 0, with two pictures each. The classes differ in brightness."""
    rng = np.random.default_rng(0)
    for site in "Bern", "Oslo":
        for patient in range(16):
            label = int(rng.integers(2))
            for shot in range(2):
                x = rng.integers(0, 200, (20, 20, 3)) + 12 * label
                save(f"{folder}/{site}/p{patient}/{['nevus', 'tumour'][label]}/{shot}.png", x.astype(np.uint8))
