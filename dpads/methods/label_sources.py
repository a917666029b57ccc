"""What a run needs of a log whose labels are late or randomized, or some of whose rows consent."""

import numpy as np

from dpads.data.ads.units import require_seconds
from dpads.data.late import (
    Moment,
    as_known,
    is_mature,
    rows_to_score,
    seconds_of,
    shown,
    slowest_label,
)
from dpads.data.schema import Schema
from dpads.data.storage.sources import Data
from dpads.data.table import Table
from dpads.errors import InputError


def as_seen(
    table: Table, data: Data, schema: Schema, moment: Moment | None
) -> tuple[Table, float | None]:
    """The rows of `data` as they were known then, and that time if any label is late."""
    as_of = seconds_of(moment, schema)
    if not schema.late_labels:
        return table, None
    times = np.asarray(table.times)
    require_seconds(times, data, schema, "A late label")
    as_of = float(times.max()) if as_of is None else as_of
    return as_known(table, schema, as_of), as_of


def scored_rows(table: Table, schema: Schema, as_of: float | None) -> Table:
    """Those whose labels are final. Rows after `as_of` show that their log was taken later."""
    if as_of is None:
        return table
    return table.select(rows_to_score(table, schema, max(as_of, np.asarray(table.times).max())))


def require_mature_rows(table: Table, schema: Schema, as_of: float) -> None:
    if not is_mature(np.asarray(table.times), schema, as_of).any():
        label = slowest_label(schema)
        raise InputError(
            f"As of {shown(as_of)}, no row is {label.window} old, so nothing tells how many "
            f"conversions of {label.name} are still to come. Add older rows, shorten the window, "
            "give a later --as-of if the log records later conversions, or start from a run that "
            "has measured the delays."
        )


def require_protected_rows(table: Table, schema: Schema) -> None:
    column = schema.find("consent")
    if column and table.consents.all():
        raise InputError(
            f"Every row has {column.name} = 1, so a guarantee would cover none. Check that column, "
            "or train with --method non-private."
        )
