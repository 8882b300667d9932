"""Folder trees: each loads with its true labels, or is refused with what to pass."""

import json
import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from helpers import launch, load, refusal, same, save

PETS = {"Cat": 2, "Dog": 2}


def draw(*patterns):
    """Two pictures in each folder of patterns such as a,b/c. Each has its own grey, which gives its path back."""
    folders = [folder for pattern in patterns for folder in product(*(p.split(",") for p in pattern.split("/")))]
    paths = {}
    for i, folder in enumerate(folders * 2):
        paths[i] = "/".join([*folder, f"p{i}.png"])
        save(f"tree/{paths[i]}", np.full((16, 16), i, np.uint8))
    return paths


@pytest.mark.parametrize(
    "patterns, layout, classes, told",
    [
        ("train/Cat,Dog/images val,test/images", "split/class", PETS, "(images) are left out: 4"),
        ("Cat,Dog/images", None, PETS, ""),
        ("train/Cat,Dog valid/Cat test/unknown", None, {"Cat": 4, "Dog": 2}, "test/unknown"),
        ("train/Cat,Dog test", None, PETS, "such as test/p"),
        ("train/Cat,Dog test/cat,dog", None, {"Cat": 4, "Dog": 4}, "cat as Cat"),
        ("train/A,a test/a", None, {"A": 2, "a": 4}, ""),
        ("train/A,B test/a", None, {"A": 4, "B": 2}, "a as A"),
        ("PetImages/Cat,Dog", None, PETS, ""),
        ("zip/data/train,test/Cat,Dog", None, {"Cat": 4, "Dog": 4}, ""),
        ("Cat/one,two Dog/three", "class", {"Cat": 4, "Dog": 2}, ""),
        ("Cat,Dog/images,masks", "class/images", PETS, "Cat/masks"),
        ("Cat,Dog/images,masks", "class", PETS, "masks are left out: 4"),
        ("train/Cat,Dog test/cat", "class", {"Cat": 4, "Dog": 2}, "cat as Cat"),
        ("seg_train,seg_test/Cat,Dog", "split/class", {"Cat": 4, "Dog": 4}, ""),
        ("train,extra/Cat,Dog", "train/class", PETS, "such as extra/Cat"),
        ("art,photo/Cat,Dog photo", "client/class", {"Cat": 4, "Dog": 4}, "left out: 2, such as photo/p"),
        ("art/Cat,Dog photo/cat", "client/class", {"Cat": 4, "Dog": 2}, "cat as Cat"),
        ("a/one/Cat,Dog b/two/Cat,Dog", "client/*/class", {"Cat": 4, "Dog": 4}, ""),
        ("pets/Cat,Dog wild/Fox", "*/class", PETS | {"Fox": 2}, ""),
    ],
)
def test_a_tree_loads_with_its_true_classes(patterns, layout, classes, told, capsys):
    paths = draw(*patterns.split())
    data = load("tree", *(["--layout", layout] if layout else []))
    assert dict(zip(data.classes, np.bincount(data.y), strict=True)) == classes and told in capsys.readouterr().out
    for i, (x, y) in enumerate(zip(data.x, data.y, strict=True)):
        folders = paths[x[0, 0, 0]].split("/")
        assert data.classes[y].lower() in map(str.lower, folders)
        assert data.client is None or data.client[i] == folders[0]


@pytest.mark.parametrize(
    "patterns, layout",
    [
        ("train,test", "class"),
        ("train,test,plots", "class"),
        ("art,photo/Cat,Dog", "client/class"),
        ("art,photo/Cat,Dog photo", "client/class"),
        ("a,b/train,test/Cat,Dog", "client/split/class"),
        ("a/one/Cat,Dog b/two/Cat,Dog", "client/group/class"),
        ("zip/art,photo/Cat,Dog", "*/client/class"),
        ("train/art,photo/Cat,Dog", "split/client/class"),
        ("train/train/Cat,Dog test/test/Cat,Dog", "split/*/class"),
        ("Cat,Dog/images,masks", "class/images"),
        ("A/Cat B/Dog", "*/class"),
        ("Cat/one,two Dog/three", "class/group"),
        ("Cat,Dog copy/Cat,Dog", "*/class"),
        ("train,test,extra/Cat,Dog", "*/class"),
    ],
)
def test_an_ambiguous_tree_is_refused_with_a_path_and_a_layout_that_works(patterns, layout):
    paths = draw(*patterns.split())
    line = refusal("fedavg --dataset tree")
    assert any(path in line for path in paths.values()) and re.search(rf" {re.escape(layout)}([ ;,]|$)", line)
    assert layout == "class" or "copy" in patterns or load("tree", "--layout", layout).classes == ["Cat", "Dog"]


