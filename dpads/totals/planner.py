"""Chooses the tables of totals, their buckets and their shares of epsilon, without any label.

A bucket with the curvature h, whose effect has the deviation s, and whose total has noise of the
variance v, is expected to take this from the loss:

    gain = h s² (h s)² / ((h s)² + h + v)

Each table gets the epsilon at which its gain, less a price for epsilon, is largest. The price is
the one at which the budget is spent.
"""

import hashlib
import itertools
import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import NamedTuple

import numpy as np

from dpads.data.ads.reader import choose_schema, read_table
from dpads.data.column import Column
from dpads.data.formats.header import Wanted, listing
from dpads.data.schema import Schema
from dpads.data.storage.sources import Data, find_sources
from dpads.errors import InputError, require_between, require_choice, require_count
from dpads.runs.parent import ParentSource
from dpads.totals.binning import GROUPS, choose_buckets, choose_groups
from dpads.totals.fit import sample_of
from dpads.totals.plan import (
    MOST_BUCKETS,
    MOST_EPSILON,
    PlannedTable,
    TotalsPlan,
    require_plannable,
)
from dpads.totals.priors import Priors

log = logging.getLogger(__name__)

USUAL_TABLES = 40
USUAL_BUCKETS = 2500
_MOST_TABLES = 200
_MOST_PAIRED = 30  # Columns.
_SHARES = np.append(0, np.geomspace(0.002, 1, 60))
_SPREADS = np.array([0.5, 1, 2])  # Effects differ in size, and which are large is not known.


