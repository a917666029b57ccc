"""A central run's progress: where it starts, its keys, its identity and its checkpoints."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dpads.errors import InputError
from dpads.models.ads import is_built_in
from dpads.models.logits import training_graph
from dpads.privacy.randomness import Key
from dpads.runs.charge import Charge
from dpads.runs.checkpoint import Checkpoint, seed_check
from dpads.runs.digests import (
    architecture_digest,
    draws_at_random,
    graph_digest,
    model_digest,
    ops_digest,
)
from dpads.runs.identity import identity_text
from dpads.runs.loop import run_stages
from dpads.runs.provenance import count_training, is_trained, mark_trained
from dpads.training.context import FitContext
from dpads.training.own_model import own_digest
from dpads.training.phases.base import Phase
from dpads.training.phases.label_dp import LabelDpPhase


class RunState:
    """Starts from a new key or from the folder's checkpoint, and runs the phases from there.

    Attributes:
        gradient_scale: of the first weights. Defaults follow from it, so a resume keeps it.
            It is measured only for a run that `takes_steps`.
    """

    def __init__(self, context: FitContext, seed: int | None, takes_steps: bool = True) -> None:
        self.context, self._seed, self._model = context, seed, context.graphs.model
        workers = context.graphs.workers
        start = (context.folder and context.folder.load()) or self._first_checkpoint(takes_steps)
        if "scale" not in start.progress:
            raise InputError("This run is federated. Resume it with its own command.")
        if not workers.alone:
            start = Checkpoint.from_bytes(workers.from_chief(start.to_bytes()))
        self.start = start
        self.gradient_scale: float = start.progress["scale"]

    def run(self, phases: Sequence[Phase], charge: Charge | None = None) -> np.ndarray | None:
        """Trains. Returns the noisy labels, if there are any."""
        context, start, monitor = self.context, self.start, self.context.monitor
        self._phases = phases
        self._identity, keys = self._identify(), self._keys()
        firsts = np.cumsum([0, *(phase.schedule.steps for phase in phases)]).tolist()
        stages = [_PhaseStage(self, *each) for each in zip(phases, keys, firsts, strict=False)]
        monitor.history, monitor.losses = start.history, start.progress["losses"]
        with monitor.training([phase.schedule for phase in phases]):
            if start.arrays:  # Only now: a callback must not see rows that are owed noise.
                mark_trained(self._model, is_trained(self._model) or start.progress["steps"] > 0)
                self._model.set_weights(start.arrays[: len(self._model.weights)])
            run_stages(
                stages,
                start.progress["steps"],
                context.folder,
                context.checkpoint_seconds,
                monitor.verbose,
                charge,
                self._beginning,
            )
        labelled = [
            (p, key) for p, key in zip(phases, keys, strict=True) if isinstance(p, LabelDpPhase)
        ]
        return labelled[0][0].noisy_labels(labelled[0][1]) if labelled else None

    @contextmanager
    def _beginning(self) -> Iterator[None]:
        """A new model that its budget refuses stays untrained, and can be used again."""
        with self.context.graphs.workers.following_chief():
            yield
        count_training(self._model)
        if self.context.once_charged:
            self.context.once_charged()

    def checkpoint(self, steps: int, phase_state: list[np.ndarray]) -> Checkpoint:
        """The run after `steps` of all phases together."""
        monitor = self.context.monitor
        progress = {
            "steps": steps,
            "losses": monitor.losses,
            "scale": self.gradient_scale,
            "ledger": [phase.event.describe() for phase in self._phases if phase.event],
        }
        arrays = [*self._model.get_weights(), *phase_state]
        return Checkpoint(self._identity, self.start.secret, arrays, monitor.history, progress)

    def _first_checkpoint(self, takes_steps: bool) -> Checkpoint:
        graphs, key = self.context.graphs, self.context.key or Key.new()
        if self._seed is not None:
            key = Key.new(self._seed).derive(model_digest(self._model), *self._other_inputs())
        scale = graphs.gradient_scale() if takes_steps else 1.0
        progress = {"steps": 0, "losses": [], "scale": scale}
        weights = [] if graphs.workers.alone else self._model.get_weights()
        return Checkpoint({}, key.secret, weights, [], progress)

    def _other_inputs(self) -> list[str]:
        """What else decides a seeded run's gradients: a warm start, and a user's model's code."""
        inputs = ["warm start"] if self.context.parent else []
        if not is_built_in(self._model):
            inputs.append(graph_digest(training_graph(self._model, self.context.graphs.schema)))
        return inputs

    def _keys(self) -> list[Key]:
        """A key for each phase. Under a seed, other inputs must get other noise, or it cancels."""
        key, keys = Key(self.start.secret), []
        if self._seed is not None:  # Sums over several workers round differently.
            key = key.derive(self._model_identity, self.context.graphs.workers.size)
        for phase in self._phases:
            if self._seed is not None:
                key = key.derive("inputs", phase.table.digest(), phase.settings())
            keys.append(key.derive(phase.name))
        return keys

    def _identify(self) -> dict[str, str]:
        """What a resumed run shares with its first start, and a worker with the others."""
        context, workers = self.context, self.context.graphs.workers
        if workers.alone and not context.folder:
            return {}
        parent = context.parent and (context.parent.release.id, context.parent.relation)
        settings = [(phase.name, phase.settings()) for phase in self._phases]
        identity = {
            "schema": identity_text(context.graphs.schema),
            "data": context.data.train.digest(),
            "model": self._model_identity,
            "first weights": repr(parent),
            "seed": seed_check(self._seed),
            "number of workers": str(workers.size),
            "callbacks": repr(context.monitor.watched),
            "settings": identity_text((context.data.options, settings)),
        }
        workers.require_agreement(identity)
        if self.start.identity:
            self.start.require_same(identity, context.folder.path if context.folder else "the run")
            self._require_repeatable_steps()
        return identity

    def _require_repeatable_steps(self) -> None:
        last = self._phases[-1]
        seen_twice = self.context.monitor.watched or self._seed is not None
        if seen_twice and last.name == "dp-sgd" and draws_at_random(last.step.run):
            raise InputError(
                "A model with dropout or other random layers cannot resume under callbacks or "
                "a seed: its steps could be seen twice, with one noise on two gradients."
            )

    @cached_property
    def _model_identity(self) -> str:
        scorer = self.context.graphs.scorer(self._phases[-1].reads_sensitive)
        function, schema = scorer.function.get_concrete_function(), self.context.graphs.schema
        own = own_digest(self._model, schema, function)
        return architecture_digest(self._model) + ops_digest(function) + own


@dataclass(frozen=True)
class _PhaseStage:
    """A phase as a `Stage` of the training loop. `first_step` counts the steps before it."""

    run: RunState
    phase: Phase
    key: Key
    first_step: int

    @property
    def name(self) -> str:
        return self.phase.name

    @property
    def length(self) -> int:
        return self.phase.schedule.steps

    def steps(self, done: int) -> Generator[None, None, None]:
        graphs, monitor = self.run.context.graphs, self.run.context.monitor
        state = self.run.start.arrays[len(graphs.model.weights) :] if done else []
        scorer = graphs.scorer(self.phase.reads_sensitive)
        with closing(self.phase.steps(self.key, done, state)) as losses:
            yield from monitor.watch(self.phase, losses, scorer, done)

    def checkpoint(self, done: int) -> Checkpoint:
        state = self.phase.state() if 0 < done < self.length else []
        return self.run.checkpoint(self.first_step + done, state)
