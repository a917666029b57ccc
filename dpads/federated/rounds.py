"""The rounds of one run: its keys, its schedule, its graphs and its statement."""

import logging
import os
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, is_dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from dpads.data.table import digest_of
from dpads.errors import InputError
from dpads.federated.aggregation import chacha
from dpads.federated.aggregation.mechanism import Tensors, flatten
from dpads.federated.clients.base import ClientUpdate, LocalWork, Personalized
from dpads.federated.graphs import RoundGraphs
from dpads.federated.linear.client import LinearGradient
from dpads.federated.population import DeviceStates, Pack, Population
from dpads.federated.task import Task
from dpads.privacy.randomness import Key
from dpads.privacy.round_plan import RoundPlan
from dpads.privacy.samplers import PoissonSampler
from dpads.privacy.statements.federated import federated_statement
from dpads.privacy.statements.lineage import FIRST_WEIGHTS
from dpads.privacy.statements.statement import Statement
from dpads.runs.budget import Budget
from dpads.runs.charge import marked
from dpads.runs.checkpoint import Checkpoint, seed_check
from dpads.runs.digests import architecture_digest, graph_digest, has_random_state, model_digest
from dpads.runs.identity import identity_text
from dpads.runs.parent import Parent
from dpads.runs.provenance import count_training, is_trained, mark_trained, trainings

log = logging.getLogger(__name__)


