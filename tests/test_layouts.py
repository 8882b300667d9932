"""Folder trees and tables of labels: each loads with its true labels, or is refused with what to pass."""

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
        ("train/Cat,Dog/images val,test/images", None, PETS, "left out: 4, such as test/images"),
        ("Cat,Dog/images", None, PETS, ""),
        ("train/Cat,Dog valid/Cat test/unknown", None, {"Cat": 4, "Dog": 2}, "test/unknown"),
        ("train/Cat,Dog test/cat,dog", None, {"Cat": 4, "Dog": 4}, "cat as Cat"),
        ("train/A,a test/a", None, {"A": 2, "a": 4}, "pooled"),
        ("PetImages/Cat,Dog", None, PETS, "PetImages"),
        ("zip/data/train,test/Cat,Dog", None, {"Cat": 4, "Dog": 4}, "pooled"),
        ("Cat/one,two Dog/three", None, {"Cat": 4, "Dog": 2}, ""),
        ("Cat/one,two Dog/three", "class", {"Cat": 4, "Dog": 2}, ""),
        ("Cat,Dog/images,masks", "class/images", PETS, "Cat/masks"),
        ("Cat,Dog/images,masks", "class", {"Cat": 4, "Dog": 4}, ""),
        ("train/Cat,Dog test/cat", "class", PETS | {"cat": 2}, "pooled"),
        ("seg_train,seg_test/Cat,Dog", "split/class", {"Cat": 4, "Dog": 4}, "pooled"),
        ("art,photo/Cat,Dog photo", "client/class", {"Cat": 4, "Dog": 4}, "left out: 2, such as photo/p"),
        ("art/Cat,Dog photo/cat", "client/class", {"Cat": 4, "Dog": 2}, "cat as Cat"),
        ("a/one/Cat,Dog b/two/Cat,Dog", "client/*/class", {"Cat": 4, "Dog": 4}, ""),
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
        ("a/one/Cat,Dog b/two/Cat,Dog", "client/*/class"),
        ("zip/art,photo/Cat,Dog", "*/client/class"),
        ("train/art,photo/Cat,Dog", "split/client/class"),
        ("train/train/Cat,Dog test/test/Cat,Dog", "split/*/class"),
        ("Cat,Dog/images,masks", "class/images"),
    ],
)
def test_an_ambiguous_tree_is_refused_with_a_path_and_a_layout_that_works(patterns, layout):
    paths = draw(*patterns.split())
    line = refusal("fedavg --dataset tree")
    assert any(path in line for path in paths.values()) and re.search(rf" {re.escape(layout)}([ ;,]|$)", line)
    assert layout == "class" or load("tree", "--layout", layout).classes == ["Cat", "Dog"]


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
    for line in "classes Cat (12), Dog (12)", "clients Köln (12), Oslo (12)", "from 0 to 23 of 0-255", "own test":
        assert line in out
    assert json.loads(Path("run/config.json").read_text())["client_names"] == ["Köln", "Oslo"]


def test_links_count_nothing_twice():
    draw("Cat,Dog")
    clean = load("tree")
    Path("tree/Dog").rename("elsewhere")
    for link, target in {"Dog": "../elsewhere", "Cat/loop": "..", "Cat/up": "../..", "Alias": "Cat"}.items():
        Path("tree", link).symlink_to(target)
    assert same(load("tree"), clean)


@pytest.fixture
def rows():
    """The path, label, client and split of each picture of a tree."""
    paths = draw("Köln,Oslo/train,test/Cat,Dog").values()
    return [[path, *(path.split("/")[i] for i in (2, 0, 1))] for path in paths]


def write(rows, header="image,label,client,split", separator=",", encoding="utf-8"):
    lines = [header, *(separator.join(row) for row in rows)]
    Path("tree/labels.csv").write_bytes("\r\n".join(lines).encode(encoding))
    return "tree/labels.csv"


@pytest.mark.parametrize(
    "name",
    [str, lambda p: Path(p).name, lambda p: Path(p).stem, lambda p: p[:-4], lambda p: ".\\" + p.replace("/", "\\")]
    + [lambda p: str(Path("tree", p).absolute())],
)
def test_a_table_equals_the_tree(name, rows):
    table = write([[name(path), *rest] for path, *rest in rows])
    assert same(load(table), load("tree", "--layout", "client/split/class"))


@pytest.mark.parametrize("separator", [";", "\t", ", "])
def test_a_table_as_a_spreadsheet_saves_it(separator, rows, capsys):
    clean = load(write(rows))
    header = "My study\r\n\r\n" + separator.join(["File ", "DX", "Hospital", "Split", "age"])
    table = write([*([*row, "40"] for row in rows[::-1]), [""] * 5], header, separator, "utf-8-sig")
    assert same(load(table, "--columns", "image=file,label=dx,client=hospital"), clean)
    assert "left out of tree/labels.csv: age" in capsys.readouterr().out


@pytest.mark.parametrize(
    "row, cause",
    [
        ("gone.png,Cat,Oslo,test", "no picture 'gone.png'"),
        ("p0,Cat,Oslo,test", "on line 2 too"),
        ("twin,Cat,Oslo,test", "could be"),
        ("more.png,,Oslo,test", "label is empty"),
        ("more.png,#N/A,Oslo,test", "label is empty"),
        ("more.png,cat,Oslo,test", "spelt 'Cat' on line 2"),
        ("more.png,Ｃat.,Oslo,test", "spelt 'Cat' on line 2"),
        ("more.png,Cat,Oslo\0,test", "spelt 'Oslo'"),
        ("more.png,Cat", "client is empty"),
        ("more.png,Cat,Oslo,fold 1", "split 'fold 1'"),
        ("more.png,Cat,Oslo,Norway,test", "5 cells"),
    ],
)
def test_a_faulty_row_is_named_with_its_line(row, cause, rows):
    for name in "more.png", "a/twin.png", "b/twin.jpg":
        save(f"tree/{name}", np.zeros((4, 4), np.uint8))
    line = refusal(f"fedavg --dataset {write([*rows, [row]])}")
    assert "line 18" in line and cause in line


def test_other_faults_of_a_table(rows, capsys):
    assert "CSV UTF-8" in refusal(f"fedavg --dataset {write(rows, encoding='cp1252')}")
    assert "'a,b,c,d'. Pass --columns" in refusal(f"fedavg --dataset {write(rows, 'a,b,c,d')}")
    assert "0 columns called site" in refusal(f"fedavg --dataset {write(rows)} --columns client=site")
    assert "must be like" in refusal(f"fedavg --dataset {write(rows)} --columns labels=dx")
    assert "labels.csv names the pictures" in refusal("fedavg --dataset tree")
    load(write(rows[1:]))
    assert f"does not name are left out: 1, such as {rows[0][0]}" in capsys.readouterr().out


def test_another_layout_continues_a_run_only_if_it_reads_the_same_data():
    draw("a/one,two/Cat,Dog")
    command = "fedavg --dataset tree --clients 2 --model small --out run --rounds"
    launch(f"{command} 1 --layout */*/class")
    assert len(launch(f"{command} 2 --layout a/*/class").metrics) == 2
    assert "fingerprint" in refusal(f"{command} 3 --layout a/class")
