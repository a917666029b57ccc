"""Audits of mechanisms of Gaussian sums: the linear model, tuning, evaluation and discovery.

Each canary is built to move the sums by their whole sensitivity, in coordinates of its own.

All their noise goes through `GaussianBudget.release`. The auditor sees the transcript: every noisy
sum, which the guarantee covers. It then replays the mechanism on coins of its own, with that
transcript in place of fresh noise. That shows which coordinates each canary moves and by how much,
although later sums depend on earlier ones.
"""

import logging
import math
import string
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice, product
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import pandas as pd

from dpads.audit.bounds import DELTA, Audit, Finding
from dpads.compat import replacing
from dpads.data.column import Column
from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.errors import InputError
from dpads.evaluation.noisy import histograms
from dpads.evaluation.scored import ScoredRows
from dpads.federated.discovery import WORD_SHARES, discover_words
from dpads.linear.model import LinearModel
from dpads.methods.hybrid_plus import HybridPlus
from dpads.privacy.accounting.events import GaussianSums
from dpads.privacy.accounting.loss import gaussian_mu
from dpads.privacy.randomness import GaussianBudget, Key
from dpads.privacy.statements.statement import Statement
from dpads.sweeps.tuning import TRIAL_SHARE, tune

_ROW = Column("row", "categorical", "public")
_WEEK = 7 * 86_400
_WORD_BYTES = 10
_OTHER_ROWS = 1000  # That an evaluation scores beside its canary.
_MOST_ROWS = 4_000_000  # Of the log that an audit makes, and replays about 16 times.
_MOST_DEVICES = 1_000_000  # Likewise, for a discovery.

Result = TypeVar("Result")


def audit_linear(audit: Audit) -> Finding:
    """The default method as `dpads train` runs it."""
    schema = Schema((audit.label, _ROW))
    rows = _rows_to_keep_an_id(gaussian_mu(audit.epsilon, DELTA))
    users: dict = {"user_column": "user", "max_rows_per_user": rows} if audit.by_user else {}

    def train(coins: np.ndarray) -> Statement:
        trainer = HybridPlus(LinearModel(schema), audit.epsilon, DELTA, seed=audit.seed)
        return trainer.fit(_log(audit, coins, rows), verbose=False, **users).privacy

    return _in_one_run(audit, train, canaries=16_384)


