"""From a Keras model to its stored form, and back.

The architecture is JSON that holds no code and names only what is safe to build, so loading a model
runs nothing from its files.
"""

import json
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from dpads.compat.keras import (
    PLAIN_CLASSES,
    USE_KERAS_2,
    classes,
    is_keras_3,
    keras,
    keras_3,
    keras_of,
    layers_of,
    portable_config,
    require_tensorflow_back_end,
    weights_of,
)
from dpads.compat.preprocessing import assign_preprocessing, preprocessing_arrays, take_weights_in
from dpads.data.schema import Schema
from dpads.errors import InputError
from dpads.files import DAMAGED_ARCHIVE
from dpads.linear.model import read_heads, stored_heads
from dpads.models import ads, app_selector, dcn, deepfm, linear_parts, next_word  # noqa: F401  (Registers the classes that a stored model names.)
from dpads.models.ads import TwoTowerModel
from dpads.models.beside import assign_heads, tower_factors, tower_weights
from dpads.models.logits import build
from dpads.models.own_inputs import with_inputs_of
from dpads.models.stored import (
    ARCHITECTURE_FILE,
    KERAS_VERSION,
    LINEAR_CLASS,
    TOWER_FACTORS,
    WEIGHTS_FILE,
    StoredModel,
    heads_of,
)
from dpads.models.tower import Tower

# Keras keeps counters beside the weights.
_SPARE_VARIABLES = 32
_SPARE_VALUES = 1 << 20

_DEEPEST = 100
_MODEL_PARTS = classes(
    "layers.Layer", "initializers.Initializer", "regularizers.Regularizer", "constraints.Constraint"
)
_PLAIN_OPS = re.compile(
    r"(__operators__|math|nn)\.\w+|concat|cast|reshape|squeeze|expand_dims|stack"
)


def stored_form(model: keras.Model) -> StoredModel:
    """The weights and, unless it holds code, the architecture. Classes are only named."""
    return StoredModel(describe(model), *arrays_of(model))


def arrays_of(model: keras.Model) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """The model's weights in order, and by name the arrays of any linear parts and vocabularies."""
    heads = heads_of(model)
    named = stored_heads(heads)
    if heads:
        named[TOWER_FACTORS] = np.array(tower_factors(model), np.float32)
    weights = [weight.numpy() for weight in tower_weights(model)]
    return weights, named | preprocessing_arrays(model)


def assign_arrays(
    model: keras.Model,
    schema: Schema | None,
    weights: Sequence[np.ndarray],
    named: Mapping[str, np.ndarray],
) -> None:
    """The inverse of `arrays_of`. Without `weights`, the towers stay as they are, and count 0."""
    if weights:
        own = tower_weights(model)
        fits = (x.shape.is_compatible_with(np.shape(y)) for x, y in zip(own, weights, strict=False))
        if len(own) != len(weights) or not all(fits):
            raise ValueError("its weights are not as many as the model's, or have other shapes")
        for weight, array in zip(own, weights, strict=True):
            weight.assign(np.asarray(array, weight.dtype.as_numpy_dtype))
        take_weights_in(model)
    assign_preprocessing(model, named)
    if schema:
        heads = read_heads(named, schema)
        assign_heads(model, schema, heads, list(named.get(TOWER_FACTORS, np.zeros(len(heads)))))
    elif TOWER_FACTORS in named:
        raise ValueError("only an ad model can have a linear part")


def load_model(
    stored: StoredModel, model: keras.Model | None = None, schema: Schema | None = None
) -> keras.Model:
    """The stored model, or `model` with the stored weights. An ad model has a `schema`."""
    if model is None:
        model = load_architecture(stored)
    load_vocabularies(model, stored)
    if isinstance(model, TwoTowerModel):
        model.fill_open_settings(stored.settings)
        if schema:
            model.leave_unread(schema.unread)
    if schema:
        with nullcontext() if stored.class_name == LINEAR_CLASS else _within_stored_size(stored):
            build(model, schema)
    load_weights(model, stored, schema)
    return model


def schema_for(model: keras.Model, schema: Schema) -> Schema:
    """`schema` with the inputs that this model asks for."""
    is_ours = isinstance(model, TwoTowerModel)
    return replace(schema, inputs=()) if is_ours else with_inputs_of(model, schema)


def load_vocabularies(model: keras.Model, stored: StoredModel) -> None:
    """For before the model is built, since a lookup cannot be called without its own."""
    _require_same_keras(model, stored)
    with _naming_other_weights(stored):
        assign_preprocessing(model, stored.named)


def _require_same_keras(model: keras.Model, stored: StoredModel) -> None:
    """Weights are stored by position, and the two versions need not order them alike."""
    _require_keras(stored)
    if stored.class_name == LINEAR_CLASS or is_keras_3(model) == stored.is_keras_3:
        return
    if stored.is_keras_3:
        raise InputError(
            f"The model in {stored.source} was made with Keras 3, and this one with Keras 2. Make "
            "it with the package keras."
        )
    raise InputError(
        f"The model in {stored.source} was made with Keras 2, and this one with Keras 3. "
        f"{USE_KERAS_2}"
    )


