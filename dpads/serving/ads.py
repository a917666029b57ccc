"""Exports an ad model, given its schema and its function of the two encoded matrices."""

import keyword
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from dpads.data.column import Column
from dpads.data.schema import Schema
from dpads.errors import InputError
from dpads.privacy.statements.statement import Statement
from dpads.serving.encoding import Encoder, cells_of_vectors
from dpads.serving.examples import cells_of_examples
from dpads.serving.writing import DEFAULT, Names, write_export

# From the public matrix, the sensitive one and what is added to the logits, to predictions of shape
# [rows, *schema.label_shape].
Score = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]
Tensors = dict[str, tf.Tensor]


def export_ads(
    path: Path,
    format: str,
    score: Score,
    schema: Schema,
    sensitive: bool,
    privacy: Statement,
    offsets: Sequence[str] = (),
) -> None:
    """A SavedModel encodes raw columns itself, and without `sensitive` takes only public ones.

    TensorFlow Lite cannot hash strings, so it takes the two matrices.

    Args:
        offsets: a name for each label's personal offset, if the model is to take those.
    """
    if format == "tflite":
        if schema.raw_inputs:
            raise InputError(
                "TensorFlow Lite gets encoded columns, and this model takes "
                f"{schema.raw_inputs[0].column.name} raw. Export it as a SavedModel."
            )
        signature = _encoded_signature(score, schema, bool(offsets))
        write_export(path, format, {DEFAULT: signature}, privacy)
        return
    columns = (*schema.public, *(schema.sensitive if sensitive else ()))
    given = list(tensor_names([*(column.name for column in columns), *offsets]).items())
    names = {"inputs": dict(given[: len(columns)]), "outputs": tensor_names(schema.output_names)}
    if offsets:
        names["offsets"] = dict(given[len(columns) :])
    write_export(path, format, _raw_signatures(score, schema, columns, names), privacy, names)


def tensor_names(columns: Sequence[str]) -> dict[str, str]:
    """The columns in order, each under a name that a signature's tensor can have.

    That has only ASCII letters, digits and `_.-`, and is no word that Python reserves. A column
    whose own name will do keeps it.
    """
    taken = {_as_argument(column) for column in columns if _plain(column) == column}
    named = {}
    for column in columns:
        name = _plain(column)
        while name != column and _as_argument(name) in taken:
            name += "_"
        taken.add(_as_argument(name))
        named[name] = column
    return named


def _plain(name: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", name)
    if name[0] in "_-":
        return f"x{name}"
    return f"{name}_" if keyword.iskeyword(name) or name == "self" else name


def _as_argument(name: str) -> str:
    """TensorFlow cannot tell apart two names that are the same in this form."""
    return re.sub(r"[.-]", "_", name).lower()


def _encoded_signature(score: Score, schema: Schema, with_offset: bool) -> Callable:
    """TensorFlow Lite has no optional inputs, and with two signatures a caller must name one."""

    @tf.function(autograph=False)
    def from_matrices(public: tf.Tensor, sensitive: tf.Tensor, offset: Any = 0.0) -> Tensors:
        return {"output_0": score(public, sensitive, _or_zero(offset))}

    specs = [tf.TensorSpec((None, width)) for width in schema.widths]
    if with_offset:
        specs.append(tf.TensorSpec((None, *schema.label_shape)))
    return from_matrices.get_concrete_function(*specs)


def _raw_signatures(
    score: Score, schema: Schema, columns: Sequence[Column], names: Names
) -> dict[str, Callable]:
    """One takes a vector for each column, and another serialized `tf.Example`s.

    Each has a twin that takes offsets too, since a signature that is loaded in Python needs all of
    its inputs. Only a session lets a request leave out one that has a default, as unread ones have.
    """
    encode = Encoder(schema)
    read = [column for column in columns if column.name not in schema.unread] or columns
    inputs = dict(zip(names["inputs"], columns, strict=True))
    specs = {name: _raw_spec(column, name) for name, column in inputs.items()}
    vectors = {name: spec for name, spec in specs.items() if inputs[name] in read}
    unread = {name: spec for name, spec in specs.items() if name not in vectors}
    blanks = {name: tf.zeros([0], spec.dtype) for name, spec in unread.items()}
    records = tf.TensorSpec([None], tf.string, "examples")

    # Functions of their own, so that twins share one graph.
    @tf.function(input_signature=[vectors], autograph=False)
    def encode_vectors(given: Tensors) -> tuple[tf.Tensor, tf.Tensor]:
        return encode(cells_of_vectors({inputs[name]: given[name] for name in vectors}, schema))

    @tf.function(input_signature=[records], autograph=False)
    def encode_examples(examples: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return encode(cells_of_examples(examples, read, schema))

    def predictions(matrices: tuple[tf.Tensor, tf.Tensor], offsets: Sequence[tf.Tensor]) -> Tensors:
        offsets = [tf.broadcast_to(own, tf.shape(matrices[0])[:1]) for own in offsets]
        offset = tf.reshape(tf.stack(offsets, 1), (-1, *schema.label_shape)) if offsets else 0.0
        scores = score(*matrices, _or_zero(offset))
        by_label = tf.unstack(scores, len(schema.labels), 1) if schema.label_shape else [scores]
        return dict(zip(names["outputs"], by_label, strict=True))

    def pair(offset_names: Iterable[str]) -> tuple[Callable, Callable]:
        offsets = [tf.TensorSpec([None], tf.float32, name) for name in offset_names]

        @tf.function(input_signature=[vectors, offsets, unread], autograph=False)
        def from_vectors(given: Tensors, offsets: list, unread: Tensors = blanks) -> Tensors:
            return predictions(encode_vectors(given), offsets)

        @tf.function(input_signature=[records, offsets], autograph=False)
        def from_examples(examples: tf.Tensor, offsets: list) -> Tensors:
            return predictions(encode_examples(examples), offsets)

        return from_vectors, from_examples

    signatures = dict(zip((DEFAULT, "examples"), pair(()), strict=True))
    if "offsets" in names:
        signatures |= zip(("personal", "personal_examples"), pair(names["offsets"]), strict=True)
    return signatures


def _raw_spec(column: Column, name: str) -> tf.TensorSpec:
    shape = [None, column.size] if column.kind == "vector" else [None]
    return tf.TensorSpec(shape, tf.string if column.holds_ids else tf.float32, name)


def _or_zero(offset: Any) -> tf.Tensor:
    """NaN stands for a user without an offset."""
    return tf.where(tf.math.is_nan(offset), 0.0, offset) if tf.is_tensor(offset) else offset
