"""The linear fit of a log in which some rows need no protection.

    model = free + (private - free) - (control - free)

`free` is a fit of the consenting rows without noise, which chooses features and crosses at no cost.
`private` starts from it, and fits all rows with the whole budget. So it finds what the free fit has
missed, and how those who do not consent differ.

By user, the cap and the clip pull `private` towards light users. `control` is the same fit of the
consenting rows, with a cap and a clip like those but no noise, so it has that pull alone. By row
there is none.

Only `private` reads a protected row.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from dpads.data.encoding import ID_COUNT, ids_of
from dpads.data.table import Table
from dpads.linear.by_row import Start
from dpads.linear.channel import Channel
from dpads.linear.check import evidence, evidence_of
from dpads.linear.fit import fit_after, fit_head, with_room_for_crosses
from dpads.linear.model import ColumnTable, Fitted, Head, Parts
from dpads.linear.offsets import History, OffsetRule, personal_offsets
from dpads.linear.settings import LinearSettings
from dpads.linear.sums import Sums
from dpads.linear.targets import exact_targets

_FEWEST_UNITS = 100
_LEAST_EVIDENCE = 0.25  # Of the consenting units, beside that of all units under noise.


def is_worth_a_fit(consenting: int, units: int, mu: float) -> bool:
    """Whether so many consenting units are a better start than none."""
    has_enough = evidence_of(consenting, math.inf) >= _LEAST_EVIDENCE * evidence_of(units, mu)
    return mu < math.inf and consenting >= _FEWEST_UNITS and has_enough


def fit_with_consent(
    free: Sums,
    private: Sums,
    control: Sums | None,
    settings: LinearSettings,
    labelled: float | None,
    start: Head | None,
) -> Fitted:
    """The arguments after the sums are those of `fit_head`."""
    first = fit_head(free, replace(settings, is_for_others=True), labelled, start)
    if evidence(private) > evidence(free):
        first = Fitted(with_room_for_crosses(first.head, evidence(private)), first.factor)
    model = fit_after(private, first, settings, labelled)
    if control is None:
        return model
    pulled = fit_after(control, first, replace(settings, crosses=0), labelled)
    head = _combined([model.head, first.head, pulled.head], [1, 1, -1])
    return Fitted(head, model.factor + first.factor - pulled.factor)


def _combined(heads: Sequence[Head], factors: Sequence[float]) -> Head:
    """The sum of the heads times the factors. The first has all crosses, and the others' groups."""
    by_column = zip(*(head.columns for head in heads), strict=True)
    by_parts: dict[Parts, np.ndarray] = {}
    for head, factor in zip(heads, factors, strict=True):
        for cross in head.crosses:
            by_parts[cross.parts] = by_parts.get(cross.parts, 0) + factor * cross.weights
    return Head(
        [_combined_table(tables, factors) for tables in by_column],
        [replace(cross, weights=by_parts[cross.parts]) for cross in heads[0].crosses],
        float(np.dot([head.intercept for head in heads], factors)),
    )


def _combined_table(tables: Sequence[ColumnTable], factors: Sequence[float]) -> ColumnTable:
    """A later fit only splits a table's cells, so all fit into their common finest ones."""
    modulus = max(table.modulus for table in tables)
    if len({table.modulus for table in tables}) > 1:
        tables = [table.with_all_codes(modulus) for table in tables]
    keys = np.unique(np.concatenate([table.keys for table in tables]))
    split = [table.with_codes(keys) if modulus else table.with_edges(keys) for table in tables]
    weights = np.dot(factors, [table.weights for table in split])
    return replace(split[0], weights=weights).pruned()


def with_users_weights(
    start: Start, rows: Table, channel: Channel | None, rule: OffsetRule, column: int
) -> Head:
    """The start's head, with a weight for each user of these consenting rows.

    It is the offset that those rows would give as a history. Any other user's is 0.

    Args:
        column: the number of the users' ids among `Schema.features`.
    """
    assert start.model
    rows = rows.select(np.asarray(rows.users) != 0)
    if not (len(rows) and rule.trust):
        return start.model.head
    logits = np.concatenate([start.logits_of(block) for block in rows.blocks()])
    labels, counted = exact_targets(rows, start.schema, start.head, channel, logits)
    owners, ids = pd.factorize(ids_of(np.asarray(rows.users)), sort=True)
    history = History(owners, logits, labels, counted, np.zeros(len(rows), bool))
    weights = np.append(0, personal_offsets(history, rule))
    columns = list(start.model.head.columns)
    columns[column] = replace(ColumnTable.of(ID_COUNT + 1, ids), weights=weights)
    return replace(start.model.head, columns=columns)
