"""One client's saved model as a module that goes from pixels to answers."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from fedmto_support import storage
from fedmto_support.datasets import encoder
from fedmto_support.datasets.decoding import BYTES, Range
from fedmto_support.folder import upgrade
from fedmto_support.folder.records import last_round, read_metrics
from fedmto_support.folder.upgrade import Config
from fedmto_support.messages import blame, fail, few

Size = tuple[int, int]
GREY = [19595, 38470, 7471]  # Pillow's weights of red, green and blue, in 2^16


class Scales(NamedTuple):
    """Black and white, where they are known."""

    of_pictures: list[Range] | None  # of 8 bits, and of more
    of_arrays: Range | None


class Predictor(nn.Module):
    """From pictures [N, H, W, 3], or from features [N, D], to classes and probabilities.

    `stored` is the size that pictures are first stretched to, and `side` the network's, if other.
    `nearest` holds the prototypes and which of them compete, for a run that was scored by them.
    """

    def __init__(
        self, module: Any, frozen: Any, config: Config, scales: Scales, nearest: list[Tensor]
    ) -> None:
        super().__init__()
        self.module = module
        self.frozen = frozen
        self.nearest = nn.ParameterList(nn.Parameter(tensor, False) for tensor in nearest)

        data = config["data"]
        stored = data["stored_shape"]
        self.takes_features = bool(stored) and len(stored) == 1
        self.grey = (stored[-1] if stored else data["shape"][0]) == 1
        self.from_files = bool(data.get("from_files"))
        self.side: int | None = frozen.side if frozen else config["settings"]["image_size"]
        self.stored: Size | None = None if self.takes_features or not stored else tuple(stored[:2])
        if frozen and self.from_files:  # which the run read at the network's size
            self.stored = frozen.side, frozen.side
        self.pixels = frozen.side**2 if frozen else math.prod(data["shape"][1:])  # of an input

        of_bytes, of_others = scales.of_pictures or [BYTES, scales.of_arrays or BYTES]
        self.of_bytes = nn.Buffer(torch.tensor(of_bytes, dtype=torch.float32))
        self.of_others = nn.Buffer(torch.tensor(of_others, dtype=torch.float32))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.takes_features:
            return self.answer(x.type_as(self.of_bytes)[:, :, None, None])
        is_bytes = x.new_full((), -1).type_as(self.of_bytes) == 255  # a test that an export keeps
        black, white = torch.where(is_bytes, self.of_bytes, self.of_others)
        x = (255 * (x.type_as(self.of_bytes) - black) / (white - black)).clamp(0, 255)

        stays_whole = self.from_files | (is_bytes & (white - black == 255))

        def rounded(x: Tensor) -> Tensor:  # Pillow keeps bytes after each step
            return torch.where(stays_whole, (x + 0.5).floor(), x)

        x = rounded(x)
        if self.grey:
            x = rounded((x * x.new_tensor(GREY)).sum(3, keepdim=True) / 2**16)
        x = x.permute(0, 3, 1, 2)
        if self.stored:
            for size in (x.shape[2], self.stored[1]), self.stored:
                x = rounded(F.interpolate(x, size, mode="bilinear", antialias=True))
        x = x / 127.5 - 1
        if self.side:
            x = F.interpolate(x, self.side, mode="bilinear", antialias=True)
        return self.answer(x)

    def answer(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """From inputs as a run has them."""
        z = self.module.body(self.frozen(x)[:, :, None, None] if self.frozen else x)
        logits = self.module.head(z)
        if not self.nearest:
            return logits.argmax(1), logits.softmax(1)
        prototypes, candidates = self.nearest
        distances = (z[:, None] - prototypes).norm(dim=2).masked_fill(~candidates, torch.inf)
        return distances.argmin(1), logits.softmax(1)


def read_models(run: Path, config: Config) -> dict[str, Any]:
    path = run / "models.pt"
    with blame(f"{path} is damaged"):
        saved = torch.load(path, weights_only=True)
        rounds = saved["rounds"]
        is_current = saved["classes"] == config["data"]["classes"]
    reached = last_round(read_metrics(run)) or rounds
    if rounds != reached or not is_current:
        advice = f"continue it with --rounds {max(reached + 1, config['settings']['rounds'])}"
        fail(f"{path} is from round {rounds}, and the run has gone on since: {advice}")
    return saved


def pretrained_network(name: str, config: Config) -> encoder.Encoder:
    network = encoder.load(name, config["settings"]["image_size"])
    is_same = network.fingerprint == config["data"]["pretrained_fingerprint"]
    if not is_same and not upgrade.has_weights(config, name):
        fail(f"{name} does not hold the run's weights: pass their folder as --pretrained")
    return network


def load(
    run: Path, config: Config, client: str, pretrained: str | None, scales: Scales
) -> tuple[Predictor, list[str]]:
    """The client's predictor, and the names of its classes."""
    saved = read_models(run, config)
    clients = list(saved["clients"])
    if client not in clients:
        fail(f"--client {client} is not one of {few(clients, 20)}")
    if pretrained and not saved.get("pretrained"):
        fail(f"--pretrained does not apply to {run}, which had no such network")

    name = pretrained or saved.get("pretrained")
    frozen = pretrained_network(name, config) if name else None
    if frozen and config["settings"]["finetune"]:
        module = encoder.under_a_head(frozen, saved["shape"], len(saved["classes"]))
        frozen = None
    elif saved["model"] in common.MODELS:
        module = common.MODELS[saved["model"]](saved["shape"], len(saved["classes"]))
    else:
        fail(f"--model {saved['model']} is not one of ours: pass the --script that adds it")
    with blame(f"{run / 'models.pt'} does not fit --model {saved['model']}"):
        module.load_state_dict(saved["clients"][client])

    nearest = []
    if "prototypes" in saved and config["settings"].get("predict") != "head":
        candidates = saved["candidates"][clients.index(client)]
        if candidates.any():
            nearest = [saved["prototypes"], candidates.clone()]
    predictor = Predictor(module, frozen, config, scales, nearest)
    return predictor.eval().requires_grad_(False), saved["classes"]


def export(predictor: Predictor, config: Config, classes: list[str], path: Path) -> None:
    """A program that needs only torch, for any number of pictures of any one size."""
    free = torch.export.Dim.AUTO
    if predictor.takes_features:
        example = torch.zeros(2, config["data"]["shape"][0])
        sizes = {0: free}
    else:
        example = torch.zeros(2, 301, 307, 3, dtype=torch.uint8)
        sizes = {0: free, 1: free, 2: free}
    with blame(f"--model {config['settings']['model']} cannot be exported"):
        program = torch.export.export(predictor, (example,), dynamic_shapes=(sizes,))
    program.example_inputs = None
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # it names this machine's files
    beside = {"classes.json": json.dumps(classes)}
    storage.write({path: lambda file: torch.export.save(program, file, extra_files=beside)})
