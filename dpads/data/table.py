"""Encoded rows."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dpads.data.column import ROLES
from dpads.data.raw import value_slots
from dpads.data.schema import Schema
from dpads.errors import InputError
from dpads.mapped import window
from dpads.workers import Workers

BLOCK_ROWS = 1 << 16
LONG_BLOCK_ROWS = 1 << 20  # Worth a task on a cluster.


class Selection:
    """Some rows of an array, in rising order, which are read only when they are asked for."""

    def __init__(self, array: np.ndarray, rows: np.ndarray) -> None:
        self._array = array  # The array may itself be a selection.
        self._rows = rows
        self.shape = (len(rows), *array.shape[1:])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return self._array.take(self._rows[rows], axis=0)

    def __array__(self) -> np.ndarray:
        return self[:]

    def take(self, rows: np.ndarray, axis: int) -> np.ndarray:
        return self[rows]

    def window(self, start: int, stop: int) -> "Selection":
        rows = self._rows[start:stop]
        first, last = rows[[0, -1]] if rows.size else (0, -1)
        return Selection(window(self._array, first, last + 1), rows - first)


class Joined:
    """Arrays end to end, whose rows are read only when they are asked for."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._arrays = arrays
        self._starts = np.cumsum([0, *map(len, arrays)])
        self.shape = (int(self._starts[-1]), *arrays[0].shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        if isinstance(rows, slice) and rows == slice(None):
            return np.concatenate([np.array(array[:]) for array in self._arrays])
        if isinstance(rows, slice):
            return self.take(np.arange(*rows.indices(len(self))), axis=0)
        return self.take(np.flatnonzero(rows) if rows.dtype == bool else rows, axis=0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def take(self, rows: np.ndarray, axis: int) -> np.ndarray:
        order = np.argsort(rows, kind="stable")
        rising = rows[order]
        cuts = np.searchsorted(rising, self._starts)
        if cuts[0] or cuts[-1] < len(rows):
            raise IndexError(f"A row is not one of the {len(self)}.")
        taken = np.empty((len(rows), *self.shape[1:]), self._arrays[0].dtype)
        for part in np.flatnonzero(np.diff(cuts)):
            own = slice(cuts[part], cuts[part + 1])
            taken[order[own]] = self._arrays[part].take(rising[own] - self._starts[part], axis=0)
        return taken

    def window(self, start: int, stop: int) -> Any:
        first, last = np.searchsorted(self._starts[1:-1], [start, stop - 1], "right")
        starts = self._starts[first : max(first, last) + 1]
        parts = [
            window(array, max(start - before, 0), min(stop - before, len(array)))
            for array, before in zip(self._arrays[first:], starts, strict=False)
        ]
        return Joined(parts) if len(parts) > 1 else parts[0]


class Blanked:
    """An array with zeros in some slots, whose rows are read only when they are asked for."""

    def __init__(self, array: np.ndarray, slots: Sequence[int]) -> None:
        self._array = array
        self._slots = slots
        self.shape = array.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        taken = np.array(self._array[rows])
        taken[:, self._slots] = 0
        return taken

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self[:]

    def take(self, rows: np.ndarray, axis: int) -> np.ndarray:
        return self[rows]

    def window(self, start: int, stop: int) -> "Blanked":
        return Blanked(window(self._array, start, stop), self._slots)


@dataclass(frozen=True)
class Table:
    """A model's two inputs, with whatever else the log has.

    `labels` are as in `dpads.data.labels`. A row with NaN for all is masked: it stays in the table
    but must not be learned from (see `dpads.data.selection`). `users` holds fingerprints, 0 where
    there is no id. `weights` are from 0 to 1. The inputs may be larger than memory, as mapped
    arrays, `Joined` or `Blanked` ones or `Selection`s, so read them by `blocks` or `take`.

    Attributes:
        delays: [rows, late labels], the seconds until each conversion, or NaN.
        consents: true for a row that needs no protection.
        arrived: [rows, 3, labels], the share of conversions that have come by each row's age, with
            its haste and centre, once a run has measured them: see `dpads.linear.channel`.
    """

    public: Any
    sensitive: Any
    labels: np.ndarray | None = None
    users: np.ndarray | None = None
    times: np.ndarray | None = None
    weights: np.ndarray | None = None
    delays: Any = None
    consents: Any = None
    arrived: Any = None

    @classmethod
    def concatenate(cls, tables: Iterable["Table"]) -> "Table":
        """Joins blocks, keeping the fields that all of them have."""
        parts: dict[str, list] = {}
        for table in tables:
            for name, array in vars(table).items():
                parts.setdefault(name, []).append(array)
        return cls(
            **{
                name: np.concatenate(parts.pop(name))
                for name in list(parts)
                if all(array is not None for array in parts[name])
            }
        )

    def __len__(self) -> int:
        return len(self.public)

    @property
    def fields(self) -> dict[str, Any]:
        return {name: array for name, array in vars(self).items() if array is not None}

    def require_labels(self) -> np.ndarray:
        if self.labels is None:
            raise InputError("The rows have no labels.")
        return self.labels

    def is_labelled(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Whether each of these rows has any label."""
        known = ~np.isnan(self.require_labels()[rows])
        return known if known.ndim == 1 else known.any(1)

    def take(self, rows: np.ndarray | slice) -> "Table":
        return self.with_each(lambda array: array[rows])

    def with_each(self, change: Callable[[Any], Any]) -> "Table":
        return replace(self, **{name: change(array) for name, array in self.fields.items()})

    def window(self, start: int, stop: int) -> "Table":
        """A run of rows, which must be `read`. A cluster gets those in files by their paths."""
        return self.with_each(lambda array: window(array, start, min(stop, len(self))))

    def windows(self, size: int) -> Iterator["Table"]:
        return (self.window(start, start + size) for start in range(0, len(self), size))

    def thin(self) -> "Table":
        """Without the features."""
        none = np.empty((len(self), 0), np.float32)
        return replace(self, public=none, sensitive=none)

    def read(self) -> "Table":
        return self.take(slice(None))

    def select(self, chosen: np.ndarray) -> "Table":
        """The rows where `chosen` is true, without a copy of their inputs."""
        rows = np.flatnonzero(chosen)
        are_plain = all(isinstance(array, np.ndarray) for array in self.fields.values())
        if are_plain and rows.size and rows[-1] - rows[0] < rows.size:  # As in a sorted log.
            return self.take(slice(rows[0], rows[-1] + 1))
        inputs = ("public", "sensitive")
        fields: dict[str, Any] = {
            k: Selection(a, rows) if k in inputs else a[rows] for k, a in self.fields.items()
        }
        return Table(**fields)

    def as_read(self, schema: Schema) -> "Table":
        """The rows as a model of this schema takes them: its `unread` features are missing."""
        inputs = zip((self.public, self.sensitive), schema.unread_slots, strict=True)
        public, sensitive = (Blanked(array, slots) if slots else array for array, slots in inputs)
        return replace(self, public=public, sensitive=sensitive)

    def blocks(self, size: int = BLOCK_ROWS) -> Iterator["Table"]:
        return map(Table.read, self.windows(size))

    def digest(self) -> str:
        return Digest().update(self).hex()


class Digest:
    """A SHA-256 of encoded rows that does not depend on how they were cut into blocks."""

    def __init__(self) -> None:
        self._hashes = {name: hashlib.sha256() for name in ("public", "sensitive", "labels")}

    def update(self, table: Table) -> "Digest":
        for block in table.blocks():
            for name, array in block.fields.items():
                if name not in ("users", "times"):
                    running = self._hashes.setdefault(name, hashlib.sha256())
                    running.update(np.ascontiguousarray(array).ravel().data)
        return self

    def hex(self) -> str:
        digests = (running.digest() for running in self._hashes.values())
        return hashlib.sha256(b"".join(digests)).hexdigest()


def digest_by_parts(table: Table, workers: Workers) -> str:
    """A SHA-256 of all fields, which workers share the work of."""
    parts = workers.map(_digest_of_fields, list(table.windows(LONG_BLOCK_ROWS)))
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def _digest_of_fields(table: Table) -> str:
    return digest_of(array for block in table.blocks() for array in block.fields.values())


def blocks_of(array: Any, size: int = LONG_BLOCK_ROWS) -> Iterator[np.ndarray]:
    """Like `Table.blocks`, of one field."""
    return (block.public for block in Table(array, None).blocks(size))


def made_up_rows(schema: Schema, rows: int) -> list[np.ndarray]:
    """A model's two inputs, with numbers and ids of ordinary size."""
    rng = np.random.default_rng(0)
    inputs = []
    for columns in (schema.public, schema.sensitive):
        numeric = np.repeat([not c.holds_ids for c in columns], [c.width for c in columns])
        values = rng.uniform(1, 6, (rows, numeric.size))
        inputs.append(np.where(numeric, values, np.floor(values)).astype(np.float32))
    for given, column, _ in schema.raw_inputs:
        # Every table has rows for the integers 0 and 1.
        numbers = rng.integers(2 if given.form == "integer" else 99, size=rows * column.width)
        slots = numbers if given.form == "number" else value_slots(pa.array(numbers), given, schema)
        side = ROLES.index(column.role)
        inputs[side] = np.hstack([inputs[side], slots.reshape(rows, -1).astype(np.float32)])
    return inputs


def digest_of(arrays: Iterable[np.ndarray]) -> str:
    """A SHA-256 of the arrays' contents."""
    running = hashlib.sha256()
    for array in arrays:
        values = np.ascontiguousarray(array).reshape(-1)
        for block in blocks_of(values):
            running.update(block.view(np.uint8).data)
    return running.hexdigest()
