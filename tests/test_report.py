"""The report, on made-up runs whose right answers are known."""

import csv
import itertools
import json
import re
import shutil
import statistics
from pathlib import Path

import bench
import claims
import figures
import pytest
import report
import search

from common import read_metrics
from helpers import ROOT, launch
from results import KNOWN, arrange, read_runs
from test_released import SETTING

CONFIG = {"format": 1, "dataset": "mnist", "data_fingerprint": "a", "shape": [1, 28, 28], "classes": list("0123456789")}
CONFIG |= {"split": "dirichlet", "beta": 0.1, "classes_per_client": 2, "noise": 0, "clients": 2, "fraction": 1.0}
CONFIG |= {"model": "small", "batch_size": 32, "local_epochs": 1, "rounds": 5, "validate": False, "lr": 0.03, "seed": 0}
CONFIG |= {"label_counts": [[1] * 10, [2] * 10]}
CIFAR = {"dataset": "stand-in", "data_fingerprint": "b", "shape": [3, 32, 32]}
SPLITS = [{"split": "pathological"}, {"beta": 0.1}, {"beta": 0.3}, {"beta": 0.5}]


def fake(name, curve, std=5, diverged=False, also=None, **settings):
    folder = Path("runs", f"{len(list(Path().glob('runs/*'))):03}")
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | {"name": name} | settings))
    curve = curve if isinstance(curve, list) else [curve] * 5
    row = {"std": std, "correct": [1, 3], "total": [4, 4], "worst10": 1, "seconds": 2, "bytes": 3e6}
    rows = [row | (also or {}) | {"round": i, "accuracy": accuracy} for i, accuracy in enumerate(curve, 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if diverged:
        (folder / "diverged.txt").touch()


def table(name):
    return list(csv.reader(Path(f"runs/tables/{name}.csv").read_text("utf-8-sig").splitlines()))


def test_cells_are_means_over_seeds_and_gaps_are_marked(no_figures, capsys):
    fake("fedavg", [1, 60, 3, 4, 50])
    fake("fedavg", [1, 2, 3, 64, 54], seed=1)
    fake("fedper", 90)
    fake("apfl", [95], diverged=True)
    fake("fedrep", [99, 99])
    report.main(["runs"])
    assert dict(table("table4")[1:]) == {
        "FedAvg": "62.00 ± 2.83",
        "FedPer": "90.00 (1 of 2 seeds; missing)",
        "FedRep": "missing, unfinished",
        "APFL": "diverged, missing",
    }
    assert table("final")[1][1] == "52.00 ± 2.83" and table("upload")[1][1] == "3.00 ± 0.00"
    assert "**" not in Path("runs/tables.md").read_text("utf-8")  # the column is only partly run
    assert "pip install matplotlib" in capsys.readouterr().out
    assert not Path("runs/tables/scorecard.csv").exists()  # four methods cannot test the paper's claims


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
    assert table("table4")[1][0] == r"'=a_b|$\x{$&"
    assert r"| =a\_b\|\$\\x{\$\& |" in Path("runs/tables.md").read_text("utf-8")
    assert r"=a\_b\textbar{}\$\textbackslash{}x\{\$\& &" in Path("runs/tables/table4.tex").read_text("utf-8")


def test_a_users_methods_look_unlike_every_known_one():
    rows = [*KNOWN, "mine", "mine too"]
    for name in rows:
        fake(name, 50)
    [axis] = figures.curves(arrange(read_runs(Path("runs"))), rows, rows, "title").axes
    assert len({line.get_color() for line in axis.lines}) == len(rows)


def fake_grid(change, seeds=(0,), cell=4):
    """A grid that bears the paper out, but for `change`, which is added to a row's accuracy."""
    for seed in seeds:
        for data, leads in ({}, [11.9, 5.17, 3.6, 2.1]), (CIFAR, [20, 19, 15, 11]):
            for j, split in enumerate(SPLITS):
                ours = 90 + 3 * seed - (0.01 if data else 0) * j
                for name in KNOWN[:13]:
                    behind = {"FedMTO": 0, "BaseMTO2": 0, "Local": 11, "BaseMTO1": 9}.get(name, [4, 3, 5, 7][j])
                    behind = leads[j] if name in KNOWN[:2] else behind
                    curve = [ours - behind + step for step in change.get(name, [0] * 5)]
                    fake(name, curve, std=3 if name == "FedMTO" else 5, seed=seed, **data, **split)
    columns = arrange(read_runs(Path("runs")))
    return {row[0]: row[cell] for row in claims.scorecard(columns, columns).rows[1:]}


@pytest.mark.parametrize(
    "change, claim, verdict",
    [
        ({}, "C4", "holds"),
        ({}, "C5", "holds"),
        ({}, "C6", "holds"),
        ({}, "C7", "holds"),
        ({}, "C9", "holds"),
        ({}, "C10", "holds"),
        ({"FedAvg": [-50] * 5}, "C3", "holds in direction"),
        ({"APFL": [3.5] * 5}, "C4", "too close to call"),
        ({"APFL": [4.5] * 5}, "C4", "does not hold"),
        ({"BaseMTO2": [2] * 5}, "C10", "does not hold"),
        ({"Local": [0, 0, 0, 0, 1]}, "C9", "not testable at this length"),
        ({"Local": [0]}, "C8", "lacks finished runs"),
    ],
)
def test_verdicts(change, claim, verdict):
    assert fake_grid(change)[claim] == verdict


def test_differences_are_paired_by_seed():
    """Seeds lie 3 points apart, but within each seed BaseMTO1 is exactly 0.1 ahead."""
    assert fake_grid({"BaseMTO1": [-1.9] * 5}, seeds=(0, 1, 2))["C8"] == "holds"


def test_the_search_picks_by_the_mean_and_never_a_diverged_value(capsys):
    for lr, fedavg, local in (0.01, 50, 60), (0.03, 49, 63), (0.1, 80, 80):
        fake("FedAvg", fedavg, lr=lr, validate=True)
        fake("Local", local, lr=lr, lam=0, validate=True, diverged=lr == 0.1)
        fake("FedProx", 1 / lr, mu=lr, validate=True)
    search.main(["runs", "--shared-lr"])
    assert capsys.readouterr().out == "0.03\n"
    search.main(["runs"])
    assert "| FedProx | **--mu 0.01** | **100.00** |" in Path("runs/search.md").read_text()


def test_the_grids_tables_and_verdicts_follow_from_the_committed_runs(no_figures):
    committed = ROOT / "results/grid"
    shutil.copytree(committed, "runs", ignore=shutil.ignore_patterns("search", "tables*", "*.png", "*.pdf", "*.pt"))
    text = markdown()
    assert text == (committed / "tables.md").read_text("utf-8")
    readme, page = ((ROOT / name).read_text("utf-8") for name in ("README.md", "docs/results.md"))
    (_, *columns), *final = table("final")
    seeded = [1 + columns.index(f"CIFAR-10 (JPEG copy), β = {beta}") for beta in (0.1, 0.5)]
    lines = text.split("## ")[1].split("\n\n")[1].splitlines()[2:]
    assert len(final) == 12
    for line, accuracy, spread in zip(lines, final, table("final-std")[1:], strict=True):
        cells = line.replace(" (3 seeds)", "").strip("| ").split(" | ")  # with their bold
        assert f"| {' | '.join(cells[i] for i in (0, *seeded))} |" in readme
        for i in seeded:
            assert f"| {accuracy[0]} | {accuracy[i]} | {spread[i]} |".replace(" (3 seeds)", "") in page
        once = [cell.replace(" (1 seed)", "") for i, cell in enumerate(accuracy) if i not in seeded]
        assert f"| {' | '.join(once)} |" in page
    told = [line.split(" | ")[2].strip("*") for line in page.splitlines() if re.match(r"\| C\d", line)]
    assert len(told) == 10 and told == [row[4] for row in table("scorecard")[1:]]
    for name in "Base", "BaseMTO1", "BaseMTO2", "FedMTO":
        cells = []
        for beta, score in itertools.product((0.1, 0.5), ("accuracy", "std")):
            last = [read_metrics(run)[-1][score] for run in committed.glob(f"cifar10/{beta}/{name}-seed*/")]
            cells.append(f"{statistics.mean(last):.2f} ± {statistics.stdev(last):.2f}")
        assert re.search(rf"\| {name}, [^|]+" + re.escape(f"| {' | '.join(cells)} |"), page)
        once = [read_metrics(committed / f"cifar10/{split}/{name}-seed0")[-1] for split in ("pathological", 0.3)]
        cells = [f"{last[score]:.2f}" for last in once for score in ("accuracy", "std")]
        assert f"| {name} | {' | '.join(cells)} |" in page


def test_the_table_of_a_hundred_clients_follows_from_the_committed_runs(no_figures):
    committed = ROOT / "results/hundred"
    shutil.copytree(committed, "runs", ignore=shutil.ignore_patterns("tables*", "*.pt"))
    assert markdown() == (committed / "tables.md").read_text("utf-8")
    final, before, after = (dict(table(name)[1:]) for name in ("final", "new-before", "new"))
    page = (ROOT / "docs/results.md").read_text("utf-8")
    assert len(final) == 12 and all(f"| {row} | {final[row]} | {before[row]} | {after[row]} |" in page for row in final)


def test_the_benchmarks_plain_loop_does_the_same_work(tiny, capsys):
    """With whole-client batches the order of samples cannot matter, so the two must agree."""
    bench.main([*map(str, tiny), *"--only plain --rounds 1 --fraction 1 --batch-size 200 --local-epochs 5".split()])
    plain, ours = (line.split("|")[4] for line in capsys.readouterr().out.splitlines()[2:])
    assert plain == ours


def markdown():
    report.main(["runs"])
    return Path("runs/tables.md").read_text("utf-8")


def test_the_report_leads_with_final_accuracy_and_bolds_all_within_the_margin(no_figures):
    for seed, (close, steady) in enumerate([(-2, -0.5), (1, -0.5), (-2, -0.6)]):
        for name, gap in {"best": 0, "close": close, "steady": steady}.items():
            fake(name, [99, 0, 0, 0, 50 + 10 * seed + gap], seed=seed)
    first = markdown().split("## ")[1]
    assert first.startswith("Test accuracy in the final round") and "3 seeds" in first and "Table 4" not in markdown()
    assert "best | **60.00 ± 10.00**" in first and "close | **59.00" in first and "steady | 59.47" in first


@pytest.mark.parametrize("last_gap, close", [(3, "**49.00**"), (1.5, "49.00")])
def test_repeats_give_one_seed_a_margin_and_stay_out_of_its_cells(last_gap, close, no_figures):
    """Gaps of 1, 1 and 3 have an sd of 1.15, so a margin of 2.3; with 1.5 for 3, it is 0.58."""
    for seed, gap in (1, 1), (2, last_gap):
        fake("FedMTO", 70, seed=seed)
        fake("FedPer", 70 - gap, seed=seed)
    Path("runs").rename("repeats")
    fake("FedMTO", 50)
    fake("FedPer", 49)
    assert "| FedPer | 49.00 |" in markdown()
    report.main(["runs", "--repeats", "repeats"])
    assert f"| FedPer | {close} |" in Path("runs/tables.md").read_text("utf-8").split("## ")[1]


@pytest.mark.parametrize("sign", [{"loss": 2e8}, {"blown_up": True}])
def test_a_blown_up_run_is_marked_and_never_bold(sign, no_figures):
    fake("apfl", 90, also=sign)
    fake("fedavg", 50)
    assert "| APFL | 90.00 (blew up) |" in markdown() and "| FedAvg | **50.00** |" in markdown()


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


def test_a_released_run_shares_a_cell_with_a_newer_one_at_the_defaults(no_figures):
    shutil.copytree(ROOT / "tests/released/finished", "runs/old")
    launch("fedper --seed 1 --out runs/new", *SETTING)
    launch("fedper --seed 1 --out runs/other --momentum 0.5", *SETTING)
    [column] = arrange(read_runs(Path("runs")))
    seeds = {row: sorted(cell) for row, cell in column.cells.items()}
    assert seeds == {"FedPer (momentum 0.0)": [0, 1], "FedPer (momentum 0.5)": [1]}


def test_validation_is_never_called_test(no_figures):
    fake("fedavg", 50, validate=True)
    assert "Validation accuracy" in markdown() and "test" not in markdown().lower()


def test_rounds_and_upload_to_a_target_and_new_clients(no_figures):
    for name, curve in ("fedavg", [10, 20, 70, 60, 80]), ("fedper", 69):
        fake(name, curve, also={"new": {"accuracy": 33}}, new_clients=1, join_round=3)
    report.main(["runs", "--target", "70"])
    assert table("target-rounds")[1:] == [["FedAvg", "3.00"], ["FedPer", "not reached"]]
    assert table("target-upload")[1][1] == "9.00" and table("new")[1][1] == table("new-before")[1][1] == "33.00"


def test_only_what_an_earlier_report_wrote_is_cleared_away(no_figures, capsys):
    fake("fedavg", 50)
    report.main(["runs", "--target", "40"])
    Path("runs/curves-mine.png").touch()
    report.main(["runs"])
    assert not list(Path("runs/tables").glob("target*")) and Path("runs/curves-mine.png").exists()
    assert "obsolete: curves-mine.png" in capsys.readouterr().out


def test_a_band_is_the_tables_deviation_whole_and_labelled():
    for seed, accuracy in enumerate([40, 50, 60]):
        fake("FedAvg", [accuracy - 30] + [accuracy] * 4, seed=seed)
    columns = arrange(read_runs(Path("runs")))
    figure = figures.curves(columns, ["FedAvg"], KNOWN, "title")
    heights, (low, high) = figure.axes[0].collections[0].get_paths()[0].vertices[:, 1], figure.axes[0].get_ylim()
    assert set(heights) == {10, 30, 40, 60} and low <= 10 and high >= 60
    assert "sd over seeds" in figure.legends[0].texts[-1].get_text()
    dots = figures.clients(columns, ["FedAvg"], KNOWN, "title").axes[0].collections[0].get_offsets()
    assert dots[:, 0].tolist() == [25, 75] * 3


def test_latex_stacks_what_would_not_fit_and_takes_greek(no_figures):
    for beta in range(1, 9):
        fake("α-Fed", 50, beta=beta)
    markdown()
    text = Path("runs/tables/final.tex").read_text("utf-8")
    rows = [line for line in text.splitlines() if line.startswith(r"$\alpha$-Fed")]
    assert [row.count("&") for row in rows] == [4, 4] and r"\toprule" in text and text.split("{tabular}")[1].isascii()


def test_a_failed_claim_shows_the_figure_that_failed_it(no_figures):
    assert "-2.00 (accuracy, β = 0.1)" in fake_grid({"BaseMTO2": [2] * 5}, cell=5)["C10"]
    assert "## Table 4. Test accuracy" in markdown() and table("scorecard")[3][3].startswith(
        "MNIST: 11.90 (pathological)"
    )


@pytest.mark.parametrize("other", [{}, {"validate": True}, {"noise": 0.1}, {"new_clients": 1}])
def test_only_the_papers_settings_get_its_table_numbers_and_claims(other, no_figures):
    for name in KNOWN:
        fake(name, 50, **other)
    assert re.findall(r"## Table (\d+)", markdown()) == ([] if other else ["4", "5", "6"])
    assert Path("runs/tables/scorecard.csv").exists() == (not other)
