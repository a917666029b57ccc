"""`dpads federated ads`."""

from pathlib import Path
from typing import Any

import click

from dpads.commands import options, train_options
from dpads.commands.federated import shared
from dpads.commands.train import make_model
from dpads.training.catalog import MODEL_SETTINGS


@click.command(cls=shared.FitCommand)
@options.data
@options.schema
@train_options.model
@shared.vocabulary_from("Give the ids that this run discovered rows of their own; add its cost.")
@shared.user_evaluation
@shared.training_options("ads")
def ads(
    data: tuple[Path, ...],
    schema: str | None,
    vocabulary_from: Path | None,
    eval_data: tuple[Path, ...],
    holdout: float | None,
    **given: Any,
) -> Any:
    """Train an ad model by user, on a log with a user column. No column is public here."""
    settings, fitting = shared.parse("ads", given)
    fitting |= shared.evaluation(eval_data, holdout)
    from dpads.data.ads.reader import choose_schema
    from dpads.federated import AdsTask, FederatedTrainer

    if given["init_from"]:
        own = {**options.take(given, *MODEL_SETTINGS), "schema": schema}
        own["vocabulary_from"] = vocabulary_from
        options.refuse_unused(own, "--init-from, which brings its own model")
        task = AdsTask()
    else:
        model = make_model(choose_schema(data, schema), given)
        task = AdsTask(model, vocabulary_from=vocabulary_from)
    return FederatedTrainer(task, settings, seed=given["seed"]).fit(data, **fitting)
