"""The linear fit: noisy, preconditioned gradient descent on all rows, with learned ridges.

It sees the rows only through `Sums`, so all that it computes is post-processing. The noise of all
sums together is one Gaussian mechanism (Smith and Thakurta, 2022, "Fully adaptive composition for
Gaussian differential privacy").

1. Release the labels' mean, and counts that decide which features get a weight.
2. Take four rounds of gradient steps (`_descend`). Add crosses before the second and the third.
3. Fit a slope and a shift (`calibrate`), and fold the weights into the tables.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, sparse, special

from dpads.data.encoding import ID_COUNT
from dpads.data.schema import Column
from dpads.interrupts import raise_if_interrupted
from dpads.linear import crosses
from dpads.linear.features import (
    ZOOMS,
    Features,
    KeptTerm,
    Term,
    bases_of,
    cross_shape,
    public_edges,
    sensitive_edges,
)
from dpads.linear.model import USUAL_CROSSES, ColumnTable, Cross, Head, Parts
from dpads.linear.sums import (
    LARGEST_LOGIT,
    Gains,
    Logits,
    Noisy,
    Point,
    Residuals,
    Split,
    Sums,
    probabilities,
    probes,
)

# Shares of the budget.
_RATE_SHARE = 0.01
_MOMENT_SHARE = 0.002  # For each of the rows' weights, the labels' spread and the exposures.
_NUMBER_SHARE = 0.01  # To find the ranges of all sensitive numbers.
_CURVATURE_SHARE = 0.01  # In each round but the first.

_MOST_BUCKETS = 2**18 - 1  # Of a sensitive id.
_INTERCEPT_SCALE = 3.0
_MOMENTUM = 0.9


@dataclass(frozen=True)
class LinearSettings:
    """The fit's constants. `python -m benchmarks.fit_linear` searches the first ten.

    Attributes:
        prior_scale: the expected size of a weight, before any evidence.
        finer_scale: multiplies that at each finer resolution of a number.
        cross_scale: the expected size of a cross's weight.
        noise_ridge: the ridge that noise adds; 1 would be right if features did not overlap.
        memory: discounts earlier rounds' gradients, which were measured at other weights.
        fill: a unit's mean squared norm before it is clipped to 1.
        gain_power: how sharply the gains fall for features that the noise would drown.
        count_share: of the budget, for counting the sensitive columns' values.
        choice_share: for each choice of crosses. Counting their cells takes half as much.
        damping: added to the bound on the curvature, so that noisy steps stay short.
        round_steps: the gradient steps of each round. Each step gets the same budget.
        crosses: the most that are added, half before the second round and half before the third.
        calibrates: whether a slope and a shift are fitted last.
    """

    prior_scale: float = 0.2
    finer_scale: float = 0.5
    cross_scale: float = 0.1
    noise_ridge: float = 0.8
    memory: float = 0.8
    fill: float = 1.15
    gain_power: float = 3.0
    count_share: float = 0.12
    choice_share: float = 0.02
    damping: float = 6.0

    round_steps: tuple[int, ...] = (16, 16, 16, 32)
    crosses: int = USUAL_CROSSES
    calibrates: bool = True


@dataclass(frozen=True)
class Labels:
    """What has been released of the labels.

    Attributes:
        count: the sum of how much each row counts.
        rate: the labels' mean, as a share of their `max`.
        dispersion: a residual's variance over its curvature. It is 1 for plain binary labels.
        exposure: the mean logarithm of an exposure.
    """

    count: float
    rate: float
    dispersion: float = 1.0
    exposure: float = 0.0

    @property
    def base_logit(self) -> float:
        return float(special.logit(self.rate))


@dataclass(frozen=True)
class _State:
    """The fit between two rounds.

    Attributes:
        estimate: each weight without shrinkage, from the rounds so far.
        precision: one over the variance of the noise in those rounds' gradient.
        influence: how far a unit of gradient moves each weight.
        scales: for each basis, the size of its weights.
        mean_curvature: of the rows' losses.
    """

    point: Point
    estimate: np.ndarray
    precision: np.ndarray
    influence: np.ndarray
    scales: np.ndarray
    mean_curvature: float

    def with_features(self, features: Features) -> "_State":
        """With more features after these, whose weights are zero."""

        def padded(values: np.ndarray) -> np.ndarray:
            return np.append(values, np.zeros(len(features) - values.size))

        return replace(
            self,
            point=replace(self.point, features=features, weights=padded(self.point.weights)),
            estimate=padded(self.estimate),
            precision=padded(self.precision),
            influence=padded(self.influence),
            scales=np.append(self.scales, features.priors[self.scales.size :]),
        )


def fit_head(
    sums: Sums,
    settings: LinearSettings,
    count: float | None,
    start: Head | None = None,
) -> tuple[Head, float]:
    """Spends all of the sums' budget on one label.

    Args:
        count: how many rows have the label, if that is public and each counts once.
        start: an earlier run's head. Its crosses are fitted again, and no others are added.

    Returns:
        The head, and the calibration's slope, which must multiply any earlier towers' logit too.
    """
    labels = measure_labels(sums, count)
    residuals = Residuals.around(labels.base_logit, bounded=sums.budget.mu < math.inf)
    tables = _column_tables(sums, labels, start)
    terms = [_column_term(sums, number, table, settings) for number, table in enumerate(tables)]
    taken = [cross.parts for cross in start.crosses] if start else []
    terms += [_cross_term(sums, parts, tables, settings) for parts in [(), *taken]]

    constant = 0.0 if sums.is_warm else labels.base_logit - labels.exposure
    nothing = np.zeros(0)
    point = Point(Features((), nothing), nothing, constant, residuals)
    state = _State(point, nothing, nothing, nothing, nothing, _base_curvature(labels, residuals))
    state = _with_terms(state, terms, sums, labels, settings.count_share)

    reserve = _calibration_share(sums, labels) if settings.calibrates else 0.0
    steps = settings.round_steps
    additions = [0] * len(steps)
    if not taken:
        additions[1:3] = (settings.crosses + 1) // 2, settings.crosses // 2
    for number, most in enumerate(additions):
        if most:
            if not taken:
                tables = _grouped(state, sums.schema.features, labels)
            chosen = _choose_crosses(state, sums, labels, settings, tables, taken, most)
            terms = [_cross_term(sums, parts, tables, settings) for parts in chosen]
            state = _with_terms(state, terms, sums, labels, settings.choice_share / 2)
            taken += chosen
        later = reserve + _CURVATURE_SHARE * (len(steps) - max(number, 1))
        later += 1.5 * settings.choice_share * np.count_nonzero(additions[number + 1 :])
        share = (sums.budget.remaining - later) * steps[number] / sum(steps[number:])
        state = _descend(state, sums, labels, settings, steps[number], share, number == 0)

    shift, slope = 0.0, 1.0
    if settings.calibrates:
        split = sums.without_own_pull(
            state.point, state.influence, labels.base_logit, labels.exposure
        )
        has_rest = sums.label.exposure is not None
        shift, slope = calibrate(sums, split, labels, residuals, _SLOPE, has_rest)
    return _folded(state.point, tables, start, labels, shift, slope), slope


def measure_labels(sums: Sums, count: float | None) -> Labels:
    is_plain = count is not None
    if count is None:
        noisy = sums.total(np.ones_like, _MOMENT_SHARE)
        count = min(max(float(noisy.value), noisy.stddev, 1e-3), sums.rows)
    positives = sums.total(lambda labels: labels, _RATE_SHARE)
    margin = min(positives.stddev + (1 if is_plain else 1e-6), count / 2)
    rate = float(np.clip(positives.value, margin, count - margin)) / count
    labels = Labels(count, rate)
    if not is_plain:
        squares = sums.squared_errors(rate, _MOMENT_SHARE)
        dispersion = (max(float(squares.value), 0) + squares.stddev) / (count * rate * (1 - rate))
        labels = replace(labels, dispersion=float(np.clip(dispersion, 1e-3, 1)))
    if sums.label.exposure:
        mean = sums.exposures(_MOMENT_SHARE).value / sums.rows
        labels = replace(labels, exposure=float(np.clip(mean, -LARGEST_LOGIT, LARGEST_LOGIT)))
    return labels


# Gradient descent


def _descend(
    state: _State,
    sums: Sums,
    labels: Labels,
    settings: LinearSettings,
    steps: int,
    share: float,
    is_first: bool,
) -> _State:
    """One round, which spends `share` on gradients. For each feature, with

        g(w)       the noisy sum of its residuals at the weights w, with the variance v
        curvature  the sum of its rows' curvatures
        scale      the size of its basis's weights

    it looks for the weights w at which the gradient equals the ridge's pull:

        gradient = trust g(w) + (1 - trust) curvature (estimate - w)
        ridge    = (dispersion + noise_ridge trust v / curvature) / scale²
        step     = (gradient - ridge w) / ((curvature + ridge) (overlap + damping))

    `estimate` stands for the earlier rounds' gradients, and `trust` weighs the two by their
    precision. `overlap` is how many features a row has that are free to move. The steps have
    Nesterov's momentum. The result is their mean, which averages their noise.
    """
    point = state.point
    features = point.features
    stddev = sums.budget.stddev(1, share)
    mean_curvature = state.mean_curvature
    if not is_first:
        mean_curvature = _mean_curvature(state, sums, labels)
    curvature = features.size * mean_curvature
    gains = _gains(state, sums, labels, settings, curvature, stddev)
    unit = 1 / (np.sqrt(gains.values) * sums.mean_public_factor(gains))  # Undoes gain and clip.
    if not is_first:
        # Where positives are rare, some features' losses curve far more than the mean.
        noisy = sums.curvatures(point, gains, _CURVATURE_SHARE * 3 / 4)
        error = noisy.stddev * unit / curvature
        curvature = curvature + np.maximum(noisy.value * unit - curvature, 0) / (1 + 2 * error**2)

    trust = 1 / (1 + settings.memory * state.precision * (stddev * unit) ** 2)
    variance = trust * (stddev * unit) ** 2
    scale = state.scales[features.basis]
    ridge = (labels.dispersion + settings.noise_ridge * variance / curvature) / scale**2
    influence = 1 / (curvature + ridge)
    overlap = features.mass @ (curvature * influence) / labels.count
    rate = influence / (overlap + settings.damping)

    weights = point.weights
    velocity = np.zeros(len(features))
    mean_weights = np.zeros(len(features))
    mean_gradient = np.zeros(len(features))
    for _ in range(steps):
        raise_if_interrupted()
        measured = sums.gradient(replace(point, weights=weights), gains, share / steps).value * unit
        gradient = trust * measured + (1 - trust) * curvature * (state.estimate - weights)
        mean_weights += weights / steps
        mean_gradient += gradient / steps
        step = rate * (gradient - ridge * weights)
        velocity = _MOMENTUM * velocity + step
        weights = weights + _MOMENTUM * velocity + step

    estimate = mean_weights + mean_gradient / curvature
    errors = (labels.dispersion * curvature + variance) / curvature**2
    return _State(
        replace(point, weights=mean_weights),
        estimate,
        1 / variance if stddev else np.zeros(len(features)),
        influence,
        _scales(features, estimate, errors),
        mean_curvature,
    )


def _base_curvature(labels: Labels, residuals: Residuals) -> float:
    p = probabilities(np.array(labels.base_logit))
    return float(residuals.weights(p) * p * (1 - p))


def _mean_curvature(state: _State, sums: Sums, labels: Labels) -> float:
    """Measured anew. Where the noise is as large as the last value, that is the better guess."""
    residuals = state.point.residuals
    noisy = sums.total_curvature(state.point, _CURVATURE_SHARE / 4)
    last = state.mean_curvature
    error = noisy.stddev / (labels.count * last)
    found = last + (float(noisy.value) / labels.count - last) / (1 + (2 * error) ** 2)
    return min(max(found, _base_curvature(labels, residuals) / 20), residuals.most_curvature)


def _gains(
    state: _State,
    sums: Sums,
    labels: Labels,
    settings: LinearSettings,
    curvature: np.ndarray,
    stddev: float,
) -> Gains:
    """Gives all features that can be learned the same loss to noise, and the others little.

        signal = curvature scale² / dispersion
        gain   = stddev² height / curvature / (1 + (height signal) ** -gain_power)

    The height is the one at which a unit's mean squared norm, sum(cost gain), is `fill`.
    """
    features = state.point.features
    signal = curvature * state.scales[features.basis] ** 2 / labels.dispersion

    def at(log_height: float) -> np.ndarray:
        height = math.exp(log_height)
        return stddev**2 * height / curvature / (1 + (height * signal) ** -settings.gain_power)

    values = np.ones(len(features))
    if stddev:
        values = at(
            optimize.brentq(lambda x: features.cost @ at(x) - settings.fill, -60, 60, xtol=0.01)
        )
    usual = features.cost @ (values * ~features.public) / sums.mean_square_size
    return Gains(features, values, usual, state.point.residuals)


def _scales(features: Features, estimate: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Empirical Bayes: the posterior mean of each basis's scale, under a log-normal prior.

    Each estimate is taken to be normal, with the variance scale² + its error.
    """
    grid = np.geomspace(0.01, 3, 20)
    log_odds = -(np.log(grid[:, None] / features.priors) ** 2) / 2
    is_real = features.mass / features.size  # The chance that any row has the feature.
    for row, scale in zip(log_odds, grid, strict=True):
        misfit = np.log(errors + scale**2) + estimate**2 / (errors + scale**2)
        row -= np.bincount(features.basis, misfit * is_real, row.size) / 2
    return grid @ special.softmax(log_odds, axis=0)


