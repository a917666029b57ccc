"""The linear fit of a log in which some rows need no protection.

    model = free + share (private - control)

`free` is a fit of the consenting rows without noise. It chooses the features and the crosses.
`private` starts from it, and fits the other rows with the whole budget. So it finds what the free
fit has missed, and how those who do not consent differ. `share` is their part of the rows.

By user, the cap and the clip pull `private` towards light users. `control` is the same fit of the
consenting rows, with a cap and a clip like those but no noise, so it has that pull alone. By row
there is none, and it is `free`.

Only `private` reads a protected row.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from dpads.data.encoding import ID_COUNT, ids_of
from dpads.data.table import Table
from dpads.linear.by_row import Start
from dpads.linear.channel import Channel
from dpads.linear.fit import fit_after, fit_head
from dpads.linear.model import ColumnTable, Cross, Fitted, Head
from dpads.linear.offsets import History, OffsetRule, personal_offsets
from dpads.linear.settings import LinearSettings
from dpads.linear.sums import Sums
from dpads.linear.targets import exact_targets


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
    settings = replace(settings, crosses=0)
    share = private.rows / (private.rows + free.rows)
    models = [
        fit_after(private, first, settings, labelled),
        first,
        fit_after(control, first, settings, labelled) if control else first,
    ]
    factors = [share, 1, -share]
    head = _combined([model.head for model in models], factors)
    return Fitted(head, float(np.dot([model.factor for model in models], factors)))


def _combined(heads: Sequence[Head], factors: Sequence[float]) -> Head:
    """The sum of the heads times the factors. They have the same crosses, of the same groups."""
    columns = [
        _combined_table(own, factors) for own in zip(*(h.columns for h in heads), strict=True)
    ]
    crosses = [
        Cross(own[0].parts, np.tensordot(factors, [cross.weights for cross in own], 1))
        for own in zip(*(head.crosses for head in heads), strict=True)
    ]
    return Head(columns, crosses, float(np.dot([head.intercept for head in heads], factors)))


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
