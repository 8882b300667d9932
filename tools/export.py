"""Write a data set and its split as one .npz file, which runs to the same scores.

It holds x, y, classes, client and test, so other libraries can use the split too. With
--pretrained, x is that network's features.
"""

import os
import sys
from importlib import import_module
from pathlib import Path

if not __package__:  # run as a file, which starts again as a module of its checkout
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(import_module("tools.export").main())

import numpy as np

import common
import fedmto_support
from fedmto_support import storage
from fedmto_support.datasets.arrays import to_arrays
from fedmto_support.messages import command, fail, say


def with_split(data: common.Data, args: common.Settings, validate: bool) -> common.Data:
    client = np.zeros(len(data.y), int)
    test = np.zeros(len(data.y), bool)
    validation = np.zeros(len(data.y), bool)
    for i, part in enumerate(common.partition(data, args).values()):
        client[np.concatenate(part)] = i
        test[part.test] = True
        validation[part.validation] = True
    if args.split != "given":
        data = data._replace(client=client)
    if args.fold == "none":
        return data._replace(test=None, validation=None)
    if validate or args.pool:
        data = data._replace(validation=validation if validate else None)
    return data._replace(test=test)


def flags_to_run(path: Path, data: common.Data, args: common.Settings, validate: bool) -> list[str]:
    """Noise, validation and the resizing of arrays happen in a run, so it needs their flags."""
    flags = ["--dataset", str(path), "--seed", str(args.seed)]
    if args.noise:
        flags += ["--noise", str(args.noise)]
    if validate:
        flags += ["--validate"]
    if common.inputs_of(data).ndim == 2:
        return flags
    if args.image_size and data.x.shape[1:3] != (args.image_size, args.image_size):
        flags += ["--image-size", str(args.image_size)]
    if data.x.dtype == np.uint8 and data.x.max() <= 1:
        flags += ["--pixel-range", "0", "255"]
    return flags


@common.one_line_errors()
def main(argv: list[str] | None = None) -> None:
    parser = common.Parser(__doc__)
    parser.add_argument("--out", required=True, help="the .npz file to write")
    parser.add_argument("--device", help="for --pretrained (default: cuda if there is one)")
    common.add_data_flags(parser)
    fedmto_support.add_data_flags(parser)
    given = parser.parse_args(argv)
    path = Path(given.out)
    if path.suffix != ".npz" or os.path.lexists(path):
        fail(f"--out {path} must end in .npz and not exist yet")

    args = common.checked(common.make_parser("").parse_args(given.command_line))
    # With --keep-best a partition has all three sets, of which a run with --validate uses two.
    args = common.updated(args, validate=False, keep_best=given.validate)
    data = common.load_data(args)
    args = common.settled(args, data)
    arrays = to_arrays(with_split(data, args, given.validate)._asdict())
    storage.write({path: lambda file: np.savez(file, **arrays)})
    say(f"wrote {len(data.y):,} images, {len(data.classes)} classes, {args.clients} clients")
    say(f"run it with: {command(flags_to_run(path, data, args, given.validate))}")


if __name__ == "__main__":
    main()
