"""A task is a Keras model and its loss. `Task.prepare` turns a run's `Setup` into a `Prepared`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from dpads.compat.keras import fused_optimizers, keras, require_keras_2, substituted_weights
from dpads.errors import InputError, require_between, require_count, require_positive
from dpads.federated.population import Population
from dpads.federated.settings import DEFAULTS, FederatedSettings
from dpads.privacy.accounting.guarantee import choose_delta, require_delta
from dpads.privacy.accounting.loss import gaussian_mu
from dpads.privacy.randomness import Key
from dpads.privacy.round_plan import RoundPlan
from dpads.privacy.samplers import rounded_population
from dpads.privacy.statements.statement import Statement
from dpads.progress import progress_bar
from dpads.runs.folder import Release
from dpads.runs.parent import Parent
from dpads.runs.provenance import count_training
from dpads.runs.released.base import ReleasedModel
from dpads.runs.released.keras_models import KerasModel
from dpads.runs.released.loading import load

Metrics = dict[str, Any]
Loss = Callable[..., tf.Tensor]

HELD_OUT_USERS = 0.1


class Devices(NamedTuple):
    """The devices to train on, what is `held_out` for evaluation, and a `digest` of both."""

    population: Population
    held_out: Any
    digest: str


class Algorithm(NamedTuple):
    """The examples as the `client` takes them, and the `server`'s optimizer."""

    population: Population
    client: Any
    server: Any


@dataclass(frozen=True)
class Setup:
    """What a run is given. Its methods yield all that a model or a plan may know of the devices.

    Attributes:
        settings: the user's, filled in from the task's row in `DEFAULTS`.
        parent: the release to start from.
        resumed: the identity of the checkpoint that the run goes on from.
        is_upgraded: an earlier release began the run.
        wants_recipe: the user gave no schedule, so the task may choose one.
        sends_nothing: the devices train alone, and the run claims epsilon 0.
        wants_local_sgd: the user gave a client, or a setting that only local training has.
    """

    data: Any
    validation_data: Any
    holdout: float | None
    settings: Any
    parent: Release | None
    resumed: Mapping[str, str]
    seed: int | None
    wants_recipe: bool
    sends_nothing: bool
    is_upgraded: bool = False
    wants_local_sgd: bool = False

    def stated_count(self, devices: Devices) -> int:
        """The number of devices that the plan depends on.

        Under Poisson sampling, neighbours differ in the true number, so it must not be released.
        """
        exact = len(devices.population)
        if self.settings.population is not None:
            return self.settings.population
        if not self.settings.samples_by_poisson or self.settings.mechanism == "none":
            return exact
        if self.resumed.get("population") == str(exact):
            return exact  # The run has drawn its samples at that rate.
        return rounded_population(exact)

    def sizing_count(self, devices: Devices) -> int:
        """The number of devices to size a model for. Epsilon 0 allows not even a rounded one."""
        if self.sends_nothing:
            return self.settings.population or self.settings.clients_per_round
        return self.stated_count(devices)

    def reached_count(self, devices: Devices) -> int:
        """The number of devices that a recipe can count on in a round."""
        require_between("availability", self.settings.availability, 0.001, 1)
        return max(math.floor(self.stated_count(devices) * self.settings.availability), 1)

    def mu(self, devices: Devices) -> float:
        """The run's epsilon and delta as the parameter of Gaussian DP."""
        delta = self.settings.delta or choose_delta(None, self.stated_count(devices))
        require_positive("epsilon", self.settings.epsilon)
        require_delta(delta)
        return gaussian_mu(self.settings.epsilon, delta)


@dataclass(frozen=True)
class Prepared:
    """All that a run needs of its task, beside the model and the loss.

    Attributes:
        defaults: they keep the sampling of `Setup.settings`, which decided what number is public.
        release: makes the trained model's release, from its statement and its settings.
        evaluate: scores the model, as it is then, on `devices.held_out`. If that is a `Population`,
            each device's own model is scored instead.
        fine_tune: before that, each device trains once more: at this rate, or else the client's.
        baselines: the metrics of simpler models on `devices.held_out`.
        pretrain: trains on public data, with a progress bar if told to. A resumed run skips it.
        assumptions: for the privacy statement.
        identity: what a resumed run must share with its first start, beside data and settings.
        algorithm: the task's own for a plan, in place of local training and the settings' server.
    """

    devices: Devices
    defaults: FederatedSettings
    release: Callable[[Statement, dict[str, Any]], ReleasedModel]
    evaluate: Callable[[Any], Metrics] | None = None
    fine_tune: bool | float = False
    baselines: Callable[[Any], Metrics] | None = None
    pretrain: Callable[[bool], None] | None = None
    assumptions: Sequence[str] = ()
    identity: Mapping[str, str] = field(default_factory=dict)
    algorithm: Callable[[RoundPlan], Algorithm] | None = None


