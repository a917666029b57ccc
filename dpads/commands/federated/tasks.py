"""`dpads federated gboard`, `apps`, `ads`, `personalized` and `vocabulary`."""

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dpads.commands import options, train_options
from dpads.commands.federated import shared
from dpads.commands.output import emit, saved, table
from dpads.commands.train import take_model
from dpads.errors import InputError
from dpads.federated.recipes import NEXT_WORD_PARTS
from dpads.federated.settings import ALGORITHM_SETTINGS
from dpads.files import require_unused
from dpads.methods.catalog import TOWER_SETTINGS
from dpads.models import TOWER_MODELS

if TYPE_CHECKING:
    from dpads.federated import Task

_MODEL_SETTINGS = ("model", *TOWER_SETTINGS)
_OF_TEXT = ("preset", "vocabulary_size", "user_column", "text_column")
_SHOWN = 40  # Of the discovered words.
_CNNS = ("small", "paper")
_IMAGE_SETTINGS = ("classes", "dirichlet", "devices", "rotations")


@click.command(cls=shared.FitCommand)
@options.data
@click.option(
    "--public-text", type=options.DATA, multiple=True, help="For vocabulary and pre-training."
)
@shared.vocabulary_size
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


def _with_models(names: list[str], help: str) -> Callable[[click.Command], click.Command]:
    """Adds to the choices of the towers' --model."""

    def widen(command: click.Command) -> click.Command:
        model: Any = next(param for param in command.params if param.name == "model")
        model.type = click.Choice([*names, *TOWER_MODELS])
        model.help = help
        return command

    return widen


@_with_models(["linear"], "[default: linear; with a size or an option of local training, mlp]")
@click.command(cls=shared.FitCommand)
@options.data
@options.schema
@train_options.towers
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
    """Train an ad model by user, on a log with a user column. No column is public here.

    Given --epsilon and no --rounds, --clients-per-round or --mechanism, the linear model takes 30
    rounds of all devices, or of 50,000. It reads up to 4,096 rows of a device.
    """
    settings, fitting = shared.parse("ads", given)
    fitting |= shared.evaluation(eval_data, holdout)
    from dpads.data.ads.reader import choose_schema
    from dpads.federated import AdsTask, FederatedTrainer

    if given["init_from"]:
        own = {**options.take(given, *_MODEL_SETTINGS), "schema": schema}
        own["vocabulary_from"] = vocabulary_from
        options.refuse_unused(own, "--init-from, which brings its own model")
        task = AdsTask()
    else:
        chosen = choose_schema(data, schema)
        task = AdsTask(take_model(chosen, given), schema=chosen, vocabulary_from=vocabulary_from)
    return FederatedTrainer(task, settings, seed=given["seed"]).fit(data, **fitting)


@_with_models(list(_CNNS), "[default: small; for a log, mlp]")
@click.command(cls=shared.FitCommand)
@options.data
@click.option("--schema", metavar="NAME|FILE", help="DATA is a log with a user column, not images.")
@click.option(
    "--algorithm", type=click.Choice(list(ALGORITHM_SETTINGS)), default="feddpa", show_default=True
)
@click.option("--fine-tune", is_flag=True, help="Score after one more turn of local training.")
@click.option("--fine-tune-rate", type=float, help="Do so at this rate, not at the client's.")
@train_options.towers
@click.option("--classes", type=int, help="[default: 62 for FEMNIST, else 10]")
@click.option("--dirichlet", type=float, metavar="ALPHA", help="Deal by label skew, not by writer.")
@click.option("--devices", type=int, help="With --dirichlet. [default: 500]")
@click.option("--rotations", type=int, metavar="2|4", help="Turn the images by group of devices.")
@click.option(
    "--holdout", default=0.2, show_default=True, help="The share of each device's examples."
)
@click.option("--fisher/--no-fisher", default=None, help="FedDPA's personalization.")
@click.option("--constraint/--no-constraint", default=None, help="FedDPA's adaptive constraint.")
@click.option("--threshold", type=float, help="FedDPA's τ. [default: 0.4]")
@click.option("--personal-penalty", type=float, help="FedDPA's λ1. [default: 0.1]")
@click.option("--shared-penalty", type=float, help="FedDPA's λ2. [default: 0.05]")
@click.option("--penalty", type=float, help="BLUR's λ. [default: 0.4]")
@click.option("--sparsity", type=float, help="The share that LUS zeroes. [default: 0.7]")
@click.option("--ratio", type=float, help="PPSGD's shared step over its personal one. [default: 1]")
@click.option("--radius", type=float, help="DP-FedSAM's. [default: 0.02]")
@shared.training_options("personalized")
def personalized(data: tuple[Path, ...], algorithm: str, holdout: float, **given: Any) -> Any:
    """Train a personalized image or ad model. It runs FedDPA or one of its baselines.

    The defaults that are shown are for images. A log takes 40 rounds of 450 devices, and AdamW.
    """
    names = [name for each in ALGORITHM_SETTINGS.values() for name in each]
    own = {name: given[name] for name in names if given[name] is not None}
    others = [name for name in own if name not in ALGORITHM_SETTINGS[algorithm]]
    options.refuse_unused(dict.fromkeys(others, True), algorithm)
    if given["init_from"]:
        sizes = {name: given[name] for name in (*_MODEL_SETTINGS, "classes")}
        options.refuse_unused(sizes, "--init-from, which brings its own model")
    if algorithm == "local":
        unused = ["mechanism", "epsilon", "noise_multiplier", "init_from"]
        options.refuse_given(unused, "local training")
        given["mechanism"] = "none"
    settings, fitting = shared.parse("personalized", given)
    task = _ads_task(data, given) if _is_log(given) else _image_task(given)
    from dpads.federated.personal import PersonalTrainer

    rate = given["fine_tune_rate"]
    fine_tune = given["fine_tune"] if rate is None else rate
    trainer = PersonalTrainer(task, settings, algorithm, given["seed"], fine_tune=fine_tune, **own)
    return trainer.fit(data, holdout=holdout, **fitting)


