"""The paper's eight settings and its ablation, with the network and best settings of `readme`."""

from ._paper import ablation, settings
from .readme import cifar, mnist, own_step

EXTENDS = "readme"
ROWS = [row | {"search": own_step} for row in ablation]  # each has FedMTO's choice of it
SETTINGS = settings(cifar, mnist)
