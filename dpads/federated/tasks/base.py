"""A task: a Keras model and its loss, as a function of weights that are passed in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

import tensorflow as tf

from dpads.compat.keras import keras, require_keras_2, substituted_weights
from dpads.errors import InputError
from dpads.federated.population import Population
from dpads.federated.settings import DEFAULTS, FederatedSettings
from dpads.privacy.statements.statement import Statement
from dpads.runs.folder import Release
from dpads.runs.parent import Parent
from dpads.runs.released.base import ReleasedModel
from dpads.runs.released.keras_model import KerasModel
from dpads.runs.released.loading import load

if TYPE_CHECKING:
    from dpads.federated.rounds import Rounds

Metrics = dict[str, Any]
Loss = Callable[..., tf.Tensor]

HELD_OUT_USERS = 0.1


class Task:
    """What the devices learn. The model's trainable weights are trained; the rest are not sent.

    `Rounds` needs the model and `batch_loss`. `FederatedTrainer` also calls the methods from
    `start_from` on, in the order in which they stand here.

    Args:
        loss: a Keras loss, or a function from (labels, outputs) to each example's loss. Examples
            are then (inputs, labels) pairs, or dictionaries with "x" and "y". For anything else,
            override `batch_loss`.
    """

    name: ClassVar[str] = "custom"  # Its row in `settings.DEFAULTS`, and its releases' task.
    source_digest = ""  # `read` sets it, so that a later run can recognize the data.

    def __init__(self, model: keras.Model | None, loss: Loss | None = None) -> None:
        self.model: Any = None if model is None else _checked(model)
        self.loss = loss.call if isinstance(loss, keras.losses.Loss) else loss

    @property
    def vectorizable(self) -> bool:
        """Whether devices gain from running side by side. Convolutions do not."""
        return not any(hasattr(layer, "kernel_size") for layer in self.model.submodules)

    def batch_loss(self, examples: Any) -> tf.Tensor:
        """The mean loss over a batch of one device's examples."""
        if self.loss is None:
            raise InputError("A task needs a loss, or its own batch_loss.")
        inputs, labels = (
            (examples["x"], examples["y"]) if isinstance(examples, Mapping) else examples
        )
        return tf.reduce_mean(self.loss(labels, self.model(inputs, training=True)))

    def batch_scores(self, examples: Any) -> dict[str, tf.Tensor]:
        """The metrics by which a device's own model is judged."""
        return {"held_out_loss": self.batch_loss(examples)}

    @contextmanager
    def weights_as(self, weights: Sequence[tf.Tensor]) -> Iterator[None]:
        """Inside the block, the model computes with `weights` in place of its trainable ones."""
        with tf.init_scope():
            frozen = [(weight, weight.numpy()) for weight in self.model.non_trainable_weights]
        values = {id(weight): tf.constant(value) for weight, value in frozen}
        values.update(zip(map(id, self.model.trainable_weights), weights, strict=True))
        with substituted_weights(self.model, values):
            yield
        if self.model.losses:
            raise InputError("The model has regularizers or added losses; put them in batch_loss.")

    def start_from(self, release: Release) -> Any:
        """Takes an earlier run's weights, and its model if the task has none. Returns that run."""
        if self.name not in (Task.name, release.task):
            raise InputError(
                f"This needs a run of the task {self.name}, and {release.path} is of "
                f"{release.task}."
            )
        earlier = load(release.path, self.model)
        self.model = _checked(earlier.model)
        return earlier

    def resume_from(self, identity: Mapping[str, str]) -> None:
        """Is told the identity of the checkpoint that the run goes on from, if there is one."""

    def read(
        self, data: Any, validation_data: Any, holdout: float | None
    ) -> tuple[Population, Any]:
        """The devices to train on, and what `evaluator` scores, if anything.

        Here `data` is a `Population` or TFF's `ClientData`, and `validation_data` is examples.
        """
        if not isinstance(data, Population):
            if not hasattr(data, "client_ids"):
                raise InputError("This task takes a Population, or TFF's ClientData.")
            data = Population.from_client_data(data)
        self.source_digest = data.digest()
        if holdout:
            data, validation_data = data.split(holdout)
        is_devices = isinstance(validation_data, Population)
        return data, validation_data.examples if is_devices else validation_data

    def build(self, population: int, seed: int | None) -> None:
        """Makes the model if there is none. Its size may depend on the public `population`."""

    def choose_recipe(self, population: int, mu: float) -> None:
        """Is called if the user gave no schedule, so that `default_settings` can suit the run.

        Args:
            population: the public number of devices that can be reached in a round.
            mu: the run's budget, as the parameter of Gaussian DP.
        """

    def default_settings(self) -> FederatedSettings:
        """The task's defaults, which may follow from its model and from `choose_recipe`.

        They keep the sampling of its row in `DEFAULTS`, which decided what number is public.
        """
        return DEFAULTS[self.name]

    def pretrain(self, seed: int | None, verbose: bool) -> None:
        """Trains on public data. A resumed run skips it."""

    def pretrained_weights(self) -> Sequence[tf.Variable]:
        """The frozen weights that `pretrain` sets. Checkpoints keep them for a resumed run."""
        return ()

    def spent_before(self) -> Sequence[Parent]:
        """Releases made from the same devices that this task uses, such as a vocabulary.

        Their cost is added to the run's statement and charged to its budget, once each.
        """
        return ()

    def assumptions(self) -> list[str]:
        """What the privacy statement assumes of this task."""
        return []

    def identity(self) -> dict[str, str]:
        """What a resumed run must share with its first start, beside its data and settings."""
        return {}

    def evaluator(self, rounds: "Rounds", held_out: Any) -> Callable[[], Metrics] | None:
        """A function that scores the model as it is then; None if nothing was held out."""
        if held_out is None:
            return None
        scores = tf.function(self.batch_scores)
        return lambda: {name: float(value) for name, value in scores(held_out).items()}

    def release(self, privacy: Statement, settings: dict[str, Any]) -> ReleasedModel:
        """The trained model with its statement."""
        return KerasModel(self.model, privacy, settings)

    def baselines(self, held_out: Any) -> Metrics:
        """The metrics of simpler models on the same data."""
        return {}


def held_out_users(validation_data: Any, holdout: float | None) -> float:
    """The share of users to evaluate on."""
    if validation_data is not None:
        return 0.0
    return HELD_OUT_USERS if holdout is None else holdout


def _checked(model: keras.Model) -> keras.Model:
    require_keras_2(model)
    for layer in model.submodules:
        if isinstance(layer, keras.layers.BatchNormalization):
            raise InputError(
                f"The layer {layer.name} is batch normalization, whose statistics would leave "
                "a device unclipped. Use LayerNormalization or GroupNormalization."
            )
    return model
