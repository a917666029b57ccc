"""Both versions of Keras, and the private parts of them that dpads relies on.

dpads's own layers are Keras 2, which is `keras` here. A user's model may be of either version. The
rest of dpads sees it through these functions: as layers, and as TensorFlow's own variables.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from operator import attrgetter
from typing import Any

import tensorflow as tf

from dpads.compat import replacing
from dpads.compat.tensorflow import skip_own_code
from dpads.errors import InputError

skip_own_code()

if tuple(map(int, tf.__version__.split(".")[:2])) < (2, 16):
    keras: Any = tf.keras
    keras_3: Any = None
else:  # `tf.keras` is then Keras 3, and stays so for the user.
    keras = import_module("tf_keras")
    keras_3 = import_module("keras")

VERSIONS = tuple(filter(None, (keras, keras_3)))
USE_KERAS_2 = (
    "Put these two lines before TensorFlow is first imported, and make it with tf.keras:\n"
    "  import os\n"
    '  os.environ["TF_USE_LEGACY_KERAS"] = "1"'
)

# The modules and classes of `model.json` that hold no code of a user's, and read no file.
PLAIN_CLASSES = re.compile(
    r"keras\.(layers|initializers|regularizers|constraints):(?!Lambda|Torch|TFSM|Jax|Flax)[A-Z]\w+"
    r"|keras:(Sequential|DTypePolicy)|keras\.src\.(engine|models)\.functional:Functional"
    r"|keras\.src\.layers\.core\.tf_op_layer:(TF|Slicing)OpLambda"
    r"|keras\.src\.ops\.(numpy|nn|math):[A-Z]\w+|keras\.src\.ops\.core:(Cast|StopGradient)"
    r"|dpads\.compat\.bridge:Bridge"
    r"|None:__(tuple|slice|ellipsis|keras_tensor|tensor|numpy)__"
)
# Settings that tf-keras writes and Keras 2.14 refuses, with the values at which they do nothing.
_LATER_SETTINGS = {"InputLayer": {"optional": False}}
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


@cache
def classes(*names: str) -> Any:
    """A tuple of the classes of these names, such as "layers.Dense", in every version."""
    return tuple(attrgetter(name)(version) for version in VERSIONS for name in names)


def is_keras_3(thing: object) -> bool:
    """Of a layer, a model, a callback, a loss or a symbolic tensor."""
    return bool(keras_3) and any(c.__module__.startswith("keras.") for c in type(thing).__mro__)


def keras_of(thing: object) -> Any:
    return keras_3 if is_keras_3(thing) else keras


def require_model(model: object) -> None:
    if not isinstance(model, classes("Model")):
        raise InputError(f"The model must be a keras.Model, not {type(model).__name__}.")
    if is_keras_3(model):
        require_tensorflow_back_end()


def require_tensorflow_back_end() -> None:
    back_end = keras_3.backend.backend()
    if back_end != "tensorflow":
        raise InputError(
            f"Keras runs on {back_end} here, and dpads trains on TensorFlow. Set the environment "
            "variable KERAS_BACKEND to tensorflow before Keras is imported."
        )


def require_keras_2(model: object) -> None:
    if is_keras_3(model):
        raise InputError(
            f"This model was made with Keras 3, and federated training takes Keras 2. {USE_KERAS_2}"
        )
    require_model(model)


def layers_of(layer: Any) -> list[Any]:
    """All layers within a layer or a model, at any depth. Of Keras 2, other modules too."""
    if not is_keras_3(layer):
        return list(layer.submodules)
    found = stored_layers(layer)
    for each in [layer, *found]:
        if "bridged" in vars(each):
            found += [each.bridged, *each.bridged.submodules]
    return list(dict.fromkeys(found))


def stored_layers(model: Any) -> list[Any]:
    """The layers within a model, in an order that its stored form keeps."""
    return list(model._flatten_layers(include_self=False))


def variable_of(weight: Any) -> tf.Variable:
    """TensorFlow's variable, which Keras 3 wraps in one of its own."""
    return weight._value if is_keras_3(weight) else weight


def weights_of(layer: Any) -> list[tf.Variable]:
    """In Keras's order. Keras 2 also lists vocabularies, which are left out."""
    return [each for each in map(variable_of, layer.weights) if isinstance(each, tf.Variable)]


def trainable_weights(layer: Any) -> list[tf.Variable]:
    return list(map(variable_of, layer.trainable_weights))


def share_weight_settings(model: Any) -> None:
    """Tells TensorFlow's variables what Keras 3 keeps on its own, for tapes and optimizers."""
    for weight in model.trainable_weights if is_keras_3(model) else ():
        variable_of(weight)._trainable = True
        if weight.constraint:
            variable_of(weight)._constraint = weight.constraint


def seed_states(model: Any) -> list[tf.Variable]:
    """What decides the draws of Keras 3's dropout. Keras 2 has its seeds in the graph."""
    generators = (vars(layer).get("_seed_generators", ()) for layer in (model, *layers_of(model)))
    return [variable_of(generator.state) for own in generators for generator in own]


