"""The linear parts of any Keras model: logit = linear part + tower factor * the model's own.

A built-in model holds them as layers, and adds them when it is called. A user's model keeps its
layers: the parts hang on it where Keras does not look, and `dpads.models.logits` adds them. Keras's
own ways to predict and to save would leave them out, so those are refused.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import tensorflow as tf

from dpads.compat.keras import weights_of
from dpads.data.schema import Schema
from dpads.errors import InputError
from dpads.linear.model import Head, LinearModel
from dpads.models import linear_parts
from dpads.models.ads import TwoTowerModel
from dpads.models.linear_part import LinearPart

_OF_THE_MODEL_ALONE = ("predict", "predict_on_batch", "evaluate", "test_on_batch", "save", "export")


class _Untracked:
    """Keras looks for layers in any real sequence."""

    def __init__(self, parts: Sequence[LinearPart]) -> None:
        self._parts = parts

    def __iter__(self) -> Iterator[LinearPart]:
        return iter(self._parts)


def holds_linear_parts(model: Any) -> bool:
    """Whether the model's own call adds its linear parts."""
    kind = type(model)
    is_ours = isinstance(model, TwoTowerModel)
    return is_ours and (kind.call, kind.logits) == (TwoTowerModel.call, TwoTowerModel.logits)


def parts_beside(model: Any) -> Sequence[LinearPart]:
    """The linear parts that the model's own call leaves out."""
    return () if holds_linear_parts(model) else linear_parts(model)


def add_linear_parts(model: Any, schema: Schema) -> None:
    """Adds empty ones, which change no logit, unless the model has some."""
    if holds_linear_parts(model):
        model.add_linear_parts()
    elif not linear_parts(model):
        parts = [LinearPart(schema, f"linear_{head}") for head in range(len(schema.labels))]
        vars(model)["_linear_parts_beside"] = _Untracked(parts)
        vars(model).update({name: partial(_refuse, name) for name in _OF_THE_MODEL_ALONE})


def _refuse(method: str, *_: Any, **__: Any) -> NoReturn:
    raise InputError(
        f"model.{method} would leave out the linear part beside this model, and its predictions "
        "would be wrong. Use run.predict, run.evaluate, run.save or run.export. For a model that "
        "stands alone, train with wide_share=0."
    )


@contextmanager
def usable_alone(model: Any) -> Iterator[None]:
    """For callbacks, which watch the model's own layers, and may save them."""
    names = _OF_THE_MODEL_ALONE if parts_beside(model) else ()
    refusals = {name: vars(model).pop(name) for name in names}
    try:
        yield
    finally:
        vars(model).update(refusals)


def assign_heads(
    model: Any, schema: Schema, heads: Sequence[Head], tower_factors: Sequence[float]
) -> None:
    """Makes each label's logit that of its head, plus its factor times that of the towers."""
    if heads:
        add_linear_parts(model, schema)
    for number, part in enumerate(linear_parts(model)):
        part.assign(heads[number] if heads else None)
        part.tower_factor.assign(tower_factors[number] if heads else 1.0)


def take_linear_model(model: Any, linear: LinearModel) -> None:
    """Makes `linear` the model's linear parts. Its towers then count for nothing."""
    if isinstance(model, TwoTowerModel):
        model.leave_unread(linear.schema.unread)
    assign_heads(model, linear.schema, linear.heads, [0.0] * len(linear.heads))


def tower_factors(model: Any) -> list[float]:
    return [float(part.tower_factor) for part in linear_parts(model)]


def reset_tower_factors(model: Any) -> None:
    """Gives the towers their full weight, which training them needs."""
    for part in linear_parts(model):
        part.tower_factor.assign(1.0)


def tower_weights(model: Any) -> list[tf.Variable]:
    """The model's weights in order, without those of any linear parts."""
    linear = {weight.ref() for part in linear_parts(model) for weight in part.weights}
    return [weight for weight in weights_of(model) if weight.ref() not in linear]


def all_weights(model: Any) -> list[tf.Variable]:
    return [
        *weights_of(model),
        *(weight for part in parts_beside(model) for weight in part.weights),
    ]
