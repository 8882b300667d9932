"""Net's fast paths against an ordinary float64 module."""

import copy
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import common
from helpers import launch, saved_models


@pytest.fixture(autouse=True, params=[False, True], ids=["fourier", "onednn"])
def wide_layers(request, monkeypatch):
    """Both CPUs' paths, whoever made this one."""
    if request.param and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("the oneDNN path is for x86")
    monkeypatch.setattr("common.AMD_AVX512", request.param)
    monkeypatch.setattr("common.ONLY_AVX2", not request.param)


def rows_first(shape, classes):
    """Its wide layer has no bias, gets an input of four dimensions, and has nothing to learn below it."""
    body = nn.Sequential(nn.Linear(shape[2], 2**14, bias=False), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten())
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(4 * shape[0], classes)))


def smooth(module):
    """Without kinks, where rounding decides on which side a gradient is taken."""
    for i, layer in enumerate(module.body):
        module.body[i] = {nn.ReLU: nn.Tanh(), nn.MaxPool2d: nn.AvgPool2d(2)}.get(type(layer), layer)
    return module


def reference(backbone, shape, net, w):
    module = smooth(backbone(shape, 10)).double()
    module.load_state_dict(net.module(w).state_dict())
    return module


def assert_close(ours, module, theirs):
    """Compare a vector's pieces, as its module holds them, with one tensor per parameter."""
    for piece, tensor in zip(module(ours).parameters(), theirs, strict=True):
        assert (piece - tensor).norm() < 1e-4 * tensor.norm()


@pytest.mark.parametrize("backbone, full", [(common.cnn, 16), (common.small, 5), (rows_first, 5)])
@pytest.mark.parametrize("shape, alone", [((1, 28, 28), False), ((3, 32, 32), True), ((3, 32, 32), False)])
def test_gradients_follow_steps_in_place(backbone, full, shape, alone):
    torch.manual_seed(0)
    batch = 1 if alone else full
    net = common.Net(smooth(backbone(shape, 10)), shape, "cpu")
    w, x, y = net.initial(), torch.randn(batch, *shape), torch.randint(10, (batch,))
    module = reference(backbone, shape, net, w)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.001)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(module(x.double()), y).backward()
        optimizer.step()
        gradient = net.grad(w, x, y)
        w -= 0.001 * gradient
    assert_close(gradient, net.module, [parameter.grad for parameter in module.parameters()])


@pytest.mark.parametrize(
    "faster, shape, unusual, is_used",
    [
        (common.use_matmul, (2, 32, 12, 11), {}, True),
        *((common.use_fourier, (16, 32, side, side), {}, True) for side in (12, 13, 14, 30)),
        *((common.use_fourier, shape, {}, False) for shape in [(16, 32, 12, 13), (15, 32, 12, 12)]),
        (common.use_fourier, (16, 32, 12, 12), {"bias": False}, True),
        *(
            (faster, (16, 32, 12, 12), unusual, False)
            for faster in (common.use_matmul, common.use_fourier)
            for unusual in ({"padding": 1}, {"stride": 2}, {"dilation": 2}, {"groups": 2})
        ),
    ],
)
def test_a_convolution_as_a_product_keeps_its_values_and_gradients(faster, shape, unusual, is_used):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(32, 2, 5, **unusual).double(), torch.randn(shape).double().requires_grad_()

    def computed():
        return layer(x), torch.autograd.grad(layer(x).square().sum(), [x, *layer.parameters()])

    expected = computed()
    faster(layer)
    assert ("Convolution" not in layer(x).grad_fn.name()) == is_used
    torch.testing.assert_close(computed(), expected)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 20, 24)])
def test_products_give_a_whole_networks_gradient_and_features(shape):
    torch.manual_seed(0)
    module, x, y = smooth(common.cnn(shape, 10)), torch.randn(4, *shape), torch.arange(4)
    usual, products = (common.Net(module, shape, "cpu", replayed) for replayed in (0, 32))
    w = 2 * usual.initial()
    torch.testing.assert_close(products.grad(w, x, y), usual.grad(w, x, y))
    assert torch.equal(products.features(w, x), usual.features(w, x))


@pytest.mark.parametrize("faster", [common.use_matmul, common.use_onednn, common.use_fourier])
def test_a_copy_of_a_module_computes_with_its_own_weights(faster):
    original, x = common.cnn((1, 28, 28), 10).apply(faster), torch.randn(16, 1, 28, 28)
    other, duplicate = common.cnn((1, 28, 28), 10), copy.deepcopy(original)
    duplicate.load_state_dict(other.state_dict())
    torch.testing.assert_close(duplicate(x), other(x))


