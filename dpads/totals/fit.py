"""Fits the linear model to noisy totals.

Labels enter a logistic gradient only through their sums by feature, and the totals are such sums.
With A the rows' buckets, X their features, p their predictions and W their curvatures:

    totals ≈ normal(Aᵀ p, Aᵀ W A + noise)

Newton's steps find the most likely weights, under normal priors whose scales are learned on the
way (MacKay, 1992). The covariance holds all that the tables share, such as their grand total, so
they need not agree. A bucket without a total is left out of it.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import linalg, sparse, special

from dpads.compiled import compiled
from dpads.data.shards import Shard, Shards
from dpads.data.table import Table
from dpads.linear.by_row import Start
from dpads.linear.carry import blank_head
from dpads.linear.crosses import COARSE
from dpads.linear.design import Design
from dpads.linear.features import Term
from dpads.linear.model import Cross, Head, Support
from dpads.linear.settings import LinearSettings
from dpads.linear.terms import column_term, cross_term
from dpads.privacy.randomness import Key
from dpads.progress import Bar
from dpads.totals.plan import TotalsPlan
from dpads.totals.received import Totals

_SAMPLE_ROWS = 200_000
_MOST_STEPS = 14
_LONGEST_STEP = 2.5  # In a row's logit.
_TOLERANCE = 0.01  # The deviation of a step's change in the rows' logits.
_SCALE_UPDATES = 2


def sample_of(rows: Table) -> Table:
    """Enough rows to tell how buckets overlap. Their places have no say."""
    return rows.take(Key.new().subset(len(rows), min(_SAMPLE_ROWS / len(rows), 1)))


class BucketSums:
    """Exact sums over the impressions, by the cells of the model's terms.

    The terms are the intercept, the plan's columns, and a cross for each table of two columns. So
    each bucket is a cell.

    Attributes:
        places: of each table's buckets among the cells.
        counts: each cell's rows.
    """

    def __init__(self, plan: TotalsPlan, rows: Table, shards: Shards) -> None:
        schema, settings = plan.schema, LinearSettings()
        self._shards = shards
        self._rows = len(rows)
        self._start = Start(schema, 0)
        self._tables = list(blank_head(schema.features).columns)
        numbers = {name: own.number for name, own in plan.buckets.items()}
        for own in plan.buckets.values():
            self._tables[own.number] = own.table
        pairs = [table.columns for table in plan.tables if table.columns[1:]]
        parts = [(), *(tuple((numbers[name], COARSE) for name in pair) for pair in pairs)]
        intercept, *crosses = (cross_term(schema, own, self._tables, settings) for own in parts)

        def terms(counts: Sequence[np.ndarray | None]) -> list[Term]:
            counted = zip(numbers.values(), counts, strict=False)
            columns = (column_term(schema, n, self._tables[n], own, settings) for n, own in counted)
            return [intercept, *map(_with_rest, columns), *crosses]

        self._design = Design(schema, terms([np.ones(own.count) for own in plan.buckets.values()]))
        self.counts = self.predicted(np.full(self._design.size, 100.0))
        self.terms = terms(self._design.by_term(self.counts)[1:])
        keys = [(), *((name,) for name in plan.buckets), *pairs]
        places = dict(zip(keys, self._design.by_term(np.arange(self.counts.size)), strict=True))
        self.places = [places[table.columns] for table in plan.tables]

        sample = Shards.of(sample_of(rows), shard_rows=2 * _SAMPLE_ROWS)
        self._cells, self._exposures = sample.sum(self._of_sample)

    def _of_sample(self, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
        blocks = self._design.encoded(shard, keep=False).blocks
        cells = np.vstack([block + np.array(firsts)[:, None] for block, firsts in blocks])
        return cells.astype(np.uint16), np.array(self._start.logits(shard))

    @property
    def mean_exposure(self) -> float:
        return float(self._exposures.mean())

    def predicted(self, by_cell: np.ndarray) -> np.ndarray:
        """Aᵀ p, of all rows."""
        design, start = self._design, self._start

        def query(shard: Shard) -> np.ndarray:
            logits, out = np.array(start.logits(shard), float), np.zeros(design.size)
            design.encoded(shard).add_by_row(by_cell, logits)
            design.encoded(shard).add_by_pattern(special.expit(logits), out)
            return out

        return self._shards.sum(query)

    def sampled_logits(self, by_cell: np.ndarray) -> np.ndarray:
        return sum(map(by_cell.take, self._cells), np.zeros(self._exposures.size))

    def overlaps(self, by_cell: np.ndarray) -> np.ndarray:
        """Aᵀ W A, from the sample. An error in it costs precision, and causes no bias."""
        p = special.expit(self._exposures + self.sampled_logits(by_cell))
        out = np.zeros((by_cell.size, by_cell.size))
        compiled(_add_by_pair)(self._cells, p * (1 - p) * (self._rows / p.size), out)
        return out + out.T - np.diag(out.diagonal())

    def head(self, by_cell: np.ndarray, errors: np.ndarray) -> Head:
        by_term = map(self._design.by_term, (by_cell, self.counts / self._rows, errors))
        columns = list(self._tables)
        crosses = []
        for term, weights, *known in list(zip(self.terms, *by_term, strict=True))[1:]:
            if term.column is None:
                support = Support(*(each.reshape(term.shape) for each in known))
                crosses.append(Cross(term.parts, weights.reshape(term.shape), support))
            else:
                table = columns[term.column]
                columns[term.column] = replace(table, weights=weights, support=Support(*known))
        return Head(columns, crosses, float(by_cell[0]))

    def errors(self, features: sparse.csr_array, spread: np.ndarray) -> np.ndarray:
        """Of each cell about its term's mean, for features whose covariance is spread spreadᵀ."""
        shares = self._design.by_term(self.counts / self._rows)
        cells = self._design.by_term(np.arange(self.counts.size))
        by_term = (features[own] @ spread for own in cells)
        centred = (own - share @ own for share, own in zip(shares, by_term, strict=True))
        return np.concatenate([np.linalg.norm(own, axis=1) for own in centred])


