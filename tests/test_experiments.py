"""Experiments: their files, the search, stale folders, the profiles, and the commands in front of them."""

import io
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import common
from fedmto_support.folder.run_folder import RunFolder, locked
from helpers import ROOT, load, recipe, save, table
from tools import experiment, report
from tools.experiments import running, spec
from tools.experiments.jobs import Job
from tools.reporting.runs import read_runs

FLAGS = 'FLAGS = "--dataset data.npz --model small --clients 3 --rounds 1 --batch-size 32"\n'
ROWS = """ROWS = [
    dict(name="Local", script="fedmto.py", flags="--no-combine --lam 0"),
    dict(name="FedPer", script="fedper.py"),
    dict(name="=a/b", script="mine.py"),
]
"""
SEARCHED = 'ROWS = [dict(name=name, script="mine.py", search={"--lr": [0.02]}) for name in "AB"]\n'


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in "OUT", "DATA", "CIFAR", "SEEDS", "JOBS", "PYTHON":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def study(arrays, monkeypatch, no_figures):
    """Runs an experiment's text. Its jobs run in this process, since a new one takes seconds to import torch."""

    def call(words, stdout, *_):
        with mock.patch.object(sys, "argv", words[1:]), redirect_stdout(io.StringIO()) as printed:
            try:
                runpy.run_path(words[1], run_name="__main__")
            except common.Refusal:
                return 1
        stdout.write(printed.getvalue().encode())
        return 0

    def conduct(text, *flags):
        Path("study.py").write_text(text)
        experiment.main(["study.py", "--jobs", "1", *flags])

    np.savez("data.npz", **arrays)
    shutil.copy(ROOT / "fedavg.py", "mine.py")
    monkeypatch.setattr(running, "execute", call)
    return conduct


def run_all(*words, **env):
    env = os.environ | {"PYTHON": sys.executable} | env
    return subprocess.run(["bash", ROOT / "run_all.sh", *words], env=env, capture_output=True, text=True)


def test_the_docs_take_a_copied_script_to_a_three_seed_table(study, capsys):
    text = recipe("docs/experiments.md", "Your own method") + FLAGS + "SEARCH = dict(probe_rounds=1)\n"
    study(text)
    assert "not in this experiment" not in capsys.readouterr().out
    lines = Path("runs/study/tables/final.tex").read_text().splitlines()
    assert [line.count(r"$\pm$") for line in lines if re.search("Mine|FedMTO", line)] == [2, 2]
    runs, trials = read_runs(Path("runs/study")), read_runs(Path("runs/study/search"))
    assert len(runs) == 12 and not any(run.settings["validate"] for run in runs)
    assert all(trial.settings["validate"] and trial.settings["seed"] == 0 for trial in trials)
    for name in "Mine", "FedMTO":
        own = [trial for trial in trials if trial.settings["name"] == name and trial.settings["beta"] == 0.1]
        best = max(own, key=lambda trial: trial.best["accuracy"]).settings["lr"]
        assert len(own) == 3 and {run.settings["lr"] for run in runs if run.settings["name"] == name} == {best}


def test_run_all_runs_real_processes_with_odd_paths(arrays):
    odd = Path("数据 $(touch oops); 'x'")
    odd.mkdir()
    np.savez(odd / "data.npz", **arrays)
    shutil.copy(ROOT / "fedavg.py", odd / "mine.py")
    text = FLAGS.replace("data.npz", "cifar10") + 'ROWS = [dict(name="Mine", script="mine.py")]'
    (odd / "study.py").write_text(text)
    done = run_all(odd / "study.py", CIFAR=str(odd / "data.npz"), OUT=str(odd / "out"), SEEDS="4")
    assert done.returncode == 0, done.stderr
    assert read_runs(odd / "out")[0].settings["seed"] == 4 and (odd / "out/clients-data-npz.pdf").exists()
    assert list(Path().iterdir()) == [odd]


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("--no-combine ", "", "Local-seed0 was run with --no-combine:"),
        ("--rounds 1", "--rounds 1 --pool", "no --pool"),
        ("--rounds 1", "--rounds 1 --image-size 16", "no --image-size"),
        ("", "", "another --dataset"),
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


