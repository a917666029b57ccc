"""Personal offsets: one number for each user, added to a released model's logit.

An offset follows from its user's own rows, from the release and, for a late label, from the
history's last public time. It has no noise, so it serves that user alone and never enters a
release. That is joint differential privacy (Kearns et al., 2014), as in private ALS (Chien et al.,
2021).

    offset = trust · argmax over b of (log likelihood(user's rows | logit + b) - ridge b² / 2)

How far a user's past tells their future differs from log to log. Where the columns hold the history
already it tells nothing, and an offset would do harm. So a private fit learns the ridge and the
trust, from each user's `foresight`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import special

from dpads.data.repeats import row_hashes
from dpads.data.table import Table
from dpads.errors import require_between

USUAL_RIDGE = 2.0
_NEWTON_STEPS = 7
_CUT_SPACING = 4  # In periods. With more cuts, more would fall within a session.
_CUT_PLACE = 0.65  # The share of a user's rows that is wanted before the cut.
# Where the release has no rule.
_DOUBT = 4.0
_LEAST_SPAN = 86_400  # Seconds.


@dataclass(frozen=True)
class History:
    """Some users' rows, for one label.

    Attributes:
        owners: each row's user, numbered from 0.
        logits: the model's, with any exposure.
        labels: as shares of the label's bound. None is NaN.
        counted: how much each row counts, from 0 to 1.
        is_drawn: `drawn_by_features`.
        times: NaN where a row has none; None if no row has.
    """

    owners: np.ndarray
    logits: np.ndarray
    labels: np.ndarray
    counted: np.ndarray
    is_drawn: np.ndarray
    times: np.ndarray | None = None


@dataclass(frozen=True)
class OffsetRule:
    """How far a user's past tells their future, for one label. A private fit learns it."""

    ridge: float
    trust: float

    def __post_init__(self) -> None:
        require_between("The offsets' ridge", self.ridge, 1e-3, 1e6)
        require_between("The offsets' trust", self.trust, 0, 1)


def drawn_by_features(rows: Table) -> np.ndarray:
    """A third of the rows, each by its own inputs alone. Rows that look alike stay together."""
    return row_hashes([rows.public[:], rows.sensitive[:]]) % 3 == 0


def drawn_by_state(rows: Table, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like `drawn_by_features`, but by the sensitive inputs alone where that parts a user's rows.

    What is known of a user, such as their number of visits, seldom changes within a session.

    Returns:
        The drawn rows, and for each user whether their sensitive inputs drew them.
    """
    by_state = row_hashes([rows.sensitive[:]]) % 3 == 0
    shares = np.bincount(owners, by_state) / np.bincount(owners)
    is_parted = (shares > 0) & (shares < 1)
    return np.where(is_parted[owners], by_state, drawn_by_features(rows)), is_parted


def personal_offsets(history: History, rule: OffsetRule | None) -> np.ndarray:
    """Each user's offset. Without a rule, it is trusted as far as their own rows bear it out."""
    if rule:
        return rule.trust * _fitted(history, rule.ridge)
    found, expected = _checked(history, USUAL_RIDGE, _own_later_half(history)).T
    return np.clip(found / (expected + _DOUBT), 0, 1) * _fitted(history, USUAL_RIDGE)


def foresight(history: History, ridges: Sequence[float], periods: np.ndarray | None) -> np.ndarray:
    """[users, ridges, 2]: how well each user's offset does on rows that it was not fitted on.

    Those are the user's later rows if there are `periods`, and else a third of them. The first
    number is the slope of their log likelihood in the trust, at 0. The second is how far that slope
    falls by a trust of 1. So the ratio of their sums is about the best trust. Each user's numbers
    are scaled to about 1, by a factor that none of those rows' labels enters.
    """
    is_held = history.is_drawn if periods is None else _after_a_cut(history.owners, periods)
    checked = np.stack([_checked(history, ridge, is_held) for ridge in ridges], 1)
    size = np.maximum(checked[:, :, 1].max(1), 0.01)
    return checked / np.sqrt(size * (1 + size))[:, None, None]


def likeness(history: History) -> np.ndarray:
    """[users, 2]: how alike two of a user's residuals are, and the user's mean curvature.

    With r and h each row's residual and curvature, and n the number of rows that count:

        likeness = ((sum of r)² - sum of r²) / ((n - 1) sum of h)

    If users' logits are off by the variance v, its mean is about v times the mean curvature,
    whatever n is. Both numbers are 0 for a user with fewer than two rows.
    """
    residuals, curvatures = _derivatives(history, np.zeros(history.owners.size))
    by_row = residuals, residuals**2, curvatures, history.counted > 0
    total, squares, curvature, rows = (np.bincount(history.owners, each) for each in by_row)
    alike = (total**2 - squares) / np.maximum((rows - 1) * curvature, 1e-12)
    return np.stack([alike, curvature / np.maximum(rows, 1)], 1) * (rows > 1)[:, None]


def _fitted(history: History, ridge: float) -> np.ndarray:
    offsets = np.zeros(history.owners.max() + 1)
    for _ in range(_NEWTON_STEPS):
        residuals, curvatures = _derivatives(history, offsets[history.owners])
        pull = np.bincount(history.owners, residuals) - ridge * offsets
        offsets += np.clip(pull / (np.bincount(history.owners, curvatures) + ridge), -1, 1)
    return offsets


def _checked(history: History, ridge: float, is_held: np.ndarray) -> np.ndarray:
    """[users, 2], as in `foresight`."""
    owners = history.owners
    others = replace(history, counted=history.counted * ~is_held)
    offsets = _fitted(others, ridge)[owners] * is_held
    without, with_offsets = (_derivatives(history, each)[0] for each in (0 * offsets, offsets))
    slopes = (without, without - with_offsets)
    return np.stack([np.bincount(owners, offsets * each) for each in slopes], 1)


def _derivatives(history: History, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's residual and curvature."""
    p = special.expit(history.logits + offsets)
    return history.counted * (history.labels - p), history.counted * p * (1 - p)


def _after_a_cut(owners: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Cuts each user's rows at one of a few times that all users share.

    A user's own middle would often fall within a session, whose rows share their labels.
    """
    stretches = periods // _CUT_SPACING
    count = stretches.max() + 1
    rows = np.bincount(owners * count + stretches, minlength=(owners.max() + 1) * count)
    before = rows.reshape(-1, count).cumsum(1)
    shares = before / before[:, -1:]
    misses = np.where((shares > 0) & (shares < 1), np.abs(shares - _CUT_PLACE), np.inf)
    return (stretches > misses.argmin(1)[owners]) & np.isfinite(misses.min(1))[owners]


def _own_later_half(history: History) -> np.ndarray:
    """The rows after the middle of their user's span of time, if that is more than a session.

    A user without any time has the drawn rows instead, whatever other users have.
    """
    if history.times is None:
        return history.is_drawn
    times = pd.Series(history.times).groupby(history.owners)
    first = times.transform("min").to_numpy()
    last = times.transform("max").to_numpy()
    is_later = (history.times > (first + last) / 2) & (last - first > _LEAST_SPAN)
    return np.where(np.isnan(first), history.is_drawn, is_later)