# Terms


def _column_tables(sums: Sums, labels: Labels, start: Head | None) -> list[ColumnTable]:
    """For each column, the earlier table or a new one, with a cell for all that can be learned."""
    columns = sums.schema.features
    sensitive_numbers = sum(column.kind == "numeric" for column in sums.schema.sensitive)

    def edges(number: int) -> np.ndarray:
        if columns[number].role == "public":
            return public_edges(sums.public_values(number))
        share = _NUMBER_SHARE / (ZOOMS * sensitive_numbers)
        stddev = sums.budget.stddev(math.sqrt(2) * sums.most_rows, share)
        return sensitive_edges(
            lambda knots: sums.histogram(number, knots, share).value, stddev, labels.count
        )

    def table_of(number: int) -> ColumnTable:
        earlier = start.columns[number] if start and not start.columns[number].is_blank else None
        if columns[number].kind == "numeric":
            return earlier or ColumnTable.of(0, edges(number))
        if columns[number].role == "public":
            ids = sums.public_values(number)
            table = earlier or ColumnTable.of(ID_COUNT + 1, np.zeros(0))
            return table.with_codes(ids.values[ids.counts > 1])
        table = earlier or ColumnTable.of(min(sums.rows // 2 | 1, _MOST_BUCKETS) + 2, np.zeros(0))
        return table.with_codes(np.arange(table.modulus))

    return list(map(table_of, range(len(columns))))


def _column_term(sums: Sums, number: int, table: ColumnTable, settings: LinearSettings) -> Term:
    column = sums.schema.features[number]
    is_public = column.role == "public"
    counts = sums.public_cell_counts(number, table) if is_public else None
    bases = bases_of(column, table, counts)
    fall = settings.finer_scale if column.kind == "numeric" else 1.0
    priors = settings.prior_scale * fall ** np.arange(len(bases))
    return Term(number, (), [table], is_public, bases, priors)


def _cross_term(
    sums: Sums, parts: Parts, tables: Sequence[ColumnTable], settings: LinearSettings
) -> Term:
    own = [tables[column] for column, _ in parts]
    basis = sparse.csr_array(sparse.eye(math.prod(cross_shape(parts, own))))
    is_public = all(sums.schema.features[column].role == "public" for column, _ in parts)
    prior = settings.cross_scale if parts else _INTERCEPT_SCALE
    return Term(None, parts, own, is_public, [basis], np.array([prior]))


def _with_terms(
    state: _State, terms: Sequence[Term], sums: Sums, labels: Labels, share: float
) -> _State:
    """Adds the terms' frequent features. Only sensitive terms spend `share`, on their counts."""
    noisy = iter(
        _sensitive_counts([term for term in terms if not term.public], sums, labels, share)
    )
    kept_terms = list(state.point.features.terms)
    costs = [state.point.features.cost]
    for term in terms:
        if term.public:
            counted = labels.count / sums.rows
            counts = [Noisy(each * counted, 0.0) for each in sums.public_feature_counts(term)]
            kept = KeptTerm.of(term, counts, sums.budget.mu)
            costs.append(sums.public_costs(kept))
        else:
            kept = KeptTerm.of(term, [next(noisy) for _ in term.bases], sums.budget.mu)
            # An estimate, which takes a user's rows to be alike.
            cost = state.point.residuals.sensitive_cost(sums.most_rows)
            costs.append(kept.mass / labels.count * sums.mean_square_size * cost)
        kept_terms.append(kept)
    return state.with_features(Features(tuple(kept_terms), np.concatenate(costs)))


def _sensitive_counts(
    terms: Sequence[Term], sums: Sums, labels: Labels, share: float
) -> list[Noisy]:
    """For each basis. A second release goes where the first is unclear, and the two are pooled."""
    bases = [(term, basis) for term in terms for basis in term.bases]
    if not bases:
        return []
    first_share = 0.3 * share / len(bases)
    firsts = [sums.feature_counts(term, basis, first_share) for term, basis in bases]
    clear = np.array([each.value[each.value > 8 * each.stddev].sum() for each in firsts])
    needs = np.clip(1 - clear / labels.count, 0.03, 1)
    pooled = []
    for (term, basis), first, need in zip(bases, firsts, needs, strict=True):
        second_share = 0.7 * share * need / needs.sum()
        second = sums.feature_counts(term, basis, second_share)
        trust = first_share / (first_share + second_share)
        value = trust * first.value + (1 - trust) * second.value
        pooled.append(Noisy(value, first.stddev * math.sqrt(trust)))
    return pooled


def _grouped(state: _State, columns: Sequence[Column], labels: Labels) -> list[ColumnTable]:
    features = state.point.features
    weights = features.by_term(state.point.weights)[: len(columns)]
    return crosses.grouped(columns, features.terms[: len(columns)], weights, labels.count)


def _choose_crosses(
    state: _State,
    sums: Sums,
    labels: Labels,
    settings: LinearSettings,
    tables: Sequence[ColumnTable],
    taken: Sequence[Parts],
    most: int,
) -> list[Parts]:
    """Those whose cells' summed residuals most exceed chance, and the noise that they would get."""
    tried = crosses.candidates(tables, taken)
    if not tried:
        return []
    noise = sums.budget.stddev(math.sqrt(sums.most_rows), 1 / len(state.point.features.terms))

    def chance(counts: np.ndarray) -> np.ndarray:
        return np.sqrt(labels.dispersion * state.mean_curvature * counts + noise**2)

    scores = sums.cross_scores(state.point, tables, tried, chance, settings.choice_share)
    return crosses.best(tried, scores.value, most, least_score=2 * scores.stddev)


def _folded(
    point: Point,
    tables: Sequence[ColumnTable],
    start: Head | None,
    labels: Labels,
    shift: float,
    slope: float,
) -> Head:
    """The head whose logit is base + shift + slope (the point's logit - base)."""
    terms = point.features.terms
    changes = [
        kept.matrix @ weights
        for kept, weights in zip(terms, point.features.by_term(point.weights), strict=True)
    ]
    count = len(tables)  # The columns' terms come first, then the intercept, then the crosses.
    earlier = {cross.parts: cross.weights for cross in start.crosses} if start else {}
    crossed = []
    for kept, change in zip(terms[count + 1 :], changes[count + 1 :], strict=True):
        weights = earlier.get(kept.term.parts, 0) + change.reshape(kept.term.shape)
        crossed.append(Cross(kept.term.parts, slope * weights))
    columns = []
    for table, change in zip(tables, changes, strict=False):
        groups = table.groups if crossed else np.zeros_like(table.groups)
        columns.append(replace(table, weights=slope * (table.weights + change), groups=groups))
    base = labels.base_logit - labels.exposure
    intercept = point.constant + (start.intercept if start else 0) + changes[count][0]
    intercept = base + shift + slope * (intercept - base)
    return Head([table.pruned() for table in columns], crossed, float(intercept))


# Calibration


@dataclass(frozen=True)
class _Factor:
    """What is expected of a factor, and the width of a bin of the logit that it multiplies."""

    mean: float
    stddev: float
    width: float


_SLOPE = _Factor(1.0, 0.15, width=0.5)
_OF_TOWERS = _Factor(0.5, 0.5, width=0.1)
_USUAL_SHIFT = 0.4
_HISTOGRAM_SHARE = 0.2  # Of the calibration's.


def _calibration_share(sums: Sums, labels: Labels) -> float:
    """Enough of the budget for the mean prediction to be within about 4%, within bounds."""
    rarer_labels = min(labels.rate, 1 - labels.rate) * labels.count
    wanted = sums.budget.stddev(sums.most_rows / (0.04 * rarer_labels), 1) ** 2
    return float(np.clip(wanted, 0.015, 0.1))


def calibrate(
    sums: Sums,
    split: Split,
    labels: Labels,
    residuals: Residuals,
    expected: _Factor,
    has_rest: bool,
) -> tuple[float, float]:
    """The shift and the factor that calibrate the logit base + shift + rest + factor part.

    It spends what is left of the budget, on two releases. The first sums the residuals against two
    probes, and would be zero for a calibrated model. The second is a histogram, which tells how
    those sums would answer to a change. The result is the most likely under normal priors.
    """
    share = sums.budget.remaining
    base = labels.base_logit
    sides = (8 if has_rest else 0, 16)
    probed = sums.probed_residuals(
        split, base, residuals, expected.width, share * (1 - _HISTOGRAM_SHARE)
    )
    histogram = sums.logit_histogram(split, expected.width, sides, share * _HISTOGRAM_SHARE)
    counts = np.where(histogram.value > 2 * histogram.stddev, histogram.value, 0)

    rest, part = np.mgrid[-sides[0] : sides[0] + 1, -sides[1] : sides[1] + 1].reshape(2, -1)
    part = part * expected.width
    before = probabilities(base + rest + part)
    answer = probes(part, expected.width) * counts * residuals.weights(before)
    chance = labels.dispersion * (answer * probes(part, expected.width)) @ (before * (1 - before))
    stddevs = np.sqrt(probed.stddev**2 + chance + 1e-9)

    def misfit(guess: np.ndarray) -> np.ndarray:
        shift, factor = guess
        after = probabilities(base + shift + rest + factor * part)
        unexpected = shift / _USUAL_SHIFT, (factor - expected.mean) / expected.stddev
        return np.append((probed.value - answer @ (after - before)) / stddevs, unexpected)

    first = [0, min(expected.mean, 2)]
    shift, factor = optimize.least_squares(misfit, first, bounds=([-5, 0], [5, 2])).x
    return float(shift), float(factor)


def blend(sums: Sums, head: Head, towers: Logits, earlier_factor: float) -> tuple[Head, float]:
    """Corrects the head's mean beside the towers, and finds how much their logit should count.

    Args:
        earlier_factor: that of the run which this one started from, or 0.
    """
    labels = Labels(sums.rows, float(probabilities(np.array(head.intercept))))
    residuals = Residuals.around(labels.base_logit)
    expected = replace(_OF_TOWERS, mean=earlier_factor or _OF_TOWERS.mean)
    split = sums.beside_towers(head, towers)
    shift, factor = calibrate(sums, split, labels, residuals, expected, has_rest=True)
    return replace(head, intercept=head.intercept + shift), factor
