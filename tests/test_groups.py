"""Labels that are coin tosses must score about 50, however the data tells of its patients."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from helpers import launch, load, make_run, predictions, refusal, save

LEAKY = "fedavg --model small --image-size 16 --local-epochs 4 --lr 0.05 --batch-size 32 --rounds 15 --clients 2"
PATIENTS = np.repeat(np.arange(120), 3)
LABELS, SITES = PATIENTS % 2, PATIENTS // 2 % 2


@pytest.fixture(scope="module")
def shots():
    """Three noisy shots of one random pattern for each patient."""
    rng = np.random.default_rng(0)
    patterns = [Image.fromarray(x).resize((16, 16)) for x in rng.integers(40, 216, (120, 5, 5, 3), np.uint8)]
    return (np.array(patterns)[PATIENTS] + rng.integers(-5, 6, (360, 16, 16, 3))).clip(0, 255).astype(np.uint8)


def as_table(shots, header, *columns):
    for i, x in enumerate(shots):
        save(f"set/{i}.png", x)
    rows = (",".join(map(str, [f"{i}.png", LABELS[i], *(c[i] for c in columns)])) for i in range(len(shots)))
    Path("set/labels.csv").write_text("\n".join([f"image,label,{header}", *rows]))
    return "set/labels.csv"


def accuracy(flags):
    return launch(f"{LEAKY} --dataset {flags}").metrics[-1]["accuracy"]


def test_a_patient_column_closes_a_leak_that_is_there_without_it(shots, capsys):
    table = as_table(shots, "client,Lesion ID", SITES, PATIENTS)
    assert accuracy(table) < 70 and "120, by Lesion ID" in capsys.readouterr().out
    assert accuracy(f"{table} --columns group=none --fold random") > 90


def test_the_users_own_split_is_kept_without_clients(shots):
    table = as_table(shots, "split", np.array(["train", "val", "test"])[PATIENTS // 40])
    for flag, scored in ("", range(240, 360)), ("--validate", range(120, 240)):
        outcome = launch(f"{LEAKY} --dataset {table} {flag}")
        rows = (outcome.folder / "predictions.csv").read_text("utf-8-sig").splitlines()[1:]
        assert sorted(int(Path(row.split(",")[1]).stem) for row in rows) == list(scored)
        assert outcome.metrics[-1]["accuracy"] < 70


@pytest.mark.parametrize(
    "tree, layout",
    [
        ("{site}/p{patient}/{label}", "client/group/class"),
        ("{site}/p{patient}/{label}", "client/*/class"),
        ("p{patient}/{label}", "*/class"),
        ("{label}/p{patient}", "class/group"),
        ("{site}/all/{label}/p{patient}", "client/*/class/group"),
    ],
)
def test_patients_folders_are_groups(tree, layout, shots):
    for i, x in enumerate(shots[:48]):
        save(f"set/{tree.format(site=SITES[i], patient=PATIENTS[i], label=LABELS[i])}/{i}.png", x)
    data = load("set", "--layout", layout)
    patients = PATIENTS[[int(path.stem) for path in data.origin]]
    assert np.array_equal(patients, patients[data.group]) and len(set(data.group)) == 16
    assert "group" in layout or load("set", "--layout", layout.replace("*", "_")).group is None


@pytest.mark.parametrize("header", ["patient", "Patient ID", "subject_id", "CaseID", "STUDY", "slide-id", "group"])
def test_a_column_that_is_plainly_a_group_is_one(header, shots):
    assert len(set(load(as_table(shots[:12], header, PATIENTS)).group)) == 4


def test_other_columns_are_groups_only_by_name_and_spellings_and_gaps_do_not_part_them(shots):
    table = as_table(shots[:6], "patient age,lesion,patient", [1] * 6, "aabcde", ["7", "NA", "07", "?", "?", "P"])
    data = load(table)
    groups = {frozenset(int(path.stem) for path in data.origin[data.group == first]) for first in data.group}
    assert groups == set(map(frozenset, [{0, 1, 2}, {3}, {4}, {5}]))
    assert load(table, "--columns", "group=patient age").group is None  # it is constant


@pytest.mark.parametrize("side, flags", [("test", ""), ("val", "--validate")])
def test_an_own_split_that_parts_a_group_is_refused_by_its_name(side, flags, shots):
    splits = ["test"] * 3 + ["train"] * 8 + [side]
    table = as_table(shots[:12], "patient,split", [f"P{i}" for i in PATIENTS], splits)
    assert "patient P3" in refusal(f"fedavg --dataset {table} {flags}")


def test_patients_may_be_numbered_anew_at_each_site(shots):
    for i, x in enumerate(shots[:8]):
        save(f"set/{i // 4}/{['train', 'test'][i // 2 % 2]}/p{(i // 2 + i // 4) % 2}/{i % 2}/{i}.png", x)
    assert load("set", "--layout", "client/split/group/class").test.sum() == 4


@pytest.mark.parametrize("flags", ["", "--pool", "--keep-best"])
def test_identical_pictures_are_one_group_without_being_told(flags, shots):
    np.savez("copies.npz", x=shots[3 * PATIENTS], y=LABELS)
    run = make_run("--dataset", "copies.npz", "--clients", 3, "--device", "cpu", *flags.split())
    sides = [client.x for client in run.clients] + [x for x, _ in run._test_sets + run._validation_sets if len(x)]
    assert sum(len(x.unique(dim=0)) for x in sides) == 120


def test_copies_of_training_pictures_leave_the_test_and_the_validation_set(shots, capsys):
    x, y = shots[::3], LABELS[::3]
    parts = {"train": range(60), "val": range(55, 80), "test": range(70, 120)}
    np.savez(
        "set.npz", **{f"{k}_{part}": a[rows] for part, rows in parts.items() for k, a in zip("xy", (x, y), strict=True)}
    )
    data = load("set.npz", "--validate")
    assert np.array_equal(data.x[data.test], x[80:]) and np.array_equal(data.x[data.validation], x[60:80])
    assert "left out: 10" in capsys.readouterr().out
    np.savez("set.npz", x_train=x, y_train=y, x_test=x[:9], y_test=y[:9])
    assert "every test picture" in refusal("fedavg --dataset set.npz")


def test_an_array_of_groups(shots):
    np.savez("set.npz", images=shots, labels=LABELS, group=PATIENTS)
    assert np.array_equal(load("set.npz").group, 3 * PATIENTS)


def test_the_image_size_moves_no_picture_across_the_line():
    for i, picture in enumerate(np.random.default_rng(0).integers(0, 256, (40, 48, 48, 3), np.uint8)):
        save(f"tree/{i % 2}/{i}.png", picture)
    flags = "fedavg --dataset tree --model small --clients 2 --rounds 1"
    tested = [{row["image"] for row in predictions(launch(flags, "--image-size", n).folder)} for n in (20, 32, 40)]
    assert len(tested[0]) == 10 and tested[0] == tested[1] == tested[2]
