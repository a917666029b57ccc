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
import pyarrow as pa
import pyarrow.compute as pc

from dpads.data.ads.reader import choose_schema, read_table
from dpads.data.ads.scan import Found, Scan
from dpads.data.encoding import decoded_numbers, encoded_numbers, fingerprints, ids_of
from dpads.data.formats import cells
from dpads.data.formats.block import Block
from dpads.data.formats.header import Wanted, listing
from dpads.data.schema import TOKEN_RULES, Column, Schema
from dpads.data.storage.sources import Data, find_sources
from dpads.data.table import Table
from dpads.data.tally import Tally
from dpads.errors import InputError, require_between, require_choice, require_count
from dpads.linear.model import slots_of
from dpads.runs.parent import ParentSource
from dpads.totals.buckets import Buckets, is_plain_text
from dpads.totals.fit import sample_of
from dpads.totals.plan import (
    MOST_BUCKETS,
    MOST_EPSILON,
    PlannedTable,
    TotalsPlan,
    require_plannable,
)
from dpads.totals.priors import Priors
from dpads.workers import total

log = logging.getLogger(__name__)

USUAL_TABLES = 40
USUAL_BUCKETS = 2500
_MOST_TABLES = 200
_PIECES = (6, 48)  # Of a number, at least and at most.
_GROUPS = 8
_MOST_PAIRED = 30  # Columns.
_LEAST_SIGNAL = 0.2  # An id gets a bucket if its rows' curvature is this part of the noise.
_SHARES = np.append(0, np.geomspace(0.002, 1, 60))
_TRUTHS = {"true": ("true", "1"), "false": ("false", "0")}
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
    priors = Priors.of(init_from, init_data, schema, sample)
    rate = rate or priors.rate
    sizes = _Sizes(
        len(rows), rate * (1 - rate), 8 * aggregators / epsilon**2, max_tables, max_buckets
    )

    buckets = _buckets(data, rows, schema, columns, sizes)
    cells_of = {
        name: own.table.cells(slots_of(sample, schema, schema.features.index(own.column))[:, 0])
        for name, own in buckets.items()
    }
    counts = {n: np.bincount(cells_of[n], minlength=own.count) for n, own in buckets.items()}
    groups = {n: _groups(own, counts[n], priors.effects(own)) for n, own in buckets.items()}
    candidates = [_Candidate((n,), own * (1 - own / own.sum())) for n, own in counts.items()]
    candidates += _pairs(
        {n: groups[n][cells_of[n]] for n in priors.strongest(buckets)[:_MOST_PAIRED]}
    )
    shares = _shares(candidates, priors, sizes, len(rows) / len(sample))

    chosen = [
        (each.columns, share) for each, share in zip(candidates, shares, strict=True) if share
    ]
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
    """The log's rows, a row's curvature, the noise's variance at all of epsilon, and the limits."""

    rows: int
    curvature: float
    variance: float
    most_tables: int
    most_buckets: int


class _Candidate(NamedTuple):
    """A table, and the sampled rows in each bucket, less those that tell nothing new."""

    columns: tuple[str, ...]
    counts: np.ndarray


def _usable_columns(schema: Schema) -> list[Column]:
    columns = [column for column in schema.public if column.kind != "tokens"]
    if not columns:
        raise InputError(
            f"Totals can use only public numbers and ids, and the schema {schema.name} has none. "
            'Give role = "public" to the columns that you know of each impression.'
        )
    if others := [column.name for column in schema.features if column not in columns]:
        log.info(f"Left out, since they are sensitive or lists: {', '.join(others)}.")
    return columns


def _buckets(
    data: Data, rows: Table, schema: Schema, columns: Sequence[Column], sizes: _Sizes
) -> dict[str, Buckets]:
    """For the noise of an even split of epsilon, and for half of the buckets."""
    tables = min(len(columns), sizes.most_tables)
    signal = sizes.curvature / (math.sqrt(sizes.variance) * tables)
    most = max(sizes.most_buckets // max(tables // 2, min(tables, 2)), 4)
    buckets = {}
    ids = {}
    for column in columns:
        number = schema.features.index(column)
        of = Tally.of_numbers if column.kind == "numeric" else Tally.of
        tally = total(of(slots_of(block, schema, number)[:, 0].copy()) for block in rows.blocks())
        if column.kind == "numeric":
            pieces = min(int(np.clip(sizes.rows * signal / 10, *_PIECES)), most // 2)
            buckets[column.name] = Buckets(
                schema, column, edges=_edges(tally, column, pieces)[: most - 2]
            )
        else:
            ids[column.name] = tally.commonest(most - 1, max(_LEAST_SIGNAL / signal, 2))
    for name, values in _spellings(data, schema, ids).items():
        buckets[name] = Buckets(schema, next(c for c in columns if c.name == name), values)
    return {column.name: buckets[column.name] for column in columns}


def _edges(tally: Tally, column: Column, pieces: int) -> list[float]:
    """At the quantiles, and around each frequent value. None is near a value, to round alike."""
    values, counts = (each[tally.values != 0] for each in (tally.values, tally.counts))
    if values.size < 2:
        return []
    shares = counts / counts.sum()
    quantiles = np.searchsorted(shares.cumsum(), np.arange(1, pieces) / pieces)
    frequent = np.flatnonzero(shares > 0.5 / pieces)
    above = np.unique(np.clip([*quantiles + 1, *frequent, *frequent + 1], 1, values.size - 1))
    raw = decoded_numbers(values, column)
    edges = np.array([_shortest_between(raw[n - 1], raw[n]) for n in above])
    return edges[
        np.unique(encoded_numbers(edges, column).astype("f4"), return_index=True)[1]
    ].tolist()


def _shortest_between(low: float, high: float) -> float:
    middle = (low + high) / 2
    rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 18))
    return next(each for each in rounded if abs(each - middle) <= (high - low) / 4)


