"""What the labels say of a drafted schema. It is only printed, and never changes the draft."""

from collections.abc import Collection, Iterator, Sequence
from itertools import permutations

import numpy as np
import pandas as pd
from scipy import special

from dpads.data.ads.drafting import names
from dpads.data.ads.drafting.survey import Sample
from dpads.data.column import Column

_FEW_ROWS = 100
_FEW_OF_A_CLASS = 20
_ENOUGH_TO_JUDGE = 10  # Rows of a class.
_TOO_GOOD = 0.98  # An AUC.
_CHANCE = 1e-4  # Of finding one innocent column one-sided.
_PAIRED_COLUMNS = 32
_PAIRED_ROWS = 2_000


def find_suspects(sample: Sample, label: Column, features: Sequence[Column]) -> dict[str, str]:
    """The features that may be recorded with the outcome, each with the reason."""
    is_high, sides = _classes(sample.labels, names.shown(label.name), label.type == "binary")
    found = {}
    for column in features:
        values = sample.values[column.name]
        known = ~np.isnan(values)
        values = values[known]
        high = is_high[known]
        reason = _one_sided(values, high, column, sides) or _predicts(values, high, column)
        if reason:
            found[column.name] = reason
    numeric = [c for c in features if c.kind == "numeric" and c.name not in found]
    found |= _pairs(sample, is_high, numeric[:_PAIRED_COLUMNS])
    for column in features:
        if column.role != "public" and names.hints_at_outcome(column.name, label.name):
            found.setdefault(column.name, "is named like an outcome")
    return {column.name: found[column.name] for column in features if column.name in found}


def find_telling_time(sample: Sample, label: Column, time: Column) -> str:
    """How a time tells the label: by being empty in one class, or by its value."""
    is_high, sides = _classes(sample.labels, names.shown(label.name), label.type == "binary")
    values = np.nan_to_num(sample.values[time.name])
    # Not by single times: the rows of one visit may well share their time and their label.
    periods = pd.Series(values).rank(pct=True).to_numpy() // 0.02
    return _one_sided(values, is_high, time, sides) or _predicts(periods, is_high, time)


def find_lacks(sample: Sample, label: Column, features: Sequence[Column]) -> Iterator[str]:
    """Why the log can teach little or nothing."""
    name = names.shown(label.name)
    counts = {"positive": sample.positives}
    if label.type == "binary":
        counts["negative"] = sample.rows - sample.positives
    if sample.rows < _FEW_ROWS:
        rows = f"{sample.rows} row" + "s" * (sample.rows > 1)
        yield f"The log has only {rows}, too few to learn from under noise."
    rare = min(counts, key=counts.__getitem__)
    if len(np.unique(sample.labels)) < 2:
        yield f"The label {name} is the same in every row: one class can teach nothing."
    elif counts[rare] < _FEW_OF_A_CLASS:
        yield f"The label {name} is {rare} in only {counts[rare]} of the rows: too few to learn it."
    if len(sample.labels) and all(pd.Series(sample.values[c.name]).nunique() < 2 for c in features):
        yield "No feature varies from row to row, so the log can teach nothing but the mean label."


def find_row_ids(sample: Sample, features: Sequence[Column], skip: Collection[str]) -> list[str]:
    """Categorical features that never repeat, apart from collisions of their hashes."""
    return [
        column.name
        for column in features
        if column.kind == "categorical" and column.name not in skip
        if pd.Series(sample.values[column.name]).nunique() > max(0.998 * len(sample.labels), 500)
    ]


def _classes(labels: np.ndarray, name: str, is_binary: bool) -> tuple[np.ndarray, list[str]]:
    """Splits the rows in two, and describes the low side and the high one."""
    if is_binary or (labels == 0).sum() >= _FEW_OF_A_CLASS or not labels.size:
        return labels > 0, [f"{name} is 0", f"{name} is {1 if is_binary else 'above 0'}"]
    middle = np.median(labels)
    is_high = labels > middle if middle < labels.max() else labels == middle
    return is_high, [f"{name} is low", f"{name} is high"]