def test_a_failure_stops_no_other_run_and_the_plan_tells_lacking_from_left_out(study):
    settings = 'SETTINGS = [dict(name="a"), dict(name="b", flags="--beta 1", without=["Local"])]\n'
    with pytest.raises(SystemExit, match="2 of 5 runs failed"):
        study(FLAGS + ROWS.replace('"fedper.py"', '"fedper.py", flags="--lr 1e12 --local-epochs 3"') + settings)
    lines = Path("runs/study/tables/final.csv").read_text("utf-8-sig").splitlines()
    assert lines[0] == ",a (local-epochs 1),a (local-epochs 3),b (local-epochs 1),b (local-epochs 3)"
    assert re.fullmatch(r"Local,[\d.]+,,,", lines[1]) and lines[2] == "FedPer,,diverged,,diverged"
    shutil.rmtree("runs/study/a/Local-seed0")
    report.main(["runs/study"])
    assert "Local,missing,missing,," in Path("runs/study/tables/final.csv").read_text("utf-8-sig")


def test_a_setting_changes_one_rows_best_settings_in_that_setting_alone(study):
    study(FLAGS + SEARCHED + 'SETTINGS = [dict(name="a"), dict(name="b", flags_of={"A": "--lr 0.01"})]')
    steps = {run.folder: run.settings["lr"] for run in read_runs(Path("runs/study"))}
    for folder, lr in {"a/A": 0.02, "a/B": 0.02, "b/A": 0.01, "b/B": 0.02}.items():
        assert steps[Path(f"runs/study/{folder}-seed0")] == lr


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
    assert {run.settings["gain"] for run in read_runs(Path("runs/study"))} == {3}
    assert "out: blew up in rough" in Path("runs/study/search/search.md").read_text()
    assert len(list(Path("runs/study/search").glob("A--*/"))) == 3  # one flag at a time, not four trials


