"""The privacy statement: what a run guarantees, on what assumptions, and what it leaves out."""

import math
import re
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any, Self

from dpads.errors import require_between
from dpads.privacy.accounting.composition import Ledger, Period, true_positive_rates
from dpads.privacy.accounting.guarantee import covers
from dpads.privacy.units import SEVERAL_PERIODS, periods_of

SEEDED = (
    "This run was seeded. The guarantee holds only while the seed is secret and cannot be "
    "guessed: whoever knows it can recompute the noise."
)
SECRET_DRAWS = (
    "The noise, the sampling and the run's private/ folder stay secret, and whoever runs the "
    "training is trusted with the raw data."
)
IDEAL_ARITHMETIC = (
    "The analysis is of exact arithmetic; the implementation uses floating point and a "
    "cryptographic generator."
)
TUNING = "Tuning: every other run on the same data, and any choice made between runs, costs more."
EVALUATION = "Evaluation figures and training losses: they come from raw data, without noise."
CHOSEN = (
    "The evaluation rows, and every row, user or device that has a part in them: this model was "
    "chosen from a sweep by figures without noise. `dpads tune` covers the choice."
)
NOT_ADAPTIVE = (
    "The joint epsilon assumes that the number of runs, and each one's noise, sampling rate and "
    "steps, were not chosen from earlier runs' results. A budget's limit needs no such assumption."
)
SAME_TIMES = (
    "A row has the same public time in every run's data, so runs on separate periods share no row."
)
EARLIER_STEPS = (
    "Whatever was fitted on these rows before the estimator, such as a Pipeline's scaler."
)
CLASS_NAMES = "The names of the two classes, and that both occur: they were read from y."
# How some sentences begin.
FIRST_WEIGHTS = "The first weights"
PLANNED_TABLES = "The plan's tables"
INHERITED = (FIRST_WEIGHTS, PLANNED_TABLES)
CONSENT = "The consenting rows, which have"
TOLD = "Someone else added the noise. dpads was told its epsilon, and cannot check it."
DOWNSAMPLING = "The downsampling of negatives to"
ONCE_PUBLIC = "A dropped column that was public in an earlier run, so the model may reveal it: "

# What a budget's limit rests on.
ONE_BUDGET_FILE = (
    "The budget's limit rests on the assumptions of each run that is charged to it, and on its "
    "file being the only one in use, and never replaced by an older copy."
)
BUDGET_PERIODS = (
    "The budget charges a run with a public time only to its own period. That holds if a row has "
    "the same time in every run's data."
)
SAME_COLUMNS = (
    "The budget refuses a column that is public in one of its runs and protected in another. It "
    "knows a column by its name, so a column must keep its name."
)
UNRECORDED_COLUMNS = (
    "Some of the budget's runs did not record their columns. Its limit holds for a column only if "
    "none of those runs took it for public."
)
BUDGET_CONSENT = (
    "Some of the budget's runs used consenting rows without noise. Its limit does not hold for a "
    "row that consented in any of them."
)
BUDGET_TOLD = (
    "Someone else added the noise of some of the budget's runs. Its limit holds only if they were "
    "right about their epsilon."
)
BUDGET_TERMS = (
    *(ONE_BUDGET_FILE, BUDGET_PERIODS, SAME_COLUMNS, UNRECORDED_COLUMNS),
    *(BUDGET_CONSENT, BUDGET_TOLD),
)

_FALSE_POSITIVES = 0.01
_OTHER_EXCLUSIONS = {
    "row": "public columns, whether a row exists, and a person's several rows together",
    "user": "public columns, which rows are one user's, a person's several ids or rows without one",
    "device": "that a device exists, what stays on it, and a person's several devices together",
}
_OPTIONAL = ("accountant", "epsilon_sum", "delta_sum", "budget")  # Stored only where set.


