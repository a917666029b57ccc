"""Writes TensorFlow functions as a SavedModel or as TensorFlow Lite."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from dpads.compat.tensorflow import captured_tables, input_names, order_lite_tensors
from dpads.errors import InputError, require_choice
from dpads.files import NO_ROOM, new_output, read_json, write_json
from dpads.privacy.statements.statement import Statement

FORMATS = ("saved-model", "tflite")
DEFAULT = "serving_default"
_NAMES = "assets.extra/names.json"

Names = Mapping[str, Mapping[str, str]]


def write_export(
    path: Path,
    format: str,
    signatures: Mapping[str, Any],
    privacy: Statement,
    names: Names | None = None,
) -> None:
    """Writes concrete functions, each of which returns a dict, under their names.

    A SavedModel also takes a `tf.function` with an input signature, and keeps its defaults.

    Args:
        names: under "inputs", "outputs" and "offsets", what each tensor stands for.
    """
    require_choice("format", format, FORMATS)
    with new_output(path) as draft:
        if format == "tflite":
            draft.write_bytes(_lite_model(signatures))
            return
        _save(signatures, draft)
        (draft / "assets.extra").mkdir()
        write_json(draft / "assets.extra/privacy.json", privacy.to_dict())
        if names:
            write_json(draft / _NAMES, {"format_version": 1, **names})


def renamed_tensors(path: Path) -> dict[str, dict[str, str]]:
    """An export's inputs and outputs that have other names than their columns, with those."""
    stored = read_json(path / _NAMES) if (path / _NAMES).is_file() else {}
    return {
        side: {name: column for name, column in stored.get(side, {}).items() if name != column}
        for side in ("inputs", "outputs")
    }


def _save(signatures: Mapping[str, Any], folder: Path) -> None:
    """TensorFlow reports a full disk in errors of several types, with the system's words."""
    module = tf.Module()
    default = signatures[DEFAULT]
    if not isinstance(default, tf.types.experimental.ConcreteFunction):
        default = default.get_concrete_function()
    module.weights = list(default.variables)
    module.tables = captured_tables(default)
    try:
        tf.saved_model.save(module, str(folder), dict(signatures))
    except Exception as error:
        for number in NO_ROOM:
            if os.strerror(number) in str(error):
                raise OSError(number, os.strerror(number)) from None
        raise


def _lite_model(signatures: Mapping[str, Any]) -> bytearray:
    """Callers set tensors by position, so they are put in the order of the functions' own."""
    with tempfile.TemporaryDirectory(prefix="dpads-export-") as saved:
        _save(signatures, Path(saved))
        converter = tf.lite.TFLiteConverter.from_saved_model(saved, list(signatures))
        try:
            model = bytearray(converter.convert())
        except Exception as error:  # The converter's own error type is not public.
            cause = str(error)[-300:]
            raise InputError(f"TensorFlow Lite cannot run this model: {cause}") from None
    for name, function in signatures.items():
        order_lite_tensors(model, name, input_names(function), list(function.structured_outputs))
    return model
