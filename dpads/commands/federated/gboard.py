"""`dpads federated gboard`."""

from pathlib import Path
from typing import Any

import click

from dpads.commands import options
from dpads.commands.federated import shared
from dpads.federated.recipes import NEXT_WORD_PARTS


@click.command(cls=shared.FitCommand)
@options.data
@click.option(
    "--public-text", type=options.DATA, multiple=True, help="For vocabulary and pre-training."
)
@click.option(
    "--preset", type=click.Choice(["small", "2.4m", "4.4m", "6.4m"]), help="[default: small]"
)
@click.option("--vocabulary-size", type=click.IntRange(5), help="[default: by preset]")
@click.option("--pretrain-epochs", type=click.FloatRange(0), help="[default: 1]")
@click.option("--user-column", default="user", show_default=True)
@click.option("--text-column", default="text", show_default=True)
@shared.vocabulary_from("Add the words that this run discovered, and its cost.")
@click.option(
    "--train",
    type=click.Choice(list(NEXT_WORD_PARTS)),
    help="The part of the model. [default: all, unless a recipe finds too few devices]",
)
@shared.user_evaluation
@shared.training_options("gboard")
def gboard(
    data: tuple[Path, ...],
    public_text: tuple[Path, ...],
    eval_data: tuple[Path, ...],
    holdout: float | None,
    **given: Any,
) -> Any:
    """Train a next-word model on text by user. DATA is JSON Lines, CSV or Parquet.

    Given --epsilon and no --rounds, --clients-per-round or --mechanism, it chooses those, the
    rates and the part to train for the number of devices.
    """
    sizes = options.take(given, "preset", "vocabulary_size", "pretrain_epochs")
    if given["init_from"]:
        options.refuse_unused(sizes, "--init-from, which brings its own model")
    settings, fitting = shared.parse("gboard", given)
    fitting |= shared.evaluation(eval_data, holdout)
    from dpads.federated import FederatedTrainer, NextWordTask

    others = options.take(given, "user_column", "text_column", "vocabulary_from", "train")
    task = NextWordTask(public_text=public_text or None, **sizes, **others)
    return FederatedTrainer(task, settings, seed=given["seed"]).fit(data, **fitting)