def test_second_derivatives_pass_through_a_wide_layer():
    torch.manual_seed(0)
    shape = (1, 28, 28)
    net = common.Net(smooth(common.cnn(shape, 10)), shape, "cpu")
    w, x, y = net.initial(), torch.randn(16, *shape), torch.arange(16) % 10

    def second(module, x):
        first = torch.autograd.grad(F.cross_entropy(module(x), y), module.parameters(), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), module.parameters())

    expected = second(reference(common.cnn, shape, net, w), x.double())
    for ours, theirs in zip(second(net.module(w), x), expected, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_a_torch_without_the_private_operator_gives_the_same_gradient(monkeypatch):
    net = common.Net(smooth(common.cnn((1, 28, 28), 10)), (1, 28, 28), "cpu")
    w, x, y = net.initial(), torch.randn(4, 1, 28, 28), torch.arange(4)
    expected = net.grad(w, x, y)
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert (net.grad(w, x, y) - expected).norm() < 1e-4 * expected.norm()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = nn.Buffer(torch.zeros(1))

    def forward(self, x):
        return x * self.calls.add_(1)


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda m: m.body.append(nn.BatchNorm1d(128)), "GroupNorm"),
        (lambda m: m.body.append(nn.BatchNorm1d(128, track_running_stats=False).eval()), "GroupNorm"),
        (lambda m: m.body.append(nn.Dropout()), "dropout"),
        (lambda m: m.body.append(Counting()), "buffers"),
        (lambda m: m.body.append(nn.Linear(128, 7)), "does not take"),
        (lambda m: setattr(m, "head", nn.Sequential(nn.Linear(128, 10))), "one trained nn.Linear"),
        (lambda m: setattr(m, "head", nn.Linear(128, 10, bias=False)), "one trained nn.Linear"),
        (lambda m: m.head.requires_grad_(False), "one trained nn.Linear"),
        (lambda m: setattr(m, "neck", nn.Linear(128, 128)), "neck"),
    ],
)
def test_a_backbone_that_is_no_function_of_its_vector_is_refused(change, cause):
    change(module := common.small((1, 20, 20), 10))
    with pytest.raises(SystemExit, match=cause):
        common.Net(module, (1, 20, 20), "cpu")


@pytest.mark.parametrize("script", ["fedmto", "fedper"])
@pytest.mark.parametrize("layers, trained", [(1, 80_202 - 49_152 - 416), (9, 1290)])
def test_frozen_parameters_stay_fixed_and_outside_the_vector(script, layers, trained, tiny, monkeypatch):
    module = common.small((1, 20, 20), 10)
    module.body[:layers].requires_grad_(False)
    monkeypatch.setitem(common.MODELS, "small", lambda *_: module)
    launch(f"{script} --save-models --out run", *tiny)
    saved = saved_models("run")["0"]
    assert len(torch.load("run/checkpoint.pt", weights_only=True)["state"]["w"]) == trained
    assert all(torch.equal(saved[name], own) != own.requires_grad for name, own in module.named_parameters())


@pytest.mark.parametrize("way", ["features", "module", "module made before", "gradient"])
def test_a_loss_may_use_another_model(way):
    """As MOON and distillation do."""
    torch.manual_seed(0)
    shape = (1, 28, 28)
    net = common.Net(smooth(common.cnn(shape, 10)), shape, "cpu")
    w, x, y = net.initial(), torch.randn(4, *shape), torch.arange(4)
    other = w + 0.02 * torch.randn_like(w)
    before = net.module(other)

    def loss(logits, z, y):
        if way == "gradient":
            net.grad(other, x, y)
        bodies = {"module": net.module(other).body, "module made before": before.body}
        target = bodies[way](x).detach() if way in bodies else net.features(other, x)
        return F.cross_entropy(logits, y) + F.mse_loss(z, target)

    student, teacher = (reference(common.cnn, shape, net, vector) for vector in (w, other))
    z = student.body(x.double())
    expected = F.cross_entropy(student.head(z), y) + F.mse_loss(z, teacher.body(x.double()).detach())
    assert_close(net.grad(w, x, y, loss=loss), net.module, torch.autograd.grad(expected, student.parameters()))
