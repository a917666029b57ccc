"""Writes a model that runs without dpads."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from dpads.errors import InputError, require_choice
from dpads.files import NO_ROOM, new_output, write_json
from dpads.privacy.statements.statement import Statement

FORMATS = ("saved-model", "tflite")


def export_function(
    path: Path,
    format: str,
    function: Any,
    privacy: Statement,
    others: Mapping[str, Any] | None = None,
    others_in_lite: bool = False,
) -> None:
    """Exports a concrete function. A SavedModel also gets the signatures in `others`.

    TensorFlow Lite gets them only on request: with several signatures, a caller must name one.
    """
    require_choice("format", format, FORMATS)
    module = tf.Module()
    module.weights = list(function.variables)
    signatures = {"serving_default": function, **(others or {})}
    converter = tf.lite.TFLiteConverter
    with new_output(path) as draft:
        if format == "tflite" and others_in_lite:
            with tempfile.TemporaryDirectory(prefix="dpads-export-") as saved:
                _save(module, Path(saved), signatures)
                draft.write_bytes(_to_lite(converter.from_saved_model(saved, list(signatures))))
        elif format == "tflite":
            draft.write_bytes(_to_lite(converter.from_concrete_functions([function], module)))
        else:
            _save(module, draft, signatures)
            (draft / "assets.extra").mkdir()
            write_json(draft / "assets.extra" / "privacy.json", privacy.to_dict())


def _save(module: tf.Module, folder: Path, signatures: Mapping[str, Any]) -> None:
    """TensorFlow reports a full disk in errors of several types, with the system's words."""
    try:
        tf.saved_model.save(module, str(folder), signatures)
    except Exception as error:
        for number in NO_ROOM:
            if os.strerror(number) in str(error):
                raise OSError(number, os.strerror(number)) from None
        raise


def _to_lite(converter: Any) -> bytes:
    try:
        return converter.convert()
    except Exception as error:  # The converter's own error type is not public.
        raise InputError(f"TensorFlow Lite cannot run this model: {str(error)[-300:]}") from None
