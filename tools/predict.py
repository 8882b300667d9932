"""Print the class of each picture, by one client's model from a run with --save-models."""

import os
import sys
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

if not __package__:  # run as a file, which starts again as a module of its checkout
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(import_module("tools.predict").main())

import common
from fedmto_support.datasets.kinds import ARRAYS, check_flags
from fedmto_support.folder.records import read_config
from fedmto_support.messages import as_text, fail

from . import Parser
from .experiments.scripts import dry_run
from .predicting import inputs, model


@common.one_line_errors()
def main(argv: list[str] | None = None) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("run", type=Path, help="a run folder")
    add("pictures", type=Path, nargs="*", help="picture files, folders of them, or .npz files")
    add("--client", required=True, help="its name, as the run's header shows it")
    add("--probabilities", action="store_true", help="add a header, and a column for each class")
    add("--export", type=Path, metavar="FILE.pt2", help="write the model, to run on torch alone")
    add("--script", help="your script, if it adds the run's --model to common.MODELS")
    add("--pretrained", help="the folder of the run's pretrained weights, if it has moved")
    scale = "the values of black and white, in place of the run's"
    add("--pixel-range", type=float, nargs=2, metavar=("LOW", "HIGH"), help=scale)
    args = parser.parse_intermixed_args(argv)
    check_flags("", ARRAYS, {"pixel_range": args.pixel_range})
    if not args.pictures and not args.export:
        fail("name some pictures, or pass --export FILE.pt2")
    if args.export and (args.export.suffix != ".pt2" or os.path.lexists(args.export)):
        fail(f"--export {args.export} must end in .pt2 and not exist yet")
    if not (args.run / "models.pt").is_file():
        fail(f"{args.run} has no models.pt: a run writes it at its end, with --save-models")
    if args.script:
        dry_run([args.script], f"--script {args.script}")
    config = read_config(args.run)
    scales = inputs.scales_of(config, args.pixel_range)
    predictor, classes = model.load(args.run, config, args.client, args.pretrained, scales)

    lines = []
    if args.probabilities:
        lines.append(["image", "predicted", *(f"p_{name}" for name in classes)])
    with redirect_stdout(sys.stderr):  # notes stay out of the table
        for path in args.pictures:
            for name, x in inputs.samples(path, predictor, config, scales):
                [guess], [probabilities] = predictor.answer(x)
                lines.append([name, classes[guess]])
                if args.probabilities:
                    lines[-1] += [f"{value:.7g}" for value in probabilities.tolist()]
        if args.export:
            model.export(predictor, config, classes, args.export)
            common.say(f"wrote {args.export}")
    for line in lines:
        common.say("\t".join(as_text(cell.replace("\t", " ").replace("\n", " ")) for cell in line))


if __name__ == "__main__":
    main()
