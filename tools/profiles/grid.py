"""The paper's eight settings and its ablation, with the network and best settings of `readme`."""

from ._paper import ablation, settings
from .readme import cifar, mnist, own_step

# Here Per-FedAvg's best step diverges in seed 1, so every seed takes the search's second best.
gentler = mnist["pathological"] | dict(flags_of={"Per-FedAvg": "--lr 0.05"})

EXTENDS = "readme"
ROWS = [row | {"search": own_step} for row in ablation]  # each has FedMTO's choice of it
SETTINGS = settings(cifar, mnist | {"pathological": gentler})