@dataclass(frozen=True)
class Statement:
    """An (epsilon, delta) guarantee. `epsilon` is None where there is none.

    `imitated` describes a larger deployment that a simulation stood in for; it is no guarantee of
    this run. `summary()` gives ten plain lines, `str` the full terms, and `to_dict()` is stored.

    Attributes:
        accountant: what composed several runs jointly. Without one, epsilon is a plain sum.
        epsilon_sum, delta_sum: of several runs, their plain sums.
        budget: the limit of the budget that this run was charged to, and what was then `spent`.
    """

    epsilon: float | None
    delta: float | None
    unit: str
    adjacency: str
    phases: tuple[Mapping[str, Any], ...] = ()
    scope: Mapping[str, str] = field(default_factory=dict)
    assumptions: tuple[str, ...] = ()
    not_covered: tuple[str, ...] = ()
    imitated: Mapping[str, Any] | None = None
    accountant: str | None = None
    epsilon_sum: float | None = None
    delta_sum: float | None = None
    budget: Mapping[str, Any] | None = None

    @classmethod
    def of(
        cls,
        ledger: Ledger,
        *,
        unit: str,
        scope: Mapping[str, str],
        assumptions: Iterable[str],
        not_covered: Iterable[str],
        seeded: bool,
    ) -> Self:
        return cls(
            epsilon=ledger.epsilon,
            delta=ledger.delta,
            unit=unit,
            adjacency=str(ledger.adjacency),
            phases=tuple(event.describe() for event in ledger.events),
            scope=scope,
            assumptions=(
                *([SEEDED] if seeded else []),
                *assumptions,
                SECRET_DRAWS,
                IDEAL_ARITHMETIC,
            ),
            not_covered=(EVALUATION, TUNING, *not_covered),
        )

    @classmethod
    def not_private(cls) -> Self:
        everything = "Everything: this model was trained without privacy and may reveal its data."
        return cls(None, None, unit="none", adjacency="none", not_covered=(everything,))

    @classmethod
    def nothing_sent(cls) -> Self:
        """For a run whose devices train alone, so that the released weights are the first ones."""
        personal = "Personal models, and anything else that stays on a device."
        return cls(0.0, 0.0, "device", "add-remove", not_covered=(EVALUATION, personal))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        fields: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()
        }
        statement = cls(**fields)
        if statement.epsilon is not None:
            require_between("epsilon", statement.epsilon, 0, 1e300)
            require_between("delta", statement.delta or 0, 0, 1e300)
        lists = (statement.phases, statement.assumptions, statement.not_covered)
        if not all(isinstance(each, tuple) for each in lists):
            raise TypeError("phases, assumptions and not_covered must be lists")
        texts = (statement.unit, statement.adjacency, *statement.scope.values())
        if not all(isinstance(each, str) for each in texts):
            raise TypeError("unit, adjacency and the scope's values must be texts")
        for phase in statement.phases:
            for name in ("epsilon", "delta"):
                require_between(f"a phase's {name}", phase[name], 0, 1e300)
        str(statement).encode()  # Raises for any part that has the wrong form.
        return statement

    def to_dict(self) -> dict[str, Any]:
        given = ((k, v) for k, v in asdict(self).items() if v is not None or k not in _OPTIONAL)
        return {k: list(v) if isinstance(v, tuple) else v for k, v in given}

    def under(self, adjacency: str) -> Self:
        """This statement for `adjacency` alone if it covers that one, and else as it is."""
        is_covered = covers(self.adjacency, adjacency)
        return replace(self, adjacency=str(adjacency)) if is_covered else self

    def summary(self) -> str:
        """The guarantee for a reviewer, in at most a dozen plain lines."""
        lines = []
        for sentence in summary_sentences(self):
            most = 1 if sentence.startswith("Protected") else 2  # A long list of columns is cut.
            lines += textwrap.wrap(sentence, 100, max_lines=most, placeholder=" ...")
        return "\n".join(lines)

    @property
    def units(self) -> int | None:
        """How many rows, users or devices are protected, as far as the statement tells."""
        counted = self.scope.get("users") or self.scope.get("neighbours", "")
        found = re.match(r"(?:two logs of )?([0-9,]+)(?: rows|, each)", counted)
        if found:
            return int(found[1].replace(",", ""))
        return max(map(_devices, self.phases), default=0) or None

    @property
    def once_public(self) -> list[str]:
        """The names of the columns that were public in an earlier run, and were dropped since."""
        lines = (line for line in self.not_covered if line.startswith(ONCE_PUBLIC))
        return [line.removeprefix(ONCE_PUBLIC).removesuffix(".") for line in lines]

    @property
    def headline(self) -> str:
        if self.epsilon is None:
            return "NOT PRIVATE: no differential privacy guarantee."
        return (
            f"Differential privacy: epsilon = {round_up(self.epsilon)}, delta = {self.delta:g}, "
            f"for one {self.unit} ({self.adjacency})."
        )

    def sections(self) -> dict[str, list[str]]:
        """The full terms, as sentences under titles."""
        totals = []
        if self.accountant:
            totals.append(
                f"The mechanisms are composed by {self.accountant}. Their plain sum is epsilon "
                f"{round_up(self.epsilon_sum or 0)} and delta {self.delta_sum:g}."
            )
        budget = self.budget
        if budget:
            totals.append(
                f"All runs charged to the budget {budget['id']} are together within epsilon "
                f"{budget['epsilon']:g} and delta {budget['delta']:g}, even if each was "
                "chosen from earlier private results. "
                f"With this one they had spent {round_up(budget['spent'])}."
            )
        sections = {
            "Scope": [f"{k.replace('_', ' ').capitalize()}: {v}" for k, v in self.scope.items()],
            "Mechanisms": [_describe(phase) for phase in self.phases],
            "Totals": totals,
            "The imitated deployment, whose guarantee this run does NOT have": [
                _describe(phase) for phase in [self.imitated] if phase
            ],
            "Assumptions": self.assumptions,
            "Not covered": self.not_covered,
        }
        return {title: list(items) for title, items in sections.items() if items}

    def __str__(self) -> str:
        parts = ("\n".join([title, *map(_bullet, own)]) for title, own in self.sections().items())
        return "\n\n".join([self.headline, *parts])


