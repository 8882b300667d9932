"""Every script on a pretend GPU, which counts the waits for it."""

import pytest
import torch

import common
import fedavg
from helpers import ADAPTING, FEWER, OPTIONS, SCRIPTS, launch, make_run, refusal, saved_models, scores
from pretend_gpu import pretend_gpu, there

COMMANDS = [*SCRIPTS, "fedmto --keep-best", "perfedavg --hessian-free"]


@pytest.fixture
def flags(tiny):
    return [*tiny, "--split", "iid", "--fraction", 0.5, "--batch-size", 16]


def waits(command, *flags):
    with pretend_gpu() as counted:
        launch(command, *flags, "--device", "cuda")
    return counted


@pytest.mark.parametrize("command", COMMANDS)
def test_a_cpu_run_continues_on_the_gpu_to_the_same_scores_and_models(command, flags):
    flags += [*OPTIONS, *FEWER.get(command, []), "--noise", 0.1, "--save-models"]
    launch(command, *flags, "--device", "cpu", "--out", "cpu")
    launch(command, *flags, "--device", "cpu", "--out", "gpu", "--rounds", 1)
    with pretend_gpu():
        assert launch(command, *flags, "--device", "cuda", "--out", "gpu").config["workers"] == 8
    assert scores("gpu") == scores("cpu")
    torch.testing.assert_close(saved_models("gpu"), saved_models("cpu"), rtol=0, atol=0)


@pytest.mark.parametrize("options", [[], OPTIONS], ids=["plain", "options"])
@pytest.mark.parametrize("command", COMMANDS)
def test_more_steps_bring_no_more_waits(command, options, flags):
    flags += [*options, *FEWER.get(command, []), "--rounds", 2, "--fraction", 0.3]
    flags += ["--adapt-steps", 1] * (command.split()[0] in ADAPTING)  # or they would take fewer epochs
    assert waits(command, *flags, "--batch-size", 7) == waits(command, *flags)


def test_saved_models_are_on_the_cpu(flags, monkeypatch):
    saved = {}
    monkeypatch.setattr(torch, "save", lambda content, file: saved.update(content))
    waits("fedproto --rounds 1 --save-models", *flags)
    assert there(saved["state"]["w"]) and not any(map(there, [saved["prototypes"], *saved["clients"]["0"].values()]))


@pytest.mark.parametrize("fault", ["mixes", "waits"])
def test_a_planted_fault_is_caught(fault, flags, monkeypatch):
    def client_update(client, net, w, args):
        for x, y in client.batches(1):
            g = net.grad(w, x, y)
            w = w - args.lr * (g + torch.zeros(len(g)) if fault == "mixes" else g / float(g.norm()))
        return w

    monkeypatch.setattr(fedavg, "client_update", client_update)
    if fault == "mixes":
        with pytest.raises(RuntimeError, match="mixes the GPU and the CPU"):
            waits("fedavg", *flags)
    else:
        assert waits("fedavg", *flags, "--batch-size", 7) != waits("fedavg", *flags)


def test_a_card_without_kernels_is_told_what_to_do(flags, monkeypatch):
    def ones(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nFor debugging...")

    monkeypatch.setattr(torch, "ones", ones)
    line = refusal("fedavg --device cuda", *flags)
    assert "--device cpu" in line and "too old" in line


def test_a_device_that_computes_another_gradient_is_refused(flags, monkeypatch):
    relu = torch.relu
    monkeypatch.setattr(torch.nn.functional, "relu", lambda x, **_: relu(x) * (1.1 if there(x) else 1))
    with pytest.raises(SystemExit, match="another gradient"):
        waits("fedavg", *flags)


def test_a_gpu_scores_large_pictures_in_smaller_pieces():
    with pretend_gpu():
        small, large = (
            common.pieces(torch.empty(n, 3, side, side, device="cuda"))[0] for n, side in ((2000, 32), (99, 224))
        )
    assert len(small) > 1000 and large.nbytes <= small.nbytes


@pytest.mark.parametrize(
    "given, workers",
    [("", 8), ("--workers 2", 2), ("--image-size 65", 1), ("--batch-size 257", 1), ("--model smooth", 1)],
)
def test_only_light_steps_get_several_streams_unasked(given, workers, flags, smooth):
    with pretend_gpu():
        assert make_run(*flags, "--device", "cuda", *given.split()).args.workers == workers


def test_workers_that_python_sets_are_kept(flags):
    args = common.make_parser("").parse_args([*flags, "--device", "cuda"])
    args.workers = 3
    with pretend_gpu():
        assert common.Run("mine.py", args).args.workers == 3