def _one_sided(values: np.ndarray, is_high: np.ndarray, column: Column, sides: list[str]) -> str:
    """Finds a column that, in one class, is always blank, never blank, or always the same."""
    is_set = (values != 0) & ((values != 1) | (column.kind != "numeric"))  # 1 encodes a zero.
    if is_high.all() or not is_high.any():
        return ""
    low, high = sides
    for rows, here, there in ((is_high, high, low), (~is_high, low, high)):
        if _only_within(is_set, rows):
            return f"is empty or zero except where {here}, like another outcome"
        if _only_within(~is_set, rows):
            return f"is never empty or zero where {there}, like an earlier outcome"
        distinct, counts = np.unique(values[~rows], return_counts=True)
        is_unusual = values != distinct[counts.argmax()]
        if counts.max() >= _ENOUGH_TO_JUDGE and _only_within(is_unusual, rows):
            return f"varies only where {here}, like another outcome"
    return ""


def _only_within(marked: np.ndarray, rows: np.ndarray) -> bool:
    """Whether next to no marked row is outside `rows`, and chance does not explain it."""
    count = int(marked.sum())
    strays = int((marked & ~rows).sum())
    outside = 1 - rows.mean()
    if not count or strays > 0.02 * count * outside:
        return False
    # Seen from either margin; the smaller class limits what the other can show.
    by_marks = special.bdtr(strays, count, outside)
    by_class = special.bdtr(strays, int((~rows).sum()), marked.mean())
    return bool(min(by_marks, by_class) < _CHANCE)


def _predicts(values: np.ndarray, is_high: np.ndarray, column: Column) -> str:
    scores = [_rates(values, is_high)]
    if column.kind == "numeric":
        scores += [values, -values, _rates(pd.Series(values).rank(pct=True) // 0.02, is_high)]
    auc = max(_auc(score, is_high) for score in scores)
    return f"gives the label away: alone it has an AUC of {auc:.3f}" if auc >= _TOO_GOOD else ""


def _pairs(sample: Sample, is_high: np.ndarray, numeric: Sequence[Column]) -> dict[str, str]:
    """Finds totals that hold the outcome, as a bill does that is a price times a number sold."""
    rows = np.concatenate([np.flatnonzero(side)[:_PAIRED_ROWS] for side in (is_high, ~is_high)])
    encoded = {column: sample.values[column.name][rows].astype(float) for column in numeric}
    amounts = {c: np.sign(v) * np.expm1(np.abs(v) - 1) for c, v in encoded.items()}
    found: dict[str, str] = {}
    for first, second in permutations(numeric, 2):
        a = amounts[first]
        b = amounts[second]
        for sign, score in (("/", a / np.where(b == 0, np.inf, b)), ("-", a - b)):
            auc = _auc(score, is_high[rows])
            if auc >= _TOO_GOOD:
                suspect = second if (first.role, second.role) == ("public", "sensitive") else first
                formula = f"{names.shown(first.name)} {sign} {names.shown(second.name)}"
                reason = f"gives the label away: {formula} has an AUC of {auc:.3f}"
                if not {first.name, second.name} & found.keys():
                    found[suspect.name] = reason
    return found


def _rates(values: np.ndarray, is_high: np.ndarray) -> np.ndarray:
    """How often each row's value is in the high class in other rows, so that ids score nothing."""
    groups = pd.factorize(values)[0]
    folds = np.random.default_rng(0).integers(0, 5, len(values))
    rates = np.zeros(len(values))
    for fold in range(5 if len(values) else 0):
        others = folds != fold
        highs, rows = (np.bincount(groups, w, len(values)) for w in (others & is_high, others))
        rates[~others] = ((highs + is_high.mean()) / (rows + 1))[groups[~others]]
    return rates


def _auc(scores: np.ndarray, is_high: np.ndarray) -> float:
    """A half where a class is too small to tell."""
    high = int(is_high.sum())
    low = int((~is_high).sum())
    if min(high, low) < _ENOUGH_TO_JUDGE:
        return 0.5
    ranks = pd.Series(scores).rank().to_numpy()
    return float((ranks[is_high].sum() - high * (high + 1) / 2) / (high * low))
