"""The built-in Keras models' towers in ONNX. Each function follows that model's `combine`."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from dpads.errors import InputError
from dpads.models import dcn, tower
from dpads.models.ads import FactorizationMachine, TwoTowerMLP, is_built_in
from dpads.models.deepfm import DeepFM
from dpads.models.table_rows import FINE_BINS, HIGHEST_BIN, LOWEST_BIN, IdRows, NumberRows
from dpads.models.tower import Tower
from dpads.onnx.graph import Tensor, concat, pick, search
from dpads.onnx.linear import polar

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "relu": lambda x: x.op("Relu"),
    "elu": lambda x: x.op("Elu"),
    "selu": lambda x: x.op("Selu"),
    "tanh": lambda x: x.op("Tanh"),
    "sigmoid": lambda x: x.op("Sigmoid"),
    "softplus": lambda x: x.op("Softplus"),
    "swish": lambda x: x * x.op("Sigmoid"),
    "gelu": lambda x: x * ((x / math.sqrt(2)).op("Erf") + 1) / 2,
}


def tower_logits(model: Any, public: Tensor, sensitive: Tensor | None) -> Tensor:
    """[rows, labels], without any linear part."""
    if not is_built_in(model):
        raise InputError(
            "ONNX is written for the linear model and the built-in towers. Export your own model "
            "as a SavedModel."
        )
    if isinstance(model, TwoTowerMLP):
        return _mlp(model, public, sensitive)
    fields = concat(
        [
            _embeddings(model.public_tower, public, public),
            _embeddings(model.sensitive_tower, sensitive, public),
        ]
    )
    count = model.public_tower.field_count + model.sensitive_tower.field_count
    flat = fields.reshape(count * model.public_tower.reads().width)
    if not isinstance(model, FactorizationMachine):
        return _dcn(model, flat)
    logits = _fm(model, fields, count)
    return logits + _dense(flat, *model.common, model.head) if isinstance(model, DeepFM) else logits


def _mlp(model: TwoTowerMLP, public: Tensor, sensitive: Tensor | None) -> Tensor:
    def output(own: Tower, slots: Tensor | None) -> Iterator[Tensor]:
        reads = own.reads()
        if slots is None or not own.dense_layers:
            yield from [public.zeros(own.output_width)] * bool(own.output_width)
            return
        parts = []
        if own.field_count:
            embeddings = _embeddings(own, slots, public).reshape(own.field_count * reads.width)
            parts.append(embeddings * reads.gain)
        if reads.numbers.size:
            parts.append(slots.columns(reads.numbers) * tower.NUMBER_SCALE)
        yield _dense(concat(parts), *own.dense_layers)

    both = [*output(model.public_tower, public), *output(model.sensitive_tower, sensitive)]
    return _dense(concat(both), *model.common, model.head)


def _fm(model: FactorizationMachine, fields: Tensor, count: int) -> Tensor:
    heads, width = len(model.schema.labels), model.embedding_dim
    total = fields.sum(keepdims=False)
    pairs = (total * total - (fields * fields).sum(keepdims=False)).columns(range(width)) / 2
    summed = _dense(pairs, model.pair_weights) if heads > 1 else pairs.sum()
    linear = total.columns(range(width, width + heads)) + model.bias.embeddings.numpy()
    return linear + summed / math.sqrt(count)


def _dcn(model: dcn.DeepCrossNetwork, flat: Tensor) -> Tensor:
    crossed = first = flat * dcn.GAIN
    for down, up in zip(model.downs, model.ups, strict=True):
        crossed += first * _dense(crossed, down, up)
    return _dense(concat([crossed, _dense(first, *model.common)]), model.head)


def _dense(hidden: Tensor, *layers: Any) -> Tensor:
    for layer in layers:
        name = getattr(layer.activation, "__name__", str(layer.activation))
        if name not in _ACTIVATIONS:
            raise InputError(
                f"The activation {name} is not written as ONNX, which takes "
                f"{', '.join(_ACTIVATIONS)}. Export this model as a SavedModel."
            )
        hidden @= layer.kernel.numpy()
        hidden = _ACTIVATIONS[name](hidden + layer.bias.numpy() if layer.use_bias else hidden)
    return hidden


def _embeddings(own: Tower, slots: Tensor | None, public: Tensor) -> Tensor:
    """[rows, fields, width], in the order of `Tower`. Without slots they are zeros."""
    reads = own.reads()
    if slots is None or not own.field_count:
        return public.zeros(own.field_count, reads.width)
    parts = []
    if own.table:
        table = slots.graph.constant(own.table.embeddings.numpy())
        of_ids, of_numbers = np.split(reads.offsets, [reads.ids.size])
        if of_ids.size:
            rows = _id_rows(slots.columns(reads.ids), reads.id_rows, reads.id_rows.frequent)
            parts.append(table.op("Gather", rows + of_ids))
        if of_numbers.size:
            by_grid = _number_rows(slots.columns(reads.numbers), reads.number_rows)
            offsets = of_numbers.reshape(reads.number_rows.sizes.shape)
            parts.append(reduce(add, (table.op("Gather", at) for at in map(add, by_grid, offsets))))
    for layer, id_rows, (start, end) in reads.lists:
        tokens = slots.columns(range(start, end))
        rows = _id_rows(tokens, id_rows, id_rows.frequent * (end - start))
        is_present = (tokens > 0).astype(np.float32)
        weights = is_present / is_present.sum().op("Max", 1)
        parts.append(weights.reshape(1, end - start) @ rows.look_up(layer.embeddings.numpy()))
    for projection, (column, start) in reads.vectors:
        vectors = slots.columns(range(start, start + column.width))
        directions, lengths, is_present = polar(vectors, column)
        given = [directions / math.sqrt(column.width), lengths * is_present * tower.LENGTH_SCALE]
        parts.append(_dense(concat(given).astype(np.float32), projection).reshape(1, reads.width))
    return concat(parts)


def _id_rows(slots: Tensor, id_rows: IdRows, frequent: Sequence[np.ndarray]) -> Tensor:
    """`frequent` has the ids of each slot's column."""
    buckets = id_rows.buckets
    shared = ((slots.astype(np.int32) - 1) % (buckets - 1) + 1) * (slots > 0).astype(np.int32)
    steps = {}
    for ids in frequent:
        edges = np.union1d(ids, ids + 1)
        rows = np.zeros(edges.size + 1, np.int32)
        rows[1 + np.searchsorted(edges, ids)] = buckets + np.arange(ids.size)
        steps[id(ids)] = edges.astype(np.float32), rows
    all_edges, all_rows = zip(*(steps[id(ids)] for ids in frequent), strict=True)
    return shared.op("Max", pick(search(slots.T, all_edges), all_rows).T)


def _number_rows(numbers: Tensor, number_rows: NumberRows) -> Iterator[Tensor]:
    """For each grid."""
    places = search(numbers.T, number_rows.edges)
    has_edges = np.array([edges.size > 0 for edges in number_rows.edges])
    is_present = (numbers.op("Abs") > 0).astype(np.int32)
    for level, grid in enumerate(number_rows.grids):
        bins = (numbers * grid).op("Floor").astype(np.int32)
        on_grid = bins % FINE_BINS if level else bins.clip(LOWEST_BIN, HIGHEST_BIN) - LOWEST_BIN
        between = pick(places, list(number_rows.rows[level])).T * is_present
        yield between * has_edges + on_grid * ~has_edges
