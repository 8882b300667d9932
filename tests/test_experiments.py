"""Experiments: their files, the search, stale folders, the profiles, and the commands in front of them."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import experiment
import numpy as np
import pytest
import report
import torch
from experiments import running, spec
from experiments.checks import Checker
from experiments.jobs import Maker
from experiments.searching import Search, Winners
from launch import Job
from markup import as_markdown

import common
from helpers import ROOT, launch, load, recipe, save
from results import read_runs

CIFAR = "CIFAR-10 (JPEG copy)"
FLAGS = 'FLAGS = "--dataset data.npz --model small --clients 3 --rounds 1 --batch-size 32"\n'
ROWS = """ROWS = [
    dict(name="Local", script="fedmto.py", flags="--no-combine --lam 0"),
    dict(name="FedPer", script="fedper.py"),
    dict(name="=a/b", script="mine.py"),
]
"""


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in "OUT", "DATA", "CIFAR", "SEEDS", "JOBS", "PYTHON":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def study(arrays, monkeypatch, no_figures):
    """Runs an experiment's text. Its jobs run in this process, since a new one takes seconds to import torch."""

    def call(words, **_):
        with mock.patch.object(sys, "argv", words[1:]):
            try:
                runpy.run_path(words[1], run_name="__main__")
            except common.Refusal:
                return 1
        return 0

    def conduct(text, *flags):
        Path("study.py").write_text(text, "utf-8")
        experiment.main(["study.py", "--jobs", "1", *flags])

    np.savez("data.npz", **arrays)
    shutil.copy(ROOT / "fedavg.py", "mine.py")
    monkeypatch.setattr(running.subprocess, "call", call)
    return conduct


def run_all(*words, **env):
    env = os.environ | {"PYTHON": sys.executable} | env
    return subprocess.run(["bash", ROOT / "run_all.sh", *words], env=env, capture_output=True, text=True)


def test_the_docs_take_a_copied_script_to_a_three_seed_table(study, capsys):
    text = recipe("docs/experiments.md", "Your own method") + FLAGS + "SEARCH = dict(probe_rounds=1)\n"
    study(text)
    assert "not in this experiment" not in capsys.readouterr().out
    lines = Path("runs/study/tables/final.tex").read_text("utf-8").splitlines()
    assert [line.count(r"$\pm$") for line in lines if line.startswith(("Mine", "FedMTO"))] == [2, 2]
    runs, trials = read_runs(Path("runs/study")), read_runs(Path("runs/study/search"))
    assert len(runs) == 12 and not any(run.config["validate"] for run in runs)
    assert all(trial.config["validate"] and trial.config["seed"] == 0 for trial in trials)
    for name in "Mine", "FedMTO":
        own = [trial for trial in trials if trial.config["name"] == name and trial.config["beta"] == 0.1]
        best = max(own, key=lambda trial: trial.best["accuracy"]).config["lr"]
        assert len(own) == 3 and {run.config["lr"] for run in runs if run.config["name"] == name} == {best}


def test_run_all_runs_real_processes_with_odd_paths(arrays):
    odd = Path("数据 $(touch oops); 'x'")
    odd.mkdir()
    np.savez(odd / "data.npz", **arrays)
    shutil.copy(ROOT / "fedavg.py", odd / "mine.py")
    text = FLAGS.replace("data.npz", "cifar10") + 'ROWS = [dict(name="Mine", script="mine.py")]'
    (odd / "study.py").write_text(text)
    done = run_all(odd / "study.py", CIFAR=str(odd / "data.npz"), OUT=str(odd / "out"), SEEDS="4")
    assert done.returncode == 0, done.stderr
    assert read_runs(odd / "out")[0].config["seed"] == 4 and (odd / "out/clients-data-npz.pdf").exists()
    assert list(Path().iterdir()) == [odd]


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("--no-combine ", "", "Local-seed0 was run with --no-combine True, not False"),
        ("fedper.py", "fedrep.py", "FedPer-seed0 was run with the script fedper, not fedrep"),
        ("--rounds 1", "--rounds 1 --image-size 16", "--image-size None, not 16"),
        ("", "", "a --dataset with fingerprint"),
    ],
)
def test_a_stale_folder_is_refused_by_name(old, new, cause, study, arrays):
    study(FLAGS + ROWS)
    if not old:
        np.savez("data.npz", x=255 - arrays["x"], y=arrays["y"])
    with pytest.raises(SystemExit, match=cause):
        study((FLAGS + ROWS).replace(old, new))


@pytest.mark.parametrize("first, then", [("tree", "data.npz"), ("data.npz", "tree")])
def test_picture_files_and_an_npz_of_their_pixels_share_finished_runs(first, then, study, arrays, capsys):
    for number, (image, label) in enumerate(zip(arrays["x"], arrays["y"], strict=True)):
        save(f"tree/{label}/{number}.png", image)
    data = load("tree")
    np.savez("data.npz", x=data.x, y=data.y)
    study(FLAGS.replace("data.npz", first) + ROWS)
    capsys.readouterr()
    study(FLAGS.replace("data.npz", then) + ROWS)
    assert "0 of 3 runs to do" in capsys.readouterr().out


