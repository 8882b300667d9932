"""Run an experiment: search on validation data, run the winners, and write the report.

Run it again to continue. Each flag's default is the variable of its name: OUT, DATA, CIFAR, SEEDS
and JOBS.
"""

import json
import os
import sys
from argparse import Namespace
from pathlib import Path

import checkout  # noqa: F401
import common
import report
from experiments import running, spec
from experiments.checks import Checker
from experiments.jobs import Job, Maker
from experiments.searching import Search, Winners
from fedmto_support.console import few, note, say
from results import PLAN, run_folders


def parse(argv: list[str] | None) -> Namespace:
    def variable(name: str, default: str | None = None) -> str | None:
        return os.environ.get(name) or default

    def seeds(text: str) -> list[int]:
        return [common.whole(word) for word in text.replace(",", " ").split()]

    parser = common.Parser(description=__doc__, formatter_class=common.Help, allow_abbrev=False)
    add = parser.add_argument
    add("experiment", nargs="?", default="short", help=f"a file, or {', '.join(spec.profiles())}")
    add("--list", action="store_true", help="print one independent command a line, and run none")
    add("--out", default=variable("OUT"), help="the folder of results (default: runs/NAME)")
    add("--data", default=variable("DATA", "data"), help="where torchvision keeps its data sets")
    add("--cifar", default=variable("CIFAR", "cifar10"), help="data that stands in for cifar10")
    add("--seeds", type=seeds, default=variable("SEEDS"), help='such as "0 1 2", for every setting')
    add("--jobs", type=common.whole, default=variable("JOBS", "0"), help="0 is one per GPU or core")
    report.add_flags(parser)
    return parser.parse_args(argv)


def grid(maker: Maker, winners: Winners, out: Path, seeds: list[int] | None) -> list[Job]:
    experiment, jobs = maker.experiment, []
    for setting in experiment.settings:
        for seed in dict.fromkeys(seeds or setting.seeds or experiment.seeds):
            for row in (row for row in experiment.rows if row.name not in setting.without):
                folder = out / setting.name / f"{row.slug}-seed{seed}"
                job = maker.job(row, setting, seed, folder, winners.shared, winners.of(row), [])
                winners.check(row, job)
                jobs.append(job)
    return jobs


def longest_first(jobs: list[Job]) -> list[Job]:
    return sorted(jobs, key=lambda job: -job.seconds * job.args.rounds)


def run(title: str, todo: list[Job], total: int, width: int) -> None:
    slots = running.slots(width, on_cpu=all(job.args.device == "cpu" for job in todo))
    seconds = sum(job.seconds * job.args.rounds for job in todo)
    running.announce(title, len(todo), total, len(slots), seconds)
    running.run_all(longest_first(todo), slots)


def write_plans(jobs: list[Job]) -> None:
    """So that a report can tell a run that is lacking from one that was never meant."""
    for folder in {job.folder.parent for job in jobs}:
        own = [job.args for job in jobs if job.folder.parent == folder]
        plan = {"rows": sorted({a.name for a in own}), "seeds": sorted({a.seed for a in own})}
        with common.blame(f"cannot write into {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / PLAN).write_text(json.dumps(plan) + "\n")


def search_all(maker: Maker, checker: Checker, out: Path, args: Namespace) -> Search:
    """With --list it runs nothing, and so may come back still waiting."""
    experiment = maker.experiment
    folder, seeds = out / "search", experiment.seeds[:1]
    if experiment.search.only:
        folder, seeds = out, args.seeds or experiment.seeds
    search, tried = Search(maker, checker, folder, seeds), set[Path]()
    if not experiment.search.only:  # a bad flag of the later runs is refused before the search
        grid(maker, Winners(made_for=search.winners.made_for), out, args.seeds)
    checker.warn_of_edits()
    while search.waiting and not args.list:
        if again := tried & search.waiting.keys():
            common.fail(f"the search cannot go on without {min(again)}: see the .log beside it")
        tried |= search.waiting.keys()
        run(f"search, into {folder}", list(search.waiting.values()), len(search.jobs), args.jobs)
        search = Search(maker, checker, folder, seeds)
        checker.warn_of_edits()
    if search.jobs and not args.list:
        search.write()
        say(f"wrote {folder / 'search.md'} and search.json")
    return search


def conduct(args: Namespace) -> None:
    experiment = spec.load(args.experiment)
    out = Path(args.out or f"runs/{experiment.path.stem}").expanduser()
    maker, checker = Maker(experiment, args.data, args.cifar), Checker(load_data=not args.list)
    if experiment.winners:
        winners = Winners.read(experiment.winners, experiment.rows)
    else:
        search = search_all(maker, checker, out, args)
        winners = search.winners
        if args.list and (search.waiting or experiment.search.only):
            say("\n".join(job.line for job in longest_first(list(search.jobs.values()))))
        if search.waiting:
            print("note: this is the search so far; list again when it has run", file=sys.stderr)
        if search.waiting or experiment.search.only:
            return
    jobs = grid(maker, winners, out, args.seeds)
    if args.list:
        say("\n".join(job.line for job in longest_first(jobs)))
        return

    todo = checker.todo(jobs)
    checker.warn_of_edits()
    for key, label in ("name", "rows"), ("dataset", "data"), ("seed", "seeds"):
        say(f"{label:6} " + ", ".join(dict.fromkeys(str(getattr(job.args, key)) for job in jobs)))
    write_plans(jobs)
    if others := sorted(map(str, set(run_folders(out)) - {job.folder for job in jobs})):
        note(f"the report also covers runs that are not in this experiment: {few(others, 3)}")
    run(f"{experiment.path.stem}, into {out}", todo, len(jobs), args.jobs)
    if run_folders(out):
        report.write(out, args.repeats, args.target)
    diverged = [job for job in jobs if (job.folder / "diverged.txt").exists()]
    failed = [job for job in jobs if job in diverged or not checker.done(job, checker.result(job))]
    if failed:
        names = few([str(job.folder) for job in failed], 3)
        common.fail(f"{len(failed)} of {len(jobs)} runs failed, each with a .log: {names}")


def main(argv: list[str] | None = None) -> None:
    try:
        conduct(parse(argv))
    except KeyboardInterrupt:
        print("interrupted; the same command continues", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
