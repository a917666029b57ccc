"""Noisy, preconditioned gradient descent on all rows, with ridges that are learned as it goes."""

import math

import numpy as np
from scipy import optimize, sparse, special

from dpads.interrupts import raise_if_interrupted
from dpads.privacy.statistics import GaussianBudget
from dpads.training.wide.incidence import Incidence
from dpads.training.wide.rows import Residuals, probabilities
from dpads.training.wide.settings import WideSettings
from dpads.training.wide.terms import Features

CURVATURE_SHARE = 0.01  # For each round but the first.
_MOMENTUM = 0.9


class Descent:
    """Fits the features' weights in rounds. Each round sets its gains and ridges from the last.

    Attributes:
        logits: each row's, at the weights so far. They are raw data.
        mean_curvature: of the rows' losses, as last released.
    """

    def __init__(
        self,
        features: Features,
        residuals: Residuals,
        budget: GaussianBudget,
        settings: WideSettings,
        base_logit: float,
        first_logits: np.ndarray,
    ) -> None:
        self._features, self._residuals, self._budget = features, residuals, budget
        self._settings, self._rows = settings, residuals.rows
        self._first_logits = self.logits = first_logits
        rate = probabilities(np.array(base_logit))
        self.mean_curvature = float(residuals.weights(rate) * rate * (1 - rate))
        self._least_curvature = self.mean_curvature / 20

    def round(self, steps: int, share: float, measures_curvature: bool) -> None:
        """Spends `share` on gradients and, if it measures the curvature, `CURVATURE_SHARE` more."""
        known, settings = self._features.known, self._settings
        stddev = self._budget.stddev(1, share)
        if measures_curvature:
            self._measure_mean_curvature()
        curvature = known["size"] * self.mean_curvature
        sums = ClippedSums(self._features, self._residuals, self._gains(curvature, stddev))
        if measures_curvature:
            curvature = self._measured_curvature(sums, curvature)

        # Earlier rounds count as a second measurement of the gradient, weighted by its precision.
        variance = (stddev * sums.unit) ** 2
        trust = 1 / (1 + settings.memory * known["precision"] * variance)
        variance *= trust
        scales = self._features.scales[known["basis"]]
        ridge = (self._rows.dispersion + settings.noise_ridge * variance / curvature) / scales**2
        overlap = known["mass"] @ (curvature / (curvature + ridge)) / self._rows.expected_count
        self._influence = 1 / (curvature + ridge)
        rates = self._influence / (overlap + settings.damping)

        weights, velocity = known["weight"].copy(), np.zeros(known.size)
        mean_weights, mean_gradient = np.zeros(known.size), np.zeros(known.size)
        for _ in range(steps):  # Nesterov's method. Averaging its steps averages their noise.
            raise_if_interrupted()
            residuals = self._residuals.at(self._first_logits + sums.logits(weights))
            gradient = trust * self._budget.release(sums(residuals), 1.0, share / steps) * sums.unit
            gradient += (1 - trust) * curvature * (known["estimate"] - weights)
            mean_weights += weights / steps
            mean_gradient += gradient / steps
            step = rates * (gradient - ridge * weights)
            velocity = _MOMENTUM * velocity + step
            weights += _MOMENTUM * velocity + step

        known["weight"], known["estimate"] = mean_weights, mean_weights + mean_gradient / curvature
        known["precision"] = 1 / variance if stddev else 0
        self.logits = self._first_logits + sums.logits(mean_weights)
        self._learn_scales((self._rows.dispersion * curvature + variance) / curvature**2)

    def leave_one_out_logits(self) -> np.ndarray:
        """Each row's logit without about its own pull on the weights, as for a new row."""
        pull = sum(
            (term.design.power(2) @ self._influence[term.span])[term.pattern_of_row]
            for term in self._features.terms
        )
        return self.logits - np.minimum(pull, 2) * self._residuals.at(self.logits)

    def _measure_mean_curvature(self) -> None:
        total = self._residuals.curvatures(self.logits).sum()
        sensitivity = self._rows.most_rows * self._residuals.most_curvature
        noisy = float(self._budget.release(total, sensitivity, CURVATURE_SHARE / 4))
        # Where the noise is as large as the last value, that value is the better guess.
        count, last = self._rows.expected_count, self.mean_curvature
        error = self._budget.stddev(sensitivity, CURVATURE_SHARE / 4) / (count * last)
        found = last + (noisy / count - last) / (1 + (2 * error) ** 2)
        self.mean_curvature = min(max(found, self._least_curvature), self._residuals.most_curvature)

    def _measured_curvature(self, sums: "ClippedSums", usual: np.ndarray) -> np.ndarray:
        """Where positives are rare, some features' losses curve far more than the mean."""
        residuals, share = self._residuals, CURVATURE_SHARE * 3 / 4
        sensitivity = residuals.most_curvature * math.sqrt(2 / residuals.sensitive_cost)
        noisy = self._budget.release(sums(residuals.curvatures(self.logits)), sensitivity, share)
        error = self._budget.stddev(sensitivity, share) * sums.unit / usual
        return usual + np.maximum(noisy * sums.unit - usual, 0) / (1 + 2 * error**2)

    def _gains(self, curvature: np.ndarray, stddev: float) -> np.ndarray:
        """Gives all features that can be learned the same loss to noise, and the others little."""
        if not stddev:
            return np.ones(curvature.size)
        known, settings = self._features.known, self._settings
        signal = curvature * self._features.scales[known["basis"]] ** 2 / self._rows.dispersion

        def gains(log_height: float) -> np.ndarray:
            height = math.exp(log_height)
            return stddev**2 * height / curvature / (1 + (height * signal) ** -settings.gain_power)

        return gains(
            optimize.brentq(lambda x: known["cost"] @ gains(x) - settings.fill, -60, 60, xtol=0.01)
        )

    def _learn_scales(self, variances: np.ndarray) -> None:
        """Empirical Bayes: each basis's size of weights, from estimates with these variances."""
        features, grid = self._features, np.geomspace(0.01, 3, 20)
        known, log_odds = features.known, -(np.log(grid[:, None] / features.priors) ** 2) / 2
        for row, scale in zip(log_odds, grid, strict=True):
            misfit = np.log(variances + scale**2) + known["estimate"] ** 2 / (variances + scale**2)
            row -= np.bincount(known["basis"], misfit * known["mass"] / known["size"], row.size) / 2
        features.scales = grid @ special.softmax(log_odds, axis=0)


