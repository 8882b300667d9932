"""What a report adds for the paper's settings: its tables and figures, under its numbers."""

from ..reporting.columns import Column
from ..reporting.markup import Table
from ..reporting.tables import Value, main_rows, tabulate
from ._claims import ABLATION, CIFAR, MNIST, PERSONALISED, scorecard

BEST = "in the best round, which the paper's rule picks by test accuracy, so it is optimistic"
# For each figure, its data set and its rows.
FIGURES = {
    "figure4": (MNIST, PERSONALISED),
    "figure5": (CIFAR, PERSONALISED),
    "figure6": (CIFAR, ABLATION),
}


def in_best_round(key: str) -> Value:
    return lambda run: run.best[key]


def tables(columns: list[Column]) -> list[Table]:
    rows = main_rows(columns)
    ablated = [column for column in columns if "BaseMTO2" in column.cells]
    spread = "Standard deviation over clients"
    wanted = [
        ("table4", "Table 4. Test accuracy", columns, rows, "accuracy", max),
        ("table5", f"Table 5. {spread}", columns, rows, "std", min),
        ("table6", f"Table 6. Ablation: {spread.lower()}", ablated, ABLATION, "std", min),
        ("table6-accuracy", "Ablation: test accuracy", ablated, ABLATION, "accuracy", max),
    ]
    found = [
        tabulate(name, f"{caption} {BEST}", its_columns, its_rows, in_best_round(key), best)
        for name, caption, its_columns, its_rows, key, best in wanted
        if its_columns
    ]
    return found + scorecard(columns)
