"""`dpads synth`, `inspect`, `prepare` and `convert`."""

import logging
from pathlib import Path
from typing import Any

import click

from dpads.commands import options
from dpads.commands.output import columns, emit
from dpads.files import new_output

log = logging.getLogger(__name__)


@click.command()
@click.argument(
    "name", type=click.Choice(["display-ads", "sponsored-search", "attribution", "apps"])
)
@click.option("--rows", type=int, default=100_000, show_default=True)
@click.option(
    "--out",
    type=options.PATH,
    required=True,
    help="A .tsv, .csv or .parquet file; for apps, .jsonl or .parquet.",
)
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--day", type=int, help="For apps: the first day; habits drift over a year.")
@click.option("--requests-per-user", type=int, help="For apps. [default: 1]")
@options.as_json
def synth(name: str, rows: int, out: Path, seed: int, as_json: bool, **more: Any) -> None:
    """Generate synthetic data. Files with different seeds share one hidden model."""
    from dpads.data.apps.app_records import write_records
    from dpads.data.synth import ads, apps

    if name == "apps":
        write_records(out, apps.generate(rows, seed, **options.take(more, *more)))
    else:
        options.refuse_unused(more, name)
        ads.write_log(name, out, rows, seed)
    emit(as_json, {"rows": rows, "out": str(out)}, f"Wrote {rows:,} synthetic rows to {out}.")


@click.command()
@options.data
@options.schema
@click.option("--draft", type=options.PATH, help="Write a TOML schema, for any other log.")
@click.option("--label", metavar="NAME", help="For --draft: the column to predict.")
@click.option(
    "--label-type",
    type=click.Choice(["binary", "value", "count"]),
    help="For --draft. [default: binary]",
)
@click.option("--label-max", type=float, help="For --draft: the bound of a value or a count.")
@click.option("--public", metavar="A,B", multiple=True, help="For --draft: the public columns.")
@click.option("--user", metavar="NAME", help="For --draft: the column of users' ids.")
@click.option("--ignore", metavar="A,B", multiple=True, help="For --draft: columns to leave out.")
@click.option("--encoding", default="utf-8", show_default=True, help="For --draft: of text files.")
@click.option(
    "--quoting",
    type=click.Choice(["double", "backslash", "escaped", "none"]),
    default="double",
    show_default=True,
    help="For --draft: how a cell holds a quote or a separator.",
)
@options.as_json
def inspect(
    data: tuple[Path, ...], schema: str | None, draft: Path | None, as_json: bool, **choices: Any
) -> None:
    """Read a log as training would, and summarize it. The figures are not private."""
    from dpads.data.ads.reader import choose_schema, summarize
    from dpads.data.storage.sources import find_sources

    if draft is None:
        options.refuse_given(choices, "inspect without --draft")
        sources = find_sources(data, stores=True)
        emit(as_json, summarize(sources, choose_schema(sources, schema)))
        return
    options.refuse_unused({"schema": schema}, "--draft")
    _draft(data, draft, as_json, choices)


def _draft(data: tuple[Path, ...], out: Path, as_json: bool, choices: dict[str, Any]) -> None:
    from dpads.data.ads.draft import Choices, make_draft
    from dpads.data.formats.textfile import TextStyle

    choices["style"] = TextStyle(choices.pop("encoding"), choices.pop("quoting"))
    for flag in ("public", "ignore"):
        choices[flag] = tuple(name for name in ",".join(choices[flag]).split(",") if name.strip())
    with new_output(out) as file:
        made = make_draft(data, Choices(**choices))
        file.write_text(made.text, encoding="utf-8")
    for text in made.advice:
        log.warning(text)
    roles = (
        "Check the kinds."
        if choices["public"]
        else "Every column is sensitive: check the kinds, mark the public ones."
    )
    emit(
        as_json,
        {"draft": str(out), "advice": made.advice, "suspects": made.suspects},
        columns([(column.name, column.kind, column.role) for column in made.columns]),
        f"Wrote {out}. {roles}",
    )


@click.command()
@options.data
@options.schema
@click.option("--out", type=options.PATH, required=True, help="A new folder for the store.")
@options.cluster
@options.as_json
def prepare(
    data: tuple[Path, ...], schema: str | None, out: Path, cluster: str | None, as_json: bool
) -> None:
    """Encode a log once, into a store. Other commands take it as DATA; it is not private."""
    from dpads.data.ads import reader

    rows = reader.prepare(data, out, schema, cluster=cluster)
    emit(as_json, {"rows": rows, "out": str(out)}, f"Prepared {rows:,} rows in {out}.")


@click.command()
@options.data
@click.option("--out", type=options.PATH, required=True, help="A .parquet or .jsonl file.")
@click.option("--max-candidates", default=8, show_default=True)
@click.option("--user-column", default="user", show_default=True)
@click.option("--time-column", default="time", show_default=True)
@click.option("--app-column", default="app", show_default=True, help="What the user chose.")
@options.as_json
def convert(data: tuple[Path, ...], out: Path, as_json: bool, **reading: Any) -> None:
    """Turn a usage log (user, time, app) into app-selection records."""
    from dpads.data.apps.app_records import write_records
    from dpads.data.apps.usage_log import convert_usage

    rows = write_records(out, convert_usage(data, **reading))
    emit(as_json, {"rows": rows, "out": str(out)}, f"Wrote {rows:,} records to {out}.")
