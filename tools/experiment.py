"""Run an experiment: search on validation data, run the best settings, and write the report.

Run it again to continue. Flags that are not listed here, such as --dataset or --device, go to
every run. The variables OUT, DATA, CIFAR, SEEDS and JOBS give the defaults of their flags.
"""

import json
import os
import signal
import sys
from argparse import Namespace
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

if not __package__:  # run as a file, which starts again as a module of its checkout
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(import_module("tools.experiment").main())

import common
from fedmto_support import storage
from fedmto_support.messages import InputError, command, fail, few, note, say

from . import Parser, report
from .experiments import spec
from .experiments.checks import Checker
from .experiments.jobs import Job, Maker
from .experiments.running import Runner
from .experiments.searching import BestSettings, Search
from .reporting.runs import PLAN, run_folders
from .reporting.verdicts import Answer


def parse(argv: list[str] | None) -> tuple[Namespace, list[str]]:
    def variable(name: str, default: str | None = None) -> str | None:
        return os.environ.get(name) or default

    def seeds(text: str) -> list[int]:
        return [common.whole(word) for word in text.replace(",", " ").split()]

    parser = Parser(__doc__)
    add = parser.add_argument
    add("experiment", nargs="?", default="readme", help=f"a file, or {', '.join(spec.profiles())}")
    add("--list", action="store_true", help="print one independent command a line, and run none")
    add("--search", action="store_true", help="search again, whatever the file's WINNERS")
    add("--keep-finished", action="store_true", help="keep finished runs whose code has changed")
    add("--out", default=variable("OUT"), help="the folder of results (default: runs/NAME)")
    add("--data", default=variable("DATA", "data"), help="for downloads (default: data)")
    add("--cifar", default=variable("CIFAR", "cifar10"), help="data that stands in for cifar10")
    add("--seeds", type=seeds, default=variable("SEEDS"), help='such as "0 1 2", for every setting')
    add(
        "--jobs",
        type=common.whole,
        default=variable("JOBS", "0"),
        help="at once (default: all cores)",
    )
    report.add_flags(parser)
    words = sys.argv[1:] if argv is None else list(argv)
    if not words or words[0].startswith("-"):  # or the value of a run's flag could be its name
        named = [word for word in words if word in spec.profiles() or word.endswith(".py")][:1]
        words = [*(named or ["readme"]), *(word for word in words if word not in named)]
    return parser.parse_known_args(words)


def folds_of(job: Job, checker: Checker) -> list[int]:
    """None for data that has its own test set."""
    if common.was_given(job.args, "fold") or job.args.pool:
        fail("this experiment runs every fold, so it takes neither --fold nor --pool")
    return common.FOLDS if checker.data(job).test is None else []


def grid(
    maker: Maker, best: BestSettings, checker: Checker, seeds: list[int] | None
) -> tuple[list[Job], dict[Path, bytes]]:
    """The jobs, and for each setting a plan, by which a report tells what is lacking."""
    experiment = maker.experiment
    jobs = []
    plans = {}
    for position, setting in enumerate(experiment.settings):
        place = checker.out / setting.name
        rows = [row for row in experiment.rows if row.name not in setting.without]
        its_seeds = list(dict.fromkeys(seeds or setting.seeds or experiment.seeds))
        folds: list[int] = []
        for row in rows:
            job_for = partial(maker.job, row, setting, chosen=best.of(row))
            for seed in its_seeds:
                folder = place / f"{row.slug}-seed{seed}"
                job = job_for(seed, folder, last=[])
                best.check(row, job)
                folds = folds_of(job, checker) if experiment.folds else []
                for fold in folds:
                    last = ["--fold", str(fold)]
                    jobs.append(job_for(seed, Path(f"{folder}-fold{fold}"), last=last))
                if not folds:
                    jobs.append(job)
            if experiment.folds and not job.args.validate and not job.args.keep_best:
                last = ["--fold", "none", "--save-models"]
                jobs.append(job_for(its_seeds[0], place / "models" / row.slug, last=last))
        plan = {
            "position": position,
            "title": setting.name if setting.named else "",
            "rows": [row.name for row in rows],
            "seeds": its_seeds,
            "folds": folds,
            "paper": setting.paper,
        }
        plans[place / PLAN] = f"{json.dumps(plan)}\n".encode()
    return jobs, plans


def search_all(maker: Maker, known: BestSettings, checker: Checker, runner: Runner) -> Search:
    """When only listing it runs nothing, and so may come back still waiting."""
    search = Search(maker, known, checker, checker.out / "search")
    tried: set[Path] = set()
    while search.waiting and not checker.look_only:
        if again := tried & search.waiting.keys():
            fail(f"the search cannot go on without {min(again)}: see the .log beside it")
        tried |= search.waiting.keys()
        checker.release_data()
        runner.run(f"search, into {search.folder}", [*search.waiting.values()], len(search.jobs))
        search = Search(maker, known, checker, search.folder)
    if search.jobs and not checker.look_only:
        search.write()
    return search


def show_answers(answers: list[Answer], jobs: list[Job]) -> None:
    """Each site's verdict, and the command that applies its model to new pictures."""
    final = [job for job in jobs if job.args.fold == "none"]
    models = {(job.folder.parent.parent, job.args.name): job.folder for job in final}
    predict = [sys.executable, str(Path(__file__).with_name("predict.py"))]
    for answer in answers:
        say(answer.text)
        if folder := models.get((answer.folder, answer.method)):
            say("  " + command([*predict, str(folder), f"--client={answer.site}", "NEW-PICTURES"]))


def conduct(args: Namespace, flags: list[str]) -> None:
    experiment = spec.load(args.experiment)
    out = Path(args.out or f"runs/{experiment.name}").expanduser()
    maker = Maker(experiment, args.data, args.cifar, spec.passed_on(flags))
    checker = Checker(out, args.keep_finished, look_only=args.list)
    runner = Runner(args.jobs)
    known = BestSettings.read(None if args.search else experiment.best_settings, experiment.rows)
    grid(maker, known, checker, args.seeds)  # a bad flag of the later runs stops it before a search
    search = search_all(maker, known, checker, runner)
    if search.waiting:
        runner.list([*search.jobs.values()])
        print("note: this is the search so far; list again when it has run", file=sys.stderr)
        return
    jobs, plans = grid(maker, search.best, checker, args.seeds)
    if args.list:
        runner.list(jobs)
        return

    def report_so_far(seeds_left: set[int]) -> None:
        with suppress(InputError):  # the runs go on, and the last report names the fault
            report.write(out, out, args.target, without_seeds=seeds_left)

    todo = checker.todo(jobs)
    checker.release_data()
    storage.write(plans)
    runner.run(f"{experiment.name}, into {out}", todo, len(jobs), report_so_far)
    runner.show_notes(jobs)
    if others := sorted(map(str, set(run_folders(out)) - {job.folder for job in jobs})):
        note(f"the report also covers runs that are not in this experiment: {few(others, 3)}")
    succeeded = [job for job in jobs if checker.succeeded(job)]
    if run_folders(out):
        show_answers(report.write(out, out, args.target), succeeded)
    if failed := [str(job.folder) for job in jobs if job not in succeeded]:
        fail(f"{len(failed)} of {len(jobs)} runs failed, each with a .log: {few(failed, 3)}")


def main(argv: list[str] | None = None) -> None:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs end too
    try:
        conduct(*parse(argv))
    except KeyboardInterrupt:
        print("interrupted; the same command continues", file=sys.stderr)
        sys.exit(130)
    finally:
        signal.signal(signal.SIGTERM, before)


if __name__ == "__main__":
    main()
