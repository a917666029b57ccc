"""A model in training, as the stages of a run see it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dpads.data.schema import Schema
from dpads.data.table import digest_of
from dpads.linear.by_row import Logits
from dpads.linear.channel import Channel
from dpads.linear.model import Head, read_heads, stored_heads
from dpads.methods.plan import Plan, TowerFacts
from dpads.methods.warm_start import carried_heads
from dpads.models.stored import LINEAR_CLASS
from dpads.privacy.randomness import Key
from dpads.runs.checkpoint import Checkpoint
from dpads.runs.folder import Release
from dpads.runs.scorer import Scorer

if TYPE_CHECKING:
    from dpads.neural.graph_cache import GraphCache
    from dpads.neural.workers import WorkerGroup


@dataclass(frozen=True)
class Watching:
    """Who else takes part in a run.

    Attributes:
        warns: whoever holds the log is told if it can teach nothing.
        graphs: that earlier runs of the model have traced.
    """

    callbacks: Sequence[Any] = ()
    workers: "WorkerGroup | None" = None
    warns: bool = False
    graphs: "GraphCache | None" = None


class Learner:
    """A linear model in training. `dpads.methods.towers.Towers` is a Keras model in training.

    It has no towers, so what concerns those does nothing here.
    """

    def __init__(self, model: Any, schema: Schema) -> None:
        self.model = model
        self.schema = schema

    @property
    def is_trained(self) -> bool:
        return bool(self.heads)

    @property
    def history(self) -> Sequence[dict[str, Any]]:
        """A record for each epoch of the towers."""
        return ()

    @property
    def heads(self) -> Sequence[Head]:
        return self.model.heads

    def assign(self, heads: Sequence[Head], scales: Sequence[float]) -> None:
        """Takes new heads. Each label's scale multiplies the towers' logit."""
        self.model.assign_heads(heads)

    def start_from(self, parent: Release) -> None:
        self.model.assign_heads(carried_heads(parent, self.schema))

    def shift(self, offsets: np.ndarray) -> None:
        """Adds to each label's logits."""
        pairs = zip(self.heads, offsets, strict=True)
        self.model.assign_heads([replace(h, intercept=h.intercept + more) for h, more in pairs])

    def tower_logits(self, label: int) -> Logits | None:
        """What trained towers add to one label's logit."""
        return None

    def earlier_factor(self, label: int) -> float | None:
        """How much the towers counted in the run that this one starts from, if they are kept."""
        return None

    def facts(self) -> TowerFacts | None:
        return None

    def prepare(self, plan: Plan) -> None:
        """Compiles the towers' phases, and refuses a model that they cannot train."""

    def phase(self, name: str) -> Any:
        """The `dpads.neural.phases.base.Phase` of a stage of the towers."""
        raise KeyError(name)

    def steps(
        self,
        name: str,
        key: Key,
        done: int,
        saved: Checkpoint | None,
        channels: Sequence[Channel | None],
    ) -> Iterator[None]:
        raise KeyError(name)

    def identity(self) -> dict[str, str]:
        return {"model": LINEAR_CLASS, "trained weights": "[]"}

    def first_state(self) -> list[str]:
        """What decides a seeded run's sums, beside its identity."""
        stored = stored_heads(self.heads)
        return [digest_of(own for name, own in stored.items() if not name.endswith("support"))]

    def state(self) -> Checkpoint:
        """Its part of a checkpoint."""
        return Checkpoint({}, b"", [], [], {"losses": [], "scale": 1.0}, stored_heads(self.heads))

    def restore(self, saved: Checkpoint) -> None:
        self.model.assign_heads(read_heads(saved.named, self.schema))

    def training(self, saved: Checkpoint | None) -> AbstractContextManager[None]:
        if saved:
            self.restore(saved)
        return nullcontext()

    def begin(self) -> None:
        """Is called once the run has been paid for."""

    def finish(self, sensitive: bool) -> Scorer:
        """Refuses a model that has diverged."""
        return Scorer(self.model, self.schema, sensitive)