def test_finished_runs_are_kept_and_edited_source_is_listed(study, capsys):
    study(FLAGS + ROWS)
    Path("mine.py").write_text(Path("mine.py").read_text() + "# edited\n")
    capsys.readouterr()
    study(FLAGS + ROWS)
    out, err = capsys.readouterr()
    assert (
        "0 of 3 runs to do" in out
        and "delete their folders" in err
        and err.split("\n  ")[1:] == ["runs/study/all/=a_b-seed0\n"]
    )
    study(FLAGS.replace("rounds 1", "rounds 2") + ROWS)
    assert Path("runs/study/tables.md").read_text("utf-8").split("## ")[1].count("mixed code") == 1
    with pytest.raises(SystemExit, match="--rounds 2, not 1"):
        study(FLAGS + ROWS)


def test_a_failure_stops_no_other_run_and_the_plan_tells_lacking_from_left_out(study):
    settings = 'SETTINGS = [dict(name="a"), dict(name="b", flags="--beta 1", without=["Local"])]\n'
    with pytest.raises(SystemExit, match="2 of 5 runs failed"):
        study(FLAGS + ROWS.replace('"fedper.py"', '"fedper.py", flags="--lr 1e12 --local-epochs 3"') + settings)
    lines = Path("runs/study/tables/final.csv").read_text("utf-8-sig").splitlines()
    assert lines[1] == "FedPer,,,diverged,diverged"  # its epochs give it columns of its own
    assert re.fullmatch(r"Local,[\d.]+,,,", lines[2])
    shutil.rmtree("runs/study/a/Local-seed0")
    report.main(["runs/study"])
    assert "Local,missing,,missing," in Path("runs/study/tables/final.csv").read_text("utf-8-sig")


@pytest.mark.parametrize("probes, probed", [([], {"rough", "other"}), (["rough"], {"rough"})])
def test_a_value_that_blows_up_in_a_probed_setting_is_out(probes, probed, study):
    """--gain 2 would win on the first setting, by a tie, and ruins the second."""
    source = (
        Path("mine.py").read_text().replace("    args = p", '    parser.add_argument("--gain", type=int)\n    args = p')
    )
    Path("mine.py").write_text(source.replace("return w_i", "return w_i * (1e4 if args.gain * args.beta == 2 else 1)"))
    rows = 'ROWS = [dict(name="A", script="mine.py", search={"--gain": [2, 3], "--augment": [False, True]}),'
    rows += 'dict(name="B", script="mine.py", flags="--lr 0.02", like="A")]\n'
    settings = (
        'SETTINGS = [dict(name="calm"), dict(name="rough", flags="--beta 1"), dict(name="other", flags="--beta 3")]\n'
    )
    study(f"{FLAGS}{rows}{settings}SEARCH = dict(probes={probes})")
    assert {path.name for path in Path("runs/study/search/probes").iterdir()} == probed
    assert {run.config["gain"] for run in read_runs(Path("runs/study"))} == {3}
    assert "out: blew up in rough" in Path("runs/study/search/search.md").read_text()
    assert len(list(Path("runs/study/search").glob("A--*/"))) == 3  # one flag at a time, not four trials


@pytest.mark.parametrize("other", ["--model cnn", "--batch-size 10"])
def test_a_search_for_another_model_or_batch_size_is_refused(other, study):
    shutil.copy(spec.PROFILES / "tune.json", "tune.json")
    with pytest.raises(SystemExit, match="the search was made for --model small --batch-size 32"):
        study(f'{FLAGS}{ROWS}FLAGS += " {other}"\nWINNERS = "tune.json"')


@pytest.mark.parametrize(
    "text, cause",
    [
        ((ROOT / "fedavg.py").read_text(), "no ROWS"),
        (ROWS + "SEED = [1]", "SEED is not one of"),
        (ROWS + "SETTINGS = [dict(name='a', flag='--beta 1')]", "a setting takes"),
        (ROWS + "SETTINGS = [dict(name='../a')]", "cannot be its folder"),
        (ROWS + "SETTINGS = [dict(name='a', without=['Lokal'])]", "Lokal"),
        (ROWS + "SEARCH = dict(probes=['harsh'])", "harsh"),
        (ROWS + "SEARCH = dict(probes=['all'])", "probes would not run"),
        (ROWS + "FLAGS = '--seed 1'", "--seed is set for each run"),
        (ROWS + "FLAGS = '--mu 1'", "unrecognized arguments: --mu"),
        (ROWS + "FLAGS = '--dataset gone'", "--dataset gone is not"),
        (ROWS + "ROWS *= 2", "distinct names"),
        (ROWS + "ROWS[0]['search'] = {'--lam': [1]}", "both searched and fixed"),
        (ROWS.replace("fedper.py", "gone.py"), "no script gone.py"),
    ],
    ids=range(13),
)
def test_a_faulty_file_is_refused_before_anything_runs(text, cause, study):
    with pytest.raises(SystemExit, match=cause):
        study(text)
    assert not Path("runs").exists()


