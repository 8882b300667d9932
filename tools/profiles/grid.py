"""The paper's eight settings and its ablation, with the network and the winners of `readme`."""

from ._paper import ablation, settings
from .readme import cifar, mnist

EXTENDS = "readme"
ROWS = ablation
SETTINGS = settings(cifar, mnist)
