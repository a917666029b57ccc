"""`dpads federated apps`."""

from pathlib import Path
from typing import Any

import click

from dpads.commands import options
from dpads.commands.federated import shared


@click.command(cls=shared.FitCommand)
@options.data
@click.option(
    "--fine-tune", type=click.Choice(["all", "top"]), help="With --init-from. [default: all]"
)
@click.option("--central", type=float, metavar="EPOCHS", help="Train centrally, without privacy.")
@click.option(
    "--public-data", type=options.DATA, multiple=True, help="Records to set thresholds on."
)
@click.option("--disambiguation-rate", type=click.FloatRange(0, 1), help="The share of prompts.")
@shared.user_evaluation
@shared.training_options("apps")
def apps(
    data: tuple[Path, ...],
    fine_tune: str | None,
    central: float | None,
    public_data: tuple[Path, ...],
    disambiguation_rate: float | None,
    eval_data: tuple[Path, ...],
    holdout: float | None,
    **given: Any,
) -> Any:
    """Train the app selector on records (Parquet or JSON Lines).

    The defaults are the paper's. With under 20,000 devices and no --rounds, --clients-per-round
    or --mechanism, it takes 200 rounds of a seventh of the devices, at rates that suit those.
    """
    if not given["init_from"]:
        options.refuse_unused({"fine_tune": fine_tune}, "a run without --init-from")
    if central is not None:
        options.refuse_given(set(given) - {"out", "seed", "init_from", "as_json"}, "--central")
        given |= {"mechanism": "none", "clients_per_round": 1}
    settings, fitting = shared.parse("apps", given)
    fitting |= shared.evaluation(eval_data, holdout)
    from dpads.federated import AppTask, FederatedTrainer

    task = AppTask(
        fine_tune=fine_tune or "all",
        public_data=public_data or None,
        disambiguation_rate=disambiguation_rate,
    )
    trainer = FederatedTrainer(task, settings, seed=given["seed"])
    return trainer.fit(data, central_epochs=central, **fitting)
