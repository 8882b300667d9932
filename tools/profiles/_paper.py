"""The rows and settings of the paper's tables, for the profiles beside this file."""

from typing import Any

Entry = dict[str, Any]

# A cost is that of a round at the best settings, in FedAvg's.
rows: list[Entry] = [
    dict(name="FedAvg", script="fedavg.py"),
    dict(name="FedProx", script="fedprox.py"),
    dict(name="FedPer", script="fedper.py"),
    dict(name="FedRep", script="fedrep.py", cost=1.3),
    dict(name="Per-FedAvg", script="perfedavg.py", cost=4.2),
    dict(name="pFedMe", script="pfedme.py", cost=5),
    dict(name="APFL", script="apfl.py", cost=2),
    dict(name="FedProto", script="fedproto.py", cost=1.3),
    dict(name="FedMTO", script="fedmto.py", cost=2.3),
    dict(name="Local", script="extras/local.py"),
    dict(name="FedAvg+FT", script="extras/finetuned.py", cost=3.2),
    dict(name="FedALA", script="extras/fedala.py", cost=1.5),
]
pooled: Entry = dict(name="Pooled", script="extras/pooled.py")
ablation: list[Entry] = [
    dict(name="Base", script="fedmto.py", flags="--no-combine --lam 0", like="FedMTO", cost=2),
    dict(name="BaseMTO1", script="fedmto.py", flags="--no-combine", like="FedMTO", cost=2),
    dict(name="BaseMTO2", script="fedmto.py", flags="--lam 0", like="FedMTO", cost=2.3),
]


def splits(dataset: str, rounds: int, seconds: float) -> dict[str, Entry]:
    """The paper's four splits."""
    flags = {"pathological": "--split pathological"}
    flags |= {beta: f"--split dirichlet --beta {beta}" for beta in ("0.1", "0.3", "0.5")}
    return {
        split: dict(
            name=f"{dataset}/{split}",
            flags=f"--dataset {dataset} --rounds {rounds} {flags[split]}",
            seconds=seconds,
            named=False,
        )
        for split in flags
    }


def settings(cifar: dict[str, Entry], mnist: dict[str, Entry]) -> list[Entry]:
    """All eight, marked so that the report adds the paper's tables and judges its claims."""
    without = [row["name"] for row in ablation]
    found = [setting | dict(paper="CIFAR-10") for setting in cifar.values()]
    return found + [setting | dict(paper="MNIST", without=without) for setting in mnist.values()]
