"""The linear fit, from its first sum to its last.

It sees the rows only through `Sums`, so all that it computes is post-processing. The noise of all
sums together is one Gaussian mechanism (Smith and Thakurta, 2022, "Fully adaptive composition for
Gaussian differential privacy").

A fit releases the labels' mean, and counts that decide which features get a weight. It then takes
rounds of gradient steps (`descend`), and adds crosses before each but the first.

- Without a public time, one such fit reads all rows, and a slope and a shift are fitted last.
- With one, the fit reads the earlier rows, and each round is checked on the latest (`check`). A
  second, short fit then reads all rows, weighted by their recency. The last shift is a forecast.
- A long log is first fitted on a sample, which finds the crosses and what frequent features do. So
  the fit of all its rows needs few passes.
- With little evidence, a new model first buys the labels' rate, and ends at it (`level`).
- A warm start first checks the earlier run's model, and then fits what that leaves unexplained.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from dpads.linear import terms
from dpads.linear.by_row import Residuals
from dpads.linear.calibration import Expected, calibrate, calibrated, calibration_share
from dpads.linear.carry import blank_head
from dpads.linear.check import Correction, check, evidence
from dpads.linear.descent import CURVATURE_SHARE, State, descend
from dpads.linear.labels import Labels, measure_labels
from dpads.linear.level import SENSITIVE_MEAN_SHARE, Level, measure_level
from dpads.linear.model import Fitted, Head, Parts
from dpads.linear.refresh import refresh
from dpads.linear.settings import LinearSettings
from dpads.linear.sums import Sums
from dpads.linear.support import supports
from dpads.linear.timeline import Timeline, forecast_shift

_AMPLE_EVIDENCE = 12_000  # With less, a check on a tenth of the rows tells less than it costs.
_EVIDENCE_FOR_USERS_CROSSES = 3000  # With less, noise would choose them.

# Shares of the budget.
_START_SHARE = 0.08  # To check the model of a warm start.
_PERIODS_SHARE = 0.02
_EARLIER_SHARE = 0.88  # What the earlier rows pay for the first fit.
_LATEST_SHARE = 0.35  # What the latest rows pay for its checks.
_LAST_CHECK_SHARE = 0.7  # Of all checks'.

# A long log.
_LONG_ROWS = 2_000_000
_SAMPLE_RATE = 1 / 6
_MOST_SAMPLE_ROWS = 1_000_000
_SAMPLE_EVIDENCE = 100_000  # The sample grows until it has so much,
_MOST_SAMPLE_RATE = 0.25  # but not past this.
_SAMPLE_SHARE = 0.1
_SAMPLE_CHECK_SHARE = 0.4  # Of all checks'.
_LATEST_IN_A_SAMPLE = 3  # Times the rate of the others.
_LONG_STEPS = (4, 14)
_LONG_EARLIER_STEPS = (4, 12)  # With a time, the recent fit takes more of them.
_LONG_RECENT_STEPS = (3, 7)

_RECENT_STEPS = (8, 8, 16)
_RECENT_SCALE = 0.4  # How large a recent change may be, beside the weights. No check follows it.
_LEAST_CHANGE = 0.6  # See `LinearSettings.least_change`.
_WEAK_CROSS = 0.05  # The deviation of its weights.
_OF_A_NEW_MODEL = Expected(shift=0.4, factor=1.0, spread=0.15)
_OF_A_WARM_START = replace(_OF_A_NEW_MODEL, doubt=4.0)
_OF_OTHERS = replace(_OF_A_NEW_MODEL, shift=0.3, doubt=1.0)

Ceilings = Mapping[int | Parts, np.ndarray]  # By `Term.key`, the largest scale of each basis.


def fit_head(
    sums: Sums, settings: LinearSettings, labelled: float | None, start: Head | None = None
) -> Fitted:
    """Spends all of the sums' budget on one label.

    Args:
        labelled: the share of the rows that have the label, if that is public and each counts once.
        start: an earlier run's head.
    """
    rate = _sample_rate(sums)
    if start or sums.towers:
        checking = sums.take(_START_SHARE).sample(rate)
        sums = sums.after(_checked_start(checking, start, evidence(sums)))
        del checking
        # Few rows can add little to what the earlier run knew.
        part = float(np.clip(math.sqrt(evidence(sums) / _AMPLE_EVIDENCE), 0.25, 1))
        settings = replace(
            settings,
            prior_scale=part * settings.prior_scale,
            cross_scale=part * settings.cross_scale,
            least_change=part**2 * _LEAST_CHANGE,
        )
    return _fit(sums, settings, labelled, rate)


def fit_after(
    sums: Sums, first: Fitted, settings: LinearSettings, labelled: float | None
) -> Fitted:
    """Like `fit_head`, from a model of the consenting rows."""
    settings = replace(settings, is_of_others=True)
    return _fit(sums.after(first), settings, labelled, _sample_rate(sums))


def fit_roughly(sums: Sums) -> Fitted:
    """A quick model that ranks the rows."""
    settings = LinearSettings(round_steps=(6, 10), crosses=0, calibrates=False)
    return _fit_once(sums.sample(min(_MOST_SAMPLE_ROWS / sums.rows, 1)), settings, None)


def _fit(sums: Sums, settings: LinearSettings, labelled: float | None, rate: float) -> Fitted:
    if sums.units < sums.rows and not settings.is_for_others:
        crosses = settings.crosses * (evidence(sums) >= _EVIDENCE_FOR_USERS_CROSSES)
        settings = replace(settings, crosses=crosses, count_share=settings.count_share / 2)
    timeline = sums.timeline()
    settings = replace(settings, is_timed=timeline is not None)
    if timeline and can_check_itself(evidence(sums)):
        return _fit_forward(sums, settings, labelled, timeline, rate)
    if rate == 1:
        sums.bar.expect(sums.passes(sum(settings.round_steps)))
        return _fit_once(sums, settings, labelled)
    sample = sums.take(_SAMPLE_SHARE).sample(rate)
    sums.bar.expect(sample.passes(sum(settings.round_steps)) + sums.passes(sum(_LONG_STEPS)))
    first = _fit_once(sample, settings, labelled)
    del sample
    rest = sums.take(sums.budget.remaining).after(first)
    return _fit_once(rest, _of_a_long_log(settings, _LONG_STEPS), labelled)


def _sample_rate(sums: Sums) -> float:
    """Below 1, the log is long: a small part of it has enough rows, and enough evidence."""
    usual = min(_SAMPLE_RATE, _MOST_SAMPLE_ROWS / sums.rows)
    rate = max(usual, _SAMPLE_EVIDENCE / evidence(sums))
    return rate if sums.rows >= _LONG_ROWS and rate <= _MOST_SAMPLE_RATE else 1.0


def _of_a_long_log(settings: LinearSettings, steps: tuple[int, ...]) -> LinearSettings:
    return replace(settings, crosses=0, round_steps=steps, is_long=True)


def _fit_once(sums: Sums, settings: LinearSettings, labelled: float | None) -> Fitted:
    labels = measure_labels(sums, labelled)
    level = measure_level(sums, labels, labelled)
    if level:
        labels = level.labels
        sums = sums.take(sums.budget.remaining)
    fit = _Fit(sums, settings, labels)
    reserve = calibration_share(sums, labels, settings.is_of_others) if settings.calibrates else 0.0
    reserve += SENSITIVE_MEAN_SHARE if level else 0.0
    for _ in fit.rounds(reserve):
        pass
    if level:
        fit.move_to(level)
    return fit.calibrated(level) if settings.calibrates else fit.model()


def can_check_itself(amount: float) -> bool:
    """Whether a check on the latest rows is worth its cost, with this amount of `evidence`."""
    return amount >= _AMPLE_EVIDENCE


def _checked_start(sums: Sums, start: Head | None, amount: float) -> Fitted:
    """The earlier model as far as these rows bear it out.

    No term grows, since these may be the very rows that it was fitted on.
    """
    start = start or blank_head(sums.schema.features)
    head, factor = refresh(sums, start, is_warm=True)
    return Fitted(with_room_for_crosses(head, amount), factor)


def with_room_for_crosses(head: Head, amount: float) -> Head:
    """Weak crosses go, if the next fit has the `amount` of evidence to choose others."""
    strong = [cross for cross in head.crosses if cross.weights.std() > _WEAK_CROSS]
    return replace(head, crosses=strong) if can_check_itself(amount) else head


def _fit_forward(
    sums: Sums, settings: LinearSettings, labelled: float | None, timeline: Timeline, rate: float
) -> Fitted:
    """Fits the earlier rows, checks that on the latest, and then lets the latest rows in.

    Rows of one session share their labels, and yesterday's ads are gone today. So the earlier rows
    alone would make some weights far too large. Only later rows can tell, and a term that they do
    not bear out gets a stronger ridge in the next round.
    """
    by_period = sums.take(_PERIODS_SHARE).balanced()
    parts = sums.by_time(timeline, _EARLIER_SHARE, _LATEST_SHARE)
    earlier, latest, recent = parts.earlier.after(sums.start), parts.latest, parts.recent
    del parts  # Each part's cached patterns go with it.
    short = replace(settings, crosses=0, round_steps=_RECENT_STEPS, least_change=0.0)
    if rate < 1:
        short = _of_a_long_log(short, _LONG_RECENT_STEPS)
    steps = _LONG_EARLIER_STEPS if rate < 1 else settings.round_steps
    sums.bar.expect(earlier.passes(sum(steps)) + recent.passes(sum(short.round_steps)))
    if rate < 1:
        sample = earlier.take(_SAMPLE_SHARE).sample(rate)
        sums.bar.expect(sample.passes(sum(settings.round_steps)))
        of_latest = latest.take(_SAMPLE_CHECK_SHARE).sample(_LATEST_IN_A_SAMPLE * rate)
        first, _ = _fit_checked(sample, of_latest, settings, labelled)
        del sample, of_latest
        earlier = earlier.take(earlier.budget.remaining).after(first)
        latest = latest.take(latest.budget.remaining)
        settings = _of_a_long_log(settings, steps)
    model, ceilings = _fit_checked(earlier, latest, settings, labelled)
    del earlier, latest

    recent = recent.after(model)
    last = _Fit(recent, short, measure_labels(recent, labelled), ceilings)
    for _ in last.rounds():
        pass
    model = last.model()
    residuals = Residuals.around(last.labels.base_logit)
    noisy = by_period.after(model).by_period(timeline, residuals, 1.0)
    shift = forecast_shift(noisy.value[0], noisy.value[1], noisy.stddev)
    return Fitted(model.head.scaled(1, shift), model.factor)


def _fit_checked(
    earlier: Sums, latest: Sums, settings: LinearSettings, labelled: float | None
) -> tuple[Fitted, Ceilings]:
    """Spends both budgets, and checks each round of the earlier rows on the latest."""
    fit = _Fit(earlier, settings, measure_labels(earlier, labelled))
    rounds = len(settings.round_steps)
    for number, before in enumerate(fit.rounds()):
        is_last = number == rounds - 1
        share = _LAST_CHECK_SHARE if is_last else (1 - _LAST_CHECK_SHARE) / (rounds - 1)
        found = fit.check(latest.take(share))
        ceilings = fit.trust(found.factors, before)
    return fit.corrected(found), ceilings


class _Fit:
    """One fit of the sums' rows, on top of their start."""

    def __init__(
        self,
        sums: Sums,
        settings: LinearSettings,
        labels: Labels,
        ceilings: Ceilings | None = None,
    ) -> None:
        self._sums = sums
        self._settings = settings
        self._start = sums.start.head if sums.start else None
        self._ceilings = ceilings or {}
        self.labels = labels
        own = terms.column_terms(sums, labels, settings)
        self._tables = [term.tables[0] for term in own]
        self._crosses = [cross.parts for cross in self._start.crosses] if self._start else []
        own += [
            terms.cross_term(sums.schema, p, self._tables, settings) for p in [(), *self._crosses]
        ]
        first = State.first(sums, self.labels)
        self._state = terms.with_terms(first, own, sums, self.labels, settings.count_share)

    def rounds(self, reserve: float = 0.0) -> Iterator[State]:
        """Spends the budget but for `reserve`. Yields after each round, with its first state."""
        sums = self._sums
        settings = self._settings
        steps = settings.round_steps
        room = max(settings.crosses - len(self._crosses), 0)
        additions = [0, *map(len, np.array_split(np.arange(room), len(steps) - 1))]
        for number, most in enumerate(additions):
            if most:
                self._add_crosses(most, regroups=number == 1 or not self._crosses)
            later = reserve + CURVATURE_SHARE * (len(steps) - max(number, 1))
            later += 1.25 * settings.choice_share * np.count_nonzero(additions[number + 1 :])
            share = (sums.budget.remaining - later) * steps[number] / sum(steps[number:])
            state = self._state.with_scales_up_to(self._ceilings_by_basis())
            state = replace(state, scales=np.maximum(state.scales, self._floors_by_basis()))
            more = steps[number] * state.has_slowed  # Shorter steps must be more.
            sums.bar.expect(sums.passes(more))
            self._state = descend(
                state, sums, self.labels, settings, steps[number] + more, share, number == 0
            )
            yield state

    def check(self, later: Sums) -> Correction:
        """Only what this fit has added is doubted. The start may have seen the later rows."""
        blank = [replace(table, weights=0 * table.weights) for table in self._tables]
        added = Fitted(terms.folded(self._state.point, blank, None), 0.0)
        return check(later, self.model(has_support=False), added, self.labels)

    def corrected(self, found: Correction) -> Fitted:
        point = self._state.point
        factors = self._by_basis(found.factors)[point.features.basis]
        head, factor = self.model(factors)
        return Fitted(found.shifted(head), factor)

    def _by_basis(self, factors: np.ndarray) -> np.ndarray:
        """From a check's factors, which leave out the intercept."""
        return self._state.point.features.by_basis(np.insert(factors, len(self._tables), 1))

    def trust(self, factors: np.ndarray, before: State) -> Ceilings:
        """Limits the next round's scales by a check's factors. Returns the last fit's ceilings.

        With a factor of 1 a scale may grow 2.5 times. With 0.8 it stays, and with less it falls.
        """
        features = self._state.point.features
        most = before.scales * np.maximum(2.5 * self._by_basis(factors) ** 4, 0.15)
        self._state = self._state.with_scales_up_to(most)
        borne_out = _RECENT_SCALE * np.minimum(before.scales, most) / np.sqrt(before.sessions)
        ends = np.cumsum([kept.term.priors.size for kept in features.terms])
        by_term = zip(features.terms, np.split(borne_out, ends[:-1]), strict=True)
        return {kept.term.key: own for kept, own in by_term if kept.term.key != ()}

    def _floors_by_basis(self) -> np.ndarray:
        """An earlier run's ids may change by a part of their weights' size.

        Their residuals would call for far less where that run has seen these rows, and its noise
        would then stay for good.
        """
        floors = []
        for kept in self._state.point.features.terms:
            own = np.zeros(kept.term.priors.size)
            if kept.term.column is not None and kept.term.tables[0].modulus:
                is_value = kept.basis == own.size - 1
                weights = kept.term.tables[0].weights
                effects = (kept.matrix.T @ (weights - weights[0]))[is_value]
                mass = kept.mass[is_value]
                spread = math.sqrt(mass @ effects**2 / max(mass.sum(), 1))
                own[-1] = self._settings.least_change * spread
            floors.append(own)
        return np.concatenate(floors)

    def _ceilings_by_basis(self) -> np.ndarray:
        """More rows can give a number more bases. All are then held to the least."""
        ceilings = []
        for kept in self._state.point.features.terms:
            own = self._ceilings.get(kept.term.key, np.array([np.inf]))
            bases = kept.term.priors.size
            ceilings.append(own if own.size == bases else np.full(bases, own.min()))
        return np.concatenate(ceilings)

    def model(self, factors: np.ndarray | float = 1.0, has_support: bool = True) -> Fitted:
        """With each feature's weight times its factor."""
        point = self._state.point
        scaled = replace(point, weights=factors * point.weights)
        facts = self.labels.count, self._start, self._sums.schema
        known = supports(self._state, factors, *facts) if has_support else None
        head = terms.folded(scaled, self._tables, self._start, known)
        head = terms.for_new_ids(head, point, self._sums, self.labels)
        return Fitted(head, self._sums.start.factor if self._sums.start else 1.0)

    def move_to(self, level: Level) -> None:
        point = level.imposed_on(self._state.point, self._sums)
        self._state = replace(self._state, point=point)

    def calibrated(self, level: Level | None) -> Fitted:
        """Spends the rest of the budget on the model's slope and shift."""
        sums = self._sums
        labels = self.labels
        state = self._state
        split = sums.without_own_pull(
            state.point, state.influence, labels.base_logit, labels.exposure
        )
        expected = _OF_A_WARM_START if sums.start else _OF_A_NEW_MODEL
        expected = _OF_OTHERS if self._settings.is_of_others else expected
        if level:
            expected = replace(expected, shift=level.doubt_of(expected.shift))
        shift, slope = calibrate(sums, split, labels, expected, sums.label.exposure is not None)
        return calibrated(self.model(), labels, shift, slope)

    def _add_crosses(self, most: int, regroups: bool) -> None:
        sums = self._sums
        settings = self._settings
        state = self._state
        if regroups:
            self._tables = terms.grouped(state, sums, self.labels, settings, self._crosses)
        chosen = terms.choose_crosses(
            state, sums, self.labels, settings, self._tables, self._crosses, most
        )
        own = [terms.cross_term(sums.schema, parts, self._tables, settings) for parts in chosen]
        self._state = terms.with_terms(state, own, sums, self.labels, settings.choice_share / 4)
        self._crosses += chosen
