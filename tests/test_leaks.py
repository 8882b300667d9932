"""Data in the shapes of public medical sets. A label is a coin toss for each patient, so no patient may be parted."""

import re
from pathlib import Path

import numpy as np
import pytest

import common
from helpers import SCRIPTS, launch, load, predictions, refusal, save

rng = np.random.default_rng(0)


def draw(path):
    save(Path("set", path), rng.integers(0, 256, (8, 8, 3), np.uint8))


def visits(patients=60, shots=3):
    """Each picture's patient, number, label, and a name that tells nothing."""
    tosses = np.random.default_rng(patients + shots).integers(2, size=patients)
    rows = [(i + 1, shot, ["healthy", "ill"][toss]) for i, toss in enumerate(tosses) for shot in range(shots)]
    return [(*row, f"{rng.integers(1 << 40):010x}.png") for row in rows]


def write(header, lines, shuffle=False):
    Path("set").mkdir(exist_ok=True)
    Path("set/labels.csv").write_text("\n".join([header, *(rng.permutation(lines) if shuffle else lines)]))
    return "set/labels.csv"


def folds_of(dataset, *flags):
    """The files of each fold's test set."""
    folds = []
    for fold in range(4):
        args = common.make_parser("").parse_args(["--dataset", dataset, "--clients", 2, "--fold", fold, *flags])
        data = common.load_data(common.checked(args))
        parts = common.partition(data, common.settled(args, data)).values()
        folds.append({str(data.origin[i]).removeprefix("set/") for part in parts for i in part.test})
    return folds


def parted(folds, patient_of):
    """The most patients that any fold has both in its test set and out of it."""
    assert sorted(name for fold in folds for name in fold) == sorted(patient_of)
    inside = [{patient_of[name] for name in fold} for fold in folds]
    outside = [{patient for name, patient in patient_of.items() if name not in fold} for fold in folds]
    return max(len(a & b) for a, b in zip(inside, outside, strict=True))


@pytest.mark.parametrize(
    "pattern, has_table",
    [
        ("{label}/person{i}_virus_{shot}.png", False),
        ("{i}_{shot}.png", True),
        ("patient{i:05}/study{shot}/a.png", True),
    ],
)
def test_patients_whom_nobody_names_are_held_out_together(pattern, has_table):
    rows = {pattern.format(i=i, shot=shot, label=label): (i, label) for i, shot, label, _ in visits()}
    for path in rows:
        draw(path)
    lines = [f"{path},{label}" for path, (_, label) in rows.items()]
    dataset, patient_of = write("image,label", lines, True) if has_table else "set", {p: rows[p][0] for p in rows}
    assert parted(folds_of(dataset), patient_of) <= 4  # at most the two ends of each class's block
    assert all(40 <= len(fold) <= 50 for fold in folds_of(dataset))


def test_coin_tosses_score_about_half_where_a_random_quarter_scores_nearly_all(capsys):
    patterns = np.repeat(rng.normal(size=(200, 64)), 4, axis=0)
    np.savez("set.npz", x=patterns + 0.05 * rng.normal(size=(800, 64)), y=np.repeat(rng.integers(2, size=200), 4))
    command = "fedavg --dataset set.npz --clients 1 --rounds 1 --local-epochs 60"
    assert 35 < launch(command).metrics[-1]["accuracy"] < 65
    assert re.search("groups +none known.*scored +200 images: block 0", capsys.readouterr().out, re.DOTALL)
    assert launch(f"{command} --fold random").metrics[-1]["accuracy"] > 90


def test_only_an_added_picture_moves_a_block_and_only_its_ends():
    for i in range(80):
        draw(f"{'ab'[i % 2]}/{i}.png")
    folds = folds_of("set")
    assert folds[0] == {f"{'ab'[i % 2]}/{i}.png" for i in range(20)}
    assert folds == folds_of("set", "--image-size", 20, "--seed", 3, "--split", "iid")
    draw("a/33.png")
    assert all(len(old ^ new) <= 2 for old, new in zip(folds, folds_of("set"), strict=True))


def test_validation_samples_are_a_block_of_the_training_samples():
    np.savez("set.npz", x=rng.normal(size=(160, 4)), y=np.arange(160) % 2)
    rows = predictions(launch("fedavg --dataset set.npz --clients 2 --rounds 1 --fold 1 --validate").folder)
    assert sorted(int(row["image"]) for row in rows) == list(range(24))


