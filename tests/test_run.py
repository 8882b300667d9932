"""The console, the run folder, and what happens when something goes wrong."""

import errno
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from torch import nn

import common
from helpers import ROOT, SCRIPTS, launch, make_run, record, refusal, scores


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def flags(tiny):
    return [*tiny, "--device", "cpu", "--out", "run"]


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    return record("fedmto", *tiny, "--device", "cpu", "--out", tmp_path_factory.mktemp("unbroken")).metrics


def test_console_and_folder(tiny, capsys):
    launch("fedmto --eval-every 2", *tiny)
    text, (folder,) = capsys.readouterr().out, Path("runs").iterdir()
    for part in "fedmto on tiny.npz", "dirichlet, beta 0.1", "75% train", "small", "device", str(folder), "final round":
        assert part in text
    assert re.search(r"round +3/3  accuracy .* std .* loss .* s  0:00:00 left", text) and "\r" not in text
    rows, config = common.read_metrics(folder), json.loads((folder / "config.json").read_text())
    assert [row["round"] for row in rows] == [2, 3]
    assert set(rows[0]) == set("round accuracy mean std worst10 correct total loss seconds bytes extra".split())
    assert (config["format"], config["algorithm"], config["dataset"], config["lam"]) == (1, "fedmto", "tiny.npz", 0.01)
    assert sum(map(sum, config["label_counts"])) == 200
    assert torch.load(folder / "checkpoint.pt", weights_only=True)["round"] == 3
    launch("fedmto --eval-every 2", *tiny)
    assert len(list(Path("runs").iterdir())) == 2


