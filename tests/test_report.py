"""The report, on made-up runs whose right answers are known."""

import json
import os
import re
import shutil
import tarfile
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from helpers import contents, launch, table
from tools import report
from tools.reporting import figures
from tools.reporting.columns import arrange
from tools.reporting.intervals import auc
from tools.reporting.runs import KNOWN, read_runs
from tools.reporting.tables import student

CONFIG = {"format": 1, "dataset": "mnist", "data_fingerprint": "a", "shape": [1, 28, 28], "classes": list("0123456789")}
CONFIG |= {"split": "dirichlet", "beta": 0.1, "classes_per_client": 2, "noise": 0, "clients": 2, "fraction": 1.0}
CONFIG |= {"model": "small", "batch_size": 32, "local_epochs": 1, "rounds": 5, "validate": False, "lr": 0.03, "seed": 0}
CONFIG |= {"label_counts": [[1] * 10, [2] * 10], "image_size": None}
CIFAR = {"dataset": "stand-in", "data_fingerprint": "b", "shape": [3, 32, 32]}
SPLITS = [{"split": "pathological"}, {"beta": 0.1}, {"beta": 0.3}, {"beta": 0.5}]


def fake(name, curve, std=5, diverged=False, also=None, **settings):
    place = Path("runs", settings.get("dataset", "mnist"))
    folder = place / f"{len(list(place.glob('*'))):03}"
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | {"name": name} | settings))
    curve = curve if isinstance(curve, list) else [curve] * 5
    row = {"std": std, "correct": [1, 3], "total": [4, 4], "worst10": 1, "seconds": 2, "bytes": 3e6, "loss": 1}
    rows = [row | (also or {}) | {"round": i, "accuracy": accuracy} for i, accuracy in enumerate(curve, 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if diverged:
        (folder / "diverged.txt").touch()


def test_cells_are_means_over_seeds_and_gaps_are_marked(no_figures, capsys):
    fake("fedavg", [1, 60, 3, 4, 50])
    fake("fedavg", [1, 2, 3, 64, 54], seed=1)
    fake("fedper", 90)
    fake("apfl", [95], diverged=True)
    fake("fedrep", [99, 99])
    report.main(["runs"])
    assert dict(table("final")[1:]) == {
        "FedAvg": "52.00 ± 2.83",
        "FedPer": "90.00 (1 of 2 seeds; missing)",
        "FedRep": "missing, unfinished",
        "APFL": "diverged, missing",
    }
    assert table("upload")[1][1] == "3.00 ± 0.00"
    assert "**" not in Path("runs/tables.md").read_text()  # the column is only partly run
    assert "pip install matplotlib" in capsys.readouterr().out
    assert "best round" not in Path("runs/tables.md").read_text()


@pytest.mark.parametrize(
    "other",
    [{"data_fingerprint": "z"}, {"beta": 0.2}, {"split": "iid"}, {"clients": 3}, {"fraction": 0.5}, {"model": "cnn"}]
    + [{"batch_size": 1}, {"local_epochs": 2}, {"rounds": 4}, {"noise": 0.1}, {"validate": True}, {"lr": 0.1}],
)
def test_unlike_runs_never_share_a_cell(other):
    fake("fedavg", 10)
    fake("fedavg", 20, seed=1, **other)
    columns = arrange(read_runs(Path("runs")))
    assert len({column.title for column in columns}) == (1 if "lr" in other else 2)
    assert [len(cell) for column in columns for cell in column.cells.values()] == [1, 1]


def test_a_users_name_stays_text_and_the_same_runs_give_the_same_bytes(tiny):
    launch("fedavg --out runs/mine", *tiny, "--name", r"=a_b|$\x{$&")
    outputs = []
    for _ in range(2):
        report.main(["runs"])
        outputs.append({path: path.read_bytes() for path in Path("runs").rglob("*.*")})
    assert outputs[0] == outputs[1] and {Path(f"runs/curves-tiny-npz.{end}") for end in ("png", "pdf")} < set(
        outputs[0]
    )
    assert table("final")[1][0] == r"'=a_b|$\x{$&"
    assert r"| =a\_b\|\$\\x{\$\& |" in Path("runs/tables.md").read_text()
    assert r" =a\_b\textbar{}\$\textbackslash{}x\{\$\& &" in Path("runs/tables/final.tex").read_text()


def test_a_users_methods_look_unlike_every_known_one():
    rows = [*KNOWN, "mine", "mine too"]
    for name in rows:
        fake(name, 50)
    [axis] = figures.curves(arrange(read_runs(Path("runs"))), rows, rows, "title").axes
    assert len({line.get_color() for line in axis.lines}) == len(rows)


def markdown():
    report.main(["runs"])
    return Path("runs/tables.md").read_text()


def test_the_report_leads_with_final_accuracy_bolds_the_best_and_marks_all_within_the_margin(no_figures):
    """Gaps of 2, 0.5 and 2 have a mean of three standard errors, where Student's t asks for 4.3."""
    for seed, (close, steady) in enumerate([(-2, -0.5), (-0.5, -0.5), (-2, -0.6)]):
        for name, gap in {"best": 0, "close": close, "steady": steady}.items():
            fake(name, [99, 0, 0, 0, 50 + 10 * seed + gap], seed=seed)
    first = markdown().split("## ")[1]
    assert first.startswith("Test accuracy in the final round") and "3 seeds" in first and "Table 4" not in markdown()
    assert "best | **60.00 ± 10.00**" in first and "close | 58.50 ± 10.04 †" in first and first.count("†") == 2
    latex = Path("runs/tables/final.tex").read_text()
    assert latex.count(r"\textbf") == 1 and r"10.04$^\dagger$" in latex and "paired by seed" in latex.splitlines()[-2]


@pytest.mark.parametrize("sign", [{"loss": 2e8}, {"blown_up": True}])
def test_a_blown_up_run_is_marked_and_never_bold(sign, no_figures):
    fake("apfl", 90, also=sign)
    fake("fedavg", 50)
    assert "| APFL | 90.00 (blew up) |" in markdown() and "**" not in markdown()
    fake("apfl", 90, seed=1)
    fake("fedavg", 50, seed=1)
    assert "| APFL | 90.00 ± 0.00 (blew up) |" in markdown() and "| FedAvg | **50.00 ± 0.00** |" in markdown()


def test_runs_of_edited_source_are_marked_or_parted_and_none_is_dropped(no_figures):
    fake("mixed", 10, source_fingerprint="old")
    fake("mixed", 40, source_fingerprint="new", seed=1)
    for name, sources in {"edited": "ab", "twice": "aa"}.items():
        for accuracy, source in zip((10, 40), sources, strict=True):
            fake(name, accuracy, source_fingerprint=source, beta=0.5)
    fake("copied", [10, 10], beta=0.5)
    fake("copied", 10, beta=0.5)
    fake("resumed", 10, beta=0.5, source_changed=True)
    markdown()
    cells = {row[0]: row[1:] for row in table("final")[1:]}
    assert cells.pop("mixed")[0] == "25.00 ± 21.21 (2 seeds; mixed code)" and "mixed code" in cells.pop("resumed")[1]
    assert {name: float(row[1].split()[0]) for name, row in cells.items()} == {
        "copied": 10,
        "edited (source-fingerprint a)": 10,
        "edited (source-fingerprint b)": 40,
        "twice": 10,
        "twice (repeat 2)": 40,
    }


def test_validation_is_never_called_test(no_figures):
    fake("fedavg", 50, validate=True)
    assert "Validation accuracy" in markdown() and "test" not in markdown().lower()


def test_rounds_and_upload_to_a_target_and_new_clients(no_figures):
    for name, curve in ("fedavg", [10, 20, 70, 60, 80]), ("fedper", 69):
        fake(name, curve, also={"new": {"accuracy": 33}}, new_clients=1, join_round=3)
    report.main(["runs", "--target", "70"])
    assert table("target-rounds")[1:] == [["FedAvg", "3.00"], ["FedPer", "not reached"]]
    assert table("target-upload")[1][1] == "9.00" and table("new")[1][1] == table("new-before")[1][1] == "33.00"


def test_a_band_is_the_tables_deviation_whole_and_labelled():
    for seed, accuracy in enumerate([40, 50, 60]):
        fake("FedAvg", [accuracy - 30] + [accuracy] * 4, seed=seed)
    columns = arrange(read_runs(Path("runs")))
    figure = figures.curves(columns, ["FedAvg"], KNOWN, "title")
    heights, (low, high) = figure.axes[0].collections[0].get_paths()[0].vertices[:, 1], figure.axes[0].get_ylim()
    assert set(heights) == {10, 30, 40, 60} and low <= 10 and high >= 60
    assert "sd over seeds" in figure.legends[0].texts[-1].get_text()
    dots = figures.clients(columns, ["FedAvg"], KNOWN, "title").axes[0].lines[0].get_xydata()
    assert dots[:, 0].tolist() == [25, 75] * 3


def test_latex_stacks_what_would_not_fit_and_takes_greek(no_figures):
    for beta in range(1, 9):
        fake("α-Fed", 50, beta=beta)
    markdown()
    text = Path("runs/tables/final.tex").read_text()
    rows = [line for line in text.splitlines() if r"$\alpha$-Fed" in line]
    assert [row.count("&") for row in rows] == [4, 4] and r"\toprule" in text and text.split("{tabular}")[1].isascii()


@pytest.mark.parametrize("freedom, t", [(1, 12.706), (2, 4.303), (4, 2.776), (9, 2.262), (30, 2.042), (1000, 1.962)])
def test_students_t_is_the_tabulated_one(freedom, t):
    assert student(freedom) == pytest.approx(t, abs=1e-3)


def test_the_majority_class_is_a_row_and_nothing_below_it_is_bold(no_figures):
    for seed in 0, 1:
        fake("fedavg", 60, seed=seed, floor=66 + seed)
    assert "**" not in markdown() and table("final")[-1][1] == "66.50 ± 0.71"


def test_with_keep_best_the_cell_is_the_round_that_validation_picked(tiny, no_figures):
    rows = launch("fedavg --keep-best --lr 0.2 --rounds 6 --out runs/a", *tiny).metrics
    picked = max(reversed(rows), key=lambda row: row["validation"]["balanced"])
    assert "validation picked" in markdown() and table("final")[1][1] == f"{picked['accuracy']:.2f}"
    assert picked["accuracy"] != rows[-1]["accuracy"]


def fake_grid(change, seeds=(0, 1), paper=True):
    """A grid that bears the paper out, but for `change`, which is added to a row's accuracy."""
    rows = [*KNOWN[:9], "Base", "BaseMTO1", "BaseMTO2"]
    for data, leads, title in ({}, [11.9, 5.17, 3.6, 2.1], "MNIST"), (CIFAR, [20, 19, 15, 11], "CIFAR-10"):
        for seed, (j, split), name in product(seeds, enumerate(SPLITS), rows):
            behind = {"FedMTO": 0, "BaseMTO2": 0, "Base": 11, "BaseMTO1": 9}.get(name, [4, 3, 5, 7][j])
            ours = 90 + 3 * seed - (0.01 if data else 0) * j - (leads[j] if name in KNOWN[:2] else behind)
            curve = [ours + step for step in change.get((name, seed), change.get(name, [0] * 5))]
            fake(name, curve, std=3 if name == "FedMTO" else 5, seed=seed, **data, **split)
        plan = {"rows": rows, "seeds": seeds} | ({"paper": title} if paper else {})
        Path("runs", data.get("dataset", "mnist"), "plan.json").write_text(json.dumps(plan))
    return markdown()


@pytest.mark.parametrize(
    "change, verdicts",
    [
        ({}, dict.fromkeys(["C4", "C5", "C6", "C7", "C8", "C9", "C10"], "holds")),
        ({"FedAvg": [-50] * 5}, {"C3": "holds in direction"}),
        ({("APFL", 0): [2.5] * 5}, {"C4": "too close to call"}),
        ({"APFL": [3.5] * 5, "BaseMTO2": [2] * 5}, {"C4": "does not hold", "C10": "does not hold"}),
        ({"Base": [0, 0, 0, 0, 1]}, {"C9": "not testable at this length"}),
        ({"Base": [0]}, {"C8": "lacks finished runs"}),
        ({"BaseMTO1": [-1.9] * 5}, {"C8": "holds"}),  # seeds lie 3 apart, but in each it is 0.1 ahead
    ],
)
def test_verdicts(change, verdicts, no_figures):
    text = fake_grid(change)
    assert {row[0]: row[2] for row in table("scorecard")}.items() >= verdicts.items()
    assert re.findall(r"## Table (\d+).*picks by test accuracy", text) == ["4", "5", "6"]


def test_one_seed_gives_no_bold_and_no_verdict(no_figures):
    assert "**" not in fake_grid({}, seeds=(0,))
    assert {row[2] for row in table("scorecard")[1:]} == {"needs more seeds"}


def test_only_the_papers_profiles_get_its_tables_and_claims(no_figures):
    assert not re.search("Table 4|best round|claims", fake_grid({}, seeds=(0,), paper=False))


@pytest.mark.parametrize("name", ["tables.md", "tables/final.csv"])
def test_a_file_that_no_report_wrote_is_not_overwritten(name, no_figures):
    fake("fedavg", 50)
    Path("runs/tables").mkdir()
    Path("runs", name).write_text("my notes")
    before = contents("runs")
    with pytest.raises(SystemExit, match="not from a report"):
        markdown()
    assert contents("runs") == before


def test_a_report_replaces_all_of_the_last_or_none_and_clears_only_its_own(no_figures, monkeypatch):
    fake("fedavg", 50)
    report.main(["runs", "--target", "40"])
    Path("runs/curves-mine.png").touch()
    fake("fedper", 60)
    before, room = contents("runs"), [None] * 3
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="disk is full"):
        patch.setattr(os, "fsync", lambda _: room.pop())
        markdown()
    assert contents("runs") == before
    assert (
        "FedPer" in markdown()
        and not list(Path("runs/tables").glob("target*"))
        and Path("runs/curves-mine.png").exists()
    )


def test_linked_runs_count_once_and_an_archive_gives_the_same_report(no_figures):
    for seed in range(3):
        fake("fedavg", 10 * seed, seed=seed)
    expected = markdown()
    Path("packed").mkdir()
    with tarfile.open("packed/runs.tar.xz", "w:xz") as archive:
        archive.add("runs/mnist", "mnist")
    report.main(["packed/runs.tar.xz"])
    shutil.move("runs/mnist/001", "elsewhere")
    for link, target in {"one": "../elsewhere", "twice": "mnist/000", "loop": ".", "up": ".."}.items():
        Path("runs", link).symlink_to(target)
    assert markdown() == Path("packed/tables.md").read_text() == expected


def test_names_that_are_not_utf8():
    name = os.fsdecode(b"caf\xe9")
    fake(name, 50, dataset=name)
    assert r"caf\udce9" in markdown()


def test_every_row_of_a_legend_is_in_its_figure():
    for name, end in zip(KNOWN, [52, 52.5, 80, 81, 83, 84], strict=False):
        for seed in 0, 1:
            fake(name, [10, end - 2, end - 1, end, end], seed=seed)
    [axis] = figures.curves(arrange(read_runs(Path("runs"))), KNOWN[:6], KNOWN, "title").axes
    low, high = axis.get_ylim()
    assert len(axis.lines) == 6 and all(low < y < high for line in axis.lines for y in line.get_ydata()[1:])


@pytest.mark.parametrize("seed", range(5))
def test_auc_counts_pairs(seed):
    rng = np.random.default_rng(seed)
    truth, score = rng.random(60) < 0.3, rng.integers(9, size=60) / 8
    assert auc(truth, score) == pytest.approx(
        np.mean([(a > b) + (a == b) / 2 for a in score[truth] for b in score[~truth]])
    )


def test_numbers_sort_as_numbers(no_figures):
    for lam in 10, 0.1, 2, 1e-05:
        fake("mine", 50, lam=lam)
    markdown()
    assert [row[0] for row in table("final")[1:]] == [f"mine (lam {lam})" for lam in (1e-05, 0.1, 2, 10)]
    assert table("hyperparameters")[2] == ["mine (lam 0.1)", "lr 0.03, lam 0.1"]


def test_the_tidy_table_has_every_score_as_a_number_beside_the_flags_that_vary(tiny, no_figures):
    runs = [
        launch(f"fedmto --lam {lam} --seed {seed} --out runs/{lam}-{seed}", *tiny) for lam, seed in ((0, 0), (1, 2))
    ]
    markdown()
    header, *rows = table("scores")
    assert header[:6] == ["method", "setting", "scored_on", "seed", "lam", "round"] and len(rows) == 6
    metrics = [(run.config, row) for run in runs for row in run.metrics]
    for cells, (config, row) in zip(rows, metrics, strict=True):
        found = dict(zip(header[3:], map(float, cells[3:]), strict=True))
        expected = {key: value for key, value in row.items() if isinstance(value, int | float)}
        expected |= {"seed": config["seed"], "lam": config["lam"], "extra_mean_weight": row["extra"]["mean_weight"]}
        assert found == pytest.approx(expected) and cells[0] == "FedMTO" and cells[2] == "test"


def test_a_damaged_file_is_named_and_is_no_result(no_figures, capsys):
    fake("fedavg", 50)
    fake("fedper", 60)
    with open("runs/mnist/001/metrics.jsonl", "a") as file:
        file.write("{}\n")
    assert "FedPer" not in markdown() and "001/metrics.jsonl is damaged: line 6" in capsys.readouterr().err


def test_an_archive_writes_nothing_outside_its_folder():
    fake("fedavg", 50)
    with tarfile.open("runs.tar.xz", "w:xz") as archive:
        archive.add("runs/mnist/000/config.json", "../escaped.json")
    with pytest.raises(SystemExit, match="outside"):
        report.main(["runs.tar.xz"])