def _spellings(
    data: Data, schema: Schema, ids: Mapping[str, np.ndarray]
) -> dict[str, list[list[str]]]:
    """For each column, how SQL would write each of its ids, unless one of those is unusual text."""

    def work(_: Table, block: Block | None) -> list[tuple[str, int, str]]:
        assert block
        found = []
        for name in ids:
            values = pc.unique(cells.plain(block.columns[name]))
            own = ids_of(fingerprints(values, schema.markers, schema.token_rules))
            is_listed = np.isin(own, ids[name])
            texts = _as_in_sql(values.filter(is_listed))
            found += [
                (name, id, text)
                for id, each in zip(own[is_listed].tolist(), texts, strict=True)
                for text in each
            ]
        return found

    by_id: dict[str, dict[int, dict[str, None]]] = {name: {} for name in ids}
    blocks = Scan(schema, Wanted(tuple(ids)), work=work).results(Found.find(data)) if ids else ()
    for name, id, text in itertools.chain.from_iterable(blocks):
        by_id[name].setdefault(id, {})[text] = None
    spelled = {name: [list(own[id]) for id in sorted(own)] for name, own in by_id.items()}
    return {
        n: [each for each in own if all(map(is_plain_text, each))] for n, own in spelled.items()
    }


def _as_in_sql(values: pa.Array) -> list[list[str]]:
    """Databases write a whole float as 2 or as 2.0, and a truth as true or as 1."""
    texts = cells.to_text(values, TOKEN_RULES).to_pylist()
    if pa.types.is_floating(values.type):
        return [[text, f"{text}.0"] if text.lstrip("-").isdigit() else [text] for text in texts]
    if {text.lower() for text in texts} <= {*_TRUTHS, ""}:
        return [[text, *_TRUTHS.get(text.lower(), ())] for text in texts]
    return [[text] for text in texts]


def _groups(buckets: Buckets, counts: np.ndarray, effects: np.ndarray | None) -> np.ndarray:
    """Of about equally many rows, by size or by effect. Else the commonest ids, and the rest."""
    if buckets.is_number or (effects is not None and counts.size > _GROUPS):
        order = np.arange(counts.size) if buckets.is_number else np.argsort(np.asarray(effects))
        ranks = np.empty(counts.size)
        ranks[order] = (counts[order].cumsum() - counts[order] / 2) / counts.sum()
        return np.unique(np.minimum(ranks * _GROUPS, _GROUPS - 1).astype(int), return_inverse=True)[
            1
        ]
    commonest = 1 + np.argsort(-counts[1:], kind="stable")[: _GROUPS - 1]
    commonest = commonest[counts[commonest] > counts.sum() / _GROUPS**2]
    groups = np.zeros(counts.size, int)
    groups[commonest] = 1 + np.arange(commonest.size)
    return groups


def _pairs(groups: Mapping[str, np.ndarray]) -> list[_Candidate]:
    """A bucket that holds most of one of its groups tells nothing that the columns do not."""
    candidates = []
    for one, other in itertools.combinations(groups, 2):
        cell = groups[one] * _GROUPS + groups[other]
        counts = np.bincount(cell, minlength=_GROUPS**2).reshape(_GROUPS, -1)
        counts = counts[: groups[one].max() + 1, : groups[other].max() + 1]
        new = [1 - counts / np.maximum(counts.sum(axis, keepdims=True), 1) for axis in (0, 1)]
        candidates.append(_Candidate((one, other), (counts * new[0] * new[1]).ravel()))
    return candidates


def _shares(
    candidates: Sequence[_Candidate], priors: Priors, sizes: _Sizes, growth: float
) -> np.ndarray:
    """Of epsilon, for each candidate. Within the limits, those that gain most come first."""
    variances = sizes.variance / np.maximum(_SHARES, 1e-12) ** 2
    gains = np.empty((len(candidates), _SHARES.size))
    for gain, (columns, counts) in zip(gains, candidates, strict=True):
        h = growth * sizes.curvature * counts[:, None, None]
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
