"""How one public column's values fall into buckets, in dpads and in SQL."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from dpads.data.column import Column
from dpads.data.encoding import ID_COUNT, encoded_numbers, fingerprints, ids_of
from dpads.data.formats.cells import numeric_markers
from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.linear.crosses import COARSE
from dpads.linear.model import ColumnTable, slots_of


@dataclass(frozen=True, eq=False)
class Buckets:
    """A column's buckets, which are the cells of its table in the model.

    Attributes:
        values: of an id. The bucket i + 1 has the value whose spellings are `values[i]`, and the
            bucket 0 has all others. "" is a missing value.
        edges: of a number. One with i edges at or below it is in the bucket i + 1, and a missing
            one in the bucket 0.
        groups: each bucket's, in a table of two columns.
    """

    schema: Schema
    column: Column
    values: Sequence[Sequence[str]] = ()
    edges: Sequence[float] = ()
    groups: Sequence[int] = ()

    @property
    def is_number(self) -> bool:
        return self.column.kind == "numeric"

    @property
    def count(self) -> int:
        return len(self.edges) + 2 if self.is_number else len(self.values) + 1

    @cached_property
    def table(self) -> ColumnTable:
        """Without weights. Raises `ValueError` unless its cells are these buckets, in order."""
        if self.is_number:
            table = ColumnTable.of(0, encoded_numbers(np.array(self.edges, float), self.column))
        else:
            firsts = pa.array([spellings[0] for spellings in self.values], pa.string())
            prints = fingerprints(firsts, self.schema.markers, self.schema.token_rules)
            table = ColumnTable.of(ID_COUNT + 1, ids_of(prints))
        if not (np.diff(table.keys) > 0).all() or min(self.groups, default=0) < 0:
            raise ValueError(f"the buckets of {self.column.name} are not in order")
        groups = table.groups.copy()
        groups[COARSE] = self.groups or 0
        return replace(table, groups=groups)

    @property
    def number(self) -> int:
        """The column's, among `Schema.features`."""
        return self.schema.features.index(self.column)

    def of_rows(self, rows: Table) -> np.ndarray:
        return self.table.cells(slots_of(rows, self.schema, self.number)[:, 0])

    def to_dict(self) -> dict[str, Sequence]:
        own = {"edges": self.edges} if self.is_number else {"values": self.values}
        return {**own, "groups": self.groups} if self.groups else dict(own)

    def sql(self, grouped: bool) -> str:
        """An expression for a row's bucket, or for its group."""
        results = self.groups if grouped else range(self.count)
        name = identifier(self.column.name)
        if self.is_number:
            name = f"CAST({name} AS DOUBLE PRECISION)"
            markers = (f" OR {name} = {each!r}" for each in numeric_markers(self.schema.missing))
            cases = [(f"{name} IS NULL{''.join(markers)}", results[0])]
            steps = zip(self.edges, results[1:], results[2:], strict=False)
            cases += [(f"{name} < {edge!r}", own) for edge, own, after in steps if own != after]
            rest = results[-1]
        else:
            by_result: dict[int, list[str]] = {}
            for spellings, result in zip(self.values, results[1:], strict=True):
                by_result.setdefault(result, []).extend(map(_literal, spellings))
            rest = results[0]
            by_result.pop(rest, None)
            text = f"COALESCE(CAST({name} AS VARCHAR), '')"
            cases = [(f"{text} IN ({', '.join(own)})", n) for n, own in by_result.items()]
        whens = " ".join(f"WHEN {condition} THEN {result}" for condition, result in cases)
        return f"CASE {whens} ELSE {rest} END" if cases else str(rest)


def identifier(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def is_plain_text(text: str) -> bool:
    """Whether all dialects of SQL read it alike. Some take a backslash for an escape."""
    return text.isprintable() and "\\" not in text


def _literal(text: str) -> str:
    return "'{}'".format(text.replace("'", "''"))
