"""--pretrained and --finetune, on timm's smallest networks with random weights."""

import copy
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf

from fedmto_support.datasets import encoder
from helpers import SCRIPTS, launch, load, make_run, record, refusal, save, saved_models, table
from test_in_and_out import assert_predicts_as_scored
from tools import export, predict, report

FLAGS = "--rounds 2 --clients 2 --split iid --lr 0.05 --device cpu".split()


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    """A ResNet with BatchNorm, and a transformer that is built for one size."""
    torch.manual_seed(0)
    found = {}
    for name in "test_resnet", "test_vit":
        found[name] = tmp_path_factory.mktemp("networks") / name
        save_for_hf(timm.create_model(name), found[name], safe_serialization=True)
    return found


@pytest.fixture
def tree(arrays):
    for i in range(0, 200, 5):
        save(f"tree/{arrays['y'][i] % 3}/{i}.png", np.dstack([arrays["x"][i + k] for k in range(3)])[:, :17])
    return ["--dataset", "tree", *FLAGS]


@pytest.mark.parametrize("name, side", [("test_resnet", None), ("test_resnet", 40), ("test_vit", 48)])
def test_features_are_timms_own_at_its_normalisation_and_size(name, side, networks, tree):
    run = make_run(*tree, "--clients", 1, "--pretrained", networks[name], *(["--image-size", side] if side else []))
    size = {"img_size": side} if "vit" in name else {}
    network = timm.create_model(f"local-dir:{networks[name]}", pretrained=True, num_classes=0, **size).eval()
    mean, std, (*_, own) = (network.pretrained_cfg[key] for key in ("mean", "std", "input_size"))
    pictures = [
        Image.open(path).resize([side or own] * 2, Image.Resampling.BILINEAR) for path in Path("tree").glob("*/*")
    ]
    expected = network(torch.tensor((np.array(pictures) / 255 - mean) / std).float().permute(0, 3, 1, 2))
    distances = (run.clients[0].x.flatten(1)[:, None] - expected).norm(dim=2)
    assert distances.min(1).values.max() < 1e-4 * expected.norm(dim=1).min()


def test_features_are_cached_by_content_and_the_split_is_that_of_the_pixels(networks, tree, monkeypatch):
    flags = [*tree, "--pretrained", networks["test_resnet"], "--image-size", 32]
    first, pixels = record("fedmto", *flags), record("fedavg --model small", *tree)
    assert all(torch.equal(a.y, b.y) for a, b in zip(first.run.clients, pixels.run.clients, strict=True))
    Path("tree").rename("moved")
    monkeypatch.setattr(encoder.Encoder, "forward", lambda *_: 1 / 0)
    assert record("fedmto --dataset moved", *flags).metrics == first.metrics
    assert "division by zero" in refusal("fedmto --dataset moved --image-size 40", *flags)
    save(next(Path("moved").glob("*/*")), np.zeros((9, 9), np.uint8))
    assert "division by zero" in refusal("fedmto --dataset moved", *flags)
    monkeypatch.setitem(sys.modules, "timm", None)
    assert "pip install timm" in refusal("fedmto --dataset moved", *flags)


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_script_learns_from_an_npz_of_features(script):
    rng, y = np.random.default_rng(0), np.arange(200) % 4
    np.savez("features.npz", x=100 * (rng.normal(size=(200, 12)) + 4 * np.eye(12)[y]), y=y)
    assert launch(f"{script} --dataset features.npz --local-epochs 4", *FLAGS).metrics[-1]["accuracy"] > 70


@pytest.mark.parametrize("flag", ["--augment", "--noise 0.1", "--model small", "--finetune --model small"])
def test_a_flag_that_needs_pixels_is_refused_by_name(flag, networks, tree):
    assert flag.split()[0] in refusal(f"fedavg {flag}", *tree, "--pretrained", networks["test_resnet"])
    np.savez("features.npz", x=np.eye(40), y=np.arange(40) % 2)
    for other in flag, "--image-size 8", "--pixel-range 0 1", "--pretrained any":
        assert other.split()[0] in refusal(f"fedavg --dataset features.npz {other}")


def test_an_unknown_network_is_named(tree):
    assert "--pretrained nothing_such" in refusal("fedavg --pretrained nothing_such", *tree)


