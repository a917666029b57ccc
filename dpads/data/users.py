"""Users, known by the fingerprints of their ids."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from dpads.data.block import refuse_rows
from dpads.data.encoding import fingerprints


def user_ids(cells: pa.Array, missing: Sequence[str] = ()) -> np.ndarray:
    """Refuses a row with no user: nothing would bound what its owner contributes."""
    users = fingerprints(cells, missing)
    refuse_rows(users == 0, "the row has no user, so no user's guarantee covers it.")
    return users


def is_held_out(users: np.ndarray, fraction: float) -> np.ndarray:
    """Decided by each id alone, so one user's data cannot move another."""
    return (users != 0) & (users < fraction * 2.0**64)
