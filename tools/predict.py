"""Print the class of each picture, by one client's model from a run with --save-models."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import checkout  # noqa: F401
import common
from fedmto_support import console
from fedmto_support.datasets import pictures
from fedmto_support.folder import Folder


def prepared(path: Path, config: dict[str, Any]) -> Tensor:
    """[1, C, H, W]: stretched to the size at which the data was stored, and then as in training."""
    with common.blame(f"cannot read the image {path}"):
        image, _ = pictures.decode(path, config.get("pixel_range"))
    channels, *size = config["shape"]
    if "stored_shape" in config:
        size = config["stored_shape"][:2]
    elif config["image_size"] and (channels == 1 or config["dataset"].endswith(".npz")):
        size = [image.height, image.width]  # the run resized arrays whose size it did not record
    pixels = pictures.resized(image.convert("L") if channels == 1 else image, *size)
    return common.to_input(pixels.reshape(1, *size, channels), config["image_size"])


def main(argv: list[str] | None = None) -> None:
    parser = common.Parser(description=__doc__, allow_abbrev=False)
    parser.add_argument("run", type=Path, help="a run folder")
    parser.add_argument("--client", required=True, help="its name, as the run's header shows it")
    parser.add_argument("pictures", type=Path, nargs="+", metavar="picture")
    args = parser.parse_args(argv)
    path = args.run / "models.pt"
    if not path.is_file():
        common.fail(f"there is no {path}: a run writes it at its end, with --save-models")
    config = Folder(args.run).read_config()
    with common.blame(f"{path} is damaged"):
        saved = torch.load(path, weights_only=True)
        clients = list(saved["clients"])
    if args.client not in clients:
        common.fail(f"--client {args.client} is not one of {console.few(clients, 20)}")
    if saved["model"] not in common.MODELS:
        common.fail(f"the run's --model {saved['model']} is not in common.MODELS")
    if saved["rounds"] != config["rounds"]:
        console.warn(f"{path} is from round {saved['rounds']}, not {config['rounds']}")
    module: Any = common.MODELS[saved["model"]](saved["shape"], len(saved["classes"]))
    with common.blame(f"{path} does not fit --model {saved['model']}"):
        module.load_state_dict(saved["clients"][args.client])

    candidates = None  # the classes whose prototypes compete, where the run was scored by them
    if "prototypes" in saved and config.get("predict") != "head":
        candidates = saved["candidates"][clients.index(args.client)]
    inputs = [prepared(picture, config) for picture in args.pictures]
    for picture, x in zip(args.pictures, inputs, strict=True):
        z = module.body(x)
        score = module.head(z)
        if candidates is not None and candidates.any():
            score = -torch.cdist(z, saved["prototypes"]).masked_fill(~candidates, torch.inf)
        console.say(f"{picture}\t{saved['classes'][int(score.argmax())]}")


if __name__ == "__main__":
    main()
