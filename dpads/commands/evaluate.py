"""`dpads evaluate`."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dpads.commands import options
from dpads.commands.output import columns, emit, reliability, saved, table, title
from dpads.commands.release import load
from dpads.files import new_output

if TYPE_CHECKING:
    from dpads.evaluation.evaluate import Evaluation

_OF_SLICES = ("auc", "log_loss", "r2", "poisson_deviance", "calibration")


@click.command()
@options.run
@options.data
@click.option("--by", metavar="COLUMN", help="Also score the rows of each value of this column.")
@click.option("--epsilon", type=float, help="Make the figures differentially private.")
@click.option("--delta", type=float, help="[default: the budget's, or the model's]")
@options.budget
@click.option("--out", type=options.PATH, help="A new run, with private figures in its release.")
@click.option("--csv", type=options.PATH, help="A new file for the figures, a line for each slice.")
@options.as_of
@click.option("--true-labels", is_flag=True, help="They are not randomized, as the run's were.")
@options.public_only
@options.history
@options.cluster
@options.seed
@options.as_json
def evaluate(
    run: Path,
    data: tuple[Path, ...],
    out: Path | None,
    csv: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Score a run on labelled DATA. Without --epsilon, the figures are not private."""
    if given["epsilon"] is None and given["budget"] is None:
        options.refuse_unused({"out": out}, "an evaluation without --epsilon")
    given = options.take(given, *given)
    model = load(run, "ads") if given or csv else load(run)
    from dpads.metrics import warn_unless_informative

    if model.task != "ads":
        metrics = model.evaluate(data)
        warn_unless_informative(metrics)
        emit(as_json, {"metrics": metrics}, table(metrics))
        return
    from dpads.evaluation import evaluate as library
    from dpads.privacy.statements.lineage import require_composable
    from dpads.runs.folder import new_run_folder
    from dpads.runs.tables import write_table

    if out:
        require_composable(model._statement(), model.privacy.unit, model.privacy.adjacency, run)
    with ExitStack() as outputs:  # They are claimed first, so that a bad name costs nothing.
        table_file = csv and outputs.enter_context(new_output(csv))
        folder = out and outputs.enter_context(new_run_folder(out))
        found = library.evaluate(model, data, **given)
        result = found.to_dict()
        last = ""
        if table_file:
            write_table(table_file, found.rows(), ["by", "value"] if found.by else [])
        if out and folder:
            both = found.released()
            both.write(folder)
            result |= {"run": str(out), "release_privacy": both.privacy.to_dict()}
            last = f"With the model: {both.privacy.headline}\n{saved(out, both.privacy)}"
    if not found.privacy:
        warn_unless_informative(found.metrics)
    emit(as_json, result, *_paragraphs(found), last)


def _paragraphs(found: "Evaluation") -> list[Any]:
    from dpads.reports.parts import part_tables

    note = "In brackets are 95% intervals. These figures are not private."
    if found.privacy:
        note = "The 95% intervals include the noise. A figure that is all noise shows as none."
    curve = found.reliability if isinstance(found.reliability, list) else None
    return [
        found.privacy and found.privacy.summary(),
        table(_with_intervals(found.metrics, found.intervals)),
        curve and reliability(curve),
        found.slices and _slices(found),
        *map(columns, part_tables(found.to_dict())),
        columns([[line] for line in found.notes or ()]),
        found.with_history and "Each user's predictions have an offset from that user's history.",
        note,
    ]


def _with_intervals(metrics: Mapping[str, Any], intervals: Mapping[str, Any]) -> dict[str, Any]:
    shown: dict[str, Any] = {}
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            shown[name] = _with_intervals(value, intervals[name])
        else:
            shown[name] = _estimate(value, *intervals[name]) if intervals.get(name) else value
    return shown


def _slices(found: "Evaluation") -> str:
    _, *rows = found.rows()
    every = dict.fromkeys(name for row in rows for name in row)
    names = [name for name in every if name.rpartition(".")[2] in _OF_SLICES]
    count = next(name for name in every if name.rpartition(".")[2] == "rows")
    lines = [
        [
            row["value"] or "(missing)",
            f"{row.get(count, 0):,}",
            *(_estimate(*(row.get(n + end) for end in ("", "_low", "_high"))) for n in names),
        ]
        for row in rows
    ]
    return columns([[str(found.by), "rows", *map(title, names)], *lines])


def _estimate(value: float | None, low: float | None, high: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:.4g}" + ("" if low is None else f" ({low:.4g} to {high:.4g})")
