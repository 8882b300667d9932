"""Pictures to arrays as it is usually written: ImageFolder, with a DataLoader on every core.

Its arguments are the folder, the side to resize to and, to go on to features in timm's own
inference loop, the network's name.
"""

import sys

import numpy as np
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms
lazy import timm

from fedmto_support.machine import CORES


@torch.inference_mode()
def main(folder: str, side: int, name: str | None = None) -> None:
    transform = transforms.Compose([transforms.Resize((side, side)), transforms.PILToTensor()])
    network: torch.nn.Module = torch.nn.Identity()
    if name:
        network = timm.create_model(name, pretrained=True, num_classes=0).eval()
        settings = timm.data.resolve_model_data_config(network)
        settings |= {"input_size": (3, side, side), "crop_pct": 1.0}
        transform = timm.data.create_transform(**settings)
    pictures = datasets.ImageFolder(folder, transform)
    # Python's default, a fork server, would cost this baseline a second import of torch.
    loader = DataLoader(pictures, 64, num_workers=CORES, multiprocessing_context="fork")
    np.save("baseline.npy", torch.cat([network(x) for x, _ in loader]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