class Task:
    """What the devices learn. The model's trainable weights are trained; the rest are not sent.

    Args:
        loss: a Keras loss, or a function from (labels, outputs) to each example's loss. Examples
            are then (inputs, labels) pairs, or dictionaries with "x" and "y". For anything else,
            override `batch_loss`.

    Attributes:
        name: its row in `settings.DEFAULTS`, and its releases' task.
        vocabularies: releases from the same devices that the model uses. Their cost is added to the
            run's statement and charged to its budget, once each.
    """

    name: ClassVar[str] = "custom"
    vocabularies: Sequence[Parent] = ()

    def __init__(self, model: keras.Model | None, loss: Loss | None = None) -> None:
        self.model: Any = None if model is None else _checked(model)
        self.loss = loss.call if isinstance(loss, keras.losses.Loss) else loss

    @property
    def pretrained_weights(self) -> Sequence[tf.Variable]:
        """The frozen weights that pre-training sets. Checkpoints keep them for a resumed run."""
        return ()

    @property
    def vectorizable(self) -> bool:
        """Whether devices gain from running side by side. Convolutions do not."""
        return not any(hasattr(layer, "kernel_size") for layer in self.model.submodules)

    def batch_loss(self, examples: Any) -> tf.Tensor:
        """The mean loss over a batch of one device's examples."""
        if self.loss is None:
            raise InputError("A task needs a loss, or its own batch_loss.")
        is_named = isinstance(examples, Mapping)
        inputs, labels = (examples["x"], examples["y"]) if is_named else examples
        return tf.reduce_mean(self.loss(labels, self.model(inputs, training=True)))

    def batch_scores(self, examples: Any) -> dict[str, tf.Tensor]:
        """The metrics by which a device's own model is judged."""
        return {"held_out_loss": self.batch_loss(examples)}

    @contextmanager
    def weights_as(self, weights: Sequence[tf.Tensor]) -> Iterator[None]:
        """Inside the block, the model computes with `weights` in place of its trainable ones."""
        values = constants_of(self.model.non_trainable_weights)
        values.update(zip(map(id, self.model.trainable_weights), weights, strict=True))
        with substituted_weights(self.model, values):
            yield
        if self.model.losses:
            raise InputError("The model has regularizers or added losses; put them in batch_loss.")

    def read(self, data: Any, validation_data: Any, holdout: float | None) -> Devices:
        """Here `data` is a `Population` or TFF's `ClientData`, and examples are held out."""
        if not isinstance(data, Population):
            if not hasattr(data, "client_ids"):
                raise InputError("This task takes a Population, or TFF's ClientData.")
            data = Population.from_client_data(data)
        digest = data.digest()
        if holdout:
            data, validation_data = data.split(holdout)
        if isinstance(validation_data, Population):
            validation_data = validation_data.examples
        return Devices(data, validation_data, digest)

    def prepare(self, setup: Setup) -> Prepared:
        """Reads the data, and makes `model` if there is none. That must not depend on the data."""
        if setup.parent:
            self._start_from(setup.parent)
        scores = tf.function(self.batch_scores)
        return Prepared(
            self.read(setup.data, setup.validation_data, setup.holdout),
            DEFAULTS[self.name],
            release=partial(KerasModel, self.model),
            evaluate=lambda examples: {name: float(v) for name, v in scores(examples).items()},
        )

    def _start_from(self, release: Release) -> Any:
        """Takes an earlier run's weights, and its model if the task has none. Returns that run."""
        if self.name not in (Task.name, release.task):
            raise InputError(
                f"This needs a run of the task {self.name}, and {release.path} is of "
                f"{release.task}."
            )
        earlier = load(release.path, self.model)
        self.model = _checked(earlier.model)
        return earlier


def constants_of(weights: Sequence[tf.Variable]) -> dict[int, tf.Tensor]:
    """Their values of the moment, by the `id` of each."""
    with tf.init_scope():
        values = [weight.numpy() for weight in weights]
    return dict(zip(map(id, weights), map(tf.constant, values), strict=True))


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


def train_centrally(
    task: Task,
    examples: Any,
    epochs: float = 1.0,
    batch_size: int = 64,
    learning_rate: float = 0.005,
    public: bool = False,
    seed: int | None = None,
    verbose: bool = True,
) -> None:
    """Trains the task's model in place, with Adam on a cosine schedule and with no privacy.

    Unless the examples are declared `public`, a later statement lists these weights as not covered.
    """
    require_positive("epochs", epochs)
    rows = len(tf.nest.flatten(examples)[0])
    require_count("The number of examples", rows)
    steps = math.ceil(epochs * rows / batch_size)
    optimizer = fused_optimizers().Adam(
        keras.optimizers.schedules.CosineDecay(learning_rate, steps)
    )
    spec = tf.nest.map_structure(lambda a: tf.TensorSpec((None, *a.shape[1:]), a.dtype), examples)

    @tf.function(input_signature=[spec])
    def step(batch: Any) -> None:
        optimizer.minimize(lambda: task.batch_loss(batch), task.model.trainable_weights)

    if not public:
        count_training(task.model)
    rng = Key.new(seed).derive("central").generator()
    order = np.concatenate([rng.permutation(rows) for _ in range(math.ceil(epochs))])
    with progress_bar("central", steps, verbose) as advance:
        for start in range(0, steps * batch_size, batch_size):
            chosen = order[start : start + batch_size]
            step(tf.nest.pack_sequence_as(examples, [a[chosen] for a in tf.nest.flatten(examples)]))
            advance()
