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
from pathlib import Path

import pytest
import torch

import common
from fedmto_support.folder import run_folder, source
from helpers import ROOT, SCRIPTS, contents, edited, launch, make_run, record, refusal, scores


@pytest.fixture
def flags(tiny):
    return [*tiny, "--device", "cpu", "--out", "run"]


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    return record("fedmto", *tiny, "--device", "cpu", "--out", tmp_path_factory.mktemp("unbroken")).metrics


def test_console_and_folder(tiny, capsys):
    launch("fedmto --eval-every 2", *tiny)
    text, (folder,) = capsys.readouterr().out, Path("runs").iterdir()
    for part in "fedmto on tiny.npz", "dirichlet, beta 0.1", "majority", "small", "device", str(folder), "final round":
        assert part in text
    rows, config = common.read_metrics(folder), json.loads((folder / "config.json").read_text())
    assert [row["round"] for row in rows] == [2, 3] and "\r" not in text
    assert set(rows[0]) == set(
        "round accuracy balanced mean std worst10 correct total loss seconds bytes extra".split()
    )
    assert (config["format"], config["algorithm"]) == (3, "fedmto")
    assert (config["settings"]["dataset"], config["settings"]["lam"]) == ("tiny.npz", 0.01)
    assert sum(map(sum, config["data"]["label_counts"])) == 200
    assert (folder / "source.py").read_bytes() == (ROOT / "fedmto.py").read_bytes()
    assert torch.load(folder / "checkpoint.pt", weights_only=True)["round"] == 3
    launch("fedmto --eval-every 2", *tiny)
    assert len(list(Path("runs").iterdir())) == 2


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
    "command, cause",
    [
        ("fedmto --lr 0.5 --augment --lam 1", "--lr 0.03 --lam 0.01 and no --augment"),
        ("fedmto --pool", "no --pool"),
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
    assert "has no checkpoint" in refusal("fedmto --rounds 4", *flags)
    assert contents("run") == before and capsys.readouterr().out.count("is finished") == 2


def test_metrics_ahead_of_the_checkpoint_are_dropped(flags, unbroken):
    launch("fedmto --rounds 1", *flags)
    with open("run/metrics.jsonl", "a") as file:
        file.write(
            json.dumps(common.read_metrics("run")[0] | {"round": 2}) + '\n{"round": 3, "extra": {"mean_weight": 1}'
        )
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
    assert "run holds something other" in refusal("fedavg", *flags)
    assert contents("run") == {Path("run", name): text.encode()}


@pytest.mark.parametrize("writes", range(8))
def test_a_full_disk_at_any_write_loses_nothing(writes, flags, unbroken, monkeypatch):
    left = iter(range(writes))

    def fsync(descriptor):
        if next(left, None) is None:
            os.ftruncate(descriptor, max(0, os.fstat(descriptor).st_size - 20))
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(run_folder, "CHECKPOINT_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "No space left" in refusal("fedmto", *flags)
    launch("fedmto", *flags)
    assert scores("run") == unbroken


@pytest.mark.parametrize("script", SCRIPTS)
def test_divergence_names_the_round_and_lr(script, flags):
    assert re.search(r"round \d.*--lr", refusal(f"{script} --lr 1e12 --local-epochs 3", *flags))
    assert Path("run/diverged.txt").exists() and all(row["loss"] < 1e99 for row in scores("run"))


def test_divergence_in_an_unscored_round_keeps_the_last_good_checkpoint(flags, monkeypatch):
    monkeypatch.setattr(run_folder, "CHECKPOINT_SECONDS", 0)
    run = make_run(*flags)
    state = run.state(v={})
    with pytest.raises(SystemExit, match="round 3"):
        for number in run.rounds():
            state.v[0] = torch.tensor(1.0) / (3 - number)
    saved = torch.load("run/checkpoint.pt", weights_only=True)
    assert saved["round"] == 2 and saved["state"] == {"v": {0: torch.tensor(1.0)}}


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


def test_an_unfinished_folder_without_a_checkpoint_starts_again_and_keeps_its_scores(flags, unbroken):
    run = make_run(*flags)
    for number in run.rounds():
        run.evaluate(lambda client: run.net.initial())
        if number == 2:
            break
    before = Path("run/metrics.jsonl").read_bytes()
    run = make_run(*flags)
    for _ in run.rounds():
        run.evaluate(lambda client: run.net.initial())
    assert len(scores("run")) == 3 and [path.read_bytes() for path in Path("run").glob("metrics-*")] == [before]


def test_an_extended_run_has_the_rounds_of_an_unbroken_one(flags):
    for rounds in 3, 5, 6:
        launch(f"fedmto --eval-every 2 --rounds {rounds}", *flags)
    assert scores("run") == record("fedmto --eval-every 2 --rounds 6 --out unbroken", *flags).metrics


def test_moved_data_may_continue(flags, unbroken):
    launch("fedmto --rounds 1", *flags)
    shutil.copy(flags[1], "moved.npz")
    launch("fedmto --dataset moved.npz", *flags)
    assert scores("run") == unbroken


def test_changed_code_is_refused_unless_told_and_comments_are_no_change(flags):
    edited("fedavg", "", "")([*flags, "--rounds", 1])
    edited("fedavg", "    w_i = w.clone()", '    """Words."""\n    w_i = (w).clone()  # a copy')(
        [*flags, "--rounds", 2]
    )
    reversed_ = edited("fedavg", "sgd.step(net", "sgd.step(-net")
    for rounds in 2, 3:
        with pytest.raises(SystemExit, match="--mix-code"):
            reversed_([*flags, "--rounds", rounds])
    reversed_([*flags, "--mix-code"])
    assert json.loads(Path("run/config.json").read_text())["code"]["source_changed"]
    assert "-net" in Path("run/source-from-round-3.py").read_text() and "-net" not in Path("run/source.py").read_text()


@pytest.mark.parametrize("file, counts", [("common.py", True), ("fedmto_support/messages.py", False)])
def test_commons_code_counts_and_the_plumbings_does_not(file, counts):
    shutil.copytree(ROOT / "fedmto_support", "fedmto_support")
    shutil.copy(ROOT / "common.py", "common.py")
    shutil.copy(ROOT / "fedavg.py", "fedavg.py")
    before = source.describe(Path("fedavg.py"), Path("common.py").resolve())
    Path(file).write_text(Path(file).read_text() + "EDITED = 1\n")
    assert (source.describe(Path("fedavg.py"), Path("common.py").resolve()) != before) == counts


def test_settings_are_left_as_they_were_parsed(tiny):
    args = common.make_parser("").parse_args(tiny)
    before = dict(vars(args))
    for _ in range(2):
        assert len(list(common.Run("mine", args).rounds())) == 3
    assert vars(args) == before
