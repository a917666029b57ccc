"""What the server, a device and a fleet need to know about one kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import tensorflow as tf

from dpads.deploy.store import MOST_RECORDS, Record
from dpads.errors import require_between, require_count
from dpads.federated import Task
from dpads.runs.released.base import ReleasedModel


class Workload(ABC):
    """A model reaches a device as JSON and numbers: its `inputs`, its description, its weights.

    All three are the server's, so a workload bounds whatever it takes from them.

    Args:
        inputs: what turns records into examples, such as a vocabulary.

    Attributes:
        spec: the form of `examples`.
        parts: the choices of what to train. The first is the default.
        most_loss: a larger training loss is reported as this.
        most_examples: in one call of the model.
        kept_settings: those of the first model's release that the new one needs too.
    """

    spec: Any
    outcome_names: ClassVar[Sequence[str]]
    parts: ClassVar[Sequence[str]] = ("all", "top")
    most_loss: ClassVar[float] = 2.0
    most_examples: ClassVar[int] = MOST_RECORDS
    kept_settings: ClassVar[Sequence[str]] = ()

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self.inputs = inputs

    # On a device.

    @abstractmethod
    def task(self, model: Mapping[str, Any]) -> Task:
        """A new model and its loss, from what `describe` gave and the part to `fine_tune`."""

    @abstractmethod
    def examples(self, records: Sequence[Record]) -> Any:
        """Arrays in the form of `spec`. Each record gives one example or more, or an error."""

    @abstractmethod
    def outcomes(self, model: Any, examples: Any) -> tf.Tensor:
        """A rate from 0 to 1 for each of `outcome_names`, or NaN. It is called in a graph."""

    # On the server.

    @staticmethod
    def inputs_of(released: Any) -> dict[str, Any]:
        return {}

    @abstractmethod
    def describe(self, model: Any) -> dict[str, Any]:
        """The model's sizes. Refuses a model that no device could build."""

    @abstractmethod
    def train_only(self, model: Any, part: str) -> None:
        """Freezes the rest of the model."""

    def make_trainable(self, model: Any) -> None:  # noqa: B027
        """Changes the weights that training starts from, where the released ones would not do."""

    def default_settings(self, model: Any, part: str) -> dict[str, Any]:
        """Those of a campaign's settings that differ for this model."""
        return {}

    # In a fleet.

    @staticmethod
    @abstractmethod
    def synthetic_baseline() -> ReleasedModel:
        """A small model, trained without privacy on synthetic data from before the drift."""

    @abstractmethod
    def synthetic_records(self, count: int) -> list[Record]:
        """Records from after the drift."""


def require_size(name: str, value: int, most: int) -> None:
    require_count(name, value)
    require_between(name, value, 1, most)
