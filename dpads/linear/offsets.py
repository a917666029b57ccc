"""Personal offsets: one number for each user, added to a released model's logit.

An offset follows from its user's own rows and from the release, and from nothing else. It has no
noise, so it serves that user alone and never enters a release.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special


@dataclass(frozen=True)
class History:
    """Some users' rows, for one label.

    Attributes:
        owners: each row's user, numbered from 0.
        logits: the model's, with any exposure.
        labels: as shares of the label's bound, from 0 to 1. None is NaN.
        counted: how much each row counts, from 0 to 1.
        times: None if the rows have none.
    """

    owners: np.ndarray
    logits: np.ndarray
    labels: np.ndarray
    counted: np.ndarray
    times: np.ndarray | None = None


@dataclass(frozen=True)
class OffsetRule:
    """How far a user's past tells their future, for one label. A private fit learns it."""

    ridge: float
    trust: float


def personal_offsets(history: History, rule: OffsetRule | None) -> np.ndarray:
    """Each user's offset. `rule` is None for a release that has learned none."""
    rule = rule or OffsetRule(16.0, 0.5)
    offsets = np.zeros(history.owners.max() + 1)
    for _ in range(8):
        p = special.expit(history.logits + offsets[history.owners])
        pull = np.bincount(history.owners, history.counted * (history.labels - p))
        curvature = np.bincount(history.owners, history.counted * p * (1 - p))
        offsets += np.clip((pull - rule.ridge * offsets) / (curvature + rule.ridge), -1, 1)
    return rule.trust * offsets