def audit_periods(audit: Audit) -> Finding:
    """The default method by users' weeks. Each user is two canaries, in two weeks."""
    schema = Schema((audit.label, _ROW, Column("time", "time", "public", unit="s")))
    rows = _rows_to_keep_an_id(gaussian_mu(audit.epsilon, DELTA))

    def train(coins: np.ndarray) -> Statement:
        log = _log(audit, coins, rows)
        log = log.assign(user=log.row // 2, time=log.row % 2 * _WEEK)
        trainer = HybridPlus(LinearModel(schema), audit.epsilon, DELTA, seed=audit.seed)
        return trainer.fit(log, verbose=False, user_column="user", period="7d").privacy

    return _in_one_run(audit, train, canaries=16_384)


def audit_tuning(audit: Audit) -> Finding:
    """Two trials of the linear model, their scores, and the last run."""
    schema = Schema((audit.label, _ROW))
    grid = {"calibrate": [True, False]}
    rows = _rows_to_keep_an_id(gaussian_mu(audit.epsilon, DELTA) * math.sqrt(TRIAL_SHARE))

    def train(coins: np.ndarray) -> Statement:
        log = _log(audit, coins, rows)
        given: dict = {"grid": grid, "schema": schema, "validation_data": log, "seed": audit.seed}
        return tune(log, audit.epsilon, DELTA, **given).privacy

    return _in_one_run(audit, train, canaries=8192)


def audit_vocabulary(audit: Audit) -> Finding:
    """A canary device repeats a word, or is silent. Other devices keep that word in the trie."""
    stddev = 1 / (gaussian_mu(audit.epsilon, DELTA) * math.sqrt(WORD_SHARES[_WORD_BYTES - 1]))

    others = math.ceil(5 * stddev)

    def discover(coins: np.ndarray) -> Statement:
        _require_few(coins.size * (others + 1), _MOST_DEVICES, "devices", audit)
        starts = islice(product(string.ascii_lowercase, repeat=3), coins.size)
        words = np.array(["".join(start).ljust(_WORD_BYTES, "x") for start in starts], object)
        texts = [*np.where(coins, (words + " ") * 9, "known"), *words.repeat(others)]
        posts = pd.DataFrame({"user": range(len(texts)), "text": texts})
        given: dict = {"epsilon": audit.epsilon, "delta": DELTA, "holdout": 0, "seed": audit.seed}
        return discover_words(posts, public, **given).privacy

    with tempfile.TemporaryDirectory() as folder:
        public = Path(folder, "public.txt")
        public.write_text("known")
        return _in_one_run(audit, discover, canaries=4096)


def audit_evaluation(audit: Audit) -> Finding:
    """A positive row is ranked last or first. Histograms are small, so each coin has its trial."""
    event = GaussianSums.calibrated(audit.epsilon, DELTA)
    schema = Schema((audit.label, _ROW))
    labels = np.arange(1, _OTHER_ROWS + 2, dtype=np.float32) % 2
    no_features = np.zeros((labels.size, 0), np.float32)
    table = Table(no_features, no_features, labels)
    others = np.linspace(0.01, 0.99, _OTHER_ROWS)
    coins = audit.coins(8192)
    key = Key.new(audit.seed)

    def trial(number: int) -> float:
        def evaluate(coin: np.ndarray) -> list:
            rows = ScoredRows(table, np.append(np.where(coin, 0.0, 1.0), others))
            return list(histograms(schema, rows, event.mu, key.derive(number), 1, False))

        return Transcript(evaluate, coins[number : number + 1]).scores()[0]

    scores = np.array([trial(number) for number in range(coins.size)])
    return audit.finding(scores, coins, event.epsilon, gaussian=True)


def _in_one_run(audit: Audit, run: Callable[[np.ndarray], Statement], canaries: int) -> Finding:
    with _quietly():
        coins = audit.coins(canaries)
        transcript = Transcript(run, coins)
        return audit.finding(transcript.scores(), coins, transcript.result.epsilon, gaussian=True)


def _rows_to_keep_an_id(mu: float) -> int:
    """The linear model drops an id with fewer rows."""
    return math.floor(1 / mu) + 2


def _require_few(count: int, most: int, unit: str, audit: Audit) -> None:
    if count > most:
        raise InputError(
            f"At epsilon {audit.epsilon:g} this audit needs {count:,} {unit} to keep its canaries "
            f"above the noise, and the limit is {most:,}. Audit a larger --epsilon, or use fewer "
            "--canaries."
        )


def _log(audit: Audit, coins: np.ndarray, rows: int) -> pd.DataFrame:
    """Each canary has an id with so many rows. Its coin labels the first, or a user's all."""
    _require_few(coins.size * rows, _MOST_ROWS, "rows", audit)
    labels = np.arange(coins.size * rows).reshape(rows, -1).T % 2 == 0
    labels[:, : rows if audit.by_user else 1] = coins[:, None]
    ids = np.arange(coins.size).repeat(rows)
    return pd.DataFrame({"label": labels.ravel() * audit.label.bound, "row": ids, "user": ids})


@contextmanager
def _quietly() -> Iterator[None]:
    """Every replay would repeat the run's messages."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


class Transcript(Generic[Result]):
    """One real run of `mechanism`, which takes a coin for each canary and uses no other randomness.

    It takes the place of `release`, so that the mechanism needs no way past its noise.

    Attributes:
        result: what that run returned.
    """

    def __init__(self, mechanism: Callable[[np.ndarray], Result], coins: np.ndarray) -> None:
        self._mechanism = mechanism
        self._count = coins.size
        self._noisy: list[np.ndarray] = []
        self._stddevs: list[float] = []
        release = GaussianBudget.release

        def record(budget: GaussianBudget, sums: np.ndarray, *cost: float) -> np.ndarray:
            self._stddevs.append(budget.stddev(*cost))
            self._noisy.append(release(budget, sums, *cost))
            return self._noisy[-1].copy()

        with replacing(GaussianBudget, "release", record):
            self.result = mechanism(coins)

    def scores(self) -> np.ndarray:
        """Each canary's log odds of heads, from the coordinates that it alone moves."""
        tails = self._replay(np.zeros(self._count, bool))
        shifts = self._replay(np.ones(self._count, bool)) - tails
        moved = np.flatnonzero(np.abs(shifts) > 1e-6)
        tails = tails[moved]
        shifts = shifts[moved]

        # One replay for each bit of the canaries' numbers spells out whose a coordinate is.
        owners = np.zeros(moved.size, int)
        has_one_owner = np.ones(moved.size, bool)
        for bit in range((self._count - 1).bit_length()):
            part = (self._replay(np.arange(self._count) >> bit & 1 == 1)[moved] - tails) / shifts
            has_one_owner &= np.abs(part - (part > 0.5)) < 0.01
            owners += (part > 0.5) << bit

        noisy = np.concatenate([np.ravel(each) for each in self._noisy])[moved]
        stddevs = np.repeat(self._stddevs, [each.size for each in self._noisy])[moved]
        log_odds = (noisy - tails - shifts / 2) * shifts / stddevs**2
        return np.bincount(owners[has_one_owner], log_odds[has_one_owner], self._count)

    def _replay(self, coins: np.ndarray) -> np.ndarray:
        """All the exact sums that these coins would have given."""
        exact = []
        noisy = iter(self._noisy)

        def answer(budget: GaussianBudget, sums: np.ndarray, _: float, share: float) -> np.ndarray:
            budget.remaining -= share
            exact.append(np.ravel(sums))
            return next(noisy).copy()

        with replacing(GaussianBudget, "release", answer):
            self._mechanism(coins)
        return np.concatenate(exact)