@pytest.mark.parametrize("clip", [0, 0.02])
def test_finetuning_is_clipped_sgd_on_the_network_with_its_statistics_fixed(clip, networks, tiny):
    flags = "--finetune --image-size 32 --clients 1 --rounds 1 --batch-size 200 --save-models --out run --device cpu"
    seen = record(
        f"fedavg {flags} --lr 0.03 --finetune-clip {clip}", *tiny[:2], "--pretrained", networks["test_resnet"]
    )
    network = timm.create_model(f"local-dir:{networks['test_resnet']}", pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    net, [client] = seen.run.net, seen.run.clients
    logits = net.logits(net.initial()[net.head], network(((client.x + 1) / 2 - mean) / std))
    torch.nn.functional.cross_entropy(logits, client.y).backward()
    for weight in network.parameters() if clip else []:
        torch.nn.utils.clip_grad_norm_(weight, clip * max(1e-3, float(weight.detach().norm())))
    torch.optim.SGD(network.parameters(), 0.03).step()
    saved = saved_models("run")["0"]
    ours = {key: saved[f"body.network.{key}"] for key in network.state_dict()}
    torch.testing.assert_close(ours, network.state_dict(), atol=1e-6, rtol=1e-5)
    assert (seen.scored[0][0] - net.initial())[net.body].abs().max() > 1e-5


@pytest.mark.parametrize("name, flags", [("test_resnet", ""), ("test_vit", "--finetune --lr 0.005")])
def test_a_saved_and_an_exported_model_answer_as_the_run_did(name, flags, networks, tree, capsys):
    launch(f"fedper --image-size 48 --save-models --out run {flags}", *tree, "--pretrained", networks[name])
    assert_predicts_as_scored("0", Path, capsys, export=True)


def test_other_weights_under_the_same_name_do_not_continue_a_run(tree):
    save_for_hf(timm.create_model("test_resnet"), "network", safe_serialization=True)
    launch("fedavg --pretrained network --image-size 32 --out run --rounds 1", *tree)
    assert "--image-size 32" in refusal("fedavg --pretrained network --out run", *tree)
    save_for_hf(timm.create_model("test_resnet"), "network", safe_serialization=True)
    assert "other weights" in refusal("fedavg --pretrained network --image-size 32 --out run", *tree)


@pytest.mark.parametrize("name", ["network", "local-dir:network"])
def test_replaced_weights_give_new_features_whatever_their_file_is_called(name, tree):
    def features():
        save_for_hf(network := timm.create_model("test_resnet"), "network", safe_serialization=True)
        Path("network/model.safetensors").unlink()
        torch.save(network.state_dict(), "network/weights.pth.tar")
        return make_run(*tree, "--pretrained", name, "--image-size", 32).clients[0].x

    assert not torch.allclose(features(), features())


def test_a_relative_folder_of_weights_predicts_from_anywhere(tree, monkeypatch, capsys):
    save_for_hf(timm.create_model("test_resnet"), "network", safe_serialization=True)
    launch("fedavg --pretrained network --image-size 32 --save-models --out run", *tree)
    monkeypatch.chdir("tree")
    picture = next(Path().glob("*/*.png"))
    predict.main(["../run", "--client", "0", str(picture)])
    assert capsys.readouterr().out.splitlines()[-1].startswith(f"{picture}\t")


def test_frozen_runs_are_known_by_their_pictures_and_their_size(networks, tree, no_figures):
    frozen = ["--pretrained", networks["test_resnet"]]
    launch("fedavg --image-size 48 --out runs/a", *tree, *frozen)
    data = load("tree")
    np.savez("thumbnails.npz", x=data.x, y=data.y)
    command = "fedavg --image-size 48 --out runs/a --rounds 3 --dataset thumbnails.npz"
    assert "other pictures" in refusal(command, *tree, *frozen)
    launch("fedavg --image-size 40 --seed 1 --out runs/b", *tree, *frozen)
    report.main(["runs"])
    assert [title.split(",")[0] for title in table("final")[0][1:]] == ["tree (image-size 40)", "tree (image-size 48)"]


def test_an_export_of_features_runs_to_the_same_scores(networks, tree):
    frozen = ["--pretrained", str(networks["test_resnet"]), "--image-size", "40"]
    export.main(["--dataset", "tree", "--clients", "2", "--split", "iid", *frozen, "--out", "features.npz"])
    exported = record("fedmto --dataset features.npz --split given", *tree)
    assert np.load("features.npz")["x"].ndim == 2 and exported.metrics == record("fedmto", *tree, *frozen).metrics


def test_a_strided_pointwise_convolution_keeps_its_values_and_its_gradient():
    torch.manual_seed(0)
    theirs, x = torch.nn.Conv2d(3, 8, 1, stride=2), torch.randn(2, 3, 9, 8)
    ours = copy.deepcopy(theirs)
    encoder.stride_by_slicing(ours)
    for layer in ours, theirs:
        layer(x).square().sum().backward()
    assert ours.stride == (1, 1)
    torch.testing.assert_close([ours(x), ours.weight.grad], [theirs(x), theirs.weight.grad])
