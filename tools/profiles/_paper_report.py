"""What a report adds for the paper's settings: its tables and figures, under its numbers."""

from ..reporting.markup import Table
from ..reporting.runs import Column
from ..reporting.tables import main_rows, tabulate
from ._claims import ABLATION, CIFAR, MNIST, PERSONALISED, scorecard

BEST = "in the best round, which the paper's rule picks by test accuracy, so it is optimistic"
# For each figure, its data set and its rows.
FIGURES = {
    "figure4": (MNIST, PERSONALISED),
    "figure5": (CIFAR, PERSONALISED),
    "figure6": (CIFAR, ABLATION),
}


def tables(columns: list[Column]) -> list[Table]:
    rows, ablated = main_rows(columns), [c for c in columns if "BaseMTO2" in c.cells]
    spread = "Standard deviation over clients"
    wanted = [
        ("table4", "Table 4. Test accuracy", columns, rows, "accuracy", max),
        ("table5", f"Table 5. {spread}", columns, rows, "std", min),
        ("table6", f"Table 6. Ablation: {spread.lower()}", ablated, ABLATION, "std", min),
        ("table6-accuracy", "Ablation: test accuracy", ablated, ABLATION, "accuracy", max),
    ]
    found = [
        tabulate(name, f"{caption} {BEST}", own, shown, lambda run, k=key: run.best[k], top)  # type: ignore[misc]
        for name, caption, own, shown, key, top in wanted
        if own
    ]
    return found + scorecard(columns)