class Rounds:
    """Choose devices, train locally, clip each device, sum, add noise, step the server.

    Args:
        client: the local training, such as `LocalSGD(0.1)`.
        server: from `server_optimizer`, or from `tff.learning.optimizers`.
        seed: makes the run repeatable. The guarantee then rests on the seed staying secret.
        vectorize: run a pack's devices side by side; by default, for small models.
    """

    def __init__(
        self,
        task: Task,
        population: Population,
        plan: RoundPlan,
        *,
        client: ClientUpdate | Personalized | LinearGradient,
        server: Any,
        work: LocalWork | None = None,
        seed: int | None = None,
        vectorize: bool | None = None,
    ) -> None:
        self.task = task
        self.population = population
        self.plan = plan
        self.client = client
        self.server = server
        self.work = work or LocalWork()
        self._has_begun = False
        if not task.model.built:
            examples = population.examples
            one = tf.nest.map_structure(lambda a: tf.zeros((1, *a.shape[1:]), a.dtype), examples)
            task.batch_loss(one)
        self._trainings: int | None = None  # The model's, once the rounds have begun.
        self._began_trained = False
        self.graphs = RoundGraphs(task, population, plan, client, server, self.work, vectorize)
        self.states = DeviceStates(len(population), self.graphs.kept_size)
        self.pack_count = min(os.cpu_count() or 1, 8, plan.clients_per_round)
        self._draws_by_pack = False  # Unless a checkpoint says otherwise.
        self.seed = seed
        self._root_key = Key.new(seed)

    @cached_property
    def key(self) -> Key:
        """The run's secret, from which the schedule and the noise are derived.

        The epsilons of two runs add only if their Poisson samples are independent, so under a seed
        every input enters it. A timer's schedule needs no secrecy, and ignores the data.
        """
        if not self.seeded:
            return self._root_key
        settings = identity_text(self.plan), identity_text(self.settings())
        key = self._root_key.derive(*settings, model_digest(self.task.model))
        if isinstance(self.plan.participation, PoissonSampler):
            return key.derive(*self._other_inputs)
        return key

    @property
    def inherits(self) -> bool:
        """Whether the first weights were trained before this run."""
        return self._began_trained or (self._trainings is None and is_trained(self.task.model))

    @property
    def is_last_training(self) -> bool:
        """Whether the rounds have begun, and nothing else has trained the model since."""
        return self._trainings == trainings(self.task.model)

    @cached_property
    def _other_inputs(self) -> list[str]:
        """The data and the code, which decide the updates along with the settings."""
        graphs = self.graphs.train_pack, self.graphs.finish
        inputs = [self.population.digest(), *map(graph_digest, graphs)]
        if self.plan.secure_sum_bits:  # Its rounding follows an update's last bits, as packs do.
            inputs.append(f"{self.pack_count} packs")
        if any(map(has_random_state, graphs)):
            log.warning(
                "Local training draws at random, as dropout does, and the seed does not fix those "
                "draws. The run gets fresh noise, so it cannot be repeated."
            )
            inputs.append(Key.new().secret.hex())
        return inputs

    @property
    def seeded(self) -> bool:
        return self.seed is not None

    def cohorts(self, start: int = 0) -> Iterator[list[Pack]]:
        """For each round from `start` on, the packs to give to the process's `next`."""
        self._began_trained = self.inherits
        count_training(self.task.model)
        self._trainings = trainings(self.task.model)
        schedule = self.plan.cohorts(self.key.derive("schedule"), len(self.population))
        for index, cohort in islice(enumerate(schedule), start, None):
            rng = self.key.derive("examples", index).generator()
            limits = self.pack_count, self.work.max_examples
            packs = self.population.packs(cohort, *limits, rng, self._draws_by_pack)
            yield [OrderedDict(pack, kept=self.states.read(pack["devices"])) for pack in packs]

    def remember(self, figures: Tensors) -> Tensors:
        """Stores what a round's devices keep, and returns the round's other metrics.

        With a `Personalized` client, call it on each round's metrics before taking the next packs.
        """
        figures = OrderedDict(figures)
        if "personal" in figures:
            self.states.write(*map(np.asarray, figures.pop("personal")))
        return figures

    def statement(
        self,
        assumptions: Sequence[str] = (),
        not_covered: Sequence[str] = (),
        parent: Parent | None = None,
        budget: Budget | None = None,
    ) -> Statement:
        named = parent or any(line.startswith(FIRST_WEIGHTS) for line in not_covered)
        if self.inherits and not named:
            not_covered = [*not_covered, f"{FIRST_WEIGHTS}, which were trained before this run."]
        own = federated_statement(
            self.plan, seeded=self.seeded, assumptions=assumptions, not_covered=not_covered
        )
        own = marked(own, budget)
        total = parent.carry(own) if parent else own
        for used in self.task.vocabularies:
            total = used.add_to(total)
        return total

    def noise_key(self) -> Key:
        """A seed must not give the same noise to other inputs, where it would cancel."""
        key = self.key.derive("noise")
        if self.seeded:
            key = key.derive(*self._other_inputs, model_digest(self.task.model))
        return key

    def settings(self) -> dict[str, Any]:
        """The public settings that the statement does not already hold."""
        hparams = self.server.get_hparams(self.server.initialize(tf.TensorSpec(())))
        client = self.client
        return {
            "rounds": self.plan.rounds,
            "clients_per_round": self.plan.clients_per_round,
            "trained_parameters": self.graphs.size,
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

    def identity(self) -> dict[str, str]:
        """What a resumed run must share with its first start."""
        model = self.task.model
        return {
            "data": self.population.digest(),
            "privacy settings": identity_text(self.plan),
            "population": str(self.plan.participation.population),
            "training settings": identity_text(self.settings()),
            "seed": seed_check(self.seed),
            "frozen weights": digest_of(weight.numpy() for weight in model.non_trainable_weights),
            "model": architecture_digest(model),
        }

    def begin(self, pack_count: int, folder: Path | None, saved: Checkpoint | None) -> Tensors:
        """The server's state to go on from: the first, or that of `saved`. One key serves one run.

        A checkpoint without arrays has taken no round.

        Args:
            folder: the run's, where the devices then keep their own state.
        """
        if self._has_begun:
            raise InputError("These rounds have run, and their noise must not be used again.")
        self._has_begun = True
        self.pack_count = pack_count
        weights = flatten(self.task.model.trainable_weights)
        state = self.graphs.initialize(weights, chacha.key_words(self.noise_key()))
        slots = None
        if saved and saved.arrays:
            self.key = Key(saved.secret)
            self._draws_by_pack = saved.progress["draws_by_pack"]
            self._began_trained = self.inherits or saved.progress["inherits"]
            arrays = saved.arrays[saved.progress["pretrained"] :]
            slots = arrays.pop() if self.graphs.kept_size else None
            state = tf.nest.pack_sequence_as(state, list(map(tf.constant, arrays)))
        if folder and self.graphs.kept_size:
            path = folder / "private" / "device_states.bin"
            self.states = DeviceStates(len(self.population), self.graphs.kept_size, path, slots)
        return state

    def checkpoint(
        self, identity: Mapping[str, str], state: Tensors, history: list[dict[str, Any]]
    ) -> Checkpoint:
        """Its arrays are the pre-trained weights, the server's state, and the devices' slots."""
        pretrained = [weight.numpy() for weight in self.task.pretrained_weights]
        arrays = [*pretrained, *map(np.asarray, tf.nest.flatten(state))]
        if self.graphs.kept_size:
            arrays.append(self.states.checkpoint())
        progress = {"draws_by_pack": self._draws_by_pack, "inherits": self.inherits}
        counts = {"pretrained": len(pretrained)}
        return Checkpoint(identity, self.key.secret, arrays, history, progress | counts)

    def assign(self, state: Tensors) -> None:
        """Puts the server's weights into the Keras model."""
        values = self.graphs.split(state["weights"])
        for weight, value in zip(self.task.model.trainable_weights, values, strict=True):
            weight.assign(value)


def restore_model(task: Task, saved: Checkpoint) -> None:
    """Sets the frozen weights that pre-training gave, before any graph takes them as constants."""
    arrays = saved.arrays[: saved.progress["pretrained"]]
    for weight, array in zip(task.pretrained_weights, arrays, strict=False):
        if weight.shape == array.shape:  # Else the resume is refused, as one of another model.
            weight.assign(array)
    if saved.progress["inherits"]:
        mark_trained(task.model)
