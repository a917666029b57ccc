"""TensorFlow's private and version 1 calls.

Some keep AutoGraph off the ads path's own code, which has no Python control flow on tensors and
would take seconds to convert in every process. Keras still converts a user's layers and losses.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as lite_schema
from tensorflow.python.autograph.core import config
from tensorflow.python.autograph.impl.api import autograph_artifact
from tensorflow.python.ops.parallel_for.pfor import _PforInput, wrap

from dpads.compat import replacing

_Function = TypeVar("_Function", bound=Callable[..., Any])
_AS_WRITTEN = ("compat", "data", "errors", "models", "runs.scorer", "neural")

_align_at_run_time = _PforInput.expanddim_inputs_for_broadcast


def skip_own_code() -> None:
    own = (config.DoNotConvert(f"dpads.{package}") for package in _AS_WRITTEN)
    config.CONVERSION_RULES = (*own, *config.CONVERSION_RULES)


def as_written(function: _Function) -> _Function:
    """Marks a function that is handed to `tf.function`, which would convert it despite the rule.

    Unlike with `autograph=False`, Keras still converts the layers that it calls.
    """
    return autograph_artifact(function)


def converted(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method that a user may have overridden, as AutoGraph would call it from converted code."""
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(method, autograph.control_status_ctx())


def prunable_function(function: Callable[..., None], specs: Sequence[tf.TensorSpec]) -> Any:
    """Traces `function` as a graph from which `pruned` can cut the part that gives some tensors."""
    return tf.compat.v1.wrap_function(function, list(specs))


def pruned(traced: Any, outputs: Sequence[tf.Tensor], specs: Sequence[tf.TensorSpec]) -> Any:
    """The part of a `prunable_function` that gives `outputs`.

    It is wrapped, because a bare one formats all its arguments as text in every call.
    """
    part = traced.prune(traced.inputs[: len(specs)], list(outputs))
    return tf.function(lambda *inputs: part(*inputs), autograph=False).get_concrete_function(*specs)


def call_unchecked(function: Any, *arguments: Any) -> tf.Tensor:
    """Calls a concrete function that gives one tensor. Each argument must have its exact type.

    The usual call takes some microseconds to match each of them, and a step has hundreds.
    """
    given = (each for each in tf.nest.flatten(arguments) if each is not None)
    tensors = [each if isinstance(each, tf.Tensor) else tf.constant(each) for each in given]
    return function._call_flat(tensors, function.captured_inputs)


def current_graph() -> Any:
    """The graph that is being traced."""
    return tf.compat.v1.get_default_graph()


def sources_of(tensors: Sequence[tf.Tensor]) -> set[tf.Operation]:
    """The ops that these traced tensors depend on."""
    seen = set()
    waiting = [tensor.op for tensor in tensors]
    while waiting:
        op = waiting.pop()
        if op not in seen:
            seen.add(op)
            waiting += [source.op for source in op.inputs]
    return seen


def table_of(handle: tf.Tensor) -> Any:
    """The lookup table of a handle that a graph has captured, or None."""
    owner = getattr(handle, "_parent_trackable", lambda: None)()
    return owner if isinstance(owner, tf.saved_model.experimental.TrackableResource) else None


def captured_tables(function: Any) -> list[Any]:
    """The lookup tables that a concrete function reads."""
    return [table for table in map(table_of, function.captured_inputs) if table is not None]


def table_entries(table: Any) -> list[tuple[Any, Any]]:
    """Its keys in order, with their values."""
    if not int(table.size()):
        return []
    return sorted(zip(*(each.numpy().tolist() for each in table.export()), strict=True))


def strings_of(octets: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """For each row of a uint8 matrix, its first bytes as a string.

    No op undoes `decode_raw`, but a serialized tensor ends in its contents.
    """
    whole = tf.io.serialize_tensor(octets)
    rows, width = tf.unstack(tf.shape(octets))
    starts = tf.strings.length(whole) - rows * width + tf.range(rows) * width
    return tf.ensure_shape(tf.strings.substr(whole, starts, lengths), [None])


def with_shape(tensor: tf.Tensor, shape: Sequence[int | None]) -> tf.Tensor:
    """`tensor` with a looser static shape, for state whose size changes between rounds."""
    return tf.compat.v1.placeholder_with_default(tensor, shape)


def input_names(function: Any) -> list[str]:
    """What a concrete function's inputs are called once it is saved as a signature, in order."""
    return [given.op.name for given in function.inputs[: -len(function.captured_inputs) or None]]


def order_lite_tensors(
    model: bytearray, signature: str, inputs: Sequence[str], outputs: Sequence[str]
) -> None:
    """Gives a signature's tensors these positions, in place. The converter's are arbitrary."""
    root = lite_schema.Model.GetRootAs(model)
    signatures = map(root.SignatureDefs, range(root.SignatureDefsLength()))
    found = next(each for each in signatures if each.SignatureKey().decode() == signature)
    graph = root.Subgraphs(found.SubgraphIndex())
    for positions, entry_at, names in (
        (graph.InputsAsNumpy(), found.Inputs, inputs),
        (graph.OutputsAsNumpy(), found.Outputs, outputs),
    ):
        entries = map(entry_at, range(len(names)))
        tensors = {entry.Name().decode(): entry.TensorIndex() for entry in entries}
        positions[:] = [tensors[name] for name in names]


def vectorized_map(function: Callable[[Any], Any], elements: Any) -> Any:
    """`tf.vectorized_map`, with graphs that compile several times faster.

    To line up the ranks of an elementwise op's inputs, TensorFlow 2.14 adds a dozen ops that work
    them out at run time. The ranks are nearly always known when tracing, and usually agree.
    """
    with replacing(_PforInput, "expanddim_inputs_for_broadcast", _align):
        return tf.vectorized_map(function, elements, warn=False)


def _align(op: Any) -> None:
    """Gives each stacked input the largest rank, by new axes after its first."""
    if any(given.t.shape.rank is None for given in op.inputs):
        return _align_at_run_time(op)
    ranks = [given.t.shape.rank + (not given.is_stacked) for given in op.inputs]
    for place, given in enumerate(op.inputs):
        for _ in range(max(ranks) - ranks[place] if given.is_stacked else 0):
            op.inputs[place] = wrap(tf.expand_dims(op.inputs[place].t, 1), True)
    return None
