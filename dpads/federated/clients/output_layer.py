"""Finds a model's output layer, wherever its tensors stand among the weights."""

from typing import Any

import tensorflow as tf

from dpads.federated.population import Population
from dpads.federated.tasks.base import Task


def output_layer(task: Task, population: Population) -> tuple[int, ...]:
    """The tensors of the trainable layer that the loss uses last, counted from the weights' end.

    It reads a trace of the loss, so it needs the examples' shapes and none of their values.
    """
    weights = task.model.trainable_weights

    @tf.function
    def loss(tensors: list[tf.Tensor], arrays: list[tf.Tensor]) -> tf.Tensor:
        with task.weights_as(tensors):
            return task.batch_loss(tf.nest.pack_sequence_as(population.examples, arrays))

    specs = [tf.TensorSpec(weight.shape) for weight in weights]
    graph = loss.get_concrete_function(specs, population.pack_spec["examples"]).graph
    places = {op: place for place, op in enumerate(graph.get_operations())}
    last_uses = [
        max((places[op] for op in tensor.consumers()), default=-1)
        for tensor in graph.inputs[: len(weights)]
    ]
    last = id(weights[last_uses.index(max(last_uses))])
    layer = next(own for own in map(_own, (task.model, *task.model.submodules)) if last in own)
    return tuple(index - len(weights) for index, w in enumerate(weights) if id(w) in layer)


def _own(layer: Any) -> set[int]:
    """The ids of a layer's variables, without those of the layers in it."""
    inner = {id(weight) for part in layer.submodules for weight in part.variables}
    return set(map(id, layer.variables)) - inner
