"""Refuses a user's model whose layers would misread its inputs, or are fitted to sensitive ones."""

from typing import Any

import numpy as np

from dpads.compat.keras import layers_of
from dpads.compat.preprocessing import LOOKUPS, is_adapted
from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.errors import InputError
from dpads.models.reading import Reading
from dpads.runs.scorer import Scorer

_ASK = "To get the raw column, give the model an input that is named after it."


def require_right_forms(reading: Reading, schema: Schema) -> None:
    """Refuses a layer that is made for raw values and would get encoded ones, or the reverse."""
    raw = {given.name for given, _, _ in schema.raw_inputs}
    for reader in reading.readers:
        encoded = {name for name in reader.direct - raw if not _is_vector(schema, name)}
        is_table = reader.wants == "ids" and hasattr(reader.layer, "input_dim")
        if reader.wants == "words" and (not raw or (reader.sources or raw) - raw):
            raise InputError(
                f"{reader.title} has a lookup vocabulary, in which it would find no id: it gets "
                f"tokens as hashed ids. {_ASK}"
            )
        if getattr(reader.layer, "output_mode", "") == "tf_idf" and is_adapted(reader.layer):
            raise InputError(
                f"{reader.title} has adapted weights for tf_idf, which a release does not hold. "
                "Pass vocabulary= and idf_weights= to it."
            )
        if reader.wants == "ids" and encoded and not is_table:  # A table's size has been tried.
            raise InputError(
                f"{reader.title} takes a column for small whole numbers, but gets tokens as hashed "
                f"ids of up to 2**24, and numbers by their logarithms. {_ASK} Or take ids modulo "
                "the number of categories."
            )
        if reader.wants == "numbers" and encoded:
            raise InputError(
                f"{reader.title} has constants for raw numbers, but gets a number x as sign(x) * "
                f"(1 + log(1 + abs(x) / scale)). {_ASK} If its constants are for encoded numbers, "
                "put Rescaling(1.0) before it."
            )
        if reader.wants == "slots" and (reader.sources or set()) & raw:
            raise InputError(
                f"{reader.title} takes encoded columns, and gets raw ones. Give it an input as it "
                'is, such as that named "public" or "sensitive".'
            )


def require_unfitted(model: Any, reading: Reading, schema: Schema) -> None:
    """Refuses a layer that `adapt` has fitted to data, unless it reads public columns alone."""
    public = {column.name for column in schema.public}
    public |= set() if schema.named("public") in schema.sensitive else {"public"}
    called = (reader.layer for reader in reading.readers)  # A Lambda may hide one from Keras.
    for layer in filter(is_adapted, dict.fromkeys([*layers_of(model), *called])):
        sources = [reader.sources for reader in reading.readers if reader.layer is layer]
        if sources and all(own and own <= public for own in sources):
            continue
        names = sorted({name for own in sources for name in own or ()} - public)
        reads = f" and reads {', '.join(names)}" if names else ""
        remedy = (
            "Use Hashing, or give it a vocabulary= that is known without the log."
            if isinstance(layer, LOOKUPS)
            else "Give it constants that are known without the log, or use log1p."
        )
        raise InputError(
            f"The layer {layer.name} was adapted to data{reads}, and would be released without "
            f"noise. Only public columns allow that. {remedy} The linear part, which HybridPlus "
            "puts beside your model, finds a column's frequent values and its range privately."
        )


def require_readable_rows(reading: Reading, scorer: Scorer, rows: Table) -> None:
    """Calls a model that takes raw columns on every row, so that none fails a run that is paid."""
    schema = scorer.schema
    for block in rows.blocks():
        for given, column, span in schema.raw_inputs:
            slots = block.public if column.role == "public" else block.sensitive
            is_read = scorer.sensitive or column.role == "public"
            lengths = slots[:, span.start : span.stop : given.slots]
            if is_read and given.name in reading.parsed and (lengths > given.max_bytes).any():
                raise InputError(
                    f"The model reads the text of {column.name}, which has values of more than "
                    f"{given.max_bytes} bytes. Set a larger max_bytes for that column."
                )
        if not np.isfinite(scorer.logits(block)).all():
            raise InputError(
                "The model's output is not finite for some rows, before any training. Look for "
                "the logarithm or the root of a negative number, or a division by 0."
            )


def _is_vector(schema: Schema, name: str) -> bool:
    """Its encoded form is its raw one."""
    return any(column.name == name and column.kind == "vector" for column in schema.features)
