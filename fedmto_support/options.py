"""The shared flags whose names a user's script may have taken before we did.

Where it has, its own flag wins and ours stays at its default. So shared code reads these from an
Options, and never from args.
"""

from typing import Any

from .console import note
from .errors import fail
from .parsing import count, finite, flag_name, flag_type, nonnegative, whole

below_one = flag_type(float, "from 0 to below 1", lambda value: 0 <= value < 1)
factor = flag_type(float, "above 0 and at most 1", lambda value: 0 < value <= 1)

DATA_OPTIONS: dict[str, dict[str, Any]] = {
    "layout": dict(help="a folder's levels, as in client/split/class (default: class, or refuse)"),
    "columns": dict(help="a table's headers, as in image=file,label=dx (default: image, label...)"),
    "pixel_range": dict(
        type=finite,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="the values of black and white (default: 0 1, -1 1 or 0 255, the first that fits)",
    ),
}
TRAINING_OPTIONS: dict[str, dict[str, Any]] = {
    "augment": dict(action="store_true", default=False, help="crop and flip training batches"),
    "new_clients": dict(type=whole, default=0, help="the last so many wait, and are scored apart"),
    "join_round": dict(type=count, help="the round from which new clients train (default: never)"),
}
SGD_OPTIONS: dict[str, dict[str, Any]] = {
    "momentum": dict(type=below_one, default=0.0, help="of SGD; it starts afresh each round"),
    "weight_decay": dict(type=nonnegative, default=0.0, help="of SGD"),
    "lr_decay": dict(type=factor, default=1.0, help="multiplies the step size after each round"),
}
OPTIONS = DATA_OPTIONS | TRAINING_OPTIONS | SGD_OPTIONS
DEFAULTS = {key: details.get("default") for key, details in OPTIONS.items()}
# What a script must call for an option to act.
READERS = {"augment": "client.batches on images"} | dict.fromkeys(SGD_OPTIONS, "client.sgd")


class Options:
    """It remembers which options were read, so that none is ignored in silence."""

    def __init__(self, given: dict[str, Any], strict: bool) -> None:
        self._values = DEFAULTS | given
        self._unread = {key for key in READERS if strict and self._values[key] != DEFAULTS[key]}

    def __getitem__(self, key: str) -> Any:
        self._unread.discard(key)
        return self._values[key]

    def refuse_unread(self) -> None:
        for key in sorted(self._unread):
            fail(f"{flag_name(key)} would be ignored: this script does not call {READERS[key]}")

    def check_new_clients(self, clients: int, rounds: int) -> None:
        if self["new_clients"] >= clients:
            fail(f"--new-clients {self['new_clients']} leaves none of {clients} clients to train")
        if self["join_round"] and not self["new_clients"]:
            fail("--join-round needs --new-clients")
        if (self["join_round"] or 0) > rounds:
            note(f"--join-round {self['join_round']} lies past --rounds {rounds}, so nobody joins")
