"""Every score of every run as one table of numbers, for your own plots and statistics."""

import csv
import io
from typing import Any

from fedmto_support.folder.upgrade import Row
from fedmto_support.messages import as_text

from .columns import Column, row_names, scored_on
from .runs import Result

NOT_FLAGS = {"seed", "out", "name", "data_dir", "device", "workers", "save_models", "mix_code"}


def scores_in(row: Row, prefix: str = "") -> dict[str, float]:
    """Flat: the accuracy of new clients is new_accuracy, and of a second score NAME_accuracy."""
    scores: dict[str, float] = {}
    for key, value in row.items():
        if isinstance(value, dict):
            scores |= scores_in(value, prefix if key == "also" else f"{prefix}{key}_")
        elif isinstance(value, int | float):
            scores[prefix + key] = value
    return scores


def varying_flags(runs: list[Result]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in NOT_FLAGS)
    return [key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1]


def cell(value: Any) -> str:
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, int | float):
        return f"{value:.10g}"
    return "" if value is None else as_text(str(value))


def as_csv(columns: list[Column]) -> str:
    """A row for each method, setting, seed and round."""
    flags = varying_flags([run for column in columns for run in column.runs])
    records = []
    for column in columns:
        for row in row_names([column]):
            cell_runs = column.cells.get(row, {})
            for run in (cell_runs[key] for key in column.repeats if key in cell_runs):
                facts = [run.name, column.title, scored_on([column]), run.settings["seed"]]
                facts += [run.settings.get(key) for key in flags]
                texts = [cell(fact) for fact in facts]
                records += [(texts, scores_in(metrics)) for metrics in run.metrics]

    names = ["method", "setting", "scored_on", "seed"]
    scores = list(dict.fromkeys(key for _, found in records for key in found))
    names += [f"{key}_flag" if key in [*names, *scores] else key for key in flags]
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(map(as_text, names + scores))
    table.writerows(texts + [cell(found.get(key)) for key in scores] for texts, found in records)
    return text.getvalue()
