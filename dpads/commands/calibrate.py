"""`dpads calibrate`."""

from pathlib import Path
from typing import Any

import click

from dpads.commands import options
from dpads.commands.output import emit, saved, table


@click.command()
@options.run
@options.data
@click.option("--out", type=options.PATH, required=True, help="A new folder for the result.")
@click.option("--epsilon", type=float, help="Needed, unless a --budget plans its runs.")
@click.option("--delta", type=float, help="[default: the budget's, or below 1 / units]")
@options.init_data("same")
@options.budget
@click.option("--eval-data", type=options.DATA, multiple=True, help="Rows to evaluate on.")
@click.option("--holdout", metavar="0.1|time:0.1|user:0.1", help="Evaluate on a part of DATA.")
@click.option(
    "--unit", type=click.Choice(["user", "row"]), help="What is protected. [default: RUN's]"
)
@click.option("--period", metavar="7d|12h", help="Protect each user's period. [default: RUN's]")
@click.option("--user-column", help="Tells the users apart. [default: RUN's]")
@click.option("--max-rows-per-user", type=int, help="Keep at most so many. [default: RUN's]")
@click.option(
    "--negative-rate", type=float, help="The share of negatives that DATA kept. [default: RUN's]"
)
@options.as_of
@options.resume
@options.seed
@options.as_json
def calibrate(
    run: Path,
    data: tuple[Path, ...],
    out: Path,
    eval_data: tuple[Path, ...],
    resume: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Privately correct an ad model's slope and mean on fresh rows, as a new run."""
    from dpads.runs.checkpoint import open_run

    # The folder comes before the slow imports, so that a kill during them leaves a run to resume.
    with open_run(out, resume, finished_too=True) as folder:
        from dpads.methods import calibration

        new = calibration.calibrate(
            run,
            data,
            validation_data=eval_data or None,
            out=folder,
            resume=resume,
            **options.take(settings, *settings),
        )
    result = {"run": str(out), "model": new.settings["model"], "metrics": new.metrics}
    emit(
        as_json,
        {**result, "privacy": new.privacy.to_dict()},
        f"Calibrated {new.title}.",
        new.privacy.summary(),
        table(new.metrics),
        saved(out, new.privacy),
    )
