"""What noisy sums say, with intervals that include their noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from dpads.deploy.store import Record
from dpads.errors import InputError, require_between, require_choice, require_count

_Z = 1.96  # For intervals of 95%.


@dataclass(frozen=True)
class Histogram:
    """Each device falls in one bin, so its report has norm 1.

    `of` is "records", with `bins` the counts at which a new bin starts; or a field of the latest
    record's metadata, with `bins` its values. Bin 0 is for devices below, or outside, all of them.
    """

    of: str = "records"
    bins: Sequence[Any] = (1, 8, 32)

    def __post_init__(self) -> None:
        require_choice("A histogram's field", self.of, ("records", "os_version", "asset"))
        require_between("The number of bins", len(self.bins), 1, 1000)
        if self.of == "records":
            for low, high in pairwise((0, *self.bins)):
                require_count("A bin's least count", high, low + 1)
        elif len({value for value in self.bins if isinstance(value, str)}) != len(self.bins):
            raise InputError("A histogram's values must be distinct texts.")

    @property
    def names(self) -> list[str]:
        if self.of != "records":
            return ["other", *self.bins]
        ranges = (f"{a}" if b == a + 1 else f"{a} to {b - 1}" for a, b in pairwise((0, *self.bins)))
        return [*ranges, f"{self.bins[-1]} or more"]

    def report(self, records: Sequence[Record]) -> np.ndarray:
        if self.of == "records":
            place = sum(len(records) >= least for least in self.bins)
        else:
            value = (records[-1].get("metadata") or {}).get(self.of) if records else None
            place = self.bins.index(value) + 1 if value in self.bins else 0
        return np.eye(1, len(self.bins) + 1, place)[0]

    def read(self, total: np.ndarray, stddev: float) -> dict[str, Any]:
        return dict(zip(self.names, (estimate(count, stddev) for count in total), strict=True))


def estimate(value: float, stddev: float) -> dict[str, float]:
    return {"estimate": float(value), "low": value - _Z * stddev, "high": value + _Z * stddev}


def feasibility(
    empty: float, stddev: float, reports: int, cohort: int, rounds: int, least: int
) -> dict[str, Any]:
    """From the noisy number of reporting devices that have no valid record.

    A device without records still fills a place in a round, so what matters is how many in a
    cohort can be expected to have some.
    """
    holders = estimate(reports - empty, stddev)
    useful = cohort * min(max(holders["low"] / reports, 0), 1)
    return {
        "devices_with_records": holders,
        "of": reports,
        "useful_reports_a_round": useful,
        "useful_reports_in_all": useful * rounds,
        "needed_a_round": least,
        "feasible": bool(useful >= least),
    }


def comparison_report(rates: np.ndarray) -> np.ndarray:
    """For a device with records: a mark, then rates around one half. Its norm is at most 1."""
    return np.append(1, 2 * np.clip(rates, 0, 1).ravel() - 1) / math.sqrt(rates.size + 1)


def read_comparison(
    total: np.ndarray, stddev: float, names: Sequence[str]
) -> dict[str, Any] | None:
    """The mean over devices of each rate, for the baseline and for the new model.

    The variance between devices is taken at its largest, and the two models' as independent,
    although they are scored on the same records. Both widen the intervals.
    """
    devices, *sums = total * math.sqrt(total.size)
    noise = stddev * math.sqrt(total.size)
    if devices <= 3 * noise:
        return None
    centred = np.reshape(sums, (2, -1)) / devices
    rates = np.clip((centred + 1) / 2, 0, 1)
    spread, unit = rates * (1 - rates) / devices, (noise / devices / 2) ** 2
    found = {}
    for name, rate, variance, own in zip(names, rates.T, spread.T, centred.T, strict=True):
        each = np.sqrt(variance + unit * (1 + own**2))
        change = math.sqrt(variance.sum() + unit * (2 + (own[1] - own[0]) ** 2))
        found[name] = {
            "baseline": estimate(rate[0], each[0]),
            "new": estimate(rate[1], each[1]),
            "change": estimate(rate[1] - rate[0], change),
        }
    return found
