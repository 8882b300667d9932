"""The optional layer: your own data, pretrained networks, the embedded sample and run folders.

This is its door, and all that common.py uses of it: flags, loading a data set, and a folder to
write to. It takes and gives plain values, and imports neither common.py nor a script. Its parts
are imported when they are needed, so that a run reads only those.
"""

from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .folder.records import read_metrics, stored_settings
from .machine import CORES
lazy from .datasets import arrays, encoder, folders, kinds, pictures, table
lazy from .folder import config, source
lazy from .folder.run_folder import RunFolder

__all__ = ["CORES", "LOADING", "add_flags", "folder_for", "load_data"]
__all__ += ["read_metrics", "stored_settings"]

# The settings that load_data takes.
LOADING = ["data_dir", "image_size", "layout", "columns", "labels", "pixel_range", "fold", "pool"]
LOADING += ["pretrained", "finetune", "finetune_clip", "device", "workers"]


def add_data_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("your own data").add_argument
    add("--layout", help="a folder's levels, as in client/group/class (default: class)")
    add("--columns", help="a table's headers, as in image=file,label=dx (default: image, label...)")
    add("--labels", help="rename or drop labels, as in 0=healthy,1=ill,2=ill,-1= (default: none)")
    add(
        "--pixel-range",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="the values of black and white (default: 0 1, -1 1 or 0 255, the first that fits)",
    )
    add("--pretrained", help="a timm model's name or folder: train on its features (default: none)")


def add_flags(parser: ArgumentParser) -> None:
    add_data_flags(parser)
    add = parser.add_argument_group("fine-tuning").add_argument
    add("--finetune", action="store_true", help="train the --pretrained network itself")
    add(
        "--finetune-clip",
        type=float,
        default=0.02,
        help="a gradient's limit, in its weight's norm; 0 is none",
    )

    add = parser.add_argument_group("the run folder").add_argument
    add("--out", help="continued if it holds a run (default: a new one under runs/)")
    add("--name", help="the row that this run fills in a report (default: the script's name)")
    add("--save-models", action="store_true", help="write each client's model to models.pt")
    add("--mix-code", action="store_true", help="continue a run that other code began")


def load_data(
    dataset: str,
    download: Callable[[], dict[str, Any]] | None,
    *,
    data_dir: str,
    image_size: int | None,
    layout: str | None,
    columns: str | None,
    labels: str | None,
    pixel_range: list[float] | None,
    fold: int | str | None,
    pool: bool,
    pretrained: str | None,
    finetune: bool,
    finetune_clip: float,
    device: str,
    workers: int | None,
) -> dict[str, Any]:
    """The fields of common.Data, from a user's files or from those of a download."""
    kind, path = (kinds.DOWNLOAD, Path()) if download else kinds.kind_of(dataset)
    flags = dict(layout=layout, columns=columns, labels=labels, pixel_range=pixel_range)
    kinds.check_flags(dataset, kind, flags)
    network = None
    if pretrained:
        network = encoder.load(pretrained, image_size)
        image_size = network.side if finetune else None  # a frozen one reads pictures by itself

    if download:
        data = download()
    elif kind == kinds.ARRAYS:
        resized = bool(image_size or pretrained)
        data = arrays.load(path, labels, pixel_range, resized, ids_as_written=fold == "random")
    else:
        if kind == kinds.FOLDER:
            found = folders.find_pictures(path, layout, labels)
        else:
            found = table.find_pictures(path, columns, labels)
        cache = data_dir if network and not finetune else None
        data = pictures.load(path, found, image_size, pixel_range, cache, fold, pool)
    kinds.check_data(dataset, data, dict(image_size=image_size, pretrained=pretrained))

    if network and finetune:
        return encoder.with_backbone(data, network, finetune_clip)
    if network:
        return encoder.with_features(data, network, pixel_range, data_dir, device, workers)
    return data


def folder_for(
    script: str,
    common: str,
    settings: dict[str, Any],
    command_line: list[str],
    facts: dict[str, Any],
    arrays: dict[str, Any],
    parts: dict[str, Any],
) -> RunFolder:
    """From the files of a run's code, its settings, its data and its partition."""
    algorithm = Path(script).stem
    path = config.path_of(algorithm, settings["out"])
    described = config.build(algorithm, path, settings, facts, arrays, parts)
    described["code"] = source.describe(Path(script), Path(common))
    images = [[str(name) for name in arrays["origin"][test]] for _, test, _ in parts.values()]
    return RunFolder(path, described, Path(script), images, settings["pretrained"], command_line)