TASKS: dict[str, Any] = {"gboard": gboard, "apps": apps, "ads": ads, "personalized": personalized}


def _is_log(given: dict[str, Any]) -> bool:
    from dpads.runs.folder import Release

    earlier = given["init_from"]
    return given["schema"] is not None or bool(earlier and Release.open(earlier).task == "ads")


def _ads_task(data: tuple[Path, ...], given: dict[str, Any]) -> "Task":
    options.refuse_unused(options.take(given, *_IMAGE_SETTINGS), "a log")
    if given["model"] in _CNNS:
        raise InputError(
            f"--model {given['model']} is for images. Choose {', '.join(TOWER_MODELS)}."
        )
    from dpads.data.ads.reader import choose_schema
    from dpads.federated import AdsTask

    schema = None if given["schema"] is None else choose_schema(data, given["schema"])
    if schema is None or given["init_from"]:
        return AdsTask(schema=schema)
    return AdsTask(take_model(schema, given, "mlp"))


def _image_task(given: dict[str, Any]) -> "Task":
    size = given.pop("model") or "small"
    of_logs = {name: given.get(name) for name in _MODEL_SETTINGS}
    of_logs[f"model {size}"] = size in TOWER_MODELS
    options.refuse_unused(of_logs, "images. For a log, pass --schema")
    from dpads.federated import ImageTask

    return ImageTask(size=size, **options.take(given, *_IMAGE_SETTINGS))


@click.command()
@options.data
@click.option(
    "--public-text", type=options.DATA, multiple=True, help="Find words that its vocabulary lacks."
)
@shared.vocabulary_size
@click.option("--user-column", help="[default: user]")
@click.option("--text-column", help="[default: text]")
@click.option("--schema", metavar="NAME|FILE", help="Or find the frequent ids of an ad log.")
@click.option("--out", type=options.PATH, required=True, help="A new folder for the run.")
@click.option("--epsilon", type=float, help="This run's epsilon.")
@click.option("--delta", type=float, help="[default: by devices]")
@click.option(
    "--holdout",
    type=click.FloatRange(0, 0.9),
    help="Leave out this share of users, as training does. [default: 0.1]",
)
@click.option("--max-words", type=click.IntRange(1), help="[default: 10000]")
@options.budget
@options.seed
@options.config
@options.as_json
def vocabulary(
    data: tuple[Path, ...],
    public_text: tuple[Path, ...],
    schema: str | None,
    out: Path,
    as_json: bool,
    **given: Any,
) -> None:
    """Find the words, or a log's ids, that many devices have. The server sees only sums."""
    if bool(public_text) == bool(schema):
        raise InputError("Give either --public-text, to find words, or --schema, to find ids.")
    if schema:
        options.refuse_unused({name: given[name] for name in _OF_TEXT}, "a log with --schema")
    require_unused(out)
    from dpads.federated.discovery import discover_ids, discover_words

    given = options.take(given, *given)
    if schema:
        found = discover_ids(data, schema, out=out, **given)
    else:
        found = discover_words(data, public_text, out=out, **given)
    privacy = found.privacy
    words = found.words
    result = {
        "run": str(out),
        "words": words,
        "counts": found.counts,
        "metrics": found.metrics,
        "privacy": privacy.to_dict(),
    }
    if schema:
        shown = table({"ids": {name: len(ids) for name, ids in found.ids.items()}})
    else:
        more = ["..."] * (len(words) > _SHOWN)
        shown = textwrap.fill(" ".join([f"{len(words):,} words:", *words[:_SHOWN], *more]), 100)
    parts = privacy.summary(), words and shown, table(found.metrics), saved(out, privacy)
    emit(as_json, result, *parts)
