"""--pretrained: a network from timm, run once for its features, or trained as the body."""

import json
import os
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..digests import digest, fingerprint
from ..machine import CORES
from ..messages import Progress, blame, fail
from ..storage import cached, digest_of_files
from .decoding import Range, decode, ranges_for, resized


class Encoder(nn.Module):
    """From our pixels in [-1, 1], grey or in colour, to the network's features."""

    def __init__(self, name: str, network: Any, side: int) -> None:
        super().__init__()
        self.name = name
        self.network = network
        self.side = side
        self.clip = 0.0  # --finetune-clip
        self._is_clipped = False
        self.mean = nn.Buffer(torch.tensor(network.pretrained_cfg["mean"]).view(-1, 1, 1))
        self.std = nn.Buffer(torch.tensor(network.pretrained_cfg["std"]).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        if self.clip and torch.is_grad_enabled() and not self._is_clipped:
            self._is_clipped = True  # here, since each thread's copy has parameters of its own
            for weight in filter(lambda weight: weight.requires_grad, self.parameters()):
                weight.register_hook(partial(clipped, weight, self.clip))
        return self.network(((x + 1) / 2 - self.mean) / self.std)

    @cached_property
    def fingerprint(self) -> str:
        """Of the weights that were loaded, wherever they came from."""
        state = self.state_dict()
        names = json.dumps([self.network.pretrained_cfg.get("architecture"), *state]).encode()
        return fingerprint(names, *(tensor.cpu().contiguous().numpy() for tensor in state.values()))


def clipped(weight: Tensor, share: float, gradient: Tensor) -> Tensor:
    """No longer than this share of the weight's own norm.

    In one pretrained network that ratio runs from 0.001 to 100, so no step size suits them all.
    """
    limit = share * weight.detach().norm().clamp(min=1e-3)
    return gradient * (limit / gradient.norm()).clamp(max=1)


def load(name: str, side: int | None) -> Encoder:
    """In evaluation mode, so that BatchNorm's statistics are fixed and dropout is off."""
    try:
        import timm
    except ImportError:
        fail("--pretrained needs timm: pip install timm")
    folder = os.path.expanduser(name)
    source = f"local-dir:{folder}" if os.path.isdir(folder) else name
    create = partial(timm.create_model, source, pretrained=True, num_classes=0)
    advice = "It takes a name from timm, or a folder"
    with blame(f"--pretrained {name} cannot be loaded", advice), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # for any weight that the file lacks
        network: Any = create()
        usual_side = network.pretrained_cfg["input_size"][-1]
        if side and side != usual_side and network.pretrained_cfg.get("fixed_input_size"):
            network = create(img_size=side)
    network.apply(stride_by_slicing)
    return Encoder(name, network, side or usual_side).eval()


def stride_by_slicing(part: nn.Module) -> None:
    """In channels-last, oneDNN can crash the process on a strided 1x1 convolution's gradient."""
    if not isinstance(part, nn.Conv2d) or part.kernel_size != (1, 1) or part.padding != (0, 0):
        return
    down, across = part.stride
    if (down, across) != (1, 1):
        part.stride = (1, 1)
        part.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :, ::down, ::across])


def with_backbone(data: dict[str, Any], encoder: Encoder, clip: float) -> dict[str, Any]:
    """For --finetune."""
    if not clip >= 0:
        fail(f"--finetune-clip must be 0 or more, not {clip:g}")
    encoder.clip = clip
    about = {**data["about"], "pretrained_fingerprint": encoder.fingerprint}
    return data | {"backbone": partial(under_a_head, encoder), "side": encoder.side, "about": about}


@torch.no_grad()
def under_a_head(encoder: Encoder, shape: Sequence[int], classes: int) -> nn.Module:
    with blame(f"--pretrained {encoder.name} does not take --image-size {shape[-1]}"):
        width = encoder(torch.zeros(1, *shape)).shape[1]
    return nn.Sequential(OrderedDict(body=encoder, head=nn.Linear(width, classes)))


def batch_size(pixels: int) -> int:
    """How many pictures of this size to take at a time."""
    return max(1, min(32, 2**19 // pixels))


def with_features(
    data: dict[str, Any],
    encoder: Encoder,
    pixel_range: Range | None,
    data_dir: str,
    device: str,
    workers: int | None,
) -> dict[str, Any]:
    """Picture files are read again, a few at a time, so that their size takes no memory."""
    files = data["origin"] if data["about"].get("from_files") else None
    ranges = ranges_for(pixel_range)
    side = encoder.side
    piece = batch_size(side**2)

    def read(start: int) -> np.ndarray:
        if files is None:
            return data["x"][start : start + piece]
        pictures = (decode(path, ranges)[0] for path in files[start : start + piece])
        return np.stack([resized(picture, side, side) for picture in pictures])

    @torch.no_grad()
    def encode(images: np.ndarray) -> np.ndarray:
        x = torch.tensor(np.ascontiguousarray(images), dtype=torch.float32)
        x = (x / 127.5 - 1).permute(0, 3, 1, 2)
        if x.shape[2:] != (side, side):
            x = F.interpolate(x, side, mode="bilinear", antialias=True)
        with blame(f"--pretrained {encoder.name} does not take --image-size {side}"):
            return encoder(x.to(device)).cpu().numpy()

    def compute() -> dict[str, np.ndarray]:
        """On a CPU each thread reads and encodes. Another device is driven by this thread alone."""
        encoder.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        on_cpu = device.startswith("cpu")
        threads = min(8, workers if on_cpu and workers else CORES)
        starts = range(0, len(data["x"]), piece)
        progress = Progress("encoding pictures", len(data["x"]))
        features: list[np.ndarray] = []
        with ThreadPoolExecutor(threads, "", torch.set_num_threads, (1,)) as pool:
            for first in range(0, len(starts), 4 * threads):  # so that few pictures wait in memory
                some = starts[first : first + 4 * threads]
                if on_cpu:
                    pieces = pool.map(lambda start: encode(read(start)), some)
                else:
                    pieces = map(encode, pool.map(read, some))
                # A copy: each piece that is kept stops its thread from reusing the memory near it.
                features.append(np.concatenate([*pieces]))
                progress.show(min(some[-1] + piece, len(data["x"])))
        return {"x": np.concatenate(features)}

    if files is None:
        pictures = digest(np.ascontiguousarray(data["x"])) + repr(data["x"].shape).encode()
    else:
        pictures = digest_of_files(files) + repr(ranges).encode()
    about = {
        **data["about"],
        "pictures_fingerprint": fingerprint(pictures),
        "pretrained_fingerprint": encoder.fingerprint,
    }
    features = cached(data_dir, (pictures, encoder.fingerprint, side), compute)["x"]
    return data | {"features": features, "about": about}