@pytest.mark.parametrize(
    "text, cause",
    [
        ((ROOT / "fedavg.py").read_text(), "no ROWS"),
        (ROWS + "SEED = [1]", "SEED is not one of"),
        (ROWS + "SETTINGS = [dict(name='a', flag='--beta 1')]", "a setting takes"),
        (ROWS + "SETTINGS = [dict(name='../a')]", "cannot be its folder"),
        (ROWS + "SETTINGS = [dict(name='a', without=['Lokal'])]", "Lokal"),
        (ROWS + "SETTINGS = [dict(name='a', flags_of={'Lokal': '--lr 1'})]", "Lokal"),
        (SEARCHED + "SETTINGS = [dict(name='a', flags_of={'A': '--lr 1'})]", "A cannot be searched on"),
        (ROWS + "SEARCH = dict(probes=['harsh'])", "harsh"),
        (ROWS + "SEARCH = dict(probes=['all'])", "probes would not run"),
        (ROWS + "SEARCH = dict(only=True)", "a search takes"),
        (ROWS + "FLAGS = '--seed 1'", "--seed is set for each run"),
        (ROWS + "FLAGS = '--mu 1'", "unrecognized arguments: --mu"),
        (ROWS + "FLAGS = '--dataset gone'", "--dataset gone is not"),
        (ROWS + "ROWS *= 2", "distinct names"),
        (ROWS + "ROWS[0]['search'] = {'--lam': [1]}", "both searched and fixed"),
        (ROWS.replace("fedper.py", "gone.py"), "no script gone.py"),
    ],
    ids=range(16),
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


def test_a_run_of_changed_code_is_redone_and_the_old_one_kept_aside(study, capsys):
    def edit(old, new, *flags):
        Path("mine.py").write_text(Path("mine.py").read_text().replace(old, new))
        study(FLAGS + ROWS, *flags)
        return capsys.readouterr().out, dict(table("final", "runs/study"))["'=a/b"]

    _, first = edit("", "")
    out, score = edit("w.clone()", "w.clone()  # a copy")
    assert "0 of 3 runs to do" in out and score == first
    out, score = edit("sgd.step(net", "sgd.step(-net", "--keep-finished")
    assert "0 of 3 runs to do" in out and score == first
    out, score = edit("", "")
    assert "1 of 3 runs to do" in out and float(score.split()[0]) < float(first)
    [old] = read_runs(Path("runs/study/.replaced"))
    assert f"{old.final['accuracy']:.2f}" == first and len(table("final", "runs/study")) == 5


def test_a_kept_run_does_not_stand_for_a_flag_that_its_script_has_since_gained(study, capsys):
    rows = FLAGS + 'ROWS = [dict(name="Mine", script="mine.py", flags="%s")]'
    study(rows % "")
    parse = "args = parser.parse_args(argv)"
    Path("mine.py").write_text(Path("mine.py").read_text().replace(parse, f'parser.add_argument("--mu"); {parse}'))
    with pytest.raises(SystemExit, match="Mine-seed0 was run before its script had --mu"):
        study(rows % "--mu 1", "--keep-finished")
    study(rows % "", "--keep-finished")
    assert "0 of 1 runs to do" in capsys.readouterr().out


def test_each_seed_that_ends_gives_a_whole_table(study, monkeypatch):
    tables = []
    write = report.write

    def spy(*args, **kwargs):
        answers = write(*args, **kwargs)
        tables.append(dict(table("final", "runs/study"))["Mine"])
        return answers

    monkeypatch.setattr(report, "write", spy)
    study(FLAGS + 'ROWS = [dict(name="Mine", script="mine.py")]', "--seeds", "0 1 2")
    finals = [run.final["accuracy"] for run in read_runs(Path("runs/study"))]
    later = [f"{np.mean(finals[:n]):.2f} ± {np.std(finals[:n], ddof=1):.2f}" for n in (2, 3)]
    assert tables == [f"{finals[0]:.2f}", *later]


def test_more_rounds_continue_and_fewer_are_refused(study):
    study(FLAGS + ROWS)
    study(FLAGS + ROWS, "--rounds", "2")
    assert [run.reached for run in read_runs(Path("runs/study"))] == [2] * 3
    with pytest.raises(SystemExit, match="--rounds 2"):
        study(FLAGS + ROWS)


def test_each_distinct_note_is_shown_once_and_a_winner_at_an_edge_too(study, arrays, capsys):
    np.savez("data.npz", **arrays, ages=arrays["y"])
    for _ in range(2):
        study(FLAGS + ROWS + 'ROWS[1]["search"] = {"--lr": [1e-6, 0.05]}')
        out = capsys.readouterr().out
        assert out.count("left out of data.npz: ages") == 1 and "FedPer won with --lr 0.05, at the edge" in out


def test_a_value_that_ruins_the_shared_model_is_out_however_well_clients_adapt(study):
    source = (ROOT / "extras/finetuned.py").read_text().replace("    return w_i", "    return w_i * args.gain")
    Path("mine.py").write_text(
        source.replace("    args = p", '    parser.add_argument("--gain", type=int)\n    args = p')
    )
    study(FLAGS + 'ROWS = [dict(name="A", script="mine.py", search={"--gain": [3, 1]})]')
    assert "out: ruined the shared model" in Path("runs/study/search/search.md").read_text()
    assert [run.settings["gain"] for run in read_runs(Path("runs/study"))] == [1]


def listed_folders(capsys, *words):
    return [Path(shlex.split(line)[-1]) for line in listed(capsys, *words)]


def test_your_method_beside_ours_searches_only_the_new_row(study, capsys):
    Path("beside.py").write_text(recipe("docs/experiments.md", "Your method beside ours"))
    assert {folder.name.split("--")[0] for folder in listed_folders(capsys, "beside.py")} == {"Mine"}

    rows = 'ROWS = [dict(name="{}", script="mine.py", search={{"--lr": [0.01, 0.05]}})]\n'
    study(FLAGS + rows.format("Old"), "--out", "first")
    Path("base.py").write_text(FLAGS + rows.format("Old") + 'WINNERS = "first/search/search.json"')
    study('EXTENDS = "base.py"\n' + rows.format("New"))
    assert {run.name for run in read_runs(Path("runs/study/search"))} == {"New"}
    assert [row[0] for row in table("final", "runs/study")[1:3]] == ["Old", "New"]
    for other in "--model cnn", "--batch-size 10":
        with pytest.raises(SystemExit, match="the search was made for --model small --batch-size 32"):
            study('EXTENDS = "base.py"', *other.split())
    study('EXTENDS = "base.py"', "--search", "--out", "again")
    assert len(read_runs(Path("again/search"))) == 2


def test_the_list_keeps_paths_whole_and_passes_flags_on(capsys):
    odd = "my data/$(touch oops); 'x'"
    commands = [
        shlex.split(line) for line in listed(capsys, "paper", "--cifar", odd, "--out", "a b", "--device", "cuda")
    ]
    assert len({command[-1] for command in commands}) == len(commands) == 3 * 4 * (15 + 12)
    assert sum(odd in command for command in commands) == 180 and commands[0][-1].startswith("a b/cifar10/")
    assert all("cuda" in command and "--lr" not in command for command in commands) and not list(Path().iterdir())
    assert not any("--workers" in command for command in commands)
    assert all("--workers 1" in line for line in listed(capsys, "defaults", "--device", "cpu"))
    assert all(line.count("--workers") == 1 for line in listed(capsys, "defaults", "--workers", "2"))


@pytest.mark.parametrize(
    "name, runs", [("quick", 32), ("sites", 25), ("defaults", 4), ("related", 10), ("hundred", 36), ("readme", 78)]
)
def test_a_profile_lists_its_runs(name, runs, capsys):
    lines = listed(capsys, name)
    assert len(lines) == runs and all("extras/local.py" in line for line in lines if "--name Local " in line)


def test_every_row_has_the_same_budget():
    for name, trials in ("readme", 8), ("hundred", 3):
        assert {1 + sum(len(values) - 1 for values in row.search.values()) for row in spec.load(name).rows} == {trials}


def test_a_gpu_takes_several_jobs_and_one_that_torch_cannot_use_takes_none(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(running, "CORES", 6)
    job = mock.Mock(args=mock.Mock(device="cuda"))
    for available, gpus in (False, []), (True, ["4", "6"]):
        monkeypatch.setattr(torch.cuda, "is_available", lambda answer=available: answer)
        assert running.gpus_for("cuda") == gpus and running.width_for([job]) == 6
    job.args.device = "cuda:1"
    assert running.gpus_for("cuda:1") == ["6"] and running.width_for([job]) == 4


def test_rows_and_settings_keep_their_names_and_order(study):
    rows = 'ROWS = [dict(name="Mine", script="mine.py"), dict(name="FedAvg", script="fedavg.py")]\n'
    flags = {"E2": "--local-epochs 2", "E1": "", "fast": "--lr 0.1"}
    study(FLAGS + rows + f"SETTINGS = {[dict(name=name, flags=own) for name, own in flags.items()]}")
    header, *cells = table("final", "runs/study")
    assert header == ["", *flags] and [row[0] for row in cells] == ["Mine", "FedAvg", "majority class"]
    assert all(all(row) for row in cells)
    assert table("hyperparameters", "runs/study")[1] == ["Mine", "lr 0.05", "lr 0.05", "lr 0.1"]


def test_a_row_takes_anothers_settings_and_then_searches_its_own(study):
    rows = 'ROWS = [dict(name="B", script="fedmto.py", like="A", search={"--own-lr": [1e-6, 0.01]}),'
    study(FLAGS + rows + 'dict(name="A", script="fedmto.py", search={"--lam": [0.2, 0.3]})]')
    b, a = (read_runs(Path("runs/study/all", name))[0].settings for name in ("B-seed0", "A-seed0"))
    trials = [run.settings["lam"] for run in read_runs(Path("runs/study/search")) if run.name == "B"]
    assert trials == [a["lam"]] * 2 and (b["lam"], b["own_lr"]) == (a["lam"], 0.01)


def test_a_script_that_was_stopped_before_its_last_score_runs_again(study, monkeypatch):
    late = "    run.evaluate(lambda client: 0 * state.w)\n    return run.outcome()"
    Path("mine.py").write_text(Path("mine.py").read_text().replace("    return run.outcome()", late))
    text = FLAGS + 'ROWS = [dict(name="Mine", script="mine.py")]'
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="1 of 1 runs failed"):
        patch.setattr(RunFolder, "amend", lambda *_: common.fail("stopped"))
        study(text)
    study(text)
    assert read_runs(Path("runs/study"))[0].final["loss"] == pytest.approx(np.log(10))


def test_a_job_on_the_second_gpu_sees_it_as_its_only_one(monkeypatch):
    monkeypatch.setattr(running, "gpus_for", lambda device: ["6"])
    monkeypatch.setattr(running, "execute", execute := mock.Mock(return_value=0))
    job = Job([sys.executable, str(ROOT / "fedavg.py"), "--device", "cuda:1"], Path("runs/a"))
    running.Runner(1).run("one", [job], 1)
    words, _, env, _ = execute.call_args.args
    assert words[-2:] == ["--device", "cuda"] and env["CUDA_VISIBLE_DEVICES"] == "6"


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_sigterm_ends_the_jobs(arrays):
    np.savez("data.npz", **arrays)
    Path("study.py").write_text(FLAGS + 'ROWS = [dict(name="A", script="fedavg.py", flags="--rounds 100000")]')
    command = [sys.executable, ROOT / "tools/experiment.py", "study.py"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not Path("runs/study/all/A-seed0/metrics.jsonl").exists():
            time.sleep(0.1)
        process.terminate()
        assert "interrupted" in process.communicate()[1]
    with locked(Path("runs/study/all/A-seed0")):  # which a job that ran on would still hold
        assert process.returncode == 130