def plan_totals(
    data: Data,
    schema: Schema | str | PathLike[str] | None,
    epsilon: float,
    *,
    max_tables: int = USUAL_TABLES,
    max_buckets: int = USUAL_BUCKETS,
    rate: float | None = None,
    aggregators: int = 1,
    init_from: ParentSource | None = None,
    init_data: str | None = None,
) -> TotalsPlan:
    """Plans the totals for rows like those of `data`. It reads their public columns alone.

    Args:
        epsilon: of all tables together.
        max_buckets: of all tables together.
        rate: the label's expected mean, over its `max`; by default the earlier model's, or 0.05.
        aggregators: 2 if each of two adds all of the noise.
        init_from: an earlier `Run`, or its folder, whose linear model tells what matters.
        init_data: as in a trainer's `fit`. By default that run's cost is added where it can be,
            and else the statement lists it as not covered.
    """
    require_between("epsilon", epsilon, 0.001, MOST_EPSILON)
    require_count("max_tables", max_tables)
    require_between("max_tables", max_tables, 1, _MOST_TABLES)
    require_count("max_buckets", max_buckets, least=4)
    require_between("max_buckets", max_buckets, 4, MOST_BUCKETS)
    require_choice("aggregators", repr(aggregators), ("1", "2"))
    if rate is not None:
        require_between("rate", rate, 1e-6, 1 - 1e-6)
    data = find_sources(data)  # The SQL needs raw values, which a store lacks.
    schema = choose_schema(data, schema)
    require_plannable(schema)
    columns = _usable_columns(schema)
    rows = read_table(data, schema, Wanted(tuple(column.name for column in columns)))
    sample = sample_of(rows)
    priors = Priors.of(init_from, init_data, schema, rows, sample)
    rate = rate or priors.rate
    curvature, variance = rate * (1 - rate), 8 * aggregators / epsilon**2

    # Buckets are chosen for an even split of epsilon. About half of the columns will want many.
    count = min(len(columns), max_tables)
    most = max(max_buckets // max(count // 2, min(count, 2)), 4)
    buckets = choose_buckets(
        data, rows, schema, columns, curvature / math.sqrt(variance) / count, most
    )
    cells = {name: own.of_rows(sample) for name, own in buckets.items()}
    counts = {name: np.bincount(cells[name], minlength=own.count) for name, own in buckets.items()}
    groups = {n: choose_groups(own, counts[n], priors.effects(own)) for n, own in buckets.items()}
    candidates = [_Candidate((n,), own * (1 - own / own.sum())) for n, own in counts.items()]
    candidates += _pairs({n: groups[n][cells[n]] for n in priors.strongest(buckets)[:_MOST_PAIRED]})
    sizes = _Sizes(curvature * len(rows) / len(sample), variance, max_tables, max_buckets)
    shares = zip(candidates, _shares(candidates, priors, sizes), strict=True)

    chosen = [(each.columns, share) for each, share in shares if share]
    paired = {name for names, _ in chosen if names[1:] for name in names}
    used = {
        name: replace(own, groups=groups[name].tolist() if name in paired else ())
        for name, own in buckets.items()
        if any(name in names for names, _ in chosen)
    }
    if idle := [name for name in buckets if name not in used]:
        log.info(f"Left out, for want of epsilon, tables or buckets: {listing(idle)}.")
    tables = _tables(chosen, epsilon, repr([own.to_dict() for own in used.values()]))
    return TotalsPlan(schema, used, tables, aggregators, priors.origin)


@dataclass(frozen=True)
class _Sizes:
    """The curvature for a sampled row, the noise's variance at all of epsilon, and the limits."""

    curvature: float
    variance: float
    most_tables: int
    most_buckets: int


class _Candidate(NamedTuple):
    """A table, and the sampled rows in each bucket, less those that tell nothing new."""

    columns: tuple[str, ...]
    counts: np.ndarray


def _usable_columns(schema: Schema) -> list[Column]:
    columns = [column for column in schema.public if column.kind not in ("tokens", "vector")]
    if not columns:
        raise InputError(
            f"Totals can use only public numbers and ids, and the schema {schema.name} has none. "
            'Give role = "public" to the columns that you know of each impression.'
        )
    if others := [column.name for column in schema.features if column not in columns]:
        log.info(f"Left out, since they are sensitive or lists: {', '.join(others)}.")
    return columns


def _pairs(groups: Mapping[str, np.ndarray]) -> list[_Candidate]:
    """A bucket that holds most of one of its groups tells nothing that the columns do not."""
    candidates = []
    for one, other in itertools.combinations(groups, 2):
        cell = groups[one] * GROUPS + groups[other]
        counts = np.bincount(cell, minlength=GROUPS**2).reshape(GROUPS, -1)
        counts = counts[: groups[one].max() + 1, : groups[other].max() + 1]
        new = [1 - counts / np.maximum(counts.sum(axis, keepdims=True), 1) for axis in (0, 1)]
        candidates.append(_Candidate((one, other), (counts * new[0] * new[1]).ravel()))
    return candidates


def _shares(candidates: Sequence[_Candidate], priors: Priors, sizes: _Sizes) -> np.ndarray:
    """Of epsilon, for each candidate. Within the limits, those that gain most come first."""
    variances = sizes.variance / np.maximum(_SHARES, 1e-12) ** 2
    gains = np.empty((len(candidates), _SHARES.size))
    for gain, (columns, counts) in zip(gains, candidates, strict=True):
        h = sizes.curvature * counts[:, None, None]
        squares = (priors.scale(columns) * _SPREADS[:, None]) ** 2
        gain[:] = (h**3 * squares**2 / (h**2 * squares + h + variances)).sum((0, 1))
    counts = np.array([each.counts.size for each in candidates])

    def at(price: float) -> np.ndarray:
        net = gains - price * _SHARES
        shares = np.zeros(len(candidates))
        tables, buckets = sizes.most_tables, sizes.most_buckets
        for number in np.argsort(-net.max(1), kind="stable"):
            if tables and counts[number] <= buckets and net[number].argmax():
                shares[number] = _SHARES[net[number].argmax()]
                tables, buckets = tables - 1, buckets - counts[number]
        return shares

    low, high = 1e-15, 1e15
    for _ in range(60):
        price = math.sqrt(low * high)
        low, high = (price, high) if at(price).sum() > 1 else (low, price)
    shares = at(high) if at(high).any() else at(low)
    if not shares.any():  # Nothing can be learned but the mean, which any table tells.
        shares[counts.argmin()] = 1
    return shares / shares.sum()


def _tables(
    chosen: Sequence[tuple[tuple[str, ...], float]], epsilon: float, buckets: str
) -> list[PlannedTable]:
    """Their epsilons are whole millionths, which the draft would otherwise round up.

    Their names end in a digest of the plan, so that no other plan's totals pass for theirs.
    """
    ends = np.round(np.cumsum([share for _, share in chosen]) * math.floor(epsilon * 1e6 + 1e-6))
    epsilons = (np.diff(ends, prepend=0) / 1e6).tolist()
    digest = hashlib.sha256(f"{chosen} {epsilons} {buckets}".encode()).hexdigest()[:6]
    tables = []
    for number, ((columns, _), own) in enumerate(zip(chosen, epsilons, strict=True)):
        name = re.sub(r"\W+", "_", f"t{number} {' '.join(columns)} {digest}", flags=re.ASCII)
        tables.append(PlannedTable(name, columns, own))
    return tables
