"""Writes an ad model as one ONNX file, from the two encoded matrices to the expected labels."""

import json
from functools import reduce
from operator import add, mul
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from dpads import __version__
from dpads.data.column import ROLES, Column
from dpads.data.schema import Schema
from dpads.errors import InputError
from dpads.files import new_output
from dpads.linear.model import LARGEST_EXPOSURE, LEAST_EXPOSURE, LinearModel
from dpads.models import linear_parts
from dpads.models.stored import heads_of
from dpads.onnx.graph import Graph, Tensor, concat
from dpads.onnx.linear import head_logits
from dpads.privacy.statements.statement import Statement

_INPUTS = (*ROLES, "offset")
_MOST_BYTES = 2**31 - 1  # Of a protocol buffer.
_LARGEST_LOGIT = 700  # Whose exponential a float64 holds.


def export_onnx(
    path: Path, model: Any, schema: Schema, sensitive: bool, privacy: Statement, with_offset: bool
) -> None:
    """Without `sensitive`, that input is ignored. The schema and the statement are metadata."""
    for name in set(schema.output_names) & set(_INPUTS):
        raise InputError(f"ONNX cannot have both an input and a label that is named {name}.")
    graph = Graph()
    sides = zip(ROLES, schema.widths, schema.unread_slots, strict=True)
    public, hidden = (_as_read(graph, *side) for side in sides)
    logits = _logits(model, schema, public, hidden if sensitive else None)
    if with_offset:
        offset = graph.input("offset", schema.label_shape)
        known = offset.op("IsNaN").op("Where", graph.constant(0, np.float32), offset)
        logits += known.reshape(len(schema.labels)).astype(float)

    # Runtimes approximate their own Sigmoid, which is too coarse for a small share of a large max.
    odds = logits.op("Min", _LARGEST_LOGIT).op("Exp")
    chances = odds / (odds + 1)
    outputs = {}
    for name, label in zip(schema.output_names, schema.labels, strict=True):
        chain = ([schema.labels.index(each)] for each in (label, *schema.conditions(label)))
        expected = reduce(mul, map(chances.columns, chain)) * label.bound
        outputs[name] = expected.astype(np.float32).flat()

    written = graph.model(outputs)
    written.producer_name, written.producer_version = "dpads", __version__
    about = {"format_version": 1, "schema": schema.to_dict(), "privacy": privacy.to_dict()}
    helper.set_model_props(written, {name: json.dumps(each) for name, each in about.items()})
    if written.ByteSize() > _MOST_BYTES:
        raise InputError("An ONNX file holds at most 2 GB. Export this model as a SavedModel.")
    with new_output(path) as draft:
        draft.write_bytes(written.SerializeToString())


def _as_read(graph: Graph, role: str, width: int, unread: list[int]) -> Tensor:
    slots = graph.input(role, [width])
    return slots * ~np.isin(np.arange(width), unread) if unread else slots


def _logits(model: Any, schema: Schema, public: Tensor, sensitive: Tensor | None) -> Tensor:
    """[rows, labels] of float64, with exposures."""
    columns = schema.features if sensitive else schema.public
    slots = concat([public, sensitive]) if sensitive else public
    terms = []
    if not isinstance(model, LinearModel):
        from dpads.onnx.towers import tower_logits

        factors = [part.tower_factor.numpy() for part in linear_parts(model)]
        terms.append(tower_logits(model, public, sensitive).astype(float) * (factors or 1))
    if heads := heads_of(model):
        terms.append(concat([head_logits(head, slots, columns) for head in heads]))
    for label, own in zip(schema.labels, np.eye(len(schema.labels)), strict=True):
        column = schema.exposure(label)
        if column and column in columns:
            place = sum(other.width for other in columns[: columns.index(column)])
            terms.append(_log_exposures(slots.columns([place]).astype(float), column) * own)
    return reduce(add, terms)


def _log_exposures(encoded: Tensor, column: Column) -> Tensor:
    exposures = ((encoded - 1).op("Exp") - 1) * column.scale
    return exposures.clip(LEAST_EXPOSURE, LARGEST_EXPOSURE).op("Log") * (encoded > 0).astype(float)