def _with_rest(term: Term) -> Term:
    """The ids without a bucket of their own are many rows here, and so get a weight too."""
    cells = term.tables[0].weights.size
    return replace(term, bases=[*term.bases[:-1], sparse.csr_array(sparse.eye(cells))])


def _add_by_pair(cells: np.ndarray, by_row: np.ndarray, out: np.ndarray) -> None:
    for one in range(len(cells)):
        for other in range(one + 1):
            for row in range(by_row.size):
                out[cells[one, row], cells[other, row]] += by_row[row]


def fit_head_to_totals(sums: BucketSums, totals: Totals, bar: Bar) -> Head:
    places, values, noise = map(np.concatenate, (sums.places, totals.values, totals.variances))
    is_used = np.isfinite(noise) & (sums.counts[places] > 0)
    places, values, noise = places[is_used], values[is_used], noise[is_used] + 1e-3
    bases = [basis for term in sums.terms for basis in term.bases]
    features = sparse.csr_array(sparse.block_diag([sparse.hstack(t.bases) for t in sums.terms]))
    basis = np.repeat(np.arange(len(bases)), [each.shape[1] for each in bases])
    scales = priors = np.concatenate([term.priors for term in sums.terms])
    first = np.zeros(features.shape[0])
    first[0] = special.logit(_rate(values, noise, sums.counts[places])) - sums.mean_exposure
    weights = np.zeros(features.shape[1])

    bar.expect(_MOST_STEPS)
    for _ in range(_MOST_STEPS):
        by_cell = first + features @ weights
        overlaps = sums.overlaps(by_cell)[places]
        root = linalg.cholesky(overlaps[:, places] + np.diag(noise), lower=True)
        slopes = linalg.solve_triangular(root, overlaps @ features, lower=True)
        residuals = linalg.solve_triangular(
            root, values - sums.predicted(by_cell)[places], lower=True
        )
        precision, pull = slopes.T @ slopes, slopes.T @ (residuals + slopes @ weights)
        for _ in range(_SCALE_UPDATES):
            ridge = scales[basis] ** -2.0
            covariance = _inverse(precision + np.diag(ridge))
            best = covariance @ pull
            measured = np.bincount(basis, 1 - ridge * covariance.diagonal())
            scales = np.sqrt((np.bincount(basis, best**2) + priors**2) / (measured + 1))
        change = sums.sampled_logits(features @ (best - weights))
        weights += (best - weights) * _LONGEST_STEP / max(np.abs(change).max(), _LONGEST_STEP)
        bar(1)
        if np.sqrt(np.mean(change**2)) < _TOLERANCE:
            break
    return sums.head(first + features @ weights, sums.errors(features, covariance @ slopes.T))


def _rate(values: np.ndarray, noise: np.ndarray, counts: np.ndarray) -> float:
    """A first guess. It keeps as far from 0 and 1 as its noise is large."""
    precision = counts @ (counts / (noise + counts))
    margin = min((precision + 1e-9) ** -0.5 / 4, 0.5)
    rate = values @ (counts / (noise + counts)) / (precision + 1e-9)
    return float(np.clip(rate, margin, 1 - margin))


def _inverse(matrix: np.ndarray) -> np.ndarray:
    """Of a positive definite one."""
    lower = np.tril(linalg.lapack.dpotri(linalg.cholesky(matrix, lower=True), lower=True)[0])
    return lower + np.tril(lower, -1).T