def test_a_terminal_shows_progress(tiny, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    launch("fedavg", *tiny)
    assert re.search("round 2: training 1/3 *\r", capsys.readouterr().out)


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_gives_every_default(script, capsys):
    with pytest.raises(SystemExit):
        launch(script, "--help")
    entries = re.split(r"\n  (?=--)", capsys.readouterr().out.split("options:")[1])[1:]
    assert len(entries) >= 22 and all("(default:" in entry and "None" not in entry for entry in entries)


@pytest.mark.parametrize(
    "mistake",
    "--lr=0 --lr=nan --lr=inf --lr=fast --beta=-1 --fraction=1.5 --rounds=0 --clients=2.5 --seed=-1 --lam=-1"
    " --noise=nan --workers=0 --model=vgg --round=3 --dataset=cifar-10 --clients=101 --split=given"
    " --device=cuda:99 --device=gpu --image-size=8 --momentum=1 --lr-decay=0 --new-clients=5 --join-round=2".split(),
)
def test_a_bad_flag_is_named(mistake, flags):
    assert mistake.split("=")[0] in refusal(f"fedmto {mistake}", *flags)
    assert not Path("run").exists()


@pytest.mark.parametrize("clients, each", [(4, 2), (5, 11), (30, 10)])
def test_an_impossible_pathological_split_is_refused(clients, each, flags):
    assert "impossible" in refusal(
        f"fedavg --split pathological --clients {clients} --classes-per-client {each}", *flags
    )


@pytest.mark.parametrize(
    "layer, cause",
    [
        (nn.BatchNorm1d(128), "GroupNorm"),
        (nn.BatchNorm1d(128, track_running_stats=False), "GroupNorm"),
        (nn.Dropout(), "dropout"),
    ],
)
def test_a_backbone_with_hidden_state_is_refused(layer, cause, flags, monkeypatch):
    module = common.small((1, 20, 20), 10)
    module.body.append(layer)
    monkeypatch.setitem(common.MODELS, "small", lambda *_: module)
    assert cause in refusal("fedavg", *flags)


@pytest.mark.parametrize(
    "command, cause",
    [
        ("fedmto --lr 0.5", "--lr 0.03, not 0.5"),
        ("fedmto --weight-lr 1", "--weight-lr"),
        ("fedmto --seed 1", "--seed"),
        ("fedmto --dataset sample", "--dataset"),
        ("fedavg", "fedmto, not fedavg"),
    ],
)
def test_another_setting_is_refused_by_name(command, cause, flags):
    launch("fedmto --rounds 1", *flags)
    before = contents("run")
    assert cause in refusal(command, *flags)
    assert contents("run") == before


def test_moved_data_missing_settings_and_changed_source_may_continue(flags, unbroken, capsys):
    launch("fedmto --rounds 1", *flags)
    config = json.loads(Path("run/config.json").read_text())
    del config["lam"]
    Path("run/config.json").write_text(json.dumps(config | {"source_fingerprint": "older"}))
    assert "--lam 0.01, not 0.5" in refusal("fedmto --lam 0.5", *flags)
    shutil.copy(flags[1], "moved.npz")
    launch("fedmto --dataset moved.npz", *flags)
    assert scores("run") == unbroken and "warning: source" in capsys.readouterr().err


@pytest.mark.parametrize("first, then", [("", "--image-size 20"), ("--image-size 20", "")])
def test_an_image_size_that_resizes_nothing_may_come_or_go(first, then, flags, unbroken):
    launch(f"fedmto --rounds 1 {first}", *flags)
    assert "--image-size" in refusal("fedmto --image-size 16", *flags)
    launch(f"fedmto {then}", *flags)
    assert scores("run") == unbroken


def test_a_finished_folder_is_left_alone_with_or_without_a_checkpoint(flags, capsys):
    launch("fedmto", *flags)
    Path("run/checkpoint.pt").unlink()
    Path("run/metrics.jsonl").write_bytes(Path("run/metrics.jsonl").read_bytes().replace(b"\n", b"\r\n").strip())
    before = contents("run")
    launch("fedmto", *flags)
    launch("fedmto --rounds 2", *flags)
    assert "--rounds 4" in refusal("fedmto --save-models", *flags)
    assert contents("run") == before and capsys.readouterr().out.count("is finished") == 2


def test_an_unfinished_folder_without_a_checkpoint_starts_again(flags, unbroken, capsys):
    launch("fedmto --rounds 2", *flags)
    Path("run/checkpoint.pt").unlink()
    launch("fedmto", *flags)
    assert scores("run") == unbroken and "starts again" in capsys.readouterr().out


def test_metrics_ahead_of_the_checkpoint_are_dropped(flags, unbroken):
    launch("fedmto --rounds 1", *flags)
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"round": 2, "accuracy": 0}\n{"round": 3, "extra": {"mean_weight": 1}')
    launch("fedmto", *flags)
    assert scores("run") == unbroken


@pytest.mark.parametrize("damage", [lambda b: b[:999], lambda b: b[:50_000] + b"flip" + b[50_004:], lambda b: b""])
def test_a_damaged_checkpoint_is_named_and_nothing_is_lost(damage, flags):
    launch("fedmto --rounds 1", *flags)
    Path("run/checkpoint.pt").write_bytes(damage(Path("run/checkpoint.pt").read_bytes()))
    before = contents("run")
    assert "checkpoint.pt is damaged" in refusal("fedmto", *flags)
    assert contents("run") == before


@pytest.mark.parametrize("name, text", [("notes.txt", ""), (".git", ""), ("config.json", "{}"), ("config.json", "[")])
def test_a_folder_that_holds_something_else_is_untouched(name, text, flags):
    Path("run").mkdir()
    Path("run", name).write_text(text)
    assert "--out run holds something other" in refusal("fedavg", *flags)
    assert contents("run") == {name: text.encode()}


@pytest.mark.parametrize("writes", range(8))
def test_a_full_disk_at_any_write_loses_nothing(writes, flags, unbroken, monkeypatch):
    left = iter(range(writes))

    def fsync(descriptor):
        if next(left, None) is None:
            os.ftruncate(descriptor, max(0, os.fstat(descriptor).st_size - 20))
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(common, "CHECKPOINT_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "No space left" in refusal("fedmto", *flags)
    launch("fedmto", *flags)
    assert scores("run") == unbroken


@pytest.mark.parametrize("script", SCRIPTS)
def test_divergence_names_the_round_and_lr(script, flags):
    assert re.search(r"round \d.*--lr", refusal(f"{script} --lr 1e12 --local-epochs 3", *flags))
    assert Path("run/diverged.txt").exists() and "NaN" not in Path("run/metrics.jsonl").read_text()


def test_divergence_in_an_unscored_round_keeps_the_last_good_checkpoint(flags, monkeypatch):
    monkeypatch.setattr(common, "CHECKPOINT_SECONDS", 0)
    run = make_run(*flags)
    state = run.state(v={})
    with pytest.raises(SystemExit, match="round 3"):
        for number in run.rounds():
            state.v[0] = torch.tensor(1.0) / (3 - number)
    assert torch.load("run/checkpoint.pt", weights_only=True) == {"round": 2, "state": {"v": {0: torch.tensor(1.0)}}}


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL"])
def test_a_running_folder_is_locked_and_a_stopped_one_continues(how, flags):
    launch("fedmto --rounds 1", *flags)
    command = [sys.executable, str(ROOT / "fedmto.py"), *map(str, flags), "--rounds", "100000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stdout if line.startswith("round"))
            process.send_signal(signal.SIGSTOP)
            assert "in use by another run" in refusal("fedmto", *flags)
        finally:
            process.send_signal(getattr(signal, how))
            process.send_signal(signal.SIGCONT)
        error = process.communicate()[1]
    assert process.returncode != 0
    assert error == (f"interrupted; continue with: {shlex.join(command)}\n" if how == "SIGINT" else "")
    rounds = f"fedmto --rounds {len(scores('run')) + 1}"
    launch(rounds, *flags)
    assert scores("run") == record(rounds, *flags, "--out", "unbroken").metrics


def test_a_plain_namespace_runs_with_the_shared_defaults(tiny):
    args = Namespace(dataset=str(tiny[1]), model="small", clients=5, rounds=1, out="run")
    for rounds in 1, 2:
        args.rounds = rounds
        run = common.Run(__file__, args)
        state = run.state(w=run.net.initial())
        for _ in run.rounds():
            run.evaluate(lambda client, w=state.w: w)
    assert len(scores("run")) == 2 and run.config["batch_size"] == 10
    assert not [key for key in vars(common.make_parser("").parse_args([])) if key.startswith("_")]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("still_starting", [False, True])
def test_ctrl_c_stops_a_busy_worker(flags, still_starting, monkeypatch):
    run, stopped, start = make_run(*flags, "--workers", 1), [], threading.Thread.start

    def start_until_interrupted(thread):
        start(thread)
        for _ in range(3000):
            time.sleep(0.01)

    if still_starting:
        monkeypatch.setattr(threading.Thread, "start", start_until_interrupted)

    def endless(client):
        try:
            for step, _ in enumerate(client.batches(10**5)):
                if step == 3:
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        except KeyboardInterrupt:
            stopped.append(client.id)

    with pytest.raises(SystemExit, match="interrupted.*--out run"):
        for _ in run.rounds():
            run.map(endless, run.clients[:1])
    assert stopped == [0]


@pytest.mark.parametrize("edited", ["common.py", "fedmto_support/datasets/base.py"])
def test_the_source_fingerprint_covers_common_and_the_package(edited):
    shutil.copytree(ROOT / "fedmto_support", "fedmto_support")
    shutil.copy(ROOT / "common.py", "common.py")
    code = "from fedmto_support.records import *; print(source_fingerprint(__import__('os').__file__))"
    before = subprocess.check_output([sys.executable, "-c", code])
    Path(edited).write_text(Path(edited).read_text() + "# edited\n")
    assert subprocess.check_output([sys.executable, "-c", code]) != before
