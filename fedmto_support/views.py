"""A module whose parameters are views of one flat vector, and the tricks that make it fast."""

import copy
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import blame, fail

CPU = Path("/proc/cpuinfo").read_text().split() if sys.platform == "linux" else []
AMD_AVX512 = "AuthenticAMD" in CPU and "avx512f" in CPU


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The operator is private, so a release of torch may lack it or change its arguments."""
    try:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    except (AttributeError, RuntimeError):
        return F.linear(x, weight, bias)


class WideLinear(torch.autograd.Function):
    """F.linear through oneDNN, since torch's default, MKL, leaves AVX-512 unused on AMD's CPUs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        rows = g.flatten(0, -2)  # [samples, outputs]
        grad_x = WideLinear.apply(g, weight.T, None)
        grad_weight = WideLinear.apply(rows.T, x.flatten(0, -2).T, None)
        return grad_x, grad_weight, rows.sum(0) if ctx.needs_input_grad[2] else None


def widen(layer: Any) -> None:
    if type(layer) is nn.Linear and layer.weight.numel() > 2**18:  # smaller ones gain nothing
        vars(layer)["forward"] = lambda x: WideLinear.apply(x, layer.weight, layer.bias)


def check_backbone(module: Any, shape: Sequence[int]) -> None:
    """A model must be a function of its parameters and one sample, and of nothing else."""
    parts = {
        name for name, _ in [*module.named_children(), *module.named_parameters(recurse=False)]
    }
    if parts != {"body", "head"}:
        fail(f"--model has the parts {', '.join(sorted(parts))}, and needs just body and head")
    head = module.head
    if type(head) is not nn.Linear or sum(p.requires_grad for p in head.parameters()) != 2:
        fail(
            "--model needs a head that is one trained nn.Linear with a bias: move the rest to body"
        )
    for layer in module.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            if layer.training or not layer.track_running_stats:
                fail(
                    "--model has BatchNorm, which makes a score depend on the batch: use GroupNorm"
                )
    before = copy.deepcopy([torch.get_rng_state(), *module.buffers()])
    with blame(f"--model does not take samples of shape {list(shape)}"), torch.no_grad():
        head(module.body(torch.ones(2, *shape)))
    if not torch.equal(before[0], torch.get_rng_state()):
        fail("--model has dropout or another random layer, whose generator threads would share")
    if not all(map(torch.equal, before[1:], module.buffers())):
        fail("--model has buffers that change as it runs, which no average would include")


def check_gradient(net: Any, on_cpu: Any, x: Tensor, y: Tensor) -> None:
    """Some devices have had faults with weights that are strided views, as ours are."""
    ours = net.grad(net.initial(), x, y).cpu()
    expected = on_cpu.grad(on_cpu.initial(), x.cpu(), y.cpu())
    if not (ours - expected).norm() <= 0.02 * expected.norm():  # rounding can cross a kink
        fail(f"--device {x.device} computes another gradient than the CPU: pass --device cpu")


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Convolutions are fastest channels-last, so that is how their weights lie in the vector."""
    return torch.cat([(t.movedim(1, -1) if t.ndim == 4 else t).flatten() for t in tensors])


class Views:
    """A copy of the module for each thread, pointed at whichever vector the thread works on."""

    def __init__(self, module: Any, device: str) -> None:
        self._template = copy.deepcopy(module).to(device, memory_format=torch.channels_last)
        body, head = self._template.body, self._template.head
        trained = [parameter for parameter in body.parameters() if parameter.requires_grad]
        self.parameters = [*trained, head.weight, head.bias]
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self._thread, self.stop = threading.local(), threading.Event()

    def of(self, w: Tensor) -> tuple[Any, list[Tensor]]:
        """This thread's module and its parameters, as views of w until the thread's next call."""
        self.check_stop()
        mine = self._thread
        if not hasattr(mine, "module"):
            mine.module, mine.parameters = copy.deepcopy((self._template, self.parameters))
            if AMD_AVX512 and w.is_cpu:
                mine.module.apply(widen)
        if mine.parameters[0].data_ptr() != w.data_ptr():  # after a step in place, the views hold
            for parameter, piece in zip(mine.parameters, w.split(self.sizes), strict=True):
                parameter.data = piece.as_strided(parameter.shape, parameter.stride())
        return mine.module, mine.parameters

    def check_stop(self) -> None:
        if self.stop.is_set():
            raise KeyboardInterrupt  # Ctrl-C reaches only the main thread: workers end themselves