class ClippedSums:
    """Sums the rows' features, times their gains' roots and a number for each row.

    Each unit's features are clipped, so that with residuals for those numbers, a unit moves the
    sum by at most 1.

    Attributes:
        unit: by feature, the factor that undoes the gains and the usual clipping.
    """

    def __init__(self, features: Features, residuals: Residuals, gains: np.ndarray) -> None:
        terms, rows = features.terms, len(residuals.rows)
        public = sensitive = np.ones(rows)
        if residuals.bounded:
            public, sensitive = _clip_factors(features, residuals, gains)
        self._roots = np.sqrt(gains)
        self.unit = 1 / (self._roots * public.mean())
        self._design = sparse.csr_array(sparse.block_diag([t.design for t in terms], format="csr"))
        is_public, self._factors = np.array([term.public for term in terms]), (public, sensitive)
        self._incidences = Incidence(terms, is_public), Incidence(terms, ~is_public)

    def __call__(self, by_row: np.ndarray) -> np.ndarray:
        sides = zip(self._incidences, self._factors, strict=True)
        by_pattern = sum(side.by_pattern(factors * by_row) for side, factors in sides)
        return self._roots * (self._design.T @ by_pattern)

    def logits(self, weights: np.ndarray) -> np.ndarray:
        """What these weights add to each row's logit, without clipping."""
        by_pattern = (self._design @ weights).astype(np.float32)
        return np.add(*(side.by_row(by_pattern) for side in self._incidences))


def _clip_factors(
    features: Features, residuals: Residuals, gains: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's factors for its public features and for its sensitive ones.

    A unit's squared public norm, plus `sensitive_cost` times its sensitive one, ends at most 1. The
    public factor does not depend on sensitive values, so neighbours share it.
    """
    rows, known = residuals.rows, features.known
    squares = {public: np.zeros(rows.unit_sizes.size) for public in (True, False)}
    for term in features.terms:
        if rows.units is None:
            squares[term.public] += (term.design.power(2) @ gains[term.span])[term.pattern_of_row]
        else:
            squares[term.public] += term.unit_squares @ gains[term.span]
    usual = known["cost"] @ (gains * ~known["public"])
    usual = usual * rows.unit_sizes**2 / np.mean(rows.unit_sizes**2)
    public = 1 / np.maximum(squares[True] + usual, 1)
    room = np.maximum(1 - public * squares[True], 0) / residuals.sensitive_cost
    sensitive = np.minimum(public, room / np.maximum(squares[False], 1e-300))
    owners = slice(None) if rows.units is None else rows.units
    return np.sqrt(public)[owners], np.sqrt(sensitive)[owners]
