"""Run an experiment: search on validation data, run the winners, and write the report.

Run it again to continue. Flags that are not listed here, such as --dataset or --device, go to
every run. The variables OUT, DATA, CIFAR, SEEDS and JOBS give the defaults of their flags.
"""

import json
import os
import sys
from argparse import Namespace
from importlib import import_module
from pathlib import Path

if not __package__:  # run as a file, which starts again as a module of its checkout
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(import_module("tools.experiment").main())

from fedmto_support import writing
from fedmto_support.console import few, note
from fedmto_support.errors import fail
from fedmto_support.flags import Parser, whole

from . import report
from .experiments import spec
from .experiments.checks import Checker
from .experiments.jobs import Job, Maker
from .experiments.running import Runner
from .experiments.searching import Search, Winners
from .reporting.runs import PLAN, run_folders


def parse(argv: list[str] | None) -> tuple[Namespace, list[str]]:
    def variable(name: str, default: str | None = None) -> str | None:
        return os.environ.get(name) or default

    def seeds(text: str) -> list[int]:
        return [whole(word) for word in text.replace(",", " ").split()]

    parser = Parser(__doc__)
    add = parser.add_argument
    add("experiment", nargs="?", default="readme", help=f"a file, or {', '.join(spec.profiles())}")
    add("--list", action="store_true", help="print one independent command a line, and run none")
    add("--search", action="store_true", help="search again, and leave the file's WINNERS aside")
    add("--keep-finished", action="store_true", help="keep finished runs whose code has changed")
    add("--out", default=variable("OUT"), help="the folder of results (default: runs/NAME)")
    add("--data", default=variable("DATA", "data"), help="where downloads and features are kept")
    add("--cifar", default=variable("CIFAR", "cifar10"), help="data that stands in for cifar10")
    add("--seeds", type=seeds, default=variable("SEEDS"), help='such as "0 1 2", for every setting')
    add("--jobs", type=whole, default=variable("JOBS", "0"), help="0 fills the cores or the GPUs")
    report.add_flags(parser)
    words = sys.argv[1:] if argv is None else list(argv)
    if not words or words[0].startswith("-"):  # or the value of a run's flag could be its name
        named = [word for word in words if word in spec.profiles() or word.endswith(".py")][:1]
        words = [*(named or ["readme"]), *(word for word in words if word not in named)]
    return parser.parse_known_args(words)


def grid(maker: Maker, winners: Winners, out: Path, seeds: list[int] | None) -> list[Job]:
    experiment, jobs = maker.experiment, []
    for setting in experiment.settings:
        for seed in dict.fromkeys(seeds or setting.seeds or experiment.seeds):
            for row in (row for row in experiment.rows if row.name not in setting.without):
                folder = out / setting.name / f"{row.slug}-seed{seed}"
                jobs.append(maker.job(row, setting, seed, folder, winners.of(row), []))
                winners.check(row, jobs[-1])
    return jobs


def write_plans(experiment: spec.Experiment, jobs: list[Job], out: Path) -> None:
    """So that a report can tell a run that is lacking from one that was never meant."""
    for setting in experiment.settings:
        own = [job.args for job in jobs if job.folder.parent == out / setting.name]
        plan = {"rows": sorted({a.name for a in own}), "seeds": sorted({a.seed for a in own})}
        text = json.dumps(plan | ({"paper": setting.paper} if setting.paper else {})) + "\n"
        writing.write({out / setting.name / PLAN: text.encode()})


def search_all(maker: Maker, known: Winners, runner: Runner, out: Path, listing: bool) -> Search:
    """When listing it runs nothing, and so may come back still waiting."""
    search, tried = Search(maker, known, runner.checker, out / "search"), set[Path]()
    while search.waiting and not listing:
        if again := tried & search.waiting.keys():
            fail(f"the search cannot go on without {min(again)}: see the .log beside it")
        tried |= search.waiting.keys()
        runner.run(f"search, into {search.folder}", [*search.waiting.values()], len(search.jobs))
        search = Search(maker, known, runner.checker, search.folder)
    if search.jobs and not listing:
        search.write()
    return search


def conduct(args: Namespace, flags: list[str]) -> None:
    experiment = spec.load(args.experiment)
    out = Path(args.out or f"runs/{experiment.name}").expanduser()
    maker = Maker(experiment, args.data, args.cifar, spec.passed_on(flags))
    checker = Checker(out, args.keep_finished, look_only=args.list)
    runner = Runner(checker, args.jobs)
    known = Winners() if args.search else Winners.read(experiment.winners, experiment.rows)
    grid(maker, known, out, args.seeds)  # a bad flag of the later runs is refused before a search
    search = search_all(maker, known, runner, out, args.list)
    if search.waiting:
        runner.list([*search.jobs.values()])
        print("note: this is the search so far; list again when it has run", file=sys.stderr)
        return
    jobs = grid(maker, search.winners, out, args.seeds)
    if args.list:
        runner.list(jobs)
        return

    todo = checker.todo(jobs)
    write_plans(experiment, jobs, out)
    runner.run(f"{experiment.name}, into {out}", todo, len(jobs))
    runner.show_notes(jobs)
    if others := sorted(map(str, set(run_folders(out)) - {job.folder for job in jobs})):
        note(f"the report also covers runs that are not in this experiment: {few(others, 3)}")
    if run_folders(out):
        report.write(out, out, args.target)
    if failed := [str(job.folder) for job in jobs if not checker.succeeded(job)]:
        fail(f"{len(failed)} of {len(jobs)} runs failed, each with a .log: {few(failed, 3)}")


def main(argv: list[str] | None = None) -> None:
    try:
        conduct(*parse(argv))
    except KeyboardInterrupt:
        print("interrupted; the same command continues", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
