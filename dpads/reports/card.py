"""The model card. Its numbered sections follow NIST SP 800-226, from epsilon down to the data."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dpads.errors import naming_damage
from dpads.files import new_output
from dpads.models import model_name, model_title
from dpads.privacy.accounting.composition import (
    compose,
    is_evaluation,
    period_of,
    true_positive_rates,
)
from dpads.privacy.statements.statement import TOLD, Statement, round_up, summary_sentences
from dpads.reports import page
from dpads.reports.explanation import Explanation, importance_table
from dpads.reports.page import attack_chart, reliability_chart
from dpads.reports.parts import part_tables
from dpads.runs.folder import Release, require_outside_release
from dpads.runs.tables import flattened

_TASKS = {
    "ads": "an ad model",
    "gboard": "a next-word model",
    "apps": "an app selector",
    "personalized": "an image classifier",
    "vocabulary": "a discovered vocabulary",
}
# The parts of a statement's scope that define the unit. The others describe the algorithm.
_OF_THE_UNIT = ("Neighbours", "Protected", "Users", "Weights", "Unit of", "Adjacency", "Personal")
_RELATIONS = {"same": "may overlap", "disjoint": "disjoint"}
_LEADING_TERMS = 5
_OF_SLICES = ("auc", "log_loss", "calibration")


def write_card(run: str | PathLike[str], out: str | PathLike[str]) -> None:
    """Writes a model card as one HTML file. It reads `release/` alone, and is as safe to share."""
    release = Release.open(Path(run))
    release.require_unchanged()
    require_outside_release(Path(out), "holds only its own files")
    title = f"Model card for {_TASKS.get(release.task, 'a model')}, release {release.id}"
    with naming_damage(f"The release in {release.path}"):
        parts = list(_card(release))
    with new_output(Path(out)) as draft:
        page.write(draft, title, parts)


def _card(release: Release) -> Iterator[str]:
    privacy = release.privacy
    terms = release.privacy.sections()
    first, *rest = summary_sentences(privacy)
    yield page.warning(first) if privacy.epsilon is None else page.lead(first)
    yield page.bullets(rest)
    if release.task == "ads":
        yield from _model(release)
    scope = terms.pop("Scope", [])

    yield page.heading("1. Privacy parameters")
    yield from _parameters(release, terms.pop("Totals", []))

    yield page.heading("2. Unit of privacy")
    yield page.bullets(line for line in scope if line.startswith(_OF_THE_UNIT))
    if release.task == "ads" and privacy.unit not in ("none", "device"):
        yield page.facts(page.columns_by_role(release.schema()))
    elif privacy.unit == "device":
        yield page.paragraph("No column is public in a federated run.")

    assumptions = terms.pop("Assumptions", [])
    not_covered = terms.pop("Not covered", [])
    yield page.heading("3. Algorithms and their correctness")
    yield page.bullets(line for line in scope if not line.startswith(_OF_THE_UNIT))
    for title, lines in terms.items():
        yield page.paragraph(f"{title}:") + page.bullets(lines)
    yield from _trials(release.settings.get("tuning"))
    is_told = any(line.startswith(TOLD) for line in assumptions)
    own = " of dpads's own noise alone" if is_told else ""
    yield page.paragraph(
        f"The command dpads verify checks the files, and recomputes the epsilon{own}."
    )

    yield page.heading("4. Utility and bias")
    evaluations = release.private_metrics()
    if release.task == "vocabulary":
        yield page.paragraph(
            "The release holds words or ids with noisy counts, and no model. It lacks those that "
            "few devices have, so it serves small groups less well."
        )
    elif not evaluations:
        yield page.paragraph(
            "The release holds no metrics. For an ad model, dpads evaluate with --epsilon and "
            "--out adds private ones, and with --by shows how they differ between groups."
        )
    for evaluation in evaluations:
        yield from _evaluation(evaluation)

    yield page.heading("5. Query model, trust and side channels")
    yield page.paragraph("The model is released once, and any use of it costs no more privacy.")
    yield page.bullets(assumptions)

    yield page.heading("6. Data security and collection: what is not covered")
    yield page.bullets([*not_covered, "How the raw data is collected, stored and accessed."])


def _model(release: Release) -> Iterator[str]:
    title = model_title(model_name(release.model.class_name), release.model.has_linear_part)
    method = release.settings.get("method", "federated learning")
    yield page.heading("The model") + page.paragraph(f"Model: {title}, trained by {method}.")
    if not release.model.has_linear_part:
        return
    explanation = Explanation.of(release)
    for label, terms, _ in explanation.by_label():
        yield page.paragraph(
            f"For {label}, it leans most on these columns and crosses. An importance is the "
            "standard deviation of a term's part of the logit; dpads explain shows them all."
        )
        yield importance_table(terms[:_LEADING_TERMS])
    yield from map(page.paragraph, explanation.notes)


def _parameters(release: Release, totals: list[str]) -> Iterator[str]:
    privacy = release.privacy
    if privacy.epsilon is None:
        yield page.paragraph("There are none: this model was trained without privacy.")
        return
    header = ["what spent", "epsilon alone", "delta", "period", "the next run's data"]
    yield page.table(header, _lineage(privacy))
    yield from map(page.paragraph, totals)
    if not privacy.budget:
        yield page.paragraph("No one budget was charged for all of this.")
    alphas = np.geomspace(1e-4, 1, 81)
    yield page.paragraph(
        f"What any test of a guess about one {privacy.unit} can reach, by the whole privacy curve:"
    )
    figure = attack_chart(alphas, true_positive_rates(privacy.phases, alphas))
    yield page.image(figure, "The best attack's true-positive rate against its false-positive rate")


def _lineage(privacy: Statement) -> Iterator[list[str]]:
    """A line for each earlier run, for this one, and for each private evaluation."""
    for (run, _), group in groupby(privacy.phases, lambda p: (p.get("run"), p.get("id"))):
        phases = list(group)
        epsilon, delta = compose(phases)
        name = f"the earlier run {run}" if run else "this run"
        if is_evaluation(phases[0]):
            name = f"an evaluation of {name}"
        elif phases[0]["mechanism"] == "tuning":
            name += ", with its tuning"
        relation = _RELATIONS.get(phases[0].get("data", ""), "")
        yield [name, round_up(epsilon), f"{delta:g}", str(period_of(phases[0]) or "all"), relation]


def _trials(tuning: Mapping[str, Any] | None) -> Iterator[str]:
    if tuning:
        rows = (
            [
                ", ".join(f"{k.replace('_', ' ')} {v}" for k, v in trial["settings"].items()),
                "diverged" if trial["score"] is None else f"{trial['score']:.4f}",
                "chosen" if trial["settings"] == tuning["chosen"] else "",
            ]
            for trial in tuning["trials"]
        )
        yield page.table(["trial", "private AUC", ""], rows)


def _evaluation(found: Mapping[str, Any]) -> Iterator[str]:
    yield page.paragraph(
        f"A private evaluation at epsilon {round_up(found['privacy']['epsilon'])}. Intervals are "
        "of 95%, and include the noise. What the noise drowns is left empty."
    )
    if found.get("with_history"):
        yield page.paragraph(
            "These figures are of predictions with personal offsets, from each user's own history. "
            "The release holds no user's offset, and by itself it may score less."
        )
    cells = _cells(found)
    yield page.table(["metric", "estimate"], ([_title(name), text] for name, text in cells.items()))
    curves = found["reliability"]
    curves = curves if isinstance(curves, Mapping) else {"all rows": curves}
    drawn = {name: curve for name, curve in curves.items() if curve}
    if drawn:
        yield page.image(reliability_chart(drawn), "The reliability curve")
    slices = found.get("slices")
    if slices:
        count = next(name for name in cells if name.rpartition(".")[2] == "rows")
        names = [count, *(name for name in cells if name.rpartition(".")[2] in _OF_SLICES)]
        rows = ([own["value"] or "(missing)", *(_cells(own)[n] for n in names)] for own in slices)
        yield page.table([found["by"], *map(_title, names)], rows)
    for header, *lines in part_tables(found):
        yield page.table(header, lines)
    yield from map(page.paragraph, found.get("notes", ()))


def _cells(figures: Mapping[str, Any]) -> dict[str, str]:
    intervals = flattened(figures["intervals"])
    cells = {}
    for name, value in flattened(figures["metrics"]).items():
        bounds = intervals.get(name)
        cells[name] = "{:.4g} ({:.4g} to {:.4g})".format(value, *bounds) if bounds else ""
        if isinstance(value, int):
            cells[name] = f"{value:,}"
    return cells


def _title(name: str) -> str:
    label, _, metric = name.rpartition(".")
    return f"{label} {metric.replace('_', ' ').replace('auc', 'AUC')}".strip()
