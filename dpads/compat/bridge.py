"""dpads's own layers and models, which are Keras 2, inside a Keras 3 model.

Both versions compute with TensorFlow's variables. So a `Bridge` is a Keras 3 layer that lists the
very variables of a Keras 2 layer, and calls it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import tensorflow as tf

from dpads.compat.keras import is_keras_3, keras, keras_3, require_tensorflow_back_end
from dpads.errors import InputError

if keras_3:
    from keras.src.backend.common import global_state

_Keras3Layer: Any = keras_3.Layer if keras_3 else object


class Bridge(_Keras3Layer):
    """Other attributes are those of `bridged`."""

    def __init__(self, bridged: Any, **kwargs: Any) -> None:
        require_tensorflow_back_end()
        super().__init__(**{"name": bridged.name, "trainable": bridged.trainable, **kwargs})
        object.__setattr__(self, "bridged", bridged)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "bridged" not in vars(self):
            raise AttributeError(name)
        return getattr(self.bridged, name)

    def build(self, input_shape: Any) -> None:
        with tf.init_scope(), _without("stateless_scope"), _without("current_call_ctx"):
            self.bridged(keras_3.tree.map_shape_structure(_one_row, input_shape))
            for weight in self.bridged.weights:
                if not weight.shape.is_fully_defined():
                    raise InputError(
                        f"{self.name} has a linear part, so it cannot be part of a Keras 3 model. "
                        "Use a new one; the whole model gets a linear part in training."
                    )
                name = weight.name.rpartition("/")[2].removesuffix(":0")
                self._track_variable(
                    keras_3.Variable(weight, trainable=weight.trainable, name=name)
                )

    def call(self, inputs: Any) -> Any:
        with _without("current_call_ctx"):
            return self.bridged(inputs)

    def get_config(self) -> dict[str, Any]:
        inner = keras.saving.serialize_keras_object(self.bridged)
        inner["config"].pop("dtype", None)
        described = {name: inner[name] for name in ("module", "class_name", "registered_name")}
        return {**super().get_config(), "bridged": {**described, "config": inner["config"]}}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        inner = keras.saving.deserialize_keras_object(config["bridged"], safe_mode=True)
        return cls(**{**config, "bridged": inner})


if keras_3:
    keras_3.saving.register_keras_serializable("dpads")(Bridge)


class UsableInKeras3:
    """Makes a Keras 2 layer join any Keras 3 model that calls it."""

    def for_keras_3(self) -> Any:
        """The same layer as one of Keras 3, for `Sequential` and wrappers, which check the type."""
        if not keras_3:
            raise InputError("Keras 3 comes with Python 3.12 and later. Use the layer as it is.")
        if "_bridge" not in vars(self):
            bridge = Bridge(self)
            vars(self)["_bridge"] = lambda: bridge  # Keras 2 would take a layer for its own part.
        return vars(self)["_bridge"]()

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if keras_3:
            is_symbolic = any(map(is_keras_3, tf.nest.flatten(inputs)))
            if is_symbolic or self._join_calling_model():
                return self.for_keras_3()(inputs)
        return super().__call__(inputs, *args, **kwargs)  # type: ignore[misc]

    def _join_calling_model(self) -> bool:
        """Puts the bridge in its place in a subclassed Keras 3 layer, which then tracks it."""
        context = global_state.get_global_attribute("current_call_ctx")
        if context is None:
            return False
        is_held = False
        for owner in context.entry_layer._flatten_layers():
            places = [] if isinstance(owner, Bridge) else list(_places_of(self, vars(owner)))
            for holder, key in places:  # Past the tracker, which is locked once the owner is built.
                kind: Any = dict if isinstance(holder, dict) else list
                kind.__setitem__(holder, key, self.for_keras_3())
            if places:
                owner._layers.append(self.for_keras_3())
                is_held = True
        return is_held


def _places_of(layer: object, holder: Any) -> Iterator[tuple[Any, Any]]:
    """Each list or dict within `holder` that has the layer, with its key."""
    holder = getattr(holder, "__wrapped__", holder)
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        if holder[key] is layer:
            yield holder, key
        elif isinstance(holder[key], list | dict) and not str(key).startswith("_self_"):
            yield from _places_of(layer, holder[key])


def _one_row(shape: tuple[int | None, ...]) -> tf.Tensor:
    return tf.zeros([1 if size is None else size for size in shape])


@contextmanager
def _without(scope: str) -> Iterator[None]:
    """Leaves one of the scopes that Keras 3 keeps for its thread."""
    outer = global_state.get_global_attribute(scope)
    global_state.set_global_attribute(scope, None)
    try:
        yield
    finally:
        global_state.set_global_attribute(scope, outer)