@pytest.mark.parametrize("layout", ["client", "class/class", "clients/class", "client/class", ""])
def test_a_layout_that_does_not_fit_is_refused(layout):
    draw("a,b/train,test/Cat,Dog")
    assert "--layout" in refusal("fedavg --dataset tree", "--layout", layout)


def test_each_site_keeps_its_test_set_and_the_header_says_what_was_read(capsys):
    paths = draw("Köln,Oslo/Train,val,test/Cat,Dog")
    data = load("tree", "--layout", "client/split/class")
    assert data.test.tolist() == ["/test/" in paths[x[0, 0, 0]] for x in data.x]
    launch("fedavg --dataset tree --layout client/split/class --model small --rounds 1 --out run")
    out = capsys.readouterr().out
    for line in "classes  Cat (12), Dog (12)", "clients  Köln (12), Oslo (12)", "from 0 to 23 of 0-255", "own test":
        assert line in out
    assert json.loads(Path("run/config.json").read_text())["data"]["client_names"] == ["Köln", "Oslo"]


@pytest.mark.parametrize(
    "patterns, layout, lost",
    [
        ("Oslo/train,test/Cat,Dog Bern/Entrainement/Cat,Dog", "client/split/class", "Bern/Entrainement"),
        ("Oslo/train,test/Cat,Dog Oslo/Cat", "client/split/class", "Oslo/Cat"),
        ("Oslo/Cat,Dog Bern", "client/class", "Bern"),
        ("Cat,Dog copy/Cat,Dog", "*/class", "Cat/p"),
        ("Oslo/Cat,cat", "client/class", "'cat' (Oslo/cat/p1.png) is also spelt 'Cat'"),
        ("Oslo,oslo/Cat,Dog", "client/class", "also spelt 'Oslo'"),
        ("Cat,Dog,?", "class", "missing value"),
        ("Oslo/train,test/Cat,Dog Bern/test/unknown", "client/split/class", "client Bern"),
    ],
)
def test_nothing_labelled_is_lost_or_doubled_without_a_refusal(patterns, layout, lost):
    draw(*patterns.split())
    assert lost in refusal(f"fedavg --dataset tree --layout {layout}")


def test_spellings_at_different_sites_are_one_class():
    draw("Oslo/0,1,caf\N{LATIN SMALL LETTER E WITH ACUTE}", "Cork/00,1.0,Cafe\N{COMBINING ACUTE ACCENT} ")
    assert np.bincount(load("tree", "--layout", "client/class").y).tolist() == [4, 4, 4]


def test_masks_reports_and_lost_and_found_are_strays(capsys):
    draw("Cat,Dog")
    clean = load("tree")
    for stray in "Cat/p0_mask.png", "Cat/p0_mask_1.png", "Dog/p1-seg.tif", "results/curves.png", "lost+found/1.png":
        save(f"tree/{stray}", np.eye(16, dtype=bool))
    Path("tree/results/tables").mkdir()
    Path("tree/results/tables.md").touch()
    assert same(load("tree"), clean) and "masks are left out: 3" in capsys.readouterr().out


def test_a_class_of_unreadable_scans_a_picture_in_two_classes_and_parcels_are_refused():
    paths = draw("Cat,Dog")
    for name, content, told in [
        ("Fox/1.dcm", b"", "Fox/1.dcm"),
        ("Dog/p0.png", Path("tree", paths[0]).read_bytes(), "several labels"),
        ("metadata.jsonl", "\n".join(json.dumps({"file": path}) for path in paths.values()).encode(), "metadata.jsonl"),
    ]:
        Path("tree", name).parent.mkdir(exist_ok=True)
        Path("tree", name).write_bytes(content)
        assert told in refusal("fedavg --dataset tree")
        Path("tree", name).unlink()


def test_links_count_nothing_twice():
    draw("Cat,Dog")
    clean = load("tree")
    Path("tree/Dog").rename("elsewhere")
    for link, target in {"Dog": "../elsewhere", "Cat/loop": "..", "Cat/up": "../..", "Alias": "Cat"}.items():
        Path("tree", link).symlink_to(target)
    assert same(load("tree"), clean)


def test_another_layout_continues_a_run_only_if_it_reads_the_same_data():
    draw("a/one,two/Cat,Dog", "a/one/Cat,Dog")
    command = "fedavg --dataset tree --clients 1 --model small --out run --rounds"
    launch(f"{command} 1 --layout _/_/class")
    assert len(launch(f"{command} 2 --layout a/_/class").metrics) == 2
    assert "another --dataset" in refusal(f"{command} 3 --layout a/one/class")
