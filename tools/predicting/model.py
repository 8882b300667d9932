"""One client's saved model as a module that goes from pixels to answers."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from fedmto_support import writing
from fedmto_support.console import few
from fedmto_support.datasets import encoder
from fedmto_support.errors import blame, fail
from fedmto_support.records import Config, read_metrics

Size = tuple[int, int]
GREY = [19595, 38470, 7471]  # Pillow's weights of red, green and blue, in 2^16


class Predictor(nn.Module):
    """From [N, H, W, 3] on a 0-255 scale, or from features [N, D], to classes and probabilities.

    `stored` is the size that pictures are first stretched to, and `side` the network's, if other.
    `nearest` holds the prototypes and which of them compete, for a run that was scored by them.
    """

    def __init__(self, module: Any, frozen: Any, config: Config, nearest: list[Tensor]) -> None:
        super().__init__()
        self.module, self.frozen = module, frozen
        stored = config["stored_shape"]
        self.takes_features = bool(stored) and len(stored) == 1
        self.grey = (stored[-1] if stored else config["shape"][0]) == 1
        self.side: int | None = frozen.side if frozen else config["image_size"]
        self.stored: Size | None = None if self.takes_features or not stored else tuple(stored[:2])
        if frozen and config["from_files"]:  # which the run read at the network's size
            self.stored = frozen.side, frozen.side
        self.nearest = nn.ParameterList(nn.Parameter(own, False) for own in nearest)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.float()
        if self.takes_features:
            return self.answer(x[:, :, None, None])
        if self.grey:  # each step rounds to bytes, as Pillow does
            x = ((x * x.new_tensor(GREY)).sum(3, keepdim=True) / 2**16 + 0.5).floor()
        x = x.permute(0, 3, 1, 2)
        if self.stored:
            for size in (x.shape[2], self.stored[1]), self.stored:
                x = (F.interpolate(x, size, mode="bilinear", antialias=True) + 0.5).floor()
        x = x / 127.5 - 1
        if self.side:
            x = F.interpolate(x, self.side, mode="bilinear", antialias=True)
        return self.answer(x)

    def answer(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """From inputs as a run has them."""
        z = self.module.body(self.frozen(x)[:, :, None, None] if self.frozen else x)
        score = logits = self.module.head(z)
        if self.nearest:
            prototypes, candidates = self.nearest
            score = -(z[:, None] - prototypes).norm(dim=2).masked_fill(~candidates, torch.inf)
        return score.argmax(1), logits.softmax(1)


def load(
    run: Path, config: Config, client: str, pretrained: str | None
) -> tuple[Predictor, list[str]]:
    """The client's predictor, and the names of its classes."""
    path = run / "models.pt"
    with blame(f"{path} is damaged"):
        saved = torch.load(path, weights_only=True)
        clients, shape, classes = list(saved["clients"]), saved["shape"], saved["classes"]
    reached = max((row["round"] for row in read_metrics(run)), default=saved["rounds"])
    if saved["rounds"] != reached or classes != config["classes"]:
        advice = (
            f"continue the run with --save-models --rounds {max(reached + 1, config['rounds'])}"
        )
        fail(f"{path} is from round {saved['rounds']}, and the run has gone on since: {advice}")
    if client not in clients:
        fail(f"--client {client} is not one of {few(clients, 20)}")

    name, frozen = pretrained or saved.get("pretrained"), None
    if name and encoder.identity(name) != config.get("pretrained_fingerprint"):
        fail(
            f"{name} does not hold the run's pretrained weights: pass their folder as --pretrained"
        )
    if config["finetune"]:
        module = encoder.backbone(name)(shape, len(classes))
    elif saved["model"] in common.MODELS:
        module = common.MODELS[saved["model"]](shape, len(classes))
        frozen = encoder.load(name, config["image_size"]) if name else None
    else:
        fail(f"--model {saved['model']} is not one of ours: pass the --script that adds it")
    with blame(f"{path} does not fit --model {saved['model']}"):
        module.load_state_dict(saved["clients"][client])

    nearest = []
    if "prototypes" in saved and config.get("predict") != "head":
        if (candidates := saved["candidates"][clients.index(client)]).any():
            nearest = [saved["prototypes"], candidates.clone()]
    return Predictor(module, frozen, config, nearest).eval().requires_grad_(False), classes


def export(predictor: Predictor, config: Config, classes: list[str], path: Path) -> None:
    """A program that needs only torch, for any number of pictures of any one size."""
    free = torch.export.Dim.AUTO
    example, sizes = torch.zeros(2, 301, 307, 3, dtype=torch.uint8), {0: free, 1: free, 2: free}
    if predictor.takes_features:
        example, sizes = torch.zeros(2, config["shape"][0]), {0: free}
    with blame(f"--model {config['model']} cannot be exported"):
        program = torch.export.export(predictor, (example,), dynamic_shapes=(sizes,))
    beside = {"classes.json": json.dumps(classes)}
    writing.write({path: lambda file: torch.export.save(program, file, extra_files=beside)})
