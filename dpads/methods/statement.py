"""The words of a semi-sensitive run's privacy statement."""

from dataclasses import replace

from dpads.data.column import Column
from dpads.data.late import shown
from dpads.methods.rows import TrainingData
from dpads.neural.user_weights import LABEL_ROWS
from dpads.privacy.accounting.composition import Ledger
from dpads.privacy.accounting.events import (
    GaussianSums,
    GaussianSumsAndSgd,
    OutsideNoise,
)
from dpads.privacy.plans import SgdPlan
from dpads.privacy.statements.statement import CONSENT, DOWNSAMPLING, TOLD, Statement

_OFFSETS = (
    "a user's predictions may be adjusted by an offset from that user's own rows and this release. "
    "That costs no epsilon, and everyone else's data stays protected from those predictions. The "
    "offset holds that user's own labels without noise, so it and those predictions serve that "
    "user alone, and must not be shared. The release holds no user's offset"
)
_OF_RANDOMIZED_LABELS = (
    "Each label must have been randomized once, by secret coins of its own, and the true labels "
    "must have had no say in which rows there are."
)
_OF_CONSENT = (
    "They are used without noise, and the model may reveal them, with their users' ids and rates. "
    "Who consents is public. What such a row shows of the same person's other rows is not hidden."
)


def semi_sensitive_statement(
    ledger: Ledger,
    rows: TrainingData,
    plan: SgdPlan | None,
    seeded: bool,
    has_label_phase: bool = False,
) -> Statement:
    schema = rows.schema
    public = [c for c in schema.columns if c.role == "public" and c.kind != "ignored"]
    unit = rows.unit
    if rows.user_column:
        differ = f"the labels and sensitive columns of {unit.rows}"
        shared = "all public columns and which rows belong together"
    else:
        labels = "labels" if len(schema.labels) > 1 else "label"
        differ, shared = f"one row's {labels} and sensitive columns", "all public columns"
    protected = [column.name for column in (*schema.labels, *schema.sensitive)]
    protected += [c.name for c in schema.columns if (c.kind, c.role) == ("weight", "sensitive")]
    protected += schema.conversion_times
    consent = schema.find("consent")
    if consent:
        shared += f", and all that is in the rows whose {consent.name} is 1"
    is_outside = any(isinstance(event, OutsideNoise) for event in ledger.events)
    scope = {
        "setting": "central differential privacy with semi-sensitive features.",
        "neighbours": f"two logs of {len(rows.train):,} rows that differ in {differ}, and share "
        f"{shared}.",
        "protected": f"{', '.join(protected)}.",
        "output": "the release, and the weights that this one run's callbacks see; no checkpoint.",
        "composition": "the phases' epsilons and deltas are added.",
    }
    if rows.train.weights is not None and not rows.weights_are_public:
        scope["weights"] = (
            "a row's weight is protected with its label. It must not depend on other rows' labels "
            "or sensitive columns."
        )
    if rows.user_column:
        scope["users"] = _users(ledger, rows, plan, has_label_phase)
        if unit.periods:
            scope["users"] += " Each period of a user counts as a user of its own."
        scope["personal_offsets"] = _OFFSETS + (" from rows without consent." if consent else ".")
    if any(isinstance(event, GaussianSums | GaussianSumsAndSgd) for event in ledger.events):
        scope["composition"] = (
            "the linear fit's noisy sums, which bound each unit's part, are together one Gaussian "
            "mechanism with the parameter mu. Any DP-SGD is composed with it by their privacy loss "
            "distributions."
        )
    if plan and len(plan.training) < plan.event.steps:
        scope["steps"] = (
            f"of DP-SGD's {plan.event.steps}, {len(plan.training)} sum gradients, "
            f"{len(plan.counting)} count labels or sensitive values and "
            f"{len(plan.calibrating) + len(plan.sloping)} calibrate the predictions. All are "
            "sampled, bounded and noised alike."
        )
    scope |= _label_sources(rows, is_outside)
    statement = Statement.of(
        ledger,
        unit=unit.name,
        scope=scope,
        assumptions=[
            *([f"{TOLD} {_OF_RANDOMIZED_LABELS}"] if is_outside else []),
            "The schema, the settings and the model's first weights were chosen without looking at "
            "labels or sensitive columns.",
            "No public column gives away a label or a sensitive value.",
            *rows.lottery.assumptions,
            *unit.assumptions(),
            "Each event appears in one row only.",
        ],
        not_covered=[
            *([f"{CONSENT} {consent.name} = 1. {_OF_CONSENT}"] if consent else []),
            *unit.not_covered(),
            f"The public columns, which the model may reveal: {_names(public)}.",
            "The presence of a row, and the number of rows.",
            downsampling(rows.options.negative_rate),
        ],
        seeded=seeded,
    )
    mark = {"consent": consent.name} if consent else {}  # It goes with them, into any budget.
    return replace(statement, phases=tuple({**phase, **mark} for phase in statement.phases))


def _label_sources(rows: TrainingData, is_outside: bool) -> dict[str, str]:
    scope = {}
    labels = rows.schema.labels
    if rows.as_of is not None:
        windows = ", ".join(f"{c.name} within {c.window}" for c in labels if c.window)
        scope["late_labels"] = f"{windows}, as known at {shown(rows.as_of)}."
    if told := ", ".join(f"{c.name} at epsilon {c.randomized:g}" for c in labels if c.randomized):
        rests = (
            "It added no noise, and read no sensitive column. A unit pays for each row used."
            if is_outside
            else "This run's epsilon comes from dpads's own noise, and holds without that."
        )
        scope["randomized_labels"] = f"dpads was told that their source randomized {told}. {rests}"
    if is_outside:
        scope["setting"] = "label differential privacy, from the labels' source."
    return scope


def _users(ledger: Ledger, rows: TrainingData, plan: SgdPlan | None, has_label_phase: bool) -> str:
    """Which of a user's rows each mechanism reads, and how it bounds them."""
    blindly = "chosen without regard to labels and sensitive columns"
    is_bounded = rows.options.max_rows_per_user is not None
    text = f"{rows.units:,}, each with all of their rows."
    if is_bounded:
        text = f"{rows.units:,}, each with at most {rows.most_rows} rows, {blindly}."
    kinds = set(map(type, ledger.events))
    if has_label_phase and not is_bounded:
        text += f" Randomized response answers for at most {LABEL_ROWS} of those, {blindly}."
    if kinds & {GaussianSums, GaussianSumsAndSgd}:
        text += " The linear fit sums each user's gradient over their rows, and clips that sum."
    if plan:
        text += " DP-SGD samples users and clips the sum of each one's gradients."
        if not is_bounded:
            text += " Of a heavy user's rows, each step draws a fresh secret sample."
    return text


def downsampling(rate: float | None) -> str:
    if rate is None or rate == 1:
        return (
            "A log that was filtered by label or by a sensitive column, as by downsampling "
            "negatives: the presence of a row then leaks those values."
        )
    return (
        f"{DOWNSAMPLING} {rate:g}. Whoever knows the public columns of an event "
        f"and learns that its row is present may multiply the odds of a positive label by "
        f"{1 / rate:.3g}; if it is absent, the label is negative for certain."
    )


def _names(columns: list[Column]) -> str:
    return ", ".join(column.name for column in columns) or "none"
