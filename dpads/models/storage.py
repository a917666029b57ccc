"""From a Keras model to its stored form, and back.

The architecture is JSON that holds no code and names only what is safe to build, so loading a model
runs nothing from its files.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from dpads.compat.keras import PLAIN_CLASSES, keras, portable_config
from dpads.data.schema import Schema
from dpads.errors import InputError
from dpads.files import DAMAGED_ARCHIVE
from dpads.linear.model import read_heads, stored_heads
from dpads.models import ads, app_selector, dcn, deepfm, next_word  # noqa: F401  (Registers the classes that a stored model names.)
from dpads.models.ads import TwoTowerModel, linear_parts
from dpads.models.logits import build
from dpads.models.stored import (
    ARCHITECTURE_FILE,
    LINEAR_CLASS,
    TOWER_FACTORS,
    WEIGHTS_FILE,
    StoredModel,
)
from dpads.models.tower import Tower

# Keras keeps counters beside the weights.
_SPARE_VARIABLES = 32
_SPARE_VALUES = 1 << 20

_DEEPEST = 100
_MODEL_PARTS = (
    keras.layers.Layer,
    keras.initializers.Initializer,
    keras.regularizers.Regularizer,
    keras.constraints.Constraint,
)
_PLAIN_OPS = re.compile(
    r"(__operators__|math|nn)\.\w+|concat|cast|reshape|squeeze|expand_dims|stack"
)


def stored_form(model: keras.Model) -> StoredModel:
    """The weights and, unless it holds code, the architecture. Classes are only named."""
    return StoredModel(describe(model), *arrays_of(model))


def arrays_of(model: keras.Model) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """The model's weights in order, and by name the arrays of any linear parts."""
    parts = linear_parts(model)
    weights = model.get_weights()
    del weights[len(weights) - sum(len(part.weights) for part in parts) :]  # Those come last.
    heads = list(filter(None, (part.read() for part in parts)))
    named = stored_heads(heads)
    if heads:
        named[TOWER_FACTORS] = np.array([part.tower_factor for part in parts], np.float32)
    return weights, named


def assign_arrays(
    model: keras.Model, weights: Sequence[np.ndarray], named: Mapping[str, np.ndarray]
) -> None:
    """The inverse of `arrays_of`. Without `weights`, the towers stay as they are, and count 0."""
    if weights:
        others = [weight for part in linear_parts(model) for weight in part.get_weights()]
        model.set_weights([*weights, *others])
    if isinstance(model, TwoTowerModel):
        heads = read_heads(named, model.schema)
        model.assign_heads(heads, list(named.get(TOWER_FACTORS, np.zeros(len(heads)))))
    elif named:
        raise ValueError("only dpads's own models can have a linear part")


def load_model(
    stored: StoredModel, model: keras.Model | None = None, schema: Schema | None = None
) -> keras.Model:
    """The stored model, or `model` with the stored weights. An ad model has a `schema`."""
    model = model or load_architecture(stored)
    if isinstance(model, TwoTowerModel):
        model.fill_open_settings(stored.settings)
        if schema:
            model.leave_unread(schema.unread)
    if schema:
        with nullcontext() if stored.class_name == LINEAR_CLASS else _within_stored_size(stored):
            build(model, schema)
    load_weights(model, stored)
    return model


def load_architecture(stored: StoredModel) -> keras.Model:
    absent = bind_classes(stored.architecture)
    if absent != []:
        classes = ", ".join(f'"{name}": {name}' for name in absent or ())
        raise InputError(
            f"The model in {stored.source} has layers with code of their own, which a release "
            "never holds. Build the model in Python and pass it: dpads.load(run, model=model)."
            + (classes and f" Or pass its classes: custom_objects={{{classes}}}.")
        )
    with _within_stored_size(stored):
        try:
            return keras.saving.deserialize_keras_object(stored.architecture, safe_mode=True)
        except Exception as error:  # A layer can raise anything for a setting that makes no sense.
            raise InputError(
                f"{stored.source / ARCHITECTURE_FILE} does not describe a model: "
                f"{str(error)[-300:]}"
            ) from None


def load_weights(model: keras.Model, stored: StoredModel) -> None:
    if isinstance(model, TwoTowerModel) and stored.weights and stored.settings:
        _require_same_settings(model, stored)
    try:
        if not stored.weights and stored.class_name != LINEAR_CLASS and model.weights:
            raise ValueError("it holds no weights")
        assign_arrays(model, _with_fine_rows(stored.weights, model), stored.named)
    except DAMAGED_ARCHIVE as error:
        raise InputError(
            f"{stored.source / WEIGHTS_FILE} is damaged, or is for another model: "
            f"{str(error)[:200]}"
        ) from None


def _require_same_settings(model: TwoTowerModel, stored: StoredModel) -> None:
    """Of those that change what the weights mean, and need not change their shapes."""
    own = model.get_config()
    for name in ("activation", "gain", "edges", "frequent_ids"):
        if own.get(name) != stored.settings.get(name):
            raise InputError(
                f"The model in {stored.source} was made with another {name}=. Pass a model that "
                "has no weights yet and leaves that setting out, and it takes the stored one."
            )


