"""A synthetic ad log in any schema, with few enough ids for a small fleet to learn."""

import numpy as np
import pyarrow as pa
from scipy import special

from dpads.data.column import Column
from dpads.data.schema import Schema
from dpads.data.synth.fields import Field, counts, ids, lognormal, ranks
from dpads.errors import require_count

CLICKS = Schema(
    (
        Column("click", "label"),
        Column("campaign", "categorical", "public"),
        Column("placement", "categorical", "public"),
        Column("interest", "categorical"),
        Column("visits", "numeric", whole=True),
    ),
    name="synthetic-clicks",
    needs_header=True,
)

_IDS = 8
_SKEW = 0.7
_BIAS = -0.8  # Of a label's logit, as is the spread.
_SPREAD = 2.0
_KEPT = 0.3  # The correlation of a value's effect before the drift and after it.


def generate(schema: Schema, rows: int, seed: int = 0, drifted: bool = False) -> pa.Table:
    """The features, the labels and the weight. Once `drifted`, each value has another effect."""
    require_count("rows", rows)
    require_count("seed", seed, least=0)
    rng = np.random.default_rng(seed)
    fields = [_field(rng, column, rows) for column in (*schema.public, *schema.sensitive)]
    columns = {field.name: field.cells for field in fields}
    happened: dict[Column, np.ndarray] = {}
    for label in sorted(schema.labels, key=lambda label: len(schema.conditions(label))):
        effects = sum(field.effect(label.name) for field in fields)
        if drifted:
            later = sum(field.effect(f"{label.name} later") for field in fields)
            effects = _KEPT * effects + np.sqrt(1 - _KEPT**2) * later
        chances = special.expit(_BIAS + _SPREAD * effects / np.sqrt(len(fields)))
        happened[label] = rng.random(rows) < chances
        for given in schema.conditions(label):
            happened[label] &= happened[given]
        columns[label.name] = happened[label] * float(label.bound)
    weight = schema.find("weight")
    if weight:
        columns[weight.name] = np.full(rows, float(weight.bound))
    return pa.table(columns)


def _field(rng: np.random.Generator, column: Column, rows: int) -> Field:
    if column.kind == "numeric":
        return counts(column.name, lognormal(rng, rows, 2, 1), 2, np.zeros(rows, bool))
    levels = ranks(rng, rows, _IDS, _SKEW)
    if column.kind == "vector":  # The embedding of an id.
        table = np.random.default_rng(0).normal(size=(_IDS, column.width))
        return Field(column.name, levels, pa.array(list(table[levels])))
    return ids(column.name, levels, 8)
