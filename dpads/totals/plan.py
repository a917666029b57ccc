"""A plan of totals: its tables, their buckets and their shares of epsilon; and its file."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from dpads.data.ads.scan import Found, Scan
from dpads.data.formats.block import Block
from dpads.data.formats.header import Wanted
from dpads.data.schema import Schema
from dpads.data.storage.sources import Data, find_sources
from dpads.data.table import Table, digest_of
from dpads.errors import InputError, naming_damage, require_between, require_choice
from dpads.files import new_output, read_json, write_json
from dpads.privacy.randomness import Key
from dpads.privacy.statements.statement import Statement
from dpads.runs.predictions import require_other_names
from dpads.totals.buckets import Buckets, identifier

FORMAT_VERSION = 1
MOST_EPSILON = 4294  # As in the W3C Attribution draft, which counts millionths in 32 bits.
MOST_BUCKETS = 6000  # The fit holds a few numbers for each pair of them.
SIMULATED = "dpads totals simulate"
SEEDED_SIMULATION = f"{SIMULATED}, with a seed"
_STEPS = 2**16  # To a value's `max`, since totals are whole numbers.


@dataclass(frozen=True)
class PlannedTable:
    """One histogram of the label: by a column's buckets, or by two columns' groups."""

    name: str
    columns: tuple[str, ...]
    epsilon: float


@dataclass(frozen=True)
class Origin:
    """The earlier run that a plan was chosen with. `relation` is as in `lineage.after`."""

    run: str
    privacy: Statement
    relation: str | None


@dataclass(frozen=True, eq=False)
class TotalsPlan:
    """The totals to ask for. `dpads.plan_totals` makes one.

    Attributes:
        buckets: by the name of each column that a table has.
        aggregators: how many each add all of the noise.
    """

    schema: Schema
    buckets: Mapping[str, Buckets]
    tables: Sequence[PlannedTable]
    aggregators: int = 1
    origin: Origin | None = None

    def __repr__(self) -> str:
        counts = f"{len(self.tables)} tables, {sum(map(self.size, self.tables)):,} buckets"
        return f"TotalsPlan({self.schema.label.name}, epsilon {self.epsilon:g}, {counts})"

    @property
    def epsilon(self) -> float:
        """Of all tables together. Each one's is a whole number of millionths."""
        return sum(round(table.epsilon * 1e6) for table in self.tables) / 1e6

    @property
    def wanted(self) -> Wanted:
        """What is read of the impressions."""
        exposure = self.schema.exposure(self.schema.label)
        return Wanted(tuple(dict.fromkeys([*self.buckets, *([exposure.name] if exposure else [])])))

    def shape(self, table: PlannedTable) -> tuple[int, ...]:
        own = [self.buckets[name] for name in table.columns]
        return tuple(max(each.groups) + 1 for each in own) if own[1:] else (own[0].count,)

    def size(self, table: PlannedTable) -> int:
        return math.prod(self.shape(table))

    def noise_scale(self, table: PlannedTable) -> float:
        """Of one aggregator's Laplace noise: the draft's 2 maxValue / epsilon."""
        return 2 * self.schema.label.bound / table.epsilon

    def sql(self, table: PlannedTable) -> str:
        """The query for one table, in standard SQL. The clean room must add the noise."""
        label = self.schema.label
        first, *other = (self.buckets[n].sql(len(table.columns) > 1) for n in table.columns)
        bucket = f"({first}) * {self.shape(table)[1]} + ({other[0]})" if other else first
        value = identifier(label.name)
        if label.type == "binary":
            value = f"CAST({value} AS INTEGER)"
        else:
            value = f"CASE WHEN {value} > {label.bound!r} THEN {label.bound!r} ELSE {value} END"
        return (
            f"SELECT '{table.name}' AS \"table\", bucket, SUM(amount) AS total FROM "
            f"(SELECT {bucket} AS bucket, {value} AS amount FROM impressions) AS assigned "
            "GROUP BY bucket"
        )

    def assign(self, data: Data, keep: Sequence[str] = ()) -> pd.DataFrame:
        """For each row, in order, the columns in `keep` and its bucket in each table."""
        keep = [keep] if isinstance(keep, str) else keep
        frames = (
            pd.DataFrame({**{n: block.columns[n].to_pandas() for n in keep}, **buckets})
            for block, buckets in self.assign_blocks(data, keep)
        )
        return pd.concat(frames, ignore_index=True)

    def assign_blocks(
        self, data: Data, keep: Sequence[str] = ()
    ) -> Iterator[tuple[Block, pd.DataFrame]]:
        """Streams blocks of raw rows, with the columns in `keep`, beside their buckets."""
        names = [table.name for table in self.tables]
        require_other_names(keep, names)
        if keep:
            find_sources(data, warn=False)  # Refuses a store, which has no raw columns.

        def work(rows: Table, block: Block | None) -> tuple[Block, pd.DataFrame]:
            kept = block.select(keep) if block else Block({}, len(rows), str)
            return kept, pd.DataFrame(dict(zip(names, self._of_rows(rows), strict=True)))

        return Scan(self.schema, self.wanted, work=work, also=keep).results(Found.find(data))

    def simulate(self, data: Data, seed: int | None = None) -> pd.DataFrame:
        """The totals of labelled rows, with discrete Laplace noise of each table's scale.

        They are private for one row's label. With `seed`, that holds only while it is secret.
        """
        key = Key.new(seed)
        label = self.schema.label
        step = label.bound / _STEPS if label.type == "value" else 1
        sizes = list(map(self.size, self.tables))

        def work(rows: Table, _: Block | None) -> np.ndarray:
            steps = np.rint(np.nan_to_num(rows.require_labels()).astype(float) / step)
            steps = np.minimum(steps, round(label.bound / step))
            by_table = zip(self._of_rows(rows), sizes, strict=True)
            return np.concatenate([np.bincount(own, steps, size) for own, size in by_table])

        wanted = Wanted((label.name, *self.wanted.required))
        totals: Any = sum(Scan(self.schema, wanted, work=work).results(Found.find(data)))
        key = key.derive(digest_of([totals]), repr(self.to_dict()))  # Or a seed's noise cancels.
        for table, own in zip(self.tables, np.split(totals, np.cumsum(sizes)), strict=False):
            for aggregator in range(self.aggregators):
                noise = key.derive(table.name, aggregator)
                own += noise.whole_laplace(own.size, self.noise_scale(table) / step)
        return pd.DataFrame(
            {
                "table": np.repeat([table.name for table in self.tables], sizes),
                "bucket": np.concatenate(list(map(np.arange, sizes))),
                "total": totals * step if label.type == "value" else totals.astype(np.int64),
                "added_by": SIMULATED if seed is None else SEEDED_SIMULATION,
            }
        )

    def _of_rows(self, rows: Table) -> Iterator[np.ndarray]:
        """For each table, the rows' buckets."""
        cells = {name: own.of_rows(rows) for name, own in self.buckets.items()}
        for table in self.tables:
            if len(table.columns) == 1:
                yield cells[table.columns[0]]
            else:
                groups = [np.take(self.buckets[name].groups, cells[name]) for name in table.columns]
                yield np.ravel_multi_index(groups, self.shape(table))

    def to_dict(self) -> dict[str, Any]:
        """What follows from the rest, such as the SQL, is for others, and is not read again."""
        stored = {
            "format_version": FORMAT_VERSION,
            "epsilon": self.epsilon,
            "max_value": self.schema.label.bound,
            "aggregators": self.aggregators,
            "tables": [
                {
                    **vars(table),
                    "buckets": self.size(table),
                    "noise_scale": self.noise_scale(table),
                    "sql": self.sql(table),
                }
                for table in self.tables
            ],
            "columns": {name: own.to_dict() for name, own in self.buckets.items()},
            "schema": self.schema.to_dict(),
        }
        if self.origin:
            stored["origin"] = {**vars(self.origin), "privacy": self.origin.privacy.to_dict()}
        return stored

    def save(self, path: str | PathLike[str]) -> None:
        """Writes a new JSON file."""
        with new_output(Path(path)) as draft:
            write_json(draft, self.to_dict())

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        stored = read_json(Path(path))
        with naming_damage(f"The plan {path}", passing=()):
            if stored["format_version"] != FORMAT_VERSION:
                raise ValueError(f"its version, {stored['format_version']!r}, needs a newer dpads")
            plan = cls._from_dict(stored)
            plan._require_sound(stored)
        return plan

    @classmethod
    def _from_dict(cls, stored: Mapping[str, Any]) -> Self:
        schema = Schema.from_dict(stored["schema"])
        public = {column.name: column for column in schema.public}
        buckets = {n: Buckets(schema, public[n], **own) for n, own in stored["columns"].items()}
        tables = [PlannedTable(t["name"], (*t["columns"],), t["epsilon"]) for t in stored["tables"]]
        origin = stored.get("origin")
        origin = origin and Origin(**{**origin, "privacy": Statement.from_dict(origin["privacy"])})
        return cls(schema, buckets, tables, stored["aggregators"], origin)

    def _require_sound(self, stored: Mapping[str, Any]) -> None:
        require_plannable(self.schema)
        require_choice("aggregators", repr(self.aggregators), ("1", "2"))
        require_between("The number of buckets", sum(map(self.size, self.tables)), 1, MOST_BUCKETS)
        for own in self.buckets.values():
            assert own.table
        names = {table.name for table in self.tables}
        if len(names) < len(self.tables) or len({t.columns for t in self.tables}) < len(names):
            raise ValueError("a table is there twice")
        for table, written in zip(self.tables, stored["tables"], strict=True):
            require_between(f"The epsilon of {table.name}", table.epsilon, 1e-6, MOST_EPSILON)
            is_as_written = math.isclose(self.noise_scale(table), written["noise_scale"])
            is_as_written &= self.size(table) == written["buckets"] and len(table.columns) < 3
            if not (is_as_written and re.fullmatch(r"\w+", table.name)):
                raise ValueError(f"the table {table.name} was changed")
        if not math.isclose(math.fsum(table.epsilon for table in self.tables), stored["epsilon"]):
            raise ValueError("its tables' epsilons do not add up to its own")


def require_plannable(schema: Schema) -> None:
    schema.require_plain_labels("a plan of totals")
    if len(schema.labels) > 1 or schema.find("weight"):
        raise InputError("Totals are of one label, without weights. Use a schema with just that.")
    exposure = schema.exposure(schema.label)
    if exposure and exposure.role != "public":
        raise InputError(
            f"Totals can use only public columns, and the exposure {exposure.name} is not."
        )
