"""An earlier run that a new one starts from, or uses."""

import json
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import product
from os import PathLike
from pathlib import Path
from typing import TypeAlias

import numpy as np

from dpads.data.schema import Schema, name_key
from dpads.data.table import Table, digest_of
from dpads.errors import InputError, require_choice
from dpads.linear.model import slots_of
from dpads.privacy.statements import lineage
from dpads.privacy.statements.statement import Statement
from dpads.runs.budget import BudgetSource, require_continued
from dpads.runs.folder import Release
from dpads.runs.released.base import ReleasedModel
from dpads.runs.seen_ids import SeenIds

ParentSource: TypeAlias = str | PathLike[str] | ReleasedModel

TELLING_ROWS = 2048
_TELLING_BYTES = 256  # That so many values of a column must take when they are compressed.
_COLUMNS = "columns "
_UNIT = "unit "
_SAMPLED_UNITS = 512  # An overlap with 1% of them is then nearly always seen.


def unit_sample(units: Iterable[np.ndarray]) -> list[str]:
    """Data digests that name some of these units, which are given as blocks of fingerprints."""
    least = np.zeros(0, np.uint64)
    for block in units:
        below = block if least.size < _SAMPLED_UNITS else block[block < least[-1]]
        least = np.union1d(least, below.astype(np.uint64))[:_SAMPLED_UNITS]
    return [f"{_UNIT}{unit:x}" for unit in least.tolist()]


def is_telling(values: np.ndarray) -> bool:
    """Whether they follow so little of a pattern that no other log has them by chance."""
    return len(zlib.compress(values.tobytes())) > _TELLING_BYTES


def column_digests(table: Table, schema: Schema) -> str:
    """A data digest that leaves out the labels, which a later export or noisy totals lack.

    It has the number of rows, and for each column that was read a digest of its first values.
    """
    first = table.take(slice(TELLING_ROWS))
    columns = {name_key(c.name): slots_of(first, schema, n) for n, c in enumerate(schema.features)}
    if first.times is not None:
        columns[name_key(schema.time.name)] = first.times
    digests = {
        name: "!" * is_telling(own) + digest_of([np.ascontiguousarray(own)])[:16]
        for name, own in columns.items()
        if own.any()
    }
    return _COLUMNS + json.dumps([len(table), digests])


def _is_same_log(one: str, other: str) -> bool:
    """By two `column_digests`: all columns that both have agree, and one of them is telling."""
    if not (one.startswith(_COLUMNS) and other.startswith(_COLUMNS)):
        return False
    (rows, own), (other_rows, others) = (json.loads(d.removeprefix(_COLUMNS)) for d in (one, other))
    shared = own.keys() & others.keys()
    agree = rows == other_rows and all(own[name] == others[name] for name in shared)
    return agree and any(own[name].startswith("!") for name in shared)


@dataclass(frozen=True)
class Parent:
    """A release, and how its data relates to the new run's, if that was declared.

    Attributes:
        data_digests: of the data of this run and its ancestors, as far as `private/` shows them.
        seen_ids: in that data, likewise.
    """

    release: Release
    relation: str | None
    data_digests: tuple[str, ...] = ()
    seen_ids: SeenIds | None = None

    @classmethod
    def open(cls, source: ParentSource, relation: str | None) -> "Parent":
        """Opens a run folder, its `release/` alone, or a model that `fit` or `load` returned."""
        if relation is not None:
            require_choice("init_data", relation, lineage.RELATIONS)
        if isinstance(source, ReleasedModel):
            scratch = Path(tempfile.mkdtemp(prefix="dpads-parent-"))
            weakref.finalize(source, shutil.rmtree, scratch, ignore_errors=True)
            source.write_release(scratch)
            return cls(Release.open(scratch), relation, source._data_digests, source._seen_ids)
        if not isinstance(source, str | PathLike):
            raise InputError(f"init_from takes a run or its folder, not {type(source).__name__}.")
        release = Release.open(Path(source))
        if changed := release.changed_files():
            raise InputError(
                f"{release.path / changed[0]} is not the file that was released, so its "
                "statement does not hold. Restore the file, or start from another run."
            )
        return cls(release, relation, release.data_digests(), release.seen_ids())

    def require_budget(self, source: BudgetSource | None) -> None:
        """Refuses to leave this run's budget unasked, or to go on with an older copy of it."""
        require_continued(self.release.privacy, f"The earlier run {self.release.id}", source)

    def require_relation(self, data_digests: Collection[str]) -> None:
        """Refuses the claim that the data is disjoint where it is the very same."""
        pairs = product(data_digests, self.data_digests if self.relation == "disjoint" else ())
        if any(own == earlier or _is_same_log(own, earlier) for own, earlier in pairs):
            raise InputError(
                "The earlier run, or one before it, was trained on this very data, so the two are "
                "not disjoint. Pass --init-data same, which adds its cost."
            )

    def require_other_units(self, units: Iterable[np.ndarray]) -> None:
        """Refuses the claim that the data is disjoint where one of its `unit_sample` is here."""
        marked = (each for each in self.data_digests if each.startswith(_UNIT))
        sample = np.array([int(each.removeprefix(_UNIT), 16) for each in marked], np.uint64)
        if self.relation == "disjoint" and any(np.isin(block, sample).any() for block in units):
            raise InputError(
                "The earlier run, or one before it, protects some of this data's users too, so the "
                "two are not disjoint. Pass --init-data same, which adds its cost. Runs of `dpads "
                "train --period 7d` on other weeks' rows share no unit."
            )

    def inherited_digests(self) -> tuple[str, ...]:
        """What a later run's data must differ from, beside the new run's own."""
        return () if self.relation == "public" else self.data_digests

    def carry(self, own: Statement) -> Statement:
        """The new run's statement, with this one's cost."""
        return lineage.after(own, self.release.privacy, self.release.id, self.relation)

    def add_to(self, own: Statement) -> Statement:
        """The statement of a run that uses this release, but not as its first weights."""
        return lineage.using(own, self.release.privacy, self.release.id, self.release.task)
