"""Tables of labels as people have them: each loads as a clean one, or is refused with its line."""

from pathlib import Path

import numpy as np
import pytest

from helpers import load, refusal, same, save
from test_layouts import draw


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
        ("gone.png,Cat,Oslo,test", "'gone.png' (line 18). Put them there, or delete those rows"),
        ("p0,Cat,Oslo,test", "line 2 too"),
        ("twin,Cat,Oslo,test", "could be"),
        ("more.png,#N/A,Oslo,train", "missing value"),
        ("more.png,#VALUE!,Oslo,train", "missing value"),
        ("more.png,?,Oslo,train", "missing value"),
        ("more.png,Cat,<NA>,train", "missing value"),
        ("more.png,cat,Oslo,test", "also spelt 'Cat'"),
        ("more.png,Ｃat.,Oslo,test", "also spelt 'Cat'"),
        ("more.png,Cat,Os\N{ZERO WIDTH SPACE}lo,test", "also spelt 'Oslo'"),
        ("more.png,Cat,,test", "missing value"),
        ("more.png,Cat|Fox,Oslo,train", "several labels"),
        ("more.png,Cat; Dog,Oslo,train", "several labels"),
        ("more.png,\"['Cat', 'Dog']\",Oslo,train", "several labels"),
        ('more.png,"Cat,Oslo,test\ntwin.png,Dog,Oslo,test', "quote"),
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
    assert '"a", "b", "c", "d": pass --columns' in refusal(f"fedavg --dataset {write(rows, 'a,b,c,d')}")
    assert "no header site," in refusal(f"fedavg --dataset {write(rows)} --columns client=site")
    assert "must be like" in refusal(f"fedavg --dataset {write(rows)} --columns labels=dx")
    assert "no header label," in refusal(f"fedavg --dataset {write(rows, 'image,dx,c,d')}")
    assert "add a header line" in refusal(f"fedavg --dataset {write(rows, rows[0][0] + ' 0', ' ')}")
    assert "UTF-16" in refusal(f"fedavg --dataset {write(rows, encoding='utf-16')}")
    Path("tree/labels.xlsx").touch()
    assert "CSV UTF-8" in refusal("fedavg --dataset tree/labels.xlsx")
    load(write(rows[1:]))
    assert f"does not name are left out: 1, such as {rows[0][0]}" in capsys.readouterr().out


def test_notes_may_hold_anything_but_a_quote_that_swallows_rows(rows):
    rows, header = [[path, label] for path, label, site, _ in rows if site == "Oslo"], "image,label,notes °"
    clean = load(write(rows, "image,label"))
    notes = ["40 µm à gauche", '"two\r\nlines, quoted"', '5" wide', *[""] * 5]
    assert same(
        load(write([[*row, note] for row, note in zip(rows, notes, strict=True)], header, encoding="cp1252")), clean
    )
    for last in "", 'or 2"':
        noted = [[*row, note] for row, note in zip(rows, ["", '"about 5 cm', "", last, *[""] * 4], strict=True)]
        assert "line 3: a quote" in refusal(f"fedavg --dataset {write(noted, header)}")


def test_rows_with_an_empty_label_are_left_out_with_a_count(rows, capsys):
    clean = load(write(rows))
    assert same(load(write([*rows, ["gone.png", "", "Oslo", "train"], ["other.png", " ", "", ""]])), clean)
    assert "empty label are left out: 2" in capsys.readouterr().out


def test_withheld_test_labels_are_no_class(rows):
    splits = {"train": "train", "test": "val"}
    clean = load(write(rows[:8]))
    withheld = [[*row[:3], splits[row[3]]] for row in rows[:8]] + [[row[0], "-1", row[2], "test"] for row in rows[8:]]
    assert same(load(write(withheld)), clean)


@pytest.mark.parametrize("yes, no", [("1", "0"), ("1.0", "0.0"), ("TRUE", "")])
def test_one_hot_columns_and_a_test_column(yes, no, rows):
    clean, header, flags = load(write(rows)), "image,Cat,Dog,client,test", ["--columns", "label=cat+dog"]
    ticks = [
        [path, *((no, yes)[own] for own in (k == "Cat", k == "Dog")), site, (no, yes)[s == "test"]]
        for path, k, site, s in rows
    ]
    assert same(load(write(ticks, header), *flags), clean)
    ticks[0][1:3] = yes, yes
    assert "line 2: it has several labels" in refusal(f"fedavg --dataset {write(ticks, header)}", *flags)


def test_a_table_without_a_suffix_in_a_folder_beside_the_pictures(rows):
    clean = load(write(rows))
    Path("notes").mkdir()
    Path(write([[Path(path).stem, *rest] for path, *rest in rows])).rename("notes/train_test_split")
    assert same(load("notes/train_test_split"), clean)
