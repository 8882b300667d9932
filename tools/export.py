"""Write a data set and its split as one .npz file, which runs to the same scores.

It holds x, y, classes, client and test, so other libraries can use the split too.
"""

import shlex
from pathlib import Path

import numpy as np

import checkout  # noqa: F401
import common
from fedmto_support import console, flags


def main(argv: list[str] | None = None) -> None:
    parser = common.Parser(description=__doc__, formatter_class=common.Help, allow_abbrev=False)
    parser.add_argument("--out", type=Path, required=True, help="the .npz file to write")
    flags.add_data_flags(parser)
    args = parser.parse_args(argv)
    if args.out.suffix != ".npz" or args.out.exists():
        common.fail(f"--out {args.out} must end in .npz and not exist yet")
    # Noise, validation and the resizing of arrays happen in a run, so the run needs their flags.
    again = ["--dataset", str(args.out), "--seed", str(args.seed)]
    if args.noise:
        again += ["--noise", str(args.noise)]
    if args.validate:
        again += ["--validate"]
        args.validate = False
    data = common.load_data(args)
    if args.image_size and data.x.shape[1:3] != (args.image_size, args.image_size):
        again += ["--image-size", str(args.image_size)]

    client, test = np.zeros(len(data.y), int), np.zeros(len(data.y), bool)
    for i, (train_rows, test_rows) in enumerate(common.partition(data, args).values()):
        client[train_rows] = client[test_rows] = i
        test[test_rows] = True
    if args.split == "given" and data.client is not None:
        client = data.client
    x = data.x if data.x.dtype == np.uint8 else data.x / 255
    if data.x.dtype == np.uint8 and x.max() <= 1:
        again += ["--pixel-range", "0", "255"]
    draft = args.out.with_name(f".{args.out.name}")
    with common.blame(f"cannot write {args.out}"):
        args.out.parent.mkdir(parents=True, exist_ok=True)
        np.savez(draft, x=x, y=data.y, classes=data.classes, client=client, test=test)
        draft.replace(args.out)
    console.say(f"wrote {len(x):,} images, {len(data.classes)} classes, {args.clients} clients")
    console.say(f"run it with: {shlex.join(again)}")


if __name__ == "__main__":
    main()
