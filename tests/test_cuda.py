"""What only a real GPU can show. Without one, test_gpu.py has a pretend GPU."""

import pytest
import torch

import common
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


@pytest.mark.parametrize("command", SCRIPTS)
def test_graphs_and_streams_change_no_bit(command, monkeypatch):
    flags = [*"--clients 12 --beta 1 --rounds 2 --save-models".split(), *FEWER.get(command, [])]
    assert launch(command, *flags, "--out", "fast").config["workers"] == 8
    monkeypatch.setattr(common, "Graph", lambda function, *_: function)
    launch(command, *flags, "--workers", 1, "--out", "plain")
    torch.testing.assert_close(saved_models("fast"), saved_models("plain"), rtol=0, atol=0)


@pytest.mark.parametrize("backbone", [common.cnn, common.small, common.features])
def test_a_graph_gives_the_cpus_gradient_on_each_new_input(backbone):
    torch.manual_seed(0)
    common.prepare_device("cuda", chosen=True)
    shape = (3, 20, 24)
    module = backbone(shape, 10)
    on_cpu, replayed = common.Net(module, shape, "cpu"), common.Net(module, shape, "cuda", replayed=4)
    sizes = [4, 4, 3, 4]
    inputs = [(on_cpu.initial() * (1 + torch.rand(1)), torch.randn(n, *shape), torch.randint(10, (n,))) for n in sizes]
    found = [replayed.grad(*(tensor.cuda() for tensor in each)) for each in inputs]
    for gradient, each in zip(found, inputs, strict=True):
        expected = on_cpu.grad(*each)
        assert (gradient.cpu() - expected).norm() < 1e-4 * expected.norm()