@pytest.mark.parametrize("seed", range(20))
def test_every_class_and_site_with_four_groups_is_in_every_block(seed):
    rng = np.random.default_rng(seed)
    group = rng.integers(rng.integers(20, 120), size=300)
    site = rng.integers(5, size=120)[group]
    y = np.where(
        np.isin(group, rng.choice(np.unique(group), 4, replace=False)) & (group != np.roll(group, 1)), 2, group % 2
    )
    y[np.unique(group, return_index=True)[1]] %= 2 + rng.integers(2)
    block = common.blocks(y, site, group, 4)
    assert all(len(set(block[group == g])) == 1 for g in group)
    for k in np.unique(y):
        assert len(set(block[y == k])) == min(4, len(set(group[y == k])))


@pytest.mark.parametrize("header", ["patient_no", "participant_id", "Patient Name", "deid_patient_id"])
@pytest.mark.parametrize("study", ["TRIAL-1", "visit {shot}", "trial {arm}"])
def test_a_named_patient_is_a_group_and_no_study_chains_them(header, study):
    rows = visits(20, 5)
    for *_, name in rows:
        draw(name)
    lines = [f"{name},{label},P{i},{study.format(shot=shot, arm=i % 5)}" for i, shot, label, name in rows]
    dataset = write(f"image,label,{header},study", lines, True)
    assert load(dataset).grouping == f"20, by {header}"
    assert parted(folds_of(dataset), {name: i for i, _, _, name in rows}) == 0


def test_merged_cells_are_refused_with_both_meanings():
    rows = visits(12)
    for *_, name in rows:
        draw(name)
    dataset = write("patient,image,label", [f"{'' if shot else i},{name},{label}" for i, shot, label, name in rows])
    line = refusal(f"fedavg --dataset {dataset}")
    assert "24 empty cells" in line and "merged" in line and "unknown" in line


@pytest.mark.parametrize("unknown", ["-1", "-1.0", "unknown", "", "9999"])
def test_unknown_ids_are_no_giant_group(unknown):
    rows = visits(12) + [(unknown, *rest) for _, *rest in visits(60, 1)]
    for *_, name in rows:
        draw(name)
    dataset = write("image,label,patient_id", [f"{name},{label},{i}" for i, _, label, name in rows])
    if unknown == "9999":
        assert "if it means unknown" in refusal(f"fedavg --dataset {dataset}")
    else:
        assert load(dataset).grouping.startswith("72,") and all(14 <= len(fold) <= 34 for fold in folds_of(dataset))


@pytest.mark.parametrize("same_people, groups", [(False, 40), (True, 20)])
def test_sites_that_count_their_patients_from_1(same_people, groups):
    rows = [("A", *row) for row in visits(20, 2)] + [("B", *row) for row in visits(20, 2 if same_people else 3)]
    for *_, name in rows:
        draw(name)
    dataset = write("image,label,client,patient", [f"{name},{label},{site},{i}" for site, i, _, label, name in rows])
    assert load(dataset).grouping == f"{groups}, by patient"


@pytest.mark.parametrize("ill", [8, 1])
def test_a_rare_class_is_in_both_sets_or_is_named(ill, capsys):
    patient = np.r_[np.repeat(np.arange(60), 3), np.arange(ill)]
    labels = np.array(["nevus"] * 180 + ["melanoma"] * ill)
    np.savez("set.npz", x=rng.normal(size=(len(labels), 4)), y=labels, group=patient)
    for fold in range(4):
        [row], config, _ = launch(f"fedavg --dataset set.npz --clients 2 --rounds 1 --fold {fold}")
        out, tested_ill = capsys.readouterr().out, sum(counts[0] for counts in config["test_counts"])
        if ill == 8:
            assert tested_ill == 2 and "balanced_over" not in row
        elif tested_ill:
            assert "no client trains on melanoma" in out
        else:
            assert "no score covers melanoma" in out and "(of 1 classes only)" in out


