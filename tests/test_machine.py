"""Containers, clusters, consoles, and faults of the machine."""

import errno
import io
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import common
import fedavg
from fedmto_support import machine, messages
from helpers import ROOT, launch, make_run, refusal, scores

POSIX = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


@pytest.mark.parametrize(
    "group, files, cores",
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        (
            "4:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "500", "cpu,cpuacct/cpu.cfs_period_us": "1000"},
            1,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_cpu_quota_bounds_the_cores(group, files, cores, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": group}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    assert machine.usable_cores(Path()) == cores


@pytest.mark.parametrize("place", ["common.to_input", "fedavg.client_update", "numpy.load"])
@pytest.mark.parametrize("device", ["cpu", "gpu", "cublas"])
def test_memory_that_runs_out_is_one_line(place, device, tiny, monkeypatch):
    def greedy(*_):
        if device == "gpu":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if device == "cublas":
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
        torch.empty(2**58)

    monkeypatch.setattr(place, greedy)
    assert "memory ran out: lower --image-size" in refusal("fedavg", *tiny)


def test_a_finite_blow_up_is_told_in_its_round_and_recorded(tiny, capsys, monkeypatch):
    assert not any("blown_up" in row for row in launch("fedavg", *tiny).metrics) and not capsys.readouterr().err

    values = iter([0] * 3 + [1e4] * 3 + [0] * 6)  # three clients a round

    def client_update(client, net, w, args):
        return w.index_fill(0, torch.tensor(0, device=w.device), next(values))

    monkeypatch.setattr(fedavg, "client_update", client_update)
    rows = launch("fedavg --eval-every 3 --rounds 4", *tiny).metrics
    assert capsys.readouterr().err.count("blew up in round 2") == 1
    assert [row.get("blown_up") for row in rows] == [True, None]


@POSIX
def test_a_closed_pipe_ends_quietly(tiny):
    command = [sys.executable, ROOT / "fedavg.py", *map(str, tiny), "--rounds", "100000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def test_a_narrow_console_takes_a_chinese_path(tiny, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    launch("fedavg --out 运行 --rounds 1", *tiny)
    assert len(scores("运行")) == 1 and rb"\u8fd0" in sys.stdout.buffer.getvalue()


def test_a_full_disk_at_the_last_checkpoint_loses_no_state(tiny, monkeypatch, capsys):
    def save(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    launch("fedavg --out run --rounds 2", *tiny)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save)
        assert "No space left" in refusal("fedavg --out run", *tiny)
    launch("fedavg --out run", *tiny)
    launch("fedavg --out run --rounds 4", *tiny)
    assert re.findall("continuing after round (.)", capsys.readouterr().out) == ["2", "2", "3"]


@pytest.mark.parametrize("keep", [slice(0), slice(1), slice(1, 3), None])
def test_lost_metrics_come_back_from_the_checkpoint(keep, tiny):
    whole = launch("fedavg --out run", *tiny) and scores("run")
    path = Path("run/metrics.jsonl")
    path.write_text("".join(path.read_text().splitlines(True)[keep]) if keep else "{}\n")
    if not keep:
        assert re.search("metrics.jsonl is damaged: line 1 .*delete it", refusal("fedavg --out run", *tiny))
        path.unlink()
    launch("fedavg --out run --rounds 4", *tiny)
    assert scores("run")[:3] == whole


def test_a_cut_mnist_file_gets_advice_that_works():
    raw = Path("data/MNIST/raw")
    raw.mkdir(parents=True)
    for part in "train", "t10k":
        (raw / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 2, 28, 28) + bytes(99))
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 2) + bytes(2))
    assert f"Delete the files in {raw} that end in -ubyte" in refusal("fedavg --dataset mnist")


def test_too_few_classes_per_client_are_refused_with_the_least_that_would_do(tiny):
    assert "from 4 to 10" in refusal("fedavg --split pathological --clients 3", *tiny)
    assert len(make_run(*tiny, *"--split pathological --clients 3 --classes-per-client 4".split()).clients) == 3


def test_a_name_given_to_a_finished_run_renames_it_and_lasts(tiny):
    launch("fedavg --out run --rounds 1", *tiny)
    launch("fedavg --out run --rounds 1 --name Mine", *tiny)
    assert '"name": "Mine"' in Path("run/config.json").read_text()
    assert launch("fedavg --out run", *tiny).config["name"] == "Mine"


@POSIX
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_still_runs(number, tiny, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    launch("fedavg --out run --rounds 1", *tiny)
    assert len(launch("fedavg --out run", *tiny).metrics) == 3


@pytest.mark.parametrize("device, model", [("mps", "cnn"), ("cuda:1", "resnet18-gn"), ("xpu", "cnn")])
def test_a_device_gets_one_worker_unless_it_is_cuda_with_a_light_step(device, model, tiny):
    args = common.make_parser("").parse_args([*tiny, "--device", device, "--model", model])
    data = common.load_data(args)
    assert common.settled(args, data).workers == 1
    assert "--workers 1" in refusal("fedavg --device mps --workers 2")


def test_a_gpu_that_torch_cannot_use_is_pointed_out(tiny, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("shutil.which", lambda name: name)
    launch("fedavg --rounds 1", *tiny)
    assert "driver 580" in capsys.readouterr().out


def test_a_command_is_quoted_for_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert messages.command([r"C:\My Files\python.exe", "--out", r"runs\a"]) == r'"C:\My Files\python.exe" --out runs\a'
