"""Matches the names in a header with the columns that are wanted."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from dpads.data.column import Column
from dpads.data.schema import MAX_COLUMNS, Schema, name_key
from dpads.errors import InputError

# What pandas, Spark, Hive, R, BigQuery, polars, DuckDB and Snowflake call an unnamed column.
_NUMBERED = re.compile(r"(|_|_c|_col|_COL_|\$|V|X|[a-z0-9]+_field_|[Cc]olumn_? ?)([0-9]{1,4})")


@dataclass(frozen=True, eq=False)
class Wanted:
    """The columns to read: some must be there, others are read if they are.

    Attributes:
        user: the one that groups rows by user, in which no user may have two ids.
        uncompared: a copy of a file is a copy also where it differs in these, or lacks them.
        allows_no_user: a row may have no value in `user`, as where it is then a unit of its own.
        owner: the one whose fingerprints are the encoded rows' `users`, 0 where it has no value.
        shapes: collects which columns each file with keys has, for `judge_shapes` to see later.
    """

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    other_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    user: str | None = None
    uncompared: tuple[str, ...] = ()
    allows_no_user: bool = False
    owner: str | None = None
    shapes: dict[Any, str] | None = None

    @property
    def spellings(self) -> tuple[str, ...]:
        return (*self.required, *(name for names in self.other_names.values() for name in names))

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.required, *self.optional)))

    def among(self, names: tuple[str, ...]) -> dict[str, str]:
        """Each wanted column that is among `names`, with its spelling there."""
        return {name: names[indices[-1]] for name, indices in _matches(names, self).items()}

    def beside(self, given: tuple[str, ...]) -> "Wanted":
        """What is asked of a file when these columns can come from elsewhere."""
        return _beside(self, given) if given else self


class MissingColumnsError(InputError):
    def __init__(self, where: str, names: Sequence[str]) -> None:
        super().__init__(f"{where}: no column named {listing(names)}.")
        self.names = tuple(names)


def listing(names: Sequence[str], most: int = 8) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def require_width(width: int, where: str) -> None:
    if width > MAX_COLUMNS:
        raise InputError(f"{where}: {width:,} columns, past the limit of {MAX_COLUMNS:,}.")


def positions(header: Sequence[object], wanted: Wanted, where: str) -> dict[str, int]:
    """The index in `header` of each wanted column."""
    require_width(len(header), where)
    found = _matches(tuple(header), wanted)
    missing = [name for name in wanted.required if name not in found]
    if missing:
        raise MissingColumnsError(where, missing)
    for name, indices in found.items():
        if len(indices) > 1:
            first, second = (index + 1 for index in indices[:2])
            raise InputError(
                f"{where}: columns {first} and {second} are both named {name}, since names are "
                "matched without case and punctuation. Rename one."
            )
    return {name: indices[0] for name, indices in found.items()}


def overlap(cells: Sequence[object], names: Sequence[str]) -> int:
    """How many of `names` a row has."""
    return len(_by_key(cells).keys() & set(map(name_key, names)))


def resembles(cells: Sequence[object], schema: Schema) -> bool:
    """Whether a header names at least half of the schema's columns."""
    return overlap(cells, [column.name for column in schema.columns]) >= len(schema.columns) / 2


def is_index(name: object) -> bool:
    """Whether this is an index without a name, as pandas saves one."""
    return re.fullmatch(r"|__index_level_[0-9]+__", str(name)) is not None


def is_numbering(names: Sequence[object], schema: Schema) -> bool:
    """Whether these names only count the columns, as _c0, _c1 do, and are not the schema's."""
    numbers = []
    for name in (str(name) for name in names if not is_index(name)):
        match = _NUMBERED.fullmatch(name)
        if not match:
            return False
        numbers.append(int(match[2]))
    counts = len(numbers) > 1 and any(numbers == [*range(n, n + len(numbers))] for n in (0, 1))
    own = [column.name for column in schema.without_labels]
    return counts and overlap(names, own) < len(own)


def orders(schema: Schema, given: Sequence[str] = ()) -> list[tuple[Column, ...]]:
    """The columns that a file without names may have, when its folder has the `given` ones."""
    keys = set(map(name_key, given))
    whole = [schema.columns, schema.without_labels]
    rest = [tuple(c for c in columns if name_key(c.name) not in keys) for columns in whole]
    return list(dict.fromkeys([whole[0], rest[0], whole[1], rest[1]]))


def under(schema: Schema, names: tuple[Any, ...], given: Sequence[str]) -> tuple[Any, ...]:
    """The names of a typed source: its own, or the schema's in order if its own only count."""
    if not schema.needs_header and is_numbering(names, schema):
        for columns in orders(schema, given):
            if len(columns) == sum(not is_index(name) for name in names):
                own = iter(columns)
                return tuple("" if is_index(name) else next(own).name for name in names)
    return names


@lru_cache(maxsize=64)
def _beside(wanted: Wanted, given: tuple[str, ...]) -> Wanted:
    required = tuple(name for name in wanted.required if name not in wanted.among(given))
    return replace(wanted, required=required, optional=wanted.names)


@lru_cache(maxsize=1024)
def _matches(header: tuple[object, ...], wanted: Wanted) -> dict[str, list[int]]:
    by_key = _by_key(header)
    for name, others in wanted.other_names.items():
        for key in map(name_key, others):
            if key in by_key:
                by_key.setdefault(name_key(name), by_key[key])
    return {name: by_key[name_key(name)] for name in wanted.names if name_key(name) in by_key}


def _by_key(header: Sequence[object]) -> dict[str, list[int]]:
    """Hive writes every name as table.column, and then the column's own name counts too."""
    names = list(map(str, header))
    by_key: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        by_key.setdefault(name_key(name), []).append(index)
    if len({name.partition(".")[0] for name in names}) == 1 and all("." in n for n in names):
        return _by_key([name.partition(".")[2] for name in names]) | by_key
    return by_key
