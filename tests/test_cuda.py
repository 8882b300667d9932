"""What only a real GPU can show. Without one, test_gpu.py has a pretend GPU."""

import pytest
import torch

from helpers import FEWER, OPTIONS, SCRIPTS, launch, saved_models, scores

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("command", SCRIPTS)
def test_the_gpu_gives_the_cpus_models_but_for_rounding(command, tiny, smooth):
    flags = [*tiny, *smooth, *FEWER.get(command, []), "--save-models"]
    for device in "cpu", "cuda":
        launch(command, *flags, "--device", device, "--out", device)
    torch.testing.assert_close(saved_models("cuda"), saved_models("cpu"), rtol=0, atol=1e-3)


@pytest.mark.parametrize("command", SCRIPTS)
def test_workers_and_resuming_change_no_bit(command, tiny):
    flags = [*tiny, *OPTIONS, *FEWER.get(command, []), "--save-models"]
    launch(command, *flags, "--workers", 3, "--out", "broken", "--rounds", 2)
    launch(command, *flags, "--workers", 3, "--out", "broken")
    launch(command, *flags, "--workers", 1, "--out", "whole")
    assert scores("broken") == scores("whole")
    torch.testing.assert_close(saved_models("broken"), saved_models("whole"), rtol=0, atol=0)
