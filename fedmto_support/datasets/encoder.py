"""--pretrained: a network from timm, run once for its features, or trained as the body."""

import os
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..console import Progress
from ..errors import blame, fail
from ..machine import CORES
from ..records import fingerprint
from .base import Data, to_input
from .cache import cached
from .pictures import contents, decode, ranges_for, resized


class Encoder(nn.Module):
    """From our pixels in [-1, 1], grey or in colour, to the network's features."""

    def __init__(self, network: Any, side: int) -> None:
        super().__init__()
        self.network, self.side = network, side
        self.mean = nn.Buffer(torch.tensor(network.pretrained_cfg["mean"]).view(-1, 1, 1))
        self.std = nn.Buffer(torch.tensor(network.pretrained_cfg["std"]).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.network(((x + 1) / 2 - self.mean) / self.std)


def is_frozen(args: Namespace) -> bool:
    return bool(args.pretrained) and not args.finetune


def identity(name: str) -> str:
    """A hub's model is known by its name, and a folder's by its files."""
    if not (folder := Path(name).expanduser()).is_dir():
        return name
    kinds = ".json", ".safetensors", ".bin", ".pth"
    return fingerprint(contents(sorted(path for path in folder.iterdir() if path.suffix in kinds)))


def load(name: str, side: int | None) -> Encoder:
    """In evaluation mode, so that BatchNorm's statistics are fixed and dropout is off."""
    try:
        import timm
    except ImportError:
        fail("--pretrained needs timm: pip install timm")
    folder = os.path.expanduser(name)
    source = f"local-dir:{folder}" if os.path.isdir(folder) else name
    with blame(f"--pretrained {name} cannot be loaded", "It takes a name from timm, or a folder"):
        network: Any = timm.create_model(source, pretrained=True, num_classes=0)
        own = network.pretrained_cfg["input_size"][-1]
        if side and side != own and network.pretrained_cfg.get("fixed_input_size"):
            network = timm.create_model(source, pretrained=True, num_classes=0, img_size=side)
    return Encoder(network, side or own).eval()


def backbone(name: str) -> Callable[[Sequence[int], int], nn.Module]:
    """For --finetune: the network under a new head."""

    def build(shape: Sequence[int], classes: int) -> nn.Module:
        body = load(name, shape[-1])
        with blame(f"--pretrained {name} does not take --image-size {shape[-1]}"):
            width = body(torch.zeros(1, *shape)).shape[1]
        return nn.Sequential(OrderedDict(body=body, head=nn.Linear(width, classes)))

    return build


def features_of(data: Data, args: Namespace) -> Data:
    """Picture files are read again, a few at a time, so that their size takes no memory."""
    files, ranges = data.files, ranges_for(args.pixel_range)

    def compute() -> dict[str, np.ndarray]:
        encoder = load(args.pretrained, args.image_size).to(args.device)
        side = encoder.side
        size = max(1, 2**19 // side**2)  # pictures in a piece

        @torch.no_grad()
        def encode(start: int) -> np.ndarray:
            images = data.x[start : start + size]
            if files:
                pictures = (decode(path, ranges)[0] for path in files[start : start + size])
                images = np.stack([resized(picture, side, side) for picture in pictures])
            with blame(f"--pretrained {args.pretrained} does not take --image-size {side}"):
                return encoder(to_input(images, side).to(args.device)).cpu().numpy()

        threads = args.workers if args.device.startswith("cpu") else 1 + (CORES - 1) * bool(files)
        progress, pieces = Progress("encoding pictures", len(data.x)), []
        with ThreadPoolExecutor(min(threads, 8), "", torch.set_num_threads, (1,)) as pool:
            for piece in pool.map(encode, range(0, len(data.x), size)):
                pieces.append(piece)
                progress.show(min(len(pieces) * size, len(data.x)))
        return {"x": np.concatenate(pieces)}

    pixels = contents(files) if files else (fingerprint(data.x), data.x.shape)
    key = pixels, ranges, identity(args.pretrained), args.image_size
    return data._replace(x=cached(args.data_dir, key, compute)["x"])
