"""How large a gap between two rows must be before seeds do not explain it."""

from collections.abc import Callable, Sequence
from statistics import fmean, stdev, variance

from results import Column, Result

Value = Callable[[Result], float | None]  # None where a run has no such figure


def gaps_between(column: Column, ours: str, theirs: str, value: Value) -> list[float]:
    """A seed redraws the split, so a gap is taken within each seed."""
    a, b = column.sound(ours), column.sound(theirs)
    pairs = [(value(a[seed]), value(b[seed])) for seed in a if seed in b]
    return [x - y for x, y in pairs if x is not None and y is not None]


def pooled_spread(columns: list[Column], value: Value) -> float | None:
    """The standard deviation over seeds of FedMTO's gap to another row, over all repeated pairs."""
    others = [(column, row) for column in columns for row in column.cells if row != "FedMTO"]
    pairs = [gaps_between(column, "FedMTO", row, value) for column, row in others]
    variances = [variance(gaps) for gaps in pairs if len(gaps) > 1]
    return fmean(variances) ** 0.5 if variances else None


def margin(gaps: Sequence[float], spread: float | None) -> float | None:
    """Twice the standard error: from the gaps if there are three or more, else from `spread`."""
    deviation = stdev(gaps) if len(gaps) > 2 else spread
    return None if deviation is None else 2 * deviation / len(gaps) ** 0.5
