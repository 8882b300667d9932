"""Time a round of each script, or with --jobs all else that users call, beside baselines.

Contenders take turns, in a fresh process each. Flags that are not listed here go to every script:

    python tools/bench.py --dataset cifar10 --only plain fedavg
    python tools/bench.py --jobs folder predict

Run it on idle cores, on Linux or macOS.
"""

import sys
import tempfile
from importlib import import_module
from pathlib import Path

if not __package__:  # run as a file, which starts again as a module of its checkout
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    sys.exit(import_module("tools.bench").main())

from fedmto_support.messages import fail, flag_name

from . import Parser
from .benchmark import jobs, rounds


def main(argv: list[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="turns to time (default: 5)")
    add = parser.add_argument_group("a round of each script").add_argument
    add("--only", nargs="+", choices=list(rounds.SCRIPTS), help="fedavg always runs")
    add("--warm-up", type=int, help="rounds before each timed one (default: 0)")
    add("--against", type=Path, help="another checkout, whose scripts take turns with ours")
    add = parser.add_argument_group("the other jobs").add_argument
    add("--jobs", nargs="*", choices=list(jobs.JOBS), help="with no name, all of them")
    add("--pictures", type=int, help="the usual number, of which it also times ten times (400)")
    add("--side", type=int, help="of a picture, in pixels (default: 256)")
    args, flags = parser.parse_known_args(argv)

    least = {"rounds": 1, "warm_up": 0, "pictures": 1, "side": 1}
    given = {key: value for key, value in vars(args).items() if value is not None}
    for key in least.keys() & given.keys():
        if given[key] < least[key]:
            fail(f"{flag_name(key)} must be at least {least[key]}")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if args.jobs is None:
            if args.pictures or args.side:
                fail("--pictures and --side need --jobs")
            only = args.only or rounds.CONTENDERS
            rounds.compare(only, flags, args.rounds, args.warm_up or 0, args.against, scratch)
        else:
            if flags or args.only or args.warm_up or args.against:
                fail("--jobs takes only --pictures, --side and --rounds")
            jobs.compare(args.jobs, args.pictures or 400, args.side or 256, args.rounds, scratch)


if __name__ == "__main__":
    main()