def load_architecture(stored: StoredModel) -> keras.Model:
    absent = bind_classes(stored)
    if absent != []:
        named = ", ".join(f'"{name}": {name}' for name in absent or ())
        raise InputError(
            f"The model in {stored.source} has layers with code of their own, which a release "
            "never holds. Build the model in Python and pass it: dpads.load(run, model=model)."
            + (named and f" Or pass its classes: custom_objects={{{named}}}.")
        )
    saving = (keras_3 if stored.is_keras_3 else keras).saving
    with _within_stored_size(stored):
        try:
            return saving.deserialize_keras_object(stored.architecture, safe_mode=True)
        except Exception as error:  # A layer can raise anything for a setting that makes no sense.
            raise InputError(
                f"{stored.source / ARCHITECTURE_FILE} does not describe a model: "
                f"{str(error)[-300:]}"
            ) from None


def _require_keras(stored: StoredModel) -> None:
    if stored.is_keras_3 and not keras_3:
        raise InputError(
            f"The model in {stored.source} was made with Keras 3, which dpads has on Python 3.12 "
            "and later. Open it there."
        )
    if stored.is_keras_3:
        require_tensorflow_back_end()


def load_weights(model: keras.Model, stored: StoredModel, schema: Schema | None) -> None:
    if isinstance(model, TwoTowerModel) and stored.weights and stored.settings:
        _require_same_settings(model, stored)
    with _naming_other_weights(stored):
        if not stored.weights and stored.class_name != LINEAR_CLASS and model.weights:
            raise ValueError("it holds no weights")
        assign_arrays(model, schema, _with_fine_rows(stored.weights, model), stored.named)


@contextmanager
def _naming_other_weights(stored: StoredModel) -> Iterator[None]:
    try:
        yield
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
    if any(isinstance(layer, TwoTowerModel) for layer in layers_of(model)):
        return list(weights)  # Nothing has checked that inner model's settings.
    towers = (layer for layer in layers_of(model) if isinstance(layer, Tower))
    fine_rows = {tower.table.embeddings.ref(): tower.fine_rows for tower in towers if tower.table}
    padded = list(weights)
    for place, (weight, array) in enumerate(zip(weights_of(model), weights, strict=False)):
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
    """The architecture, in which a user's classes are only named; none if it would hold code."""
    version = {KERAS_VERSION: 3} if is_keras_3(model) else {}
    try:
        with warnings.catch_warnings(action="ignore"):  # Of code, which is not kept.
            serialized = keras_of(model).saving.serialize_keras_object(model)
        architecture = json.loads(json.dumps(serialized))
    except (NotImplementedError, TypeError, ValueError):
        return version or None
    architecture.pop("compile_config", None)
    # Keras 3 would build a layer by calling it on floats, whatever it takes.
    architecture = _unbuilt(architecture) if version else portable_config(architecture)
    if not _is_plain(architecture, _is_named_class):
        return version or None
    return _unseeded(architecture) | version


def bind_classes(stored: StoredModel) -> list[str] | None:
    """Points the architecture at the user's classes, so that Keras imports no module for them.

    Returns:
        The names of the classes that the user has not given; None if it must not be built at all.
    """
    _require_keras(stored)
    saving = (keras_3 if stored.is_keras_3 else keras).saving
    absent: list[str] = []

    def bind(node: dict[str, Any]) -> bool:
        if not _is_named_class(node):
            return False
        names: list[str] = [node["registered_name"], node["class_name"]]
        given = next((name for name in names if _is_users_class(saving, name)), None)
        if given:
            node.update(module=None, class_name=given, registered_name=given)
        elif node["class_name"] not in absent:
            absent.append(node["class_name"])
        return True

    return absent if stored.class_name and _is_plain(stored.architecture, bind) else None


def _is_plain(node: Any, is_allowed: Callable[[dict[str, Any]], bool], depth: int = 0) -> bool:
    """Whether `node` names only Keras's layers and ours, harmless ops, and what `is_allowed`."""
    if isinstance(node, dict):
        if "class_name" in node and not (_is_known(node) or is_allowed(node)):
            return False
        node = list(node.values())
    if not isinstance(node, list):
        return True
    return depth < _DEEPEST and all(_is_plain(item, is_allowed, depth + 1) for item in node)


def _is_users_class(saving: Any, name: str) -> bool:
    """Whether the user has registered or passed a part of a model under this name."""
    found = saving.get_registered_object(name)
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
        and not re.match(r"(keras|dpads|builtins)\b", str(node.get("module")))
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


def _unbuilt(node: Any) -> Any:
    if isinstance(node, list):
        return [_unbuilt(item) for item in node]
    if isinstance(node, dict):
        return {key: _unbuilt(value) for key, value in node.items() if key != "build_config"}
    return node


def _unseeded(node: Any) -> Any:
    """`node` without its layers' seeds: a user may have keyed the noise with the same number."""
    if isinstance(node, list):
        return [_unseeded(item) for item in node]
    if isinstance(node, dict):
        return {
            k: None if k == "seed" and isinstance(v, int) else _unseeded(v) for k, v in node.items()
        }
    return node
