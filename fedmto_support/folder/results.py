"""What a run leaves at its end: predictions.csv and models.pt."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..messages import as_text
from .upgrade import Config


def predictions(config: Config, images: Sequence[Sequence[str]], answers: Sequence[Any]) -> bytes:
    """A row for each scored sample, from each client's labels, guesses and logits."""
    classes = config["data"]["classes"]
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(["client", "image", "label", "predicted", *(f"p_{name}" for name in classes)])
    clients = zip(config["data"]["client_names"], images, answers, strict=True)
    for client, names, (labels, guesses, logits) in clients:
        probabilities = logits.cpu().double().softmax(1).tolist()
        rows = zip(names, labels.tolist(), guesses.tolist(), probabilities, strict=True)
        for image, label, guess, row in rows:
            cells = map(as_text, [client, image, classes[label], classes[guess]])
            table.writerow([*cells, *(f"{value:.7g}" for value in row)])
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def models(config: Config, result: dict[str, Any], pretrained: str | None) -> dict[str, Any]:
    """A folder of pretrained weights is named in full, so that it is found from anywhere."""
    folder = Path((pretrained or "").removeprefix("local-dir:")).expanduser()
    clients = dict(zip(config["data"]["client_names"], result["models"], strict=True))
    return {
        "model": config["settings"]["model"],
        "shape": config["data"]["shape"],
        "classes": config["data"]["classes"],
        "rounds": config["settings"]["rounds"],
        "clients": on_cpu(clients),
        **on_cpu(result["save"]),
        "pretrained": str(folder.resolve()) if pretrained and folder.is_dir() else pretrained,
    }


def on_cpu(value: Any) -> Any:
    """A checkpoint brings the best round's tensors back on the run's device."""
    if isinstance(value, dict):
        return {key: on_cpu(item) for key, item in value.items()}
    return value.cpu()
