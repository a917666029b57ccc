"""Chooses a public column's buckets from its values, and groups them for tables of two columns."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpads.data.ads.scan import Found, Scan
from dpads.data.column import Column
from dpads.data.encoding import decoded_numbers, encoded_numbers, fingerprints, ids_of
from dpads.data.formats import cells
from dpads.data.formats.block import Block
from dpads.data.formats.header import Wanted
from dpads.data.schema import TOKEN_RULES, Schema
from dpads.data.storage.sources import Data
from dpads.data.table import Table
from dpads.data.tally import Tally
from dpads.linear.model import slots_of
from dpads.totals.buckets import Buckets, is_plain_text
from dpads.workers import total

GROUPS = 8
_PIECES = (6, 48)  # Of a number, at least and at most.
# The signal of one piece of a number, and the least of an id with a bucket of its own.
_OF_A_PIECE, _OF_AN_ID = 10, 0.2
_TRUTHS = {"true": ("true", "1"), "false": ("false", "0")}


def choose_buckets(
    data: Data, rows: Table, schema: Schema, columns: Sequence[Column], signal: float, most: int
) -> dict[str, Buckets]:
    """`rows` are `data` as it is encoded.

    Args:
        signal: a row's curvature over the deviation of a total's noise.
        most: buckets of one column.
    """
    pieces = min(int(np.clip(len(rows) * signal / _OF_A_PIECE, *_PIECES)), most // 2)
    edges, ids = {}, {}
    for column in columns:
        number = schema.features.index(column)
        values = (slots_of(block, schema, number)[:, 0].copy() for block in rows.blocks())
        if column.kind == "numeric":
            tally = total(map(Tally.of_numbers, values))
            edges[column.name] = _edges(tally, column, pieces)[: most - 2]
        else:
            tally = total(map(Tally.of, values))
            ids[column.name] = tally.commonest(most - 1, max(_OF_AN_ID / signal, 2))
    spelled = _spellings(data, schema, ids) if ids else {}
    return {
        c.name: Buckets(schema, c, spelled.get(c.name, ()), edges.get(c.name, ())) for c in columns
    }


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
    _, distinct = np.unique(encoded_numbers(edges, column).astype("f4"), return_index=True)
    return edges[distinct].tolist()


def _shortest_between(low: float, high: float) -> float:
    middle = (low + high) / 2
    rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 18))
    return next(each for each in rounded if abs(each - middle) <= (high - low) / 4)


def _spellings(
    data: Data, schema: Schema, ids: Mapping[str, np.ndarray]
) -> dict[str, list[list[str]]]:
    """For each column, how SQL would write each of its ids, unless that is unusual text."""

    def found(block: Block) -> Iterator[tuple[str, int, str]]:
        for name, listed in ids.items():
            values = pc.unique(cells.plain(block.columns[name]))
            own = ids_of(fingerprints(values, schema.markers, schema.token_rules))
            is_listed = np.isin(own, listed)
            for id, texts in zip(own[is_listed], _as_in_sql(values.filter(is_listed)), strict=True):
                yield from ((name, int(id), text) for text in texts)

    scan = Scan(schema, Wanted(tuple(ids)), work=lambda _, block: block and list(found(block)))
    by_id: dict[str, dict[int, set[str]]] = {name: {} for name in ids}
    for name, id, text in chain.from_iterable(scan.results(Found.find(data))):
        by_id[name].setdefault(id, set()).add(text)
    return {
        name: [_in_order(own[id]) for id in sorted(own) if all(map(is_plain_text, own[id]))]
        for name, own in by_id.items()
    }


def _in_order(spellings: set[str]) -> list[str]:
    """The first must be read as this value under any token rules, so it is no added spelling."""
    return sorted(spellings, key=lambda text: (text in ("0", "1"), text))


def _as_in_sql(values: pa.Array) -> list[list[str]]:
    """Databases write a whole float as 2 or as 2.0, and a truth as true or as 1."""
    texts = cells.to_text(values, TOKEN_RULES).to_pylist()
    if pa.types.is_floating(values.type):
        return [[text, f"{text}.0"] if text.lstrip("-").isdigit() else [text] for text in texts]
    if all(text in ("", "true", "True", "TRUE", "false", "False", "FALSE") for text in texts):
        return [[text, *_TRUTHS.get(text.lower(), ())] for text in texts]
    return [[text] for text in texts]


def choose_groups(buckets: Buckets, counts: np.ndarray, effects: np.ndarray | None) -> np.ndarray:
    """Of about equally many rows, by size or by effect. Else the commonest ids, and the rest."""
    if buckets.is_number:
        return _even_groups(counts, np.arange(counts.size))
    if effects is not None and counts.size > GROUPS:
        return _even_groups(counts, np.argsort(effects))
    commonest = 1 + np.argsort(-counts[1:], kind="stable")[: GROUPS - 1]
    commonest = commonest[counts[commonest] > counts.sum() / GROUPS**2]
    groups = np.zeros(counts.size, int)
    groups[commonest] = 1 + np.arange(commonest.size)
    return groups


def _even_groups(counts: np.ndarray, order: np.ndarray) -> np.ndarray:
    ranks = np.empty(counts.size)
    ranks[order] = (counts[order].cumsum() - counts[order] / 2) / counts.sum()
    groups = np.minimum(ranks * GROUPS, GROUPS - 1).astype(int)
    return np.unique(groups, return_inverse=True)[1]