def _with_fine_rows(weights: Sequence[np.ndarray], model: keras.Model) -> list[np.ndarray]:
    """A table of the first grid alone also fits a tower with finer ones, which start at zero."""
    if any(isinstance(layer, TwoTowerModel) for layer in model.submodules):
        return list(weights)  # Nothing has checked that inner model's settings.
    towers = (layer for layer in model.submodules if isinstance(layer, Tower))
    fine_rows = {tower.table.embeddings.ref(): tower.fine_rows for tower in towers if tower.table}
    padded = list(weights)
    for place, (weight, array) in enumerate(zip(model.weights, weights, strict=False)):
        rows = fine_rows.get(weight.ref())
        if rows and array.ndim == 2 and len(array) + rows == weight.shape[0]:
            padded[place] = np.pad(array, ((0, rows), (0, 0)))
    return padded


@contextmanager
def _within_stored_size(stored: StoredModel) -> Iterator[None]:
    """Refuses to make far more weights than are stored, before they take any memory."""
    arrays = [*stored.weights, *stored.named.values()]
    variables = 2 * len(arrays) + _SPARE_VARIABLES
    values = sum(array.nbytes for array in arrays) + _SPARE_VALUES

    def create(make: Callable[..., tf.Variable], **given: Any) -> tf.Variable:
        nonlocal variables, values
        if given.get("shape"):
            variables -= 1
            values -= math.prod(size or 1 for size in given["shape"])
        if min(variables, values) < 0:
            raise InputError(
                f"The model has more weights than {stored.source / WEIGHTS_FILE} holds."
            )
        return make(**given)

    with tf.variable_creator_scope(create):
        yield


def describe(model: keras.Model) -> Any:
    """The architecture, in which a user's classes are only named. None if it would hold code."""
    try:
        architecture = json.loads(json.dumps(keras.saving.serialize_keras_object(model)))
        architecture.pop("compile_config", None)
        architecture = portable_config(architecture)
    except (NotImplementedError, TypeError, ValueError):
        return None
    return _unseeded(architecture) if _is_plain(architecture, _is_named_class) else None


def bind_classes(architecture: Any) -> list[str] | None:
    """Points the architecture at the user's classes, so that Keras imports no module for them.

    Returns:
        The names of the classes that the user has not given; None if it must not be built at all.
    """
    absent: list[str] = []

    def bind(node: dict[str, Any]) -> bool:
        if not _is_named_class(node):
            return False
        names: list[str] = [node["registered_name"], node["class_name"]]
        given = next(filter(_is_users_class, names), None)
        if given:
            node.update(module=None, class_name=given, registered_name=given)
        elif node["class_name"] not in absent:
            absent.append(node["class_name"])
        return True

    return absent if isinstance(architecture, dict) and _is_plain(architecture, bind) else None


def _is_plain(node: Any, is_allowed: Callable[[dict[str, Any]], bool], depth: int = 0) -> bool:
    """Whether `node` names only Keras's layers and ours, harmless ops, and what `is_allowed`."""
    if isinstance(node, dict):
        if "class_name" in node and not (_is_known(node) or is_allowed(node)):
            return False
        node = list(node.values())
    if not isinstance(node, list):
        return True
    return depth < _DEEPEST and all(_is_plain(item, is_allowed, depth + 1) for item in node)


def _is_users_class(name: str) -> bool:
    """Whether the user has registered or passed a part of a model under this name."""
    found = keras.saving.get_registered_object(name)
    is_part = isinstance(found, type) and issubclass(found, _MODEL_PARTS)
    return is_part and not re.match(r"(tf_)?keras\.|tensorflow", found.__module__)


def _is_named_class(node: dict[str, Any]) -> bool:
    """Whether it names a class of a user's, and holds no code."""
    name = node["class_name"]
    registered = node.get("registered_name")
    return (
        isinstance(node.get("config"), dict)
        and isinstance(name, str)
        and isinstance(registered, str)
        and name.isidentifier()
        and not name.startswith("__")
        and not re.match(r"keras|dpads|builtins", str(node.get("module")))
        and not registered.startswith("dpads>")
    )


def _is_known(node: dict[str, Any]) -> bool:
    """Keras imports the `module` of anything with a `class_name`, and may go by either name."""
    name = node["class_name"]
    module = node.get("module")
    config = node.get("config")
    own_names = (None, name, f"dpads>{name}")
    if not isinstance(name, str) or node.get("registered_name") not in own_names:
        return False
    if isinstance(config, dict):
        if "function" in config and not _PLAIN_OPS.fullmatch(str(config["function"])):
            return False
        if isinstance(config.get("vocabulary"), str):  # A path, which the layer would read.
            return False
    ours = keras.saving.get_registered_object(f"dpads>{name}")
    if ours:
        return bool(ours.__module__ == module)
    return bool(PLAIN_CLASSES.fullmatch(f"{module}:{name}"))


def _unseeded(node: Any) -> Any:
    """`node` without its layers' seeds: a user may have keyed the noise with the same number."""
    if isinstance(node, list):
        return [_unseeded(item) for item in node]
    if isinstance(node, dict):
        return {
            k: None if k == "seed" and isinstance(v, int) else _unseeded(v) for k, v in node.items()
        }
    return node
