"""`dpads federated personalized`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dpads.commands import options, train_options
from dpads.commands.federated import shared
from dpads.commands.train import make_model
from dpads.errors import InputError
from dpads.federated.settings import ALGORITHM_SETTINGS
from dpads.training.catalog import MODEL_SETTINGS, MODELS

if TYPE_CHECKING:
    from dpads.federated import Task

_CNNS = ("small", "paper")
_IMAGE_SETTINGS = ("classes", "dirichlet", "devices", "rotations")


def _also_cnns(command: click.Command) -> click.Command:
    """Widens the ad models' --model."""
    model: Any = next(param for param in command.params if param.name == "model")
    model.type, model.help = click.Choice([*_CNNS, *MODELS]), "[default: small; for a log, mlp]"
    return command


@_also_cnns
@click.command(cls=shared.FitCommand)
@options.data
@click.option("--schema", metavar="NAME|FILE", help="DATA is a log with a user column, not images.")
@click.option(
    "--algorithm", type=click.Choice(list(ALGORITHM_SETTINGS)), default="feddpa", show_default=True
)
@click.option("--fine-tune", is_flag=True, help="Score after one more turn of local training.")
@click.option("--fine-tune-rate", type=float, help="Do so at this rate, not at the client's.")
@train_options.model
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
        sizes = {name: given[name] for name in (*MODEL_SETTINGS, "classes")}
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


def _is_log(given: dict[str, Any]) -> bool:
    from dpads.runs.folder import Release

    earlier = given["init_from"]
    return given["schema"] is not None or bool(earlier and Release.open(earlier).task == "ads")


def _ads_task(data: tuple[Path, ...], given: dict[str, Any]) -> "Task":
    options.refuse_unused(options.take(given, *_IMAGE_SETTINGS), "a log")
    if given["model"] in _CNNS:
        raise InputError(f"--model {given['model']} is for images. Choose {', '.join(MODELS)}.")
    from dpads.data.ads.reader import choose_schema
    from dpads.federated import AdsTask

    schema = None if given["schema"] is None else choose_schema(data, given["schema"])
    if schema is None or given["init_from"]:
        return AdsTask(schema=schema)
    return AdsTask(make_model(schema, given))


def _image_task(given: dict[str, Any]) -> "Task":
    size = given.pop("model") or "small"
    of_logs = {
        **{name: given.get(name) for name in MODEL_SETTINGS},
        f"model {size}": size in MODELS,
    }
    options.refuse_unused(of_logs, "images. For a log, pass --schema")
    from dpads.federated import ImageTask

    return ImageTask(size=size, **options.take(given, *_IMAGE_SETTINGS))
