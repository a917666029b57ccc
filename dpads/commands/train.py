"""`dpads train`."""

import logging
import os
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dpads.commands import options
from dpads.commands.output import emit, saved, table
from dpads.errors import InputError

if TYPE_CHECKING:
    from dpads.data.schema import Schema
    from dpads.models.ads import TwoTowerModel
    from dpads.training.trainer import Trainer

log = logging.getLogger(__name__)

model_options = options.stack(
    click.option("--model", type=click.Choice(["mlp", "fm"]), help="[default: mlp]"),
    click.option("--embedding-dim", type=int, help="[default: 8]"),
    click.option("--buckets", type=int, help="Rows of each column's table. [default: by size]"),
    click.option(
        "--tower-units", type=options.Numbers(int), help="The MLP's towers. [default: 32]"
    ),
    click.option("--common-units", type=options.Numbers(int), help="The MLP's top. [default: 32]"),
)


@click.command()
@options.data
@click.option("--out", type=options.PATH, required=True, help="A new folder for the run.")
@options.schema
@click.option(
    "--method",
    type=click.Choice(["hybrid", "dp-sgd", "rr", "non-private"]),
    default="hybrid",
    show_default=True,
)
@click.option("--epsilon", type=float, help="The total budget; needed for every private method.")
@click.option("--delta", type=float, help="[default: a power of ten below 1 / rows]")
@click.option("--split", type=float, help="Hybrid's share of epsilon for labels. [default: 0.5]")
@click.option(
    "--freeze", is_flag=True, help="Keep the public tower fixed in Hybrid's DP-SGD phase."
)
@click.option("--eval-data", type=options.PATH, multiple=True, help="Rows to evaluate on.")
@click.option("--holdout", metavar="0.1|time:0.1|user:0.1", help="Evaluate on a part of DATA.")
@model_options
@click.option("--optimizer", type=click.Choice(["sgd", "adam", "adagrad"]), help="[default: sgd]")
@click.option("--epochs", type=float, help="Of the last phase. [default: by size]")
@click.option("--batch-size", type=int, help="Of the last phase. [default: by size]")
@click.option("--learning-rate", type=float, help="Of the last phase. [default: by size]")
@click.option("--momentum", type=float, help="[default: 0.9]")
@click.option("--label-epochs", type=float, help="Of Hybrid's first phase.")
@click.option("--label-batch-size", type=int, help="Of Hybrid's first phase.")
@click.option("--label-learning-rate", type=float, help="Of Hybrid's first phase.")
@click.option(
    "--clip-norm", type=float, help="The bound on one row's gradient. [default: by model]"
)
@click.option("--engine", type=click.Choice(["fast", "tf-privacy"]), help="[default: fast]")
@options.resume
@click.option("--checkpoint-every", type=float, metavar="SECONDS", help="[default: 30 or more]")
@options.seed
@options.config
@options.as_json
def train(
    data: tuple[Path, ...],
    out: Path,
    schema: str | None,
    method: str,
    eval_data: tuple[Path, ...],
    holdout: str | None,
    resume: bool,
    checkpoint_every: float | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Train an ad model on DATA (files, a folder or a store), and state its guarantee."""
    if method != "non-private" and settings["epsilon"] is None:
        raise InputError(f"--method {method} needs a budget, such as --epsilon 4.")
    from dpads.runs.checkpoint import open_run

    strategy = None
    if os.environ.get("TF_CONFIG"):
        from dpads.training.team import strategy_from_environment

        strategy = strategy_from_environment()
    # The folder comes before the slow imports, so that a kill during them leaves a run to resume.
    with nullcontext(out) if strategy else open_run(out, resume, finished_too=True) as folder:
        from dpads.data.reader import choose_schema

        chosen = choose_schema(data, schema)
        log.info(
            f"Schema {chosen.name}: {len(chosen.public)} public and {len(chosen.sensitive)} "
            "sensitive features."
        )
        run = _make_trainer(method, make_model(chosen, settings), settings).fit(
            data,
            eval_data or None,
            holdout=holdout,
            out=folder,
            resume=resume,
            checkpoint_seconds=checkpoint_every,
            strategy=strategy,
        )
    result = {"run": str(out), "metrics": run.metrics, "privacy": run.privacy.to_dict()}
    emit(as_json, result, run.privacy, table(run.metrics), saved(out, run.privacy))


def make_model(schema: "Schema", settings: dict[str, Any]) -> "TwoTowerModel":
    """The model that `model_options` describe. They are removed from `settings`."""
    from dpads.models.ads import FactorizationMachine, TwoTowerMLP

    sizes = options.take(settings, "embedding_dim", "buckets")
    layers = options.take(settings, "tower_units", "common_units")
    if settings.pop("model") != "fm":
        return TwoTowerMLP(schema, **sizes, **layers)
    options.refuse_unused(layers, "--model fm, which has no dense layers")
    return FactorizationMachine(schema, **sizes)


def _make_trainer(method: str, model: "TwoTowerModel", settings: dict[str, Any]) -> "Trainer":
    from dpads.training.baseline import NonPrivate
    from dpads.training.hybrid import DPSGD, Hybrid, LabelDP
    from dpads.training.settings import Optimization

    shared = options.take(settings, "optimizer", "momentum")
    arguments = shared | options.take(settings, "epochs", "batch_size", "learning_rate", "seed")
    if method != "non-private":
        arguments |= options.take(settings, "epsilon")
    if method in ("hybrid", "dp-sgd"):
        arguments |= options.take(settings, "delta", "clip_norm", "engine")
    if method == "rr":
        settings.pop("delta")  # Its delta is 0, which meets any.
    if method == "hybrid":
        arguments |= options.take(settings, "split", "freeze")
        label = options.take(settings, "label_epochs", "label_batch_size", "label_learning_rate")
        label = {name.removeprefix("label_"): value for name, value in label.items()}
        arguments["label_phase"] = Optimization(**shared, **label)
    options.refuse_unused(settings, f"--method {method}")
    trainers = {cls.method: cls for cls in (Hybrid, DPSGD, LabelDP, NonPrivate)}
    return trainers[method](model, **arguments)
