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

from .errors import fail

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
    if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in module.modules()):
        fail("--model has BatchNorm, which makes a score depend on the batch: use GroupNorm")
    if list(module.buffers()):
        fail("--model has buffers, which no average would include: use layers such as GroupNorm")
    before = torch.get_rng_state()
    module.body(torch.zeros(2, *shape))
    if not torch.equal(before, torch.get_rng_state()):
        fail("--model has dropout or another random layer, whose generator threads would share")


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Convolutions are fastest channels-last, so that is how their weights lie in the vector."""
    return torch.cat([(t.movedim(1, -1) if t.ndim == 4 else t).flatten() for t in tensors])


class Views:
    """A copy of the module for each thread, pointed at whichever vector the thread works on."""

    def __init__(self, module: Any, device: str, onednn: bool) -> None:
        self._template = module.to(device, memory_format=torch.channels_last)
        self.parameters = [*module.body.parameters(), module.head.weight, module.head.bias]
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self._onednn, self._thread = onednn, threading.local()

    def of(self, w: Tensor) -> tuple[Any, list[Tensor]]:
        """This thread's module and its parameters, as views of w until the thread's next call."""
        mine = self._thread
        if not hasattr(mine, "module"):
            mine.module, mine.parameters = copy.deepcopy((self._template, self.parameters))
            if self._onednn and w.is_cpu:
                mine.module.apply(widen)
        if mine.parameters[0].data_ptr() != w.data_ptr():  # after a step in place, the views hold
            for parameter, piece in zip(mine.parameters, w.split(self.sizes), strict=True):
                parameter.data = piece.as_strided(parameter.shape, parameter.stride())
        return mine.module, mine.parameters