@contextmanager
def seeds_held() -> Iterator[None]:
    """Inside the block, a draw of Keras 3 does not advance its seed, and so writes nothing."""
    with ExitStack() as stack:
        if keras_3:
            generator = keras_3.random.SeedGenerator
            stack.enter_context(replacing(generator, "next", lambda own, **_: own.state.value * 1))
        yield


def has_plain_call(layer: Any) -> bool:
    """Whether it computes with its weights as they are: without LoRA, quantization or remat."""
    changes = ("lora_enabled", "quantization_mode", "_remat_mode")
    return not any(getattr(layer, name, None) for name in changes)


@contextmanager
def built_on_success(model: Any) -> Iterator[None]:
    """If the block fails, the model's layers without weights forget the shapes that they saw."""
    unbuilt = [x for x in (model, *stored_layers(model)) if not x.built]
    try:
        yield
    except Exception:
        for layer in unbuilt:
            if not (layer.weights or stored_layers(layer)):
                layer.built = False
        raise


def portable_config(node: Any) -> Any:
    """A serialized model in the form that both Keras 2.14 and tf-keras read."""
    if isinstance(node, list):
        return [portable_config(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: portable_config(value) for key, value in node.items()}
    if isinstance(node.get("module"), str):
        node["module"] = re.sub(r"^tf_keras\b", "keras", node["module"])
    for name, idle in _LATER_SETTINGS.get(str(node.get("class_name")), {}).items():
        if node["config"].get(name) == idle:
            del node["config"][name]
    return node


def fused_optimizers() -> Any:
    """The legacy optimizers, which have fused kernels and update only the rows that were read."""
    return keras.optimizers.legacy


def create_optimizer_state(optimizer: Any, weights: Sequence[tf.Variable]) -> list[tf.Variable]:
    """Makes a legacy optimizer's slots now, not in its first step, and returns all its state."""
    optimizer._create_all_weights(list(weights))
    return optimizer.variables()


def weight_penalties(layer: Any) -> list[Callable[[], tf.Tensor]]:
    """The regularizers of a layer's own weights, each as a function without arguments."""
    if not is_keras_3(layer):
        return list(getattr(layer, "_callable_losses", ()))
    own = (each for each in layer._trainable_variables if each.regularizer and each.trainable)
    return [partial(each.regularizer, variable_of(each)) for each in own]


def has_losses_of_rows(model: Any) -> bool:
    """Whether its last call added a loss, as an activity regularizer does."""
    if is_keras_3(model):
        return any(layer._losses for layer in (model, *stored_layers(model)))
    layers = (model, *layers_of(model))
    return len(model.losses) > sum(len(weight_penalties(layer)) for layer in layers)


def declared_inputs(model: Any) -> Any:
    """A functional model's inputs, nested as they were given. None for any other model."""
    if is_keras_3(model):
        return getattr(vars(model).get("_functional") or model, "_inputs_struct", None)
    return getattr(model, "_nested_inputs", None)


def input_names(model: Any) -> list[str]:
    """Of the `declared_inputs`, in the order of `tf.nest.flatten`."""
    declared = declared_inputs(model)
    if isinstance(declared, Mapping):
        return sorted(declared)
    return (
        [each.name for each in tf.nest.flatten(declared)]
        if is_keras_3(model)
        else model.input_names
    )


def has_loss_weights(model: Any) -> bool:
    """Whether it was compiled with `loss_weights`."""
    loss = getattr(model, "_compile_loss", None) if is_keras_3(model) else model.compiled_loss
    return bool(getattr(loss, "_user_loss_weights", None))


def has_batch_hooks(callback: Any) -> bool:
    """Whether a callback does anything before or after a training batch."""
    if not is_keras_3(callback):
        return callback._implements_train_batch_hooks()
    stock = keras_3.callbacks
    if type(callback) is stock.ModelCheckpoint:
        return callback.save_freq != "epoch"
    if type(callback) is stock.TensorBoard:
        return callback.update_freq != "epoch"
    hooks = ((getattr(callback, name), getattr(stock.Callback, name)) for name in _BATCH_HOOKS)
    return any(getattr(own, "__func__", None) is not idle for own, idle in hooks)


@contextmanager
def rerouted(calls: Mapping[Any, Callable]) -> Iterator[None]:
    """Inside the block, each layer's `call` is the given function."""
    with ExitStack() as stack:
        for layer, call in calls.items():
            stack.enter_context(replacing(layer, "call", call))
        yield


@contextmanager
def substituted_weights(model: Any, values: Mapping[int, tf.Tensor]) -> Iterator[None]:
    """Puts tensors where the layers keep their variables, which Keras 2 has no call for.

    Args:
        values: by the `id` of each variable.
    """

    def substitute(value: Any) -> Any:
        if isinstance(value, list | tuple) and any(id(item) in values for item in value):
            return [values.get(id(item), item) for item in value]
        return values.get(id(value), value)

    originals = [
        (vars(layer), name, value)
        for layer in (model, *model.submodules)
        for name, value in vars(layer).items()
        if not name.startswith(("_self_", "_trainable_", "_non_trainable_"))
        and substitute(value) is not value
    ]
    for attributes, name, value in originals:
        attributes[name] = substitute(value)
    try:
        yield
    finally:
        for attributes, name, value in originals:
            attributes[name] = value
