"""`dpads totals`: plans noisy totals, assigns impressions to their buckets, and simulates them."""

import sys
from pathlib import Path
from typing import Any

import click

from dpads.commands import options
from dpads.commands.output import columns, emit
from dpads.files import new_output

_plan = click.option("--plan", type=options.PATH, required=True, help="From `dpads totals plan`.")


@click.group()
def totals() -> None:
    """Learn from noisy totals, without any row's label. `dpads train --totals` takes them."""


@totals.command()
@options.data
@options.schema
@click.option("--epsilon", type=float, required=True, help="Of all tables together.")
@click.option("--out", type=options.PATH, required=True, help="A new JSON file.")
@click.option("--max-tables", type=int, help="[default: 40]")
@click.option("--max-buckets", type=int, help="Of all tables together. [default: 2500]")
@click.option("--rate", type=float, help="The label's expected mean. [default: RUN's, or 0.05]")
@click.option("--aggregators", type=int, help="2 if each of two adds the noise. [default: 1]")
@click.option("--init-from", type=options.PATH, metavar="RUN", help="Its model tells what matters.")
@options.init_data("same, where the costs can be added")
@options.as_json
def plan(
    data: tuple[Path, ...], schema: str | None, out: Path, as_json: bool, **given: Any
) -> None:
    """Choose the tables, their buckets and their epsilons, from DATA's public columns."""
    from dpads.files import write_json
    from dpads.totals.planner import plan_totals

    with new_output(out) as draft:
        made = plan_totals(data, schema, **options.take(given, *given))
        stored = made.to_dict()
        write_json(draft, stored)
    tables = [{k: v for k, v in table.items() if k != "sql"} for table in stored["tables"]]
    lines = (
        [t["name"], f"{t['buckets']}", f"{t['epsilon']:g}", f"{t['noise_scale']:.4g}"]
        for t in tables
    )
    emit(
        as_json,
        {"out": str(out), "epsilon": made.epsilon, "tables": tables},
        columns([["table", "buckets", "epsilon", "noise scale"], *lines]),
        f"Wrote {out}, with each table's SQL. It holds values of the public columns.",
    )


@totals.command()
@options.data
@_plan
@click.option("--out", type=options.PATH, help="A new CSV file. [default: standard output]")
@click.option("--keep", metavar="COLUMN", multiple=True, help="Copy this column to the output.")
@options.as_json
def assign(
    data: tuple[Path, ...], plan: Path, out: Path | None, keep: tuple[str, ...], as_json: bool
) -> None:
    """Write each row's bucket in each table, in order."""
    from dpads.runs.predictions import write_predictions
    from dpads.totals.plan import TotalsPlan

    blocks = TotalsPlan.load(plan).assign_blocks(data, keep)
    if out is None:
        options.refuse_unused({"json": as_json}, "buckets that are written without --out")
        write_predictions(sys.stdout, blocks, keep)
        return
    with new_output(out) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        rows = write_predictions(file, blocks, keep)
    emit(as_json, {"rows": rows, "out": str(out)}, f"Wrote the buckets of {rows:,} rows to {out}.")


@totals.command()
@options.data
@_plan
@click.option("--out", type=options.PATH, required=True, help="A new CSV file.")
@options.seed
@options.as_json
def simulate(
    data: tuple[Path, ...], plan: Path, out: Path, seed: int | None, as_json: bool
) -> None:
    """Make the totals of labelled DATA, with the noise of the W3C Attribution draft."""
    from dpads.totals.plan import TotalsPlan

    planned = TotalsPlan.load(plan)
    with new_output(out) as draft:
        made = planned.simulate(data, seed)
        made.to_csv(draft, index=False, compression=None)
    emit(
        as_json,
        {"totals": len(made), "epsilon": planned.epsilon, "out": str(out)},
        f"Wrote {len(made):,} totals to {out}. Each label pays epsilon {planned.epsilon:g}.",
    )
