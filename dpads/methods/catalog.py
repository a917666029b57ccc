"""From flat settings, named like the options of `dpads train`, to a model and its trainer.

It imports them only when one is made, so that `--help` is quick.
"""

import logging
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from dpads.models import MODELS, TOWER_MODELS

if TYPE_CHECKING:
    from dpads.data.schema import Schema
    from dpads.methods.trainer import Trainer

log = logging.getLogger(__name__)

Settings = Mapping[str, Any]


class Method(NamedTuple):
    """A trainer's public class, and the settings of `dpads train` that it takes."""

    class_name: str
    settings: tuple[str, ...]


TOWER_SETTINGS = tuple(dict.fromkeys(name for m in TOWER_MODELS.values() for name in m.settings))
MODEL_SETTINGS = ("model", *MODELS["linear"].settings, *TOWER_SETTINGS)
LABEL_SETTINGS = ("label_epochs", "label_batch_size", "label_learning_rate")
_PLAIN = ("optimizer", "momentum", "epochs", "batch_size", "learning_rate", "weight_decay", "seed")
_NOISY = (*_PLAIN, "epsilon", "delta", "clip_norm", "engine", "calibrate")
_BOTH_PHASES = (*_NOISY, "split", "freeze", *LABEL_SETTINGS)
METHODS = {
    "hybrid-plus": Method("HybridPlus", (*_BOTH_PHASES, "wide_share")),
    "hybrid": Method("Hybrid", _BOTH_PHASES),
    "dp-sgd": Method("DPSGD", _NOISY),
    "rr": Method("LabelDP", (*_PLAIN, "epsilon", "calibrate")),
    "non-private": Method("NonPrivate", (*_PLAIN, "wide_share")),
}

# The settings that a sweep or a tuning can vary, beside epsilon and delta.
TUNABLE = (
    "method",
    *MODEL_SETTINGS,
    *(n for n in METHODS["hybrid-plus"].settings if n not in ("epsilon", "delta", "seed")),
)


def default_method(settings: Settings) -> str:
    """The method of a run that names none."""
    return "hybrid" if _asks_for_hybrid(settings) else "hybrid-plus"


def announce_default_method(settings: Settings) -> None:
    """Says which method runs when none is named, and warns if a setting has changed it."""
    if flags := _asks_for_hybrid(settings):
        keep = ""
        if all("learning-rate" in flag for flag in flags):
            keep = " Its rates are on another scale. To keep the default, add --method hybrid-plus."
        log.warning(
            f"The method is hybrid, not the default hybrid-plus, because of {' and '.join(flags)}."
            + keep
        )
    else:
        log.info("The method is hybrid-plus, the default.")


def _asks_for_hybrid(settings: Settings) -> list[str]:
    """The flags among `settings` that hybrid-plus cannot take, or would read differently."""
    usual = {
        "learning_rate": None,
        "label_learning_rate": None,
        "optimizer": "sgd",
        "engine": "fast",
    }
    names = (name for name, value in usual.items() if settings.get(name, value) != value)
    return [f"--{name.replace('_', '-')}" for name in names]


def named_model(settings: Settings) -> str | None:
    """The model that the settings name, or whose size they give."""
    if "model" in settings:
        return settings["model"]
    if any(name in settings for name in TOWER_SETTINGS):
        return "mlp"
    return "linear" if "crosses" in settings else None


def unused(settings: Settings) -> list[str]:
    """The names in `settings` that its method and its model would ignore."""
    taken = {"model", "method", *MODELS[named_model(settings) or "linear"].settings}
    if "method" in settings:
        taken.update(METHODS[settings["method"]].settings)
    return [name for name in settings if name not in taken]


def make_model(schema: "Schema", settings: Settings) -> Any:
    """None if the settings leave the model open; see `Trainer`."""
    name = named_model(settings)
    if name is None:
        return None
    kind = resolve_name(f"dpads:{MODELS[name].class_name}")
    return kind(schema, **_among(settings, MODELS[name].settings))


def make_trainer(model: Any, settings: Settings, schema: "Schema | None" = None) -> "Trainer":
    from dpads.neural.schedule import Optimization

    method = METHODS[settings["method"]]
    arguments = _among(settings, method.settings)
    if "split" in method.settings:
        label = {name.removeprefix("label_"): arguments.pop(name, None) for name in LABEL_SETTINGS}
        shared = _among(settings, ("optimizer", "momentum"))
        arguments["label_phase"] = Optimization(**shared, **label)
    return resolve_name(f"dpads:{method.class_name}")(model, schema=schema, **arguments)


def _among(settings: Settings, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: settings[name] for name in names if name in settings}
