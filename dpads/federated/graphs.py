"""A federated round as three TensorFlow graphs: initialize, train a pack, finish.

Each is traced once, on first use, so that both runtimes run the very same graphs.
"""

import os
from collections import OrderedDict
from functools import cached_property
from typing import Any

import tensorflow as tf

from dpads.compat.tensorflow import vectorized_map
from dpads.errors import InputError
from dpads.federated.aggregation.mechanism import Mechanism, Tensors, flatten, unflatten
from dpads.federated.clients.base import ClientUpdate, Device, LocalSGD, LocalWork, Personalized
from dpads.federated.clients.lockstep import Lockstep, count_alike
from dpads.federated.linear.client import LinearGradient
from dpads.federated.population import Pack, Population
from dpads.federated.task import Task
from dpads.privacy.round_plan import RoundPlan

_CHUNK_FLOATS = 2**19  # Devices run side by side while their weights fit in about this many,
_LEAST_CHUNK = 16  # unless that is so few that a plain loop is faster.
_CHUNK_ROWS = 2**13  # Of the devices that send sparse updates together.


class RoundGraphs:
    """The trainable weights travel as one vector of `size` numbers."""

    def __init__(
        self,
        task: Task,
        population: Population,
        plan: RoundPlan,
        client: ClientUpdate | Personalized | LinearGradient,
        server: Any,
        work: LocalWork,
        vectorize: bool | None,
    ) -> None:
        self._task = task
        self._population = population
        self._client = client
        self._server = server
        self._shapes = [tf.TensorSpec(weight.shape) for weight in task.model.trainable_weights]
        if not self._shapes:
            raise InputError("The model has no trainable weights.")
        sizes = [spec.shape.num_elements() for spec in self._shapes]
        self.size = sum(sizes)
        self.kept_size = client.kept_size(sizes) if isinstance(client, Personalized) else 0
        kept_spec = tf.TensorSpec((None, self.kept_size))
        self.pack_spec = OrderedDict(population.pack_spec, kept=kept_spec)
        self._mechanism = Mechanism(plan, self.size)
        self._work = work
        # No device may affect another's update. Our own clients compute the same with an unrolled
        # loop, but a user's might not, so only ours get a loop that depends on the largest device.
        is_ours = type(client).__module__.startswith("dpads.")
        self._one_batch = is_ours and bool(population.sizes.max(initial=0) <= work.batch_size)
        fitting = _CHUNK_FLOATS // self.size
        if isinstance(client, LinearGradient):
            vectorize = False  # It takes many devices at once by itself.
        elif vectorize is None:
            vectorize = task.vectorizable and fitting >= _LEAST_CHUNK
        self.vectorized = vectorize
        self._chunk = max(fitting, 2) if vectorize else 1
        takes_steps = not self._one_batch and work.max_examples > work.batch_size
        self._lockstep = None
        if vectorize and takes_steps and type(client) is LocalSGD:
            self._lockstep = Lockstep(task, work, client.learning_rate)

    @cached_property
    def initialize(self) -> Any:
        """From the weights and the noise's key to the server's state."""
        specs = tf.TensorSpec([self.size]), tf.TensorSpec([8], tf.int32)
        return tf.function(self._initialize).get_concrete_function(*specs)

    @cached_property
    def train_pack(self) -> Any:
        state = _output_specs(self.initialize)
        specs = state["weights"], state["mechanism"]["public"], self.pack_spec
        graph = tf.function(self._train_pack).get_concrete_function(*specs)
        if any(captured.dtype == tf.resource for captured in graph.captured_inputs):
            raise InputError(
                "Local training uses a variable or a table that is not a plain weight of the "
                "model's layers, so a device cannot have its own copy."
            )
        return graph

    @cached_property
    def finish(self) -> Any:
        specs = _output_specs(self.initialize), _output_specs(self.train_pack)[0]
        return tf.function(self._finish).get_concrete_function(*specs)

    def pack_trainer(self, packs: int) -> Any:
        """`train_pack` with its share of the cores, for so many packs at the same time.

        Those already fill the cores. If each of a small model's many short ops is also split among
        all of them, the threads only wait for each other. The limit is no part of `train_pack`,
        whose digest must not depend on the machine. Large models and convolutions go without,
        because it would cost them oneDNN's kernels.
        """
        if not self.vectorized:
            return self.train_pack
        return _with_threads(self.train_pack, max((os.cpu_count() or 1) // packs, 1))

    def split(self, weights: tf.Tensor) -> list[tf.Tensor]:
        return unflatten(weights, self._shapes)

    def _initialize(self, weights: tf.Tensor, key: tf.Tensor) -> Tensors:
        optimizer = self._server.initialize(tf.TensorSpec([self.size]))
        return OrderedDict(
            weights=weights,
            optimizer=tf.nest.map_structure(tf.convert_to_tensor, optimizer),
            mechanism=self._mechanism.initialize(key),
        )

    def _train_pack(
        self, weights: tf.Tensor, public: Tensors, pack: Pack
    ) -> tuple[Tensors, tf.Tensor]:
        """Trains a pack in chunks. Returns the sum of what devices send, and what each keeps.

        Nothing is padded, which would let one device's size reach another's loss. So a chunk's
        devices have one size, unless they train in lockstep or send sparse updates.
        """
        sizes = pack["sizes"]
        bounds = tf.cumsum(tf.pad(sizes, [(1, 0)]))

        def add_chunk(first: tf.Tensor, total: Tensors, kept: tf.TensorArray) -> tuple:
            end = first + self._chunk_length(sizes[first:])
            arrays = [array[bounds[first] : bounds[end]] for array in pack["examples"]]
            updates, losses, keep = self._train_chunk(
                weights, public["round"], arrays, pack["kept"][first:end], sizes[first:end]
            )
            reports = self._mechanism.report(public, updates)
            reports["loss"] = tf.reduce_sum(tf.where(tf.math.is_finite(losses), losses, 0.0))
            return end, tf.nest.map_structure(tf.add, total, reports), kept.write(kept.size(), keep)

        nothing = OrderedDict(**self._mechanism.no_reports(), loss=tf.zeros(()))
        shape = pack["kept"].shape
        kept = tf.TensorArray(tf.float32, 0, True, infer_shape=False, element_shape=shape)
        start = 0, nothing, kept.write(0, pack["kept"][:0])
        _, total, kept = tf.while_loop(
            lambda first, *_: first < tf.size(sizes), add_chunk, start, parallel_iterations=1
        )
        return total, kept.concat()

    def _finish(self, state: Tensors, reports: Tensors) -> tuple[Tensors, Tensors]:
        """The server's step on the sum of all reports: the next state, and the round's figures."""
        update, mechanism = self._mechanism.release(state["mechanism"], reports)
        optimizer, weights = self._server.next(state["optimizer"], state["weights"], update)
        metrics = self._mechanism.metrics(state["mechanism"], reports)
        metrics["loss"] = tf.math.divide_no_nan(reports["loss"], reports["devices"])
        return OrderedDict(weights=weights, optimizer=optimizer, mechanism=mechanism), metrics

    def _chunk_length(self, sizes: tf.Tensor) -> tf.Tensor:
        """How many of these devices, from the first on, train together."""
        if isinstance(self._client, LinearGradient):
            return tf.searchsorted(tf.cumsum(sizes, exclusive=True), [_CHUNK_ROWS])[0]
        following = sizes[: self._chunk]
        return tf.size(following) if self._lockstep else count_alike(following)

    def _train_chunk(
        self,
        weights: tf.Tensor,
        round_index: tf.Tensor,
        arrays: list[tf.Tensor],
        kept: tf.Tensor,
        sizes: tf.Tensor,
    ) -> tuple[Any, ...]:
        """Each device's update, its loss, and what it keeps."""
        client = self._client
        if isinstance(client, LinearGradient):
            return *client.updates(weights, round_index, arrays, sizes), kept
        if self._lockstep:
            examples = tf.nest.pack_sequence_as(self._population.examples, arrays)
            trained, losses = self._lockstep.train(weights, examples, sizes)
            return weights - trained, losses, kept
        start = self.split(weights)
        size = sizes[0]

        def train(own: list[tf.Tensor]) -> tuple[tf.Tensor, ...]:
            examples = tf.nest.pack_sequence_as(self._population.examples, own[1:])
            device = Device(self._task, self._work, examples, size, own[0], self._one_batch)
            if isinstance(client, Personalized):
                trained, loss, keep = client.train(start, device)
                keep = tf.where(tf.reduce_all(tf.math.is_finite(keep)), keep, device.kept)
            else:
                trained, loss = client(start, device)
                keep = device.kept
            return weights - flatten(trained), loss, keep

        if self.vectorized:
            by_device = [tf.reshape(a, (tf.size(sizes), size, *a.shape[1:])) for a in arrays]
            return vectorized_map(train, [kept, *by_device])
        return tuple(result[None] for result in train([kept[0], *arrays]))


def _with_threads(graph: Any, threads: int) -> Any:
    """The concrete function `graph`, with at most so many threads for one op."""

    def limited(*arguments: Any) -> Any:
        first, *others = tf.nest.flatten(arguments)
        # A map over one element: this op can limit a function's threads, and a plain call cannot.
        mapped = tf.raw_ops.MapDefun(
            arguments=[first[None]],
            captured_inputs=[*others, *graph.captured_inputs],
            output_types=[output.dtype for output in graph.outputs],
            output_shapes=[output.shape for output in graph.outputs],
            f=graph,
            max_intra_op_parallelism=threads,
        )
        return tf.nest.pack_sequence_as(graph.structured_outputs, [each[0] for each in mapped])

    specs = graph.structured_input_signature[0]
    return tf.function(limited, autograph=False).get_concrete_function(*specs)


def _output_specs(graph: Any) -> Any:
    outputs = graph.structured_outputs
    return tf.nest.map_structure(lambda t: tf.TensorSpec(t.shape, t.dtype), outputs)
