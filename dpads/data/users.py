"""Users, known by the fingerprints of their ids."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dpads.data.encoding import fingerprints
from dpads.data.formats.block import refuse_rows
from dpads.data.partition import places_within
from dpads.data.table import digest_of

MOST_ROWS_PER_USER = 1024


def user_ids(cells: pa.Array, missing: Sequence[str] = (), rules: int = 1) -> np.ndarray:
    """Fingerprints of user ids. Refuses a row with none, since nothing would bound its owner."""
    users = fingerprints(cells, missing, rules)
    refuse_rows(users == 0, "the row has no user, so no user's guarantee covers it.")
    return users


def is_held_out(users: np.ndarray, fraction: float) -> np.ndarray:
    """A mask of held-out users. It depends on each id alone, so no user can move another."""
    return (users != 0) & (users < fraction * 2.0**64)


@dataclass(frozen=True)
class UserRows:
    """Rows grouped by user, or by user and period. Groups are numbered by their first rows."""

    rows: np.ndarray
    starts: np.ndarray
    most_rows: int

    def __len__(self) -> int:
        return self.starts.size - 1

    @property
    def sizes(self) -> np.ndarray:
        """Each user's number of rows."""
        return np.diff(self.starts)

    def sizes_of(self, users: np.ndarray) -> np.ndarray:
        return self.starts[users + 1] - self.starts[users]

    def rows_of(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The row numbers of `users`, and for each row its owner's index in `users`."""
        sizes = self.sizes_of(users)
        owners = np.repeat(np.arange(users.size, dtype=np.int32), sizes)
        return self.rows[self.starts[users][owners] + places_within(sizes)], owners

    def digest(self) -> str:
        return digest_of([self.rows, self.starts, np.array(self.most_rows)])
