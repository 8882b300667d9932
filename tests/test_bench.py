"""The benchmark's baselines do the work that we do."""

import runpy
import sys
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tools import bench
from tools.benchmark import jobs
from tools.benchmark.timing import Turn


@pytest.fixture
def in_process(monkeypatch):
    """Since a new process takes seconds to import torch. A baseline takes 4 seconds, and all else 1."""

    def timed(root, words, folder="."):
        with chdir(folder), mock.patch.object(sys, "argv", list(words)):
            try:
                runpy.run_path(str(root / words[0]), run_name="__main__")
            except SystemExit as end:
                assert not end.code
        return Turn(4 if "image_folder" in words[0] else 1, 0.5)

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(jobs, "timed", timed)


def test_the_plain_loop_does_the_same_work(tiny, capsys):
    """With whole-client batches the order of samples cannot matter, so the two must agree."""
    bench.main([*map(str, tiny), *"--only plain --rounds 1 --fraction 1 --batch-size 200 --local-epochs 5".split()])
    plain, ours = (line.split("|")[4] for line in capsys.readouterr().out.splitlines()[2:])
    assert plain == ours


def test_image_folder_reads_the_pixels_that_we_read(in_process, capsys):
    jobs.compare(["folder", "table", "npz"], 60, 40, 1, Path.cwd())
    theirs = sorted(x.tobytes() for x in np.load("600/turn0/baseline.npy").transpose(0, 2, 3, 1))
    for name in "folder", "table":
        assert sorted(x.tobytes() for x in np.load(f"600/turn0/{name}.npz")["x"]) == theirs
    assert "| table | 600 | 1.00 | 0.50 | 0.25 | 0.50 |" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--jobs --dataset mnist", "--jobs --only plain", "--side 32", "--jobs --pictures 0"])
def test_a_flag_that_would_do_nothing_is_refused(flags):
    with pytest.raises(SystemExit, match="--jobs|at least 1"):
        bench.main(flags.split())