@pytest.mark.parametrize(
    "pattern, offered",
    [
        ("{site}/{part}/{label}", "client/split/class"),
        ("{site}/glass {i}/{label}", "client/group/class"),
        ("{site}/slide{part_number}/{label}", "client/group/class"),
        ("patient{i}/study{part_number}_{label}", "--labels '*_positive=ill"),
    ],
)
def test_classes_that_are_splits_slides_or_studies_are_refused_with_what_fits(pattern, offered):
    for i in range(8):
        names = dict(site="AB"[i % 2], part=["Training Set", "Test Set"][i // 2 % 2], part_number=i // 2 % 2, i=i)
        draw(pattern.format(**names, label=["negative", "positive"][i // 4]) + f"/{i}.png")
    assert offered in refusal("fedavg --dataset set --layout client/class")
    flags = (
        ["--layout", offered]
        if "/" in offered
        else ["--layout", "client/class", "--labels", "*_positive=positive,*_negative=negative"]
    )
    assert load("set", *flags).classes == ["negative", "positive"]


def numbered(header, row, name="{i}.png"):
    """24 pictures, with a row for each."""
    for i in range(1, 25):
        draw(name.format(i=i))
    values = [
        dict(i=i, two=i % 2, a=int(i % 3 == 1), b=int(i % 3 == 2), grade=i % 4 - 1, tick="1" * (i % 2))
        for i in range(1, 25)
    ]
    return write(header, [row.format(**each) for each in values])


@pytest.mark.parametrize(
    "header, row, columns, kept",
    [
        ("image,mel,ker", "{i}.png,{a},{b}", "label=mel+ker", ["ker", "mel"]),
        ("image,ill", "{i}.png,{tick}", "label=ill", ["1"]),
    ],
)
def test_no_tick_is_asked_about(header, row, columns, kept):
    dataset = numbered(header, row)
    line = refusal(f"fedavg --dataset {dataset} --columns {columns}")
    assert "--labels none=NAME" in line and "--labels none= to" in line
    data = load(dataset, "--columns", columns, "--labels", "none=other")
    assert data.classes == [*kept, "other"] and len(data.y) == 24
    assert len(kept) == 1 or len(load(dataset, "--columns", columns, "--labels", "none=").y) == 16


def test_one_hot_arrays_with_empty_rows_are_asked_about():
    np.savez("set.npz", x=rng.normal(size=(24, 4)), y=np.eye(3)[np.arange(24) % 3, :2], classes=["mel", "ker"])
    assert "--labels none=NAME" in refusal("fedavg --dataset set.npz")
    assert load("set.npz", "--labels", "none=nevus").classes == ["ker", "mel", "nevus"]


@pytest.mark.parametrize("header", ["file,finding,note", "0.png,1,a diabetic"])
@pytest.mark.parametrize("note", ['"known diabetic, first image shows an opacity"', "diabetic image label x"])
def test_an_error_shows_no_note_on_a_patient(header, note):
    line = refusal(f"fedavg --dataset {numbered(header, '{i}.png,{two},' + note)}")
    assert "diabetic" not in line and ('"file", "finding", "note"' in line or "add a header" in line)


def test_headers_with_spaces_are_shown_whole():
    dataset = numbered("image ID,class label", "{i}.png,{two}")
    assert '"image ID", "class label"' in refusal(f"fedavg --dataset {dataset}")


@pytest.mark.parametrize(
    "header, row, name",
    [
        ("image,label", "{i},{two}", "{i:03}.bmp"),
        ("image,label", "set/train/p{i}/view.png,{two}", "train/p{i}/view.png"),
        ("image,label,x", "{i}.png,{two},10\n{i}.png,{two},20", "{i}.png"),
    ],
)
def test_tables_as_people_have_them(header, row, name):
    data = load(numbered(header, row, name))
    assert [str(path) for path in data.origin] == [f"set/{name.format(i=i)}" for i in range(1, 25)]
    assert data.y.tolist() == [i % 2 for i in range(1, 25)]


def test_a_number_that_fits_two_files_and_missing_pictures_are_named():
    dataset = numbered("image,label", "{i},{two}", "{i:03}.bmp")
    draw("01.bmp")
    assert "1 could be" in refusal(f"fedavg --dataset {dataset}")
    for name in "003", "017":
        Path(f"set/{name}.bmp").unlink()
    assert "'3' (line 4), '17' (line 18)" in refusal(f"fedavg --dataset {dataset}")


@pytest.mark.parametrize("flag", ["0=healthy,1=ill,2=ill,-1=", "-1=,0=healthy,1.0=ill,02=ill"])
def test_labels_are_joined_and_dropped(flag):
    dataset = numbered("image,label", "{i}.png,{grade}")
    data = load(dataset, "--labels", flag)
    assert data.classes == ["healthy", "ill"] and np.bincount(data.y).tolist() == [6, 12]
    assert "--labels names 3" in refusal(f"fedavg --dataset {dataset} --labels 3=ill")


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_site_may_lack_a_test_set_and_a_held_out_one_is_a_new_client(script, capsys):
    i = np.arange(96)
    site = np.array(["site1", "site10", "site2"])[i % 3]
    np.savez("set.npz", x=rng.normal(size=(96, 4)), y=i // 3 % 2, client=site, test=(site == "site10") | (i % 6 == 0))
    row = launch(f"{script} --dataset set.npz --rounds 2 --keep-best --save-models").metrics[-1]
    out = capsys.readouterr().out
    assert row["total"] == [16, 0] and row["new"]["total"] == [32] and np.isfinite(row["new"]["loss"])
    assert "new      site10" in out and "client site2: no test samples" in out and "client site10: " in out