def test_a_partition_is_joined_to_its_images(study):
    np.savez("parts.npz", client=np.arange(200) % 2, test=np.arange(200) % 10 < 2)
    study(FLAGS + ROWS + "SETTINGS = [dict(name='given', partition='parts.npz')]")
    assert [run.metrics[0]["total"] for run in read_runs(Path("runs"))] == [[20, 20]] * 3


def listed(capsys, *words):
    experiment.main([*words, "--list"])
    return capsys.readouterr().out.splitlines()


def test_the_list_is_96_runs_a_seed_and_paths_stay_whole(capsys):
    odd = "my data/$(touch oops); 'x'"
    commands = [shlex.split(line) for line in listed(capsys, "--cifar", odd, "--out", "a b", "--seeds", "0 1")]
    assert len({command[-1] for command in commands}) == len(commands) == 192
    assert sum(odd in command for command in commands) == 104 and commands[0][-1].startswith("a b/cifar10/")
    assert "pFedMe" in commands[0] and not list(Path().iterdir())


def test_the_profiles_list_their_runs_and_paper_inherits_no_search(capsys):
    lines = {name: listed(capsys, name) for name in ("quick", "tune", "paper")}
    assert {name: len(own) for name, own in lines.items()} == {"quick": 26, "tune": 6, "paper": 288}
    assert not any(flag in line for line in lines["paper"] for flag in ("--lr", "--alpha", "--head-epochs"))
    budgets = [[len(values) - 1 for values in row.search.values()] for row in spec.load("grid").rows if not row.like]
    assert {1 + sum(budget) for budget in budgets} == {7, 8}


@pytest.mark.parametrize("name, shipped", [("grid", ["grid.json"]), ("hundred", [])])
def test_a_committed_search_is_its_profiles_and_shipped_winners_are_its_own(name, shipped, monkeypatch):
    monkeypatch.setattr(Checker, "edited", lambda *_: False)  # or any new source makes the diverged probes due again
    folder = ROOT / "results" / name / "search"
    search = Search(Maker(spec.load(name), "data", CIFAR), Checker(load_data=False), folder, [0])
    assert not search.waiting and as_markdown(search.table) == (folder / "search.md").read_text(encoding="utf-8")
    for path in folder / "search.json", *(spec.PROFILES / file for file in shipped):
        assert search.winners == Winners(**json.loads(path.read_bytes()))


@pytest.mark.parametrize("name", ["grid", "hundred", "leaderboard"])
def test_the_runs_committed_so_far_are_their_profiles(name, monkeypatch):
    monkeypatch.setattr("experiments.jobs.partitioned", lambda dataset, data_dir, partition: partition.name)
    profile, folder = spec.load(name), ROOT / "results" / name
    winners = Winners.read(folder / "search/search.json", profile.rows) if name != "leaderboard" else Winners()
    jobs = experiment.grid(Maker(profile, "data", CIFAR), winners, folder, None)
    left = Checker(load_data=False).todo(jobs)
    assert len(jobs) - len(left) == len(read_runs(folder)) > 0


def test_a_hundred_clients_start_from_the_grids_winners_with_three_trials_a_row():
    winners = json.loads((spec.PROFILES / "grid.json").read_bytes())["rows"]
    hundred = spec.load("hundred")
    maker = Maker(hundred, "data", CIFAR)
    assert [row.name for row in hundred.rows] == list(winners)
    for row in hundred.rows:
        assert 1 + sum(len(values) - 1 for values in row.search.values()) == 3
        assert all(winners[row.name][flag] in values for flag, values in row.search.items())
        own = {flag: winners[row.name][flag] for flag in row.search}
        args = maker.job(row, hundred.settings[0], 0, Path("run"), {}, own, []).args
        assert {flag: getattr(args, flag[2:].replace("-", "_")) for flag in winners[row.name]} == winners[row.name]
        assert (args.clients - args.new_clients) * args.fraction == 10


def test_cards_that_torch_cannot_use_do_not_narrow_the_grid(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    for available, devices in (False, [""] * common.CORES), (True, ["0", "1", "2"]):
        monkeypatch.setattr(torch.cuda, "is_available", lambda answer=available: answer)
        assert running.devices() == devices


def test_the_launcher_skips_finished_runs_and_outlives_a_failure(tiny):
    launch("fedavg --out done", *tiny)
    lines = ""
    for python, flags in ("false", "--out done"), ("false", "--out done --lr 0.5"), (sys.executable, "--out new"):
        words = [python, ROOT / "fedavg.py", *tiny, "--name", "fedavg", "--seed", 0, *flags.split()]
        lines += f"1\t{shlex.join(map(str, words))}\n"
    assert [Job.parse(line).finished() for line in lines.splitlines()] == [True, False, False]
    command = [sys.executable, ROOT / "tools/launch.py", "--jobs", "1"]
    done = subprocess.run(command, input=lines, capture_output=True, text=True)
    assert done.returncode == 1 and "2 of 3 runs to do" in done.stdout and "1 of 2 runs failed" in done.stderr
    assert read_runs(Path("new"))[0].finished
