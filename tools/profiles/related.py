"""The related methods in extras/, each beside what its paper compares it with. Nothing is tuned."""

from ._paper import Entry

compared: dict[str, list[Entry]] = {
    "heads": [
        dict(name="FedPAC", script="extras/fedpac.py", cost=2),
        dict(name="FedMTO", script="fedmto.py", cost=2.3),
    ],
    "server": [
        dict(name="FedAvg", script="fedavg.py"),
        dict(name="FedNova", script="extras/fednova.py"),
        dict(name="FedAsync-4", script="extras/fedasync.py", flags="--max-staleness 4"),
        dict(name="FedAsync-16", script="extras/fedasync.py", flags="--max-staleness 16"),
    ],
    "active": [
        dict(name="KAFAL", script="extras/kafal.py"),
        dict(name="KAFAL-random", script="extras/kafal.py", flags="--pick random"),
    ],
}


def setting(name: str, flags: str, kind: str) -> Entry:
    others = [row["name"] for key, rows in compared.items() if key != kind for row in rows]
    return dict(name=name, flags=flags, without=others, seconds=10, named=False)


FLAGS = "--model small --batch-size 32 --lr 0.1"
ROWS = [row for rows in compared.values() for row in rows]
SETTINGS = [
    setting("cifar10/0.1", "--dataset cifar10 --beta 0.1 --rounds 30", "heads"),
    setting("cifar10/0.5", "--dataset cifar10 --beta 0.5 --rounds 30", "heads"),
    setting("fashion", "--dataset fashion-mnist --rounds 20", "server"),
    setting("active", "--dataset fashion-mnist --rounds 50", "active"),
]
