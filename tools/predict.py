"""Print the class of each picture, by one client's model from a run with --save-models."""

import copy
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

if not __package__:  # run as a file, which starts again as a module of its checkout
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(import_module("tools.predict").main())

import torch

import common
from fedmto_support.datasets import encoder
from fedmto_support.datasets.kinds import ARRAYS, check_flags
from fedmto_support.folder.records import read_config
from fedmto_support.messages import as_text, fail

from . import Parser
from .experiments.scripts import dry_run
from .predicting import inputs, model


def answers(
    predictor: model.Predictor, samples: list[inputs.Sample]
) -> Iterator[tuple[int, list[float]]]:
    """Each one's class and probabilities. Every core reads and answers a batch at a time."""
    network: Any = copy.deepcopy(predictor)  # so that an export keeps its layout
    network.to(memory_format=torch.channels_last)

    def answer(batch: list[inputs.Sample]) -> list[tuple[int, list[float]]]:
        guesses, probabilities = network.answer(torch.cat([read() for _, read in batch]))
        return list(zip(guesses.tolist(), probabilities.tolist(), strict=True))

    size = encoder.batch_size(predictor.pixels)
    batches = [samples[start : start + size] for start in range(0, len(samples), size)]
    with ThreadPoolExecutor(min(8, common.CORES), "", torch.set_num_threads, (1,)) as pool:
        for answered in pool.map(answer, batches):
            yield from answered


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
        samples = []
        for path in args.pictures:
            samples += inputs.samples(path, predictor, config, scales)
        answered = answers(predictor, samples)
        for (name, _), (guess, probabilities) in zip(samples, answered, strict=True):
            lines.append([name, classes[guess]])
            if args.probabilities:
                lines[-1] += [f"{value:.7g}" for value in probabilities]
        if args.export:
            model.export(predictor, config, classes, args.export)
            common.say(f"wrote {args.export}")
    for line in lines:
        common.say("\t".join(as_text(cell.replace("\t", " ").replace("\n", " ")) for cell in line))


if __name__ == "__main__":
    main()
