"""Encoded rows."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dpads.errors import InputError


@dataclass(frozen=True)
class Table:
    """A model's two inputs, with whatever else the log has.

    A NaN label marks a blank: a row that keeps its place but must not be learned from (see
    `dpads.data.holdout`). `users` holds fingerprints, 0 where there is no id.
    """

    public: np.ndarray
    sensitive: np.ndarray
    labels: np.ndarray | None = None
    users: np.ndarray | None = None
    times: np.ndarray | None = None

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

    def require_labels(self) -> np.ndarray:
        if self.labels is None:
            raise InputError("The rows have no labels.")
        return self.labels

    def take(self, rows: np.ndarray | slice) -> "Table":
        return Table(**{k: array[rows] for k, array in vars(self).items() if array is not None})


class Digest:
    """A SHA-256 of encoded rows that does not depend on how they were cut into blocks."""

    def __init__(self) -> None:
        self._hashes = [hashlib.sha256() for _ in range(3)]

    def update(self, table: Table) -> "Digest":
        arrays = (table.public, table.sensitive, table.labels)
        for running, array in zip(self._hashes, arrays, strict=True):
            if array is not None and array.size:
                running.update(np.ascontiguousarray(array).data)
        return self

    def hex(self) -> str:
        return hashlib.sha256(b"".join(running.digest() for running in self._hashes)).hexdigest()


def digest_of(arrays: Iterable[np.ndarray]) -> str:
    """A SHA-256 of the arrays' contents."""
    running = hashlib.sha256()
    for array in arrays:
        running.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return running.hexdigest()