def summary_sentences(statement: Statement) -> list[str]:
    if statement.epsilon is None:
        return [statement.headline, "This model may reveal the data that it was trained on."]
    others = "other runs on the same data"
    if any(line.startswith(INHERITED) for line in statement.not_covered):
        others = "the run that this one started from, other runs"
    if CHOSEN in statement.not_covered:
        others = "the data that this model was chosen on, other runs"
    periods = periods_of(statement.unit)
    exclusions = _OTHER_EXCLUSIONS.get("user" if periods else statement.unit)
    sentences = [
        statement.headline,
        f"Protected: {_protected(statement)}",
        f"An attacker who knows all other data, and tests a guess about one {statement.unit} with "
        f"{_FALSE_POSITIVES:.0%} false alarms, confirms a true guess at most "
        f"{attack_rate(statement)} of the time. Blind guessing confirms {_FALSE_POSITIVES:.0%}.",
        *_totals(statement),
        f"Not covered: {others}, metrics without noise, "
        f"{exclusions or 'and what the full terms list'}.",
    ]
    cautions = [SEVERAL_PERIODS] if periods else []
    if any(line.startswith(DOWNSAMPLING) for line in statement.not_covered):
        cautions.append(
            "Negatives were downsampled, so a row's presence leaks its label past that attack rate."
        )
    if any(line.startswith(CONSENT) for line in statement.not_covered):
        cautions.append("Rows that consented, in this run or an earlier one, are NOT protected.")
    of_estimators = (line for line in (EARLIER_STEPS, CLASS_NAMES) if line in statement.not_covered)
    cautions += [f"Not covered either: {line[0].lower()}{line[1:]}" for line in of_estimators]
    if any(line.startswith(TOLD) for line in statement.assumptions):
        cautions.append(TOLD)
    if SEEDED in statement.assumptions:
        cautions.append("This run was seeded: all this holds only while the seed is secret.")
    if statement.imitated:
        epsilon = round_up(statement.imitated["epsilon"])
        cautions.append(f"The imitated deployment has epsilon {epsilon}. This run does NOT.")
    return [*sentences, *cautions]


def attack_rate(statement: Statement) -> str:
    """The best attack's true-positive rate, rounded up."""
    (rate,) = true_positive_rates(statement.phases, [_FALSE_POSITIVES])
    return f"{math.ceil(round(1000 * rate, 6)) / 10:g}%"


def _protected(statement: Statement) -> str:
    if statement.unit == "device":
        return "all the data on any one device."
    whose = "all rows of one user" if statement.unit == "user" else "any one row"
    if periods_of(statement.unit):
        whose = "one user's rows of one period"
    return f"in {whose}, {statement.scope.get('protected', 'the labels and sensitive columns.')}"


def _totals(statement: Statement) -> list[str]:
    lines = []
    if NOT_ADAPTIVE in statement.assumptions:
        times = " and rows that keep their time" if SAME_TIMES in statement.assumptions else ""
        lines.append(
            f"Composed jointly, for runs not sized by earlier results{times}. The plain sum is "
            f"epsilon {round_up(statement.epsilon_sum or 0)}."
        )
    if statement.budget:
        conditions = []
        if any("period" in phase for phase in statement.phases):
            conditions.append("a row's time is the same in each")
        if UNRECORDED_COLUMNS in statement.assumptions:
            conditions.append("all protect these columns")
        if BUDGET_CONSENT in statement.assumptions:
            conditions.append("a row consented in none")
        if BUDGET_TOLD in statement.assumptions:
            conditions.append("others' noise is as told")
        condition = f", if {' and '.join(conditions)}" if conditions else ""
        lines.append(
            f"Its budget allows epsilon {statement.budget['epsilon']:g} for all runs{condition}. "
            f"They had spent {round_up(statement.budget['spent'])}."
        )
    return lines


def round_up(value: float) -> str:
    """Four significant digits, rounded up, so that a printed epsilon is never too small."""
    return _four_digits(value, ROUND_CEILING)


def round_down(value: float) -> str:
    """Four significant digits, rounded down, for what is left of a budget."""
    return _four_digits(value, ROUND_FLOOR)


def _four_digits(value: float, rounding: str) -> str:
    return f"{float(Context(4, rounding).create_decimal(Decimal(repr(float(value))))):g}"


def _devices(phase: Mapping[str, Any]) -> int:
    """The population of a federated phase or, if it is not recorded, the least that fills it."""
    cohort = phase.get("clients_per_round", 0)
    if "sampling_rate" in phase:
        return round(cohort / phase["sampling_rate"])
    return phase.get(
        "population", cohort * min(phase.get("min_separation", 0) + 1, phase.get("rounds", 1))
    )


def _describe(phase: Mapping[str, Any]) -> str:
    def show(name: str, value: object) -> str:
        if name in ("epsilon", "rho") and isinstance(value, float):
            return round_up(value)
        if name == "period" and isinstance(value, list):
            return str(Period(*value))
        return f"{value:.6g}" if isinstance(value, float) else str(value)

    details = (
        f"{name.replace('_', ' ')} {show(name, value)}"
        for name, value in phase.items()
        if name not in ("mechanism", "adjacency")
    )
    return f"{phase['mechanism']}: {', '.join(details)}"


def _bullet(text: str) -> str:
    return textwrap.fill(
        text, 100, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False
    )
