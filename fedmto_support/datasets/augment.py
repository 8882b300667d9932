"""--augment: a random crop from a black border, and a flip from left to right."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

PADDING = 4


def draw_crops(x: Tensor, rng: np.random.Generator) -> Tensor:
    """[N, H + W]: the rows and then the columns to take from each padded image.

    They are drawn for a whole epoch, so that no step waits for a copy to the device.
    """
    n, _, height, width = x.shape
    top, left = rng.integers(2 * PADDING + 1, size=(2, n, 1))
    flip = rng.random((n, 1)) < 0.5
    columns = np.where(flip, np.arange(width)[::-1], np.arange(width))
    return torch.from_numpy(np.hstack([top + np.arange(height), left + columns])).to(x.device)


def crop(x: Tensor, crops: Tensor) -> Tensor:
    rows, columns = crops.split(x.shape[2:], dim=1)
    padded = F.pad(x, [PADDING] * 4, value=-1).permute(0, 2, 3, 1)  # [N, H + 8, W + 8, C]
    images = torch.arange(len(x), device=x.device)
    return padded[images[:, None, None], rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
