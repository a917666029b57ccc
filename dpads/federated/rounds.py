"""A federated round, written once as TensorFlow functions that both runtimes call."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, is_dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dpads.errors import InputError
from dpads.federated import chacha
from dpads.federated.clients import ClientUpdate, Device, LocalWork, Personalized
from dpads.federated.device_states import DeviceStates
from dpads.federated.mechanism import Mechanism, Tensors, flatten, unflatten
from dpads.federated.population import Pack, Population
from dpads.federated.task import Task
from dpads.privacy.randomness import Key
from dpads.privacy.round_plan import RoundPlan
from dpads.privacy.round_statement import federated_statement
from dpads.privacy.statement import Statement
from dpads.runs.provenance import (
    FIRST_WEIGHTS,
    graph_digest,
    is_trained,
    mark_trained,
    model_digest,
)

_CHUNK_FLOATS = 2**19  # Devices run side by side while their weights fit in about this many,
_LEAST_CHUNK = 16  # unless that is so few that a plain loop is faster.


class Graphs(NamedTuple):
    initialize: Callable[[tf.Tensor, tf.Tensor], Tensors]
    train_pack: Callable[[tf.Tensor, Tensors, Pack], tuple[Tensors, tf.Tensor]]
    finish: Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


class Rounds:
    """Choose devices, train locally, clip each device, sum, add noise, step the server.

    Args:
        client: the local training, such as `LocalSGD(0.1)`.
        server: an optimizer from `tff.learning.optimizers`.
        seed: makes the run repeatable. The guarantee then rests on the seed staying secret.
        vectorize: run a pack's devices of equal size side by side; by default, for small models.
    """

    def __init__(
        self,
        task: Task,
        population: Population,
        plan: RoundPlan,
        *,
        client: ClientUpdate | Personalized,
        server: Any,
        work: LocalWork | None = None,
        seed: int | None = None,
        vectorize: bool | None = None,
    ) -> None:
        self.task, self.population, self.plan = task, population, plan
        self.client, self.server, self.work = client, server, work or LocalWork()
        self._claimed = False
        if not task.model.built:
            one = tf.nest.map_structure(
                lambda a: tf.zeros((1, *a.shape[1:]), a.dtype), population.examples
            )
            task.batch_loss(one)
        self._weights, self._inherits = task.model.trainable_weights, is_trained(task.model)
        if not self._weights:
            raise InputError("The model has no trainable weights.")
        sizes = [weight.shape.num_elements() for weight in self._weights]
        self.size = sum(sizes)
        self.kept_size = client.kept_size(sizes) if isinstance(client, Personalized) else 0
        self.states = DeviceStates(len(population), self.kept_size)
        self.mechanism = Mechanism(plan, self.size)
        self.pack_count = min(os.cpu_count() or 1, 8, plan.clients_per_round)
        # Knowing that every device has one batch lets the local loop unroll. It changes no result.
        largest = max(int(population.sizes.max(initial=1)), 1)
        self._work = replace(self.work, max_examples=min(self.work.max_examples, largest))
        self._chunk = max(_CHUNK_FLOATS // self.size, 2)
        if vectorize is None:
            vectorize = task.vectorizable and self._chunk >= _LEAST_CHUNK
        if not vectorize:
            self._chunk = 1
        self.seed, self.key = seed, Key.new(seed)
        if self.seeded:  # Runs that share a seed must not share their samples.
            self.key = self.key.derive(repr(plan), repr(self.settings()), model_digest(task.model))

    @property
    def seeded(self) -> bool:
        return self.seed is not None

    def claim(self) -> bool:
        """True the first time only: one key serves one run."""
        unclaimed, self._claimed = not self._claimed, True
        return unclaimed

    def cohorts(self, start: int = 0) -> Iterator[list[Pack]]:
        """For each round from `start` on, the packs to give to the process's `next`."""
        mark_trained(self.task.model)
        schedule = self.plan.cohorts(self.key.derive("schedule"), len(self.population))
        for index, cohort in islice(enumerate(schedule), start, None):
            rng = self.key.derive("examples", index).generator()
            packs = self.population.packs(cohort, self.pack_count, self.work.max_examples, rng)
            yield [OrderedDict(pack, kept=self.states.read(pack["devices"])) for pack in packs]

    def remember(self, figures: Tensors) -> Tensors:
        """Stores what a round's devices keep, and returns the round's other figures.

        With a `Personalized` client, call it on each round's metrics before taking the next packs.
        """
        figures = OrderedDict(figures)
        if "personal" in figures:
            self.states.write(*map(np.asarray, figures.pop("personal")))
        return figures

    @property
    def pack_spec(self) -> Pack:
        return OrderedDict(self.population.pack_spec, kept=tf.TensorSpec((None, self.kept_size)))

    def statement(
        self, assumptions: Sequence[str] = (), not_covered: Sequence[str] = ()
    ) -> Statement:
        if self._inherits and not any(line.startswith(FIRST_WEIGHTS) for line in not_covered):
            not_covered = [*not_covered, f"{FIRST_WEIGHTS}, which were trained before this run."]
        return federated_statement(
            self.plan, seeded=self.seeded, assumptions=assumptions, not_covered=not_covered
        )

    def noise_key(self) -> Key:
        """A seed must not give the same noise to other inputs, where it would cancel."""
        key = self.key.derive("noise")
        if self.seeded:
            key = key.derive(self.population.digest(), graph_digest(self.graphs.train_pack))
        return key

    def settings(self) -> dict[str, Any]:
        """The public settings that the statement does not already hold."""
        hparams = self.server.get_hparams(self.server.initialize(tf.TensorSpec(())))
        client = self.client
        return {
            "rounds": self.plan.rounds,
            "clients_per_round": self.plan.clients_per_round,
            "trained_parameters": self.size,
            "client": {
                "algorithm": getattr(client, "__name__", type(client).__name__),
                **(asdict(client) if is_dataclass(client) and not isinstance(client, type) else {}),
                **asdict(self.work),
            },
            "server": {
                "optimizer": type(self.server).__name__.strip("_"),
                **{name: float(value) for name, value in hparams.items()},
            },
        }

    @cached_property
    def graphs(self) -> Graphs:
        """The round's three functions, traced once, so that both runtimes run the same graphs."""

        def trace(function: Callable, *specs: Any) -> tuple[Any, Any]:
            graph = tf.function(function).get_concrete_function(*specs)
            return graph, tf.nest.map_structure(
                lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), graph.structured_outputs
            )

        weights = tf.TensorSpec([self.size])
        initialize, state = trace(self._initialize, weights, tf.TensorSpec([8], tf.int32))
        train, reports = trace(
            self._train_pack, weights, state["mechanism"]["public"], self.pack_spec
        )
        if any(captured.dtype == tf.resource for captured in train.captured_inputs):
            raise InputError(
                "Local training uses a variable or a table that is not a plain weight of the "
                "model's layers, so a device cannot have its own copy."
            )
        return Graphs(initialize, train, trace(self._finish, state, reports[0])[0])

    def first_state(self) -> Tensors:
        return self.graphs.initialize(flatten(self._weights), chacha.key_words(self.noise_key()))

    def assign(self, state: Tensors) -> None:
        """Puts the server's weights into the Keras model."""
        for weight, value in zip(self._weights, self.split(state["weights"]), strict=True):
            weight.assign(value)

    def split(self, weights: tf.Tensor | np.ndarray) -> list[tf.Tensor]:
        return unflatten(weights, [tf.TensorSpec(weight.shape) for weight in self._weights])

    def _initialize(self, weights: tf.Tensor, key: tf.Tensor) -> Tensors:
        optimizer = self.server.initialize(tf.TensorSpec([self.size]))
        return OrderedDict(
            weights=weights,
            optimizer=tf.nest.map_structure(tf.convert_to_tensor, optimizer),
            mechanism=self.mechanism.initialize(key),
        )

    def _train_pack(
        self, weights: tf.Tensor, public: Tensors, pack: Pack
    ) -> tuple[Tensors, tf.Tensor]:
        """Trains a pack in chunks. Returns the sum of what devices send, and what each keeps.

        A chunk's devices have one size. Padding would let one device's size reach another's loss.
        """
        sizes = pack["sizes"]
        starts = tf.cumsum(sizes, exclusive=True)

        def add_chunk(first: tf.Tensor, total: Tensors, kept: tf.TensorArray) -> tuple:
            alike = tf.cast(sizes[first:][: self._chunk] == sizes[first], tf.int32)
            end = first + tf.reduce_sum(tf.math.cumprod(alike))
            rows = starts[first:end, None] + tf.range(sizes[first])
            examples = [tf.gather(array, rows) for array in pack["examples"]]
            updates, losses, keep = self._train_chunk(
                weights, examples, pack["kept"][first:end], sizes[first]
            )
            reports = self.mechanism.report(public, updates)
            reports["loss"] = tf.reduce_sum(tf.where(tf.math.is_finite(losses), losses, 0.0))
            return end, tf.nest.map_structure(tf.add, total, reports), kept.write(kept.size(), keep)

        nothing = OrderedDict(**self.mechanism.no_reports(), loss=tf.zeros(()))
        kept = tf.TensorArray(
            tf.float32, 0, True, infer_shape=False, element_shape=pack["kept"].shape
        )
        start = 0, nothing, kept.write(0, pack["kept"][:0])
        _, total, kept = tf.while_loop(
            lambda first, *_: first < tf.size(sizes), add_chunk, start, parallel_iterations=1
        )
        return total, kept.concat()

    def _finish(self, state: Tensors, reports: Tensors) -> tuple[Tensors, Tensors]:
        """The server's step on the sum of all reports: the next state, and the round's figures."""
        update, mechanism = self.mechanism.release(state["mechanism"], reports)
        optimizer, weights = self.server.next(state["optimizer"], state["weights"], update)
        figures = self.mechanism.figures(state["mechanism"], reports)
        figures["loss"] = tf.math.divide_no_nan(reports["loss"], reports["devices"])
        return OrderedDict(weights=weights, optimizer=optimizer, mechanism=mechanism), figures

    def _train_chunk(
        self, weights: tf.Tensor, arrays: list[tf.Tensor], kept: tf.Tensor, size: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        """Each device's update, its loss, and what it keeps."""
        start = self.split(weights)

        def train(own: list[tf.Tensor]) -> tuple[tf.Tensor, ...]:
            examples = tf.nest.pack_sequence_as(self.population.examples, own[1:])
            device = Device(self.task, self._work, examples, size, own[0])
            if isinstance(self.client, Personalized):
                trained, loss, keep = self.client.train(start, device)
                keep = tf.where(tf.reduce_all(tf.math.is_finite(keep)), keep, device.kept)
            else:
                (trained, loss), keep = self.client(start, device), device.kept
            return weights - flatten(trained), loss, keep

        if self._chunk > 1:
            return tf.vectorized_map(train, [kept, *arrays], warn=False)
        return tuple(result[None] for result in train([array[0] for array in (kept, *arrays)]))
