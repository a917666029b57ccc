"""Commands that use a released model: `predict`, `explain`, `export`, `report` and others."""

import sys
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import click

from dpads.commands import options
from dpads.commands.output import columns, emit
from dpads.errors import InputError

_prefix = click.option("--prefix", default="", help="The letters of the next word typed so far.")


@click.command()
@options.run
@options.data
@click.option("--out", type=options.PATH, help="A CSV file. [default: standard output]")
@click.option("--keep", metavar="COLUMN", multiple=True, help="Copy this column to the output.")
@click.option("--explain", is_flag=True, help="Add each term's part of the row's logit.")
@options.public_only
@options.history
@options.cluster
@options.as_json
def predict(
    run: Path,
    data: tuple[Path, ...],
    out: Path | None,
    keep: tuple[str, ...],
    as_json: bool,
    **of_ads: Any,
) -> None:
    """Write a prediction for each row of DATA, in order."""
    from dpads.runs.folder import Release, require_outside_release
    from dpads.runs.predictions import APP_COLUMNS, new_prediction_file, write_predictions

    of_ads = options.take(of_ads, *of_ads)
    history = of_ads.get("history", ())

    def predicted() -> Any:
        model = load(run, "ads") if of_ads else load(run, "ads", "apps")
        return model.predict_blocks(data, keep, **of_ads)

    if out is None or str(out) == "-":
        if as_json:
            raise InputError("--json needs --out, because the predictions are CSV.")
        write_predictions(sys.stdout, predicted(), keep)
        sys.stdout.flush()
        return
    release = Release.open(run)
    names = release.schema().output_names if release.task == "ads" else APP_COLUMNS
    require_outside_release(out, "predictions tell of their rows without noise")
    with new_prediction_file(out, [*keep, *names], [*data, *history]) as file:
        rows = write_predictions(file, predicted(), keep)
    emit(as_json, {"rows": rows, "out": str(out)}, f"Wrote {rows:,} predictions to {out}.")


@click.command()
@options.run
@click.argument("past", nargs=-1, required=True, type=options.DATA)
@click.option("--out", type=options.PATH, required=True, help="A new Parquet or CSV file.")
@options.public_only
@options.history_negative_rate
@options.as_json
def personalize(
    run: Path,
    past: tuple[Path, ...],
    out: Path,
    public_only: bool,
    history_negative_rate: float | None,
    as_json: bool,
) -> None:
    """Write each user's personal offset, from that user's labelled rows in PAST."""
    from dpads.runs.folder import Release
    from dpads.runs.offset_table import new_offset_file, write_offsets

    model = load(run, "ads")
    release = Release.open(run).id
    with new_offset_file(out) as draft:
        table = model._offset_table(past, public_only, history_negative_rate)
        write_offsets(draft, table, release, public_only)
    emit(
        as_json,
        {"users": len(table), "columns": table.column_names, "release": release, "out": str(out)},
        f"Wrote the offsets of {len(table):,} users to {out}.",
        "They hold each user's own labels without noise. Keep them as secret as the log.",
    )


@click.command()
@options.run
@click.option("--out", type=options.PATH, required=True, help="A new folder, or a new file.")
@click.option(
    "--format",
    type=click.Choice(["saved-model", "onnx", "tflite"]),
    default="saved-model",
    show_default=True,
)
@options.public_only
@click.option(
    "--with-offset", is_flag=True, help="Give ONNX or TensorFlow Lite an input for the offset."
)
@options.as_json
def export(run: Path, out: Path, format: str, as_json: bool, **of_ads: bool) -> None:
    """Write a model that serves without dpads."""
    given = options.take(of_ads, *of_ads)
    model = load(run, "ads") if given or format == "onnx" else load(run)
    model.export(out, format, **given)
    renamed: dict[str, dict[str, str]] = {"inputs": {}, "outputs": {}}
    if format == "saved-model":
        from dpads.serving.writing import renamed_tensors

        renamed = renamed_tensors(out)
    rows = [(f"{side[:-1]} {name}", own) for side in renamed for name, own in renamed[side].items()]
    listed = rows and columns([("In the signature", "is the column"), *rows])
    emit(as_json, {"out": str(out), "format": format, "renamed": renamed}, f"Wrote {out}.", listed)


@click.command()
@options.run
@click.option("--out", type=options.PATH, required=True, help="A new HTML file.")
@options.as_json
def report(run: Path, out: Path, as_json: bool) -> None:
    """Write a model card for a privacy reviewer. It needs only the release."""
    from dpads.reports.card import write_card

    write_card(run, out)
    emit(as_json, {"out": str(out)}, f"Wrote {out}.")


@click.command()
@options.run
@click.option("--out", type=options.PATH, help="A new HTML file, with a plot of every term.")
@click.option(
    "--data",
    type=options.DATA,
    multiple=True,
    help="A log that puts names to the hashed ids. The result is then not for sharing.",
)
@options.as_json
def explain(run: Path, out: Path | None, data: tuple[Path, ...], as_json: bool) -> None:
    """Show what a linear model leans on. It needs only the release, and costs no epsilon."""
    from dpads.reports.explanation import explained

    result = explained(run, out, data or None).to_dict()
    tables = []
    for label, terms in groupby(result["terms"], itemgetter("label")):
        rows = (
            [
                term["name"],
                *(f"{x:.3f}" for x in (term["importance"], term["noise"]) if x is not None),
            ]
            for term in terms
        )
        tables.append(columns([(f"term of {label}", "importance", "noise"), *rows]))
    emit(as_json, result, *tables, *result["notes"], out and f"Wrote {out}.")


def load(run: Path, *tasks: str) -> Any:
    from dpads.runs.folder import Release

    found = Release.open(run).task  # Reports a wrong path before TensorFlow is loaded.
    if tasks and found not in tasks:
        raise InputError(
            f"This needs a run of the task {' or '.join(tasks)}, and {run} is of {found}."
        )
    from dpads.runs.released import loading

    return loading.load(run)


@click.group()
def text() -> None:
    """Use a released next-word model."""


@text.command()
@options.run
@click.argument("typed")
@click.option("--count", default=3, show_default=True)
@_prefix
@options.as_json
def suggest(run: Path, typed: str, count: int, prefix: str, as_json: bool) -> None:
    """Suggest the word after TYPED."""
    _emit_ranking(
        as_json, "suggestions", "probability", load(run, "gboard").suggest(typed, count, prefix)
    )


@text.command()
@options.run
@click.argument("typed")
@click.option("--max-words", default=5, show_default=True)
@_prefix
@options.as_json
def complete(run: Path, typed: str, max_words: int, prefix: str, as_json: bool) -> None:
    """Go on with the phrase TYPED."""
    completion = load(run, "gboard").complete(typed, max_words, prefix)
    emit(as_json, {"completion": completion}, completion)


@text.command()
@options.run
@click.argument("typed")
@click.argument("candidates", nargs=-1, required=True)
@options.as_json
def rescore(run: Path, typed: str, candidates: tuple[str, ...], as_json: bool) -> None:
    """Rank CANDIDATES as continuations of TYPED."""
    _emit_ranking(
        as_json, "candidates", "log_probability", load(run, "gboard").rescore(typed, candidates)
    )


def _emit_ranking(as_json: bool, name: str, figure: str, ranking: list[tuple[str, float]]) -> None:
    result = {name: [{"text": words, figure: value} for words, value in ranking]}
    emit(as_json, result, "\n".join(f"{value:9.4f}  {words}" for words, value in ranking))
