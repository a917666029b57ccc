"""The unit of a central guarantee: a row, a user, or one user's rows within one period."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Self

import numpy as np

from dpads.errors import InputError

UNITS = ("row", "user")
USER_PERIOD = "user-period"

_HOUR = 3600
_DAY = 24 * _HOUR
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_FIRST_MONDAY = 4 * _DAY


@dataclass(frozen=True)
class Periods:
    """Cuts time into equal periods, at places that no data decides.

    Period k holds the Unix times t with origin + k seconds <= t < origin + (k + 1) seconds.

    Attributes:
        seconds: the length of each.
        origin: the first cut from Monday 1970-01-05 on, so that the same cuts compare equal.
    """

    seconds: int
    origin: int = _FIRST_MONDAY

    @classmethod
    def parse(cls, text: object) -> Self:
        """Reads 7d, 12h, or 7d@2024-01-07 for periods of which one starts then."""
        wrong = InputError(f"A period looks like 7d, 12h or 7d@2024-01-07, not {text!r}.")
        found = re.fullmatch(r"([1-9][0-9]{0,4})([dh])(?:@(.+))?", str(text).strip())
        if not found:
            raise wrong
        seconds = int(found[1]) * (_DAY if found[2] == "d" else _HOUR)
        if found[3] is None:
            return cls(seconds)
        try:
            start = datetime.fromisoformat(found[3])
        except ValueError:
            raise wrong from None
        since = start.replace(tzinfo=start.tzinfo or UTC) - _EPOCH
        offset = (since // timedelta(seconds=1) - _FIRST_MONDAY) % seconds
        return cls(seconds, _FIRST_MONDAY + offset)

    def __str__(self) -> str:
        length = f"{self.seconds // _HOUR}h" if self.seconds % _DAY else f"{self.seconds // _DAY}d"
        if self.origin == _FIRST_MONDAY:
            return length
        start = _EPOCH + timedelta(seconds=self.origin)
        return f"{length}@{start:%Y-%m-%dT%H:%M:%S}".removesuffix("T00:00:00")

    def numbers(self, times: np.ndarray) -> np.ndarray:
        """Each time's k."""
        return ((np.floor(times) - self.origin) // self.seconds).astype(np.int64)

    def widened(self, start: float, end: float) -> tuple[float, float]:
        """The first and the last second of the whole periods that these times touch."""
        first, last = self.numbers(np.array([start, end]))
        return (
            float(self.origin + first * self.seconds),
            float(self.origin + (last + 1) * self.seconds - 1),
        )


@dataclass(frozen=True)
class Unit:
    """What two neighbouring logs differ in. The default is one row.

    Attributes:
        user_column: the rows that share a value of it are one unit. A row without one is its own.
        periods: only as far as they lie in the same one of these.
    """

    user_column: str | None = None
    periods: Periods | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """The inverse of `settings`."""
        period = settings.get("period")
        return cls(settings.get("user_column"), Periods.parse(period) if period else None)

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """The inverse of `str`. None for another kind of unit, such as a device."""
        if text == "row":
            return cls()
        name, _, column = text.partition(" by ")
        periods = periods_of(name)
        return cls(column, periods) if column and (periods or name == "user") else None

    @property
    def name(self) -> str:
        """As a statement has it. Only runs whose units have the same name can be composed."""
        if self.periods:
            return f"{self.periods} {USER_PERIOD}"
        return "user" if self.user_column else "row"

    def __str__(self) -> str:
        return f"{self.name} by {self.user_column}" if self.user_column else self.name

    def settings(self) -> dict[str, Any]:
        """The arguments of `fit` that ask for it. `release.json` holds them."""
        return {
            "unit": "user" if self.user_column else "row",
            "user_column": self.user_column,
            "period": str(self.periods) if self.periods else None,
        }

    @property
    def rows(self) -> str:
        """Its rows, in words."""
        if self.periods:
            return f"one user's rows within one period of {self.periods}"
        return "all rows of one user" if self.user_column else "one row"

    def counted(self, count: int) -> str:
        return f"{count:,} {USER_PERIOD if self.periods else self.name}{'s' * (count != 1)}"

    def assumptions(self) -> list[str]:
        if not self.periods:
            return []
        start = _EPOCH + timedelta(seconds=self.periods.origin)
        return [
            f"Periods are counted from {start:%A %Y-%m-%d %H:%M} UTC. A row has the same user and "
            "the same public time in every run's data, and a time that is a number without a unit "
            "is in Unix seconds."
        ]

    def not_covered(self) -> list[str]:
        if not self.user_column:
            return [
                "A user with several rows: the guarantee is for one row, and weakens with more."
            ]
        lines = [
            f"Which rows belong to one user (by {self.user_column}), how many a user has, and the "
            "number of users. A user's public columns can therefore be linked to each other.",
            "A person with several user ids.",
            f"A person with several rows that have no {self.user_column}. Each such row is a unit "
            "of its own, so a person with k of them is protected about k times more weakly.",
        ]
        if self.periods:
            lines.append(f"A user's several periods together. {SEVERAL_PERIODS}")
        return lines


SEVERAL_PERIODS = "A user who is active in n periods is protected about n times more weakly."


def periods_of(name: str) -> Periods | None:
    """Those of the unit with this name, if it has any."""
    text, _, kind = name.partition(" ")
    return Periods.parse(text) if kind == USER_PERIOD else None
