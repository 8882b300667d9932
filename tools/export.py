"""Write a data set and its split as one .npz file, which runs to the same scores.

It holds x, y, classes, client and test, so other libraries can use the split too.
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
from fedmto_support import config, console, flags, writing
from fedmto_support.errors import fail, memory_guard


@memory_guard()
def main(argv: list[str] | None = None) -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the .npz file to write")
    flags.add_data_flags(parser)
    common.add_split_flags(parser)
    given = parser.parse_args(argv)
    if given.out.suffix != ".npz" or os.path.lexists(given.out):
        fail(f"--out {given.out} must end in .npz and not exist yet")
    # With --keep-best a partition has all three sides, of which a run with --validate uses two.
    as_run = common.make_parser("").parse_args(given._words)
    args, data = config.with_data(flags.updated(as_run, validate=False, keep_best=given.validate))
    client, test, held = (np.zeros(len(data.y), kind) for kind in (int, bool, bool))
    for i, part in enumerate(common.partition(data, args).values()):
        client[np.concatenate(part)], test[part.test], held[part.validation] = i, True, True
    validation = held if given.validate else None if args.pool else data.validation
    owners = data.client if args.split == "given" else client
    arrays = data._replace(client=owners, test=test, validation=validation).as_arrays()
    writing.write({given.out: lambda file: np.savez(file, **arrays)})

    # Noise, validation and the resizing of arrays happen in a run, so the run needs their flags.
    again = ["--dataset", str(given.out), "--seed", str(args.seed)]
    again += ["--noise", str(args.noise)] * bool(args.noise) + ["--validate"] * given.validate
    if args.image_size and data.x.shape[1:3] != (args.image_size, args.image_size):
        again += ["--image-size", str(args.image_size)]
    if data.x.dtype == np.uint8 and data.x.max() <= 1:
        again += ["--pixel-range", "0", "255"]
    console.say(
        f"wrote {len(data.y):,} images, {len(data.classes)} classes, {args.clients} clients"
    )
    console.say(f"run it with: {console.command(again)}")


if __name__ == "__main__":
    main()
