"""An evaluation's figures by id and by period as tables of text, for the terminal and the card."""

from collections.abc import Iterator, Mapping
from typing import Any

_HEADINGS = {"ids": ("column", "ids"), "periods": ("period",)}
_TITLES = {
    "rows": "rows",
    "positive_rate": "rate",
    "mean_label": "mean",
    "calibration": "predicted / observed",
    "log_loss": "log loss",
    "auc": "AUC",
    "rmse": "RMSE",
    "r2": "R squared",
    "poisson_deviance": "Poisson deviance",
}


def part_tables(found: Mapping[str, Any]) -> Iterator[list[list[str]]]:
    """Of `Evaluation.to_dict`: for its ids and for its periods, a table for each label.

    A table's first line is its header.
    """
    labels = [name for name, own in found["metrics"].items() if isinstance(own, Mapping)]
    for field, headings in _HEADINGS.items():
        for label in (labels or [""]) if found.get(field) else ():
            names = [name for name in _TITLES if name in _of(found["metrics"], label)]
            lines = [[*headings, *(_TITLES[name] for name in names)]]
            lines[0][len(headings)] = f"{label} rows".lstrip()
            for part in found[field]:
                metrics = _of(part["metrics"], label)
                intervals = _of(part.get("intervals", {}), label)
                cells = (_cell(metrics.get(name), intervals.get(name)) for name in names)
                lines.append([*(part[name] for name in headings), *cells])
            yield lines


def _of(figures: Mapping[str, Any], label: str) -> Mapping[str, Any]:
    return figures.get(label, {}) if label else figures


def _cell(value: float | None, interval: list[float] | None) -> str:
    if value is None:
        return "none"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.4g}" + (" ({:.3g} to {:.3g})".format(*interval) if interval else "")
