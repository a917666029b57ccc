"""Which rows are held out, and which of a user's rows are kept.

Neither may depend on a row's place in the log. A sensitive value can decide that place, as in a
folder that is partitioned by it, and one changed cell would then shift every later row in or out.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd

from dpads.data.partition import places_within
from dpads.data.schema import Schema
from dpads.data.table import Table, digest_of
from dpads.data.users import UserRows, is_held_out
from dpads.errors import InputError, require_between, require_choice
from dpads.privacy.randomness import Key
from dpads.privacy.units import Periods


@dataclass(frozen=True)
class Lottery:
    """Gives each row a ticket. The rows with the lowest tickets are chosen.

    The tickets follow from the public columns. Rows that agree in all of those share out their
    tickets by secret coins. So the public columns of the chosen rows are the same in every run, and
    in every neighbouring log, and which of several such rows is chosen is a fair draw.

    Attributes:
        assumptions: what a statement must add about rows that were chosen like this.
    """

    key: Key
    assumptions: ClassVar[tuple[str, ...]] = ()

    def tickets(self, table: Table, owners: np.ndarray | None = None) -> np.ndarray:
        """With `owners`, the rows' users numbered from 0, each user has a draw of their own."""
        names = np.concatenate([_hashes(block.public) for block in table.blocks()])
        groups = [names]
        key = self.key.derive(table.digest())  # Under one seed, other logs get other coins.
        if owners is not None:
            # Or every user would favour the same public values. A user's id may be sensitive.
            salts = np.zeros(owners.max() + 1, np.uint64)
            np.add.at(salts, owners, names)
            names = pd.util.hash_array(pd.util.hash_array(salts)[owners] + names)
            groups = [names, owners]
            key = key.derive(digest_of([owners]))
        order = np.lexsort([key.uniform(len(table)), *groups])
        is_first = np.zeros(len(table), bool)
        for group in groups:
            is_first[1:] |= np.diff(group[order]) != 0
        sizes = np.diff(np.flatnonzero(is_first), prepend=0, append=len(table))
        names[order] += places_within(sizes).astype(np.uint64)
        return pd.util.hash_array(names)


def _hashes(inputs: np.ndarray) -> np.ndarray:
    if not inputs.shape[1]:
        return np.zeros(len(inputs), np.uint64)
    return pd.util.hash_pandas_object(pd.DataFrame(inputs), index=False).to_numpy()


def _owners(table: Table, periods: Periods | None = None) -> np.ndarray:
    """Each row's unit, numbered by first rows. A row without a user's id is a unit of its own."""
    users = np.asarray(table.users)
    owners = pd.factorize(users)[0]
    if periods:
        numbers, distinct = pd.factorize(periods.numbers(np.asarray(table.times)))
        owners = owners * distinct.size + numbers
    return pd.factorize(np.where(users == 0, -1 - np.arange(users.size), owners))[0]


def bound_users(
    table: Table, most_rows: int | None, lottery: Lottery, periods: Periods | None = None
) -> tuple[np.ndarray, UserRows]:
    """A mask of up to `most_rows` of each unit, or of all rows; and their units."""
    owners = _owners(table, periods)
    sizes = np.bincount(owners)
    most_rows = most_rows or int(sizes.max())
    kept = np.ones(len(table), bool)
    if sizes.max() > most_rows:
        order = np.lexsort([lottery.tickets(table, owners), owners])
        kept[order] = places_within(sizes) < most_rows
    starts = np.append(0, np.cumsum(np.minimum(sizes, most_rows)))
    return kept, UserRows(np.argsort(owners[kept], kind="stable"), starts, most_rows)


def latest_rows(times: np.ndarray, fraction: float) -> np.ndarray:
    """A mask. Rows of one time stay together, on the side that comes nearer to the fraction."""
    count = int(len(times) * fraction)
    times = np.nan_to_num(times, nan=-np.inf)
    cut = np.partition(times, -count - 1)[-count - 1]
    sides = [side for side in (times > cut, times >= cut) if side.any() and not side.all()]
    return min(sides, key=lambda side: abs(side.sum() - count), default=times > cut)


class Split(NamedTuple):
    train: Table
    held_out: Table | None
    masked_rate: float = 0.0


@dataclass(frozen=True)
class Holdout:
    """Holds out `fraction` of the rows: by lottery, the latest, or those of whole users.

    The number of training rows never depends on a label or a sensitive column. Where the user
    column is sensitive, held-out rows therefore stay in the training table as masked rows, whose
    label is NaN.
    """

    by: str = "fraction"
    fraction: float = 0.2

    def __post_init__(self) -> None:
        require_choice("The holdout", self.by, ("fraction", "time", "user"))
        require_between("The holdout's fraction", self.fraction, 0.001, 0.9)

    @classmethod
    def parse(cls, text: str | float) -> "Holdout":
        """Reads 0.1, time, time:0.1, user or user:0.1."""
        by, _, fraction = str(text).partition(":")
        if not by[:1].isalpha():
            by, fraction = "fraction", str(text)
        try:
            share = float(fraction or cls.fraction)
        except ValueError:
            raise InputError(
                f"A holdout looks like 0.1, time:0.1 or user:0.1, not {text!r}."
            ) from None
        return cls(by, share)

    def columns(self, schema: Schema) -> tuple[str, ...]:
        """The columns that the split reads."""
        if self.by == "fraction":
            return ()
        column = schema.find(self.by)
        if column is None:
            raise InputError(
                f"The schema {schema.name} has no {self.by} column. Hold out a fraction instead."
            )
        if self.by == "time" and column.role != "public":
            raise InputError(
                f"A holdout by time needs {column.name} to be public: one row's time would decide "
                "which other rows are trained on. Mark it public, or hold out a fraction."
            )
        return (column.name,)

    def split(
        self, table: Table, schema: Schema, lottery: Lottery, user_column: str | None = None
    ) -> Split:
        held = self._held(table, lottery)
        if self.by == "user" and user_column and np.any(table.users == 0):  # Each is its own unit.
            held |= (table.users == 0) & (lottery.tickets(table) < self.fraction * 2.0**64)
        if held.all() or not held.any():
            side = "train on" if held.any() else "evaluate on"
            raise InputError(f"The holdout by {self.by} leaves no rows to {side}.")
        named = (c for c in schema.columns if c.name == user_column)
        user = next(named, None) if user_column else schema.find("user")
        if self.by == "user" and not (user and user.role == "public") and table.labels is not None:
            masked = replace(table, labels=np.where(held, np.nan, table.labels.T).T.copy())
            return Split(masked, table.select(held), self.fraction)
        return Split(table.select(~held), table.select(held))

    def _held(self, table: Table, lottery: Lottery) -> np.ndarray:
        """A mask of the held-out rows, without those that have no time or no user to go by."""
        if self.by == "user" and table.users is not None:
            return is_held_out(table.users, self.fraction)
        if self.by == "time" and table.times is not None:
            return latest_rows(table.times, self.fraction)
        count = int(len(table) * self.fraction)
        tickets = lottery.tickets(table)
        return tickets < np.partition(tickets, count)[count]
