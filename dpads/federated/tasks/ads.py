"""Ad prediction by user. No column is public here."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from dpads.compat.keras import keras, substituted_weights
from dpads.data.ads.reader import choose_schema, read_by_user, read_evaluation
from dpads.data.column import Column
from dpads.data.schema import Schema
from dpads.data.table import Table, digest_of
from dpads.data.users import is_held_out
from dpads.errors import InputError
from dpads.federated.linear.messages import Broadcast
from dpads.federated.linear.prepare import IDENTITY, is_linear_release, prepare_linear
from dpads.federated.population import Population
from dpads.federated.settings import DEFAULTS
from dpads.federated.task import Devices, Loss, Prepared, Setup, Task, constants_of, held_out_users
from dpads.linear.model import LinearModel
from dpads.models.ads import TwoTowerMLP, TwoTowerModel
from dpads.models.beside import parts_beside, reset_tower_factors
from dpads.models.logits import build, logits_of
from dpads.models.objectives import objective_for
from dpads.models.probe import gradient_scale
from dpads.privacy.statements.statement import Statement
from dpads.runs.folder import Release
from dpads.runs.identity import identity_text
from dpads.runs.migrations import FIRST_TOWERS, as_started, began_with_user_ids
from dpads.runs.parent import Parent, ParentSource
from dpads.runs.provenance import is_trained, seed_keras
from dpads.runs.released.ad_model import Run, require_same_schema, towers_for
from dpads.runs.released.vocabulary import DiscoveredVocabulary
from dpads.runs.scorer import Scorer
from dpads.runs.token_rules import following_inputs

# In units of the model's gradient scale, like the defaults of central training.
_CLIENT_RATE = 2.0
_CLIP_NORM = 0.9
# Tables are sized as for a log with a row for every 8 devices: each round noises all of them.
_DEVICES_PER_ROW = 8
_SMOOTH = {"activation": "elu", "gain": 8.0}  # A round's noise hides what a ReLU could add.
_FIELDS = ("public", "sensitive", "labels", "weights")  # Of an example, in order.


class AdsTask(Task):
    """Ad prediction by user. Examples are (public, sensitive, labels), and may add weights.

    Args:
        model: by default a new `LinearModel`, or the earlier run's model. With a client update or
            a setting of local training, it is a new `TwoTowerMLP`.
        schema: with a user column; by default the model's, or else the detected one.
        vocabulary_from: what `discover_ids` returned, or its folder. Those ids get table rows of
            their own, and that run's cost is added to this one's.
    """

    name = "ads"

    def __init__(
        self,
        model: keras.Model | LinearModel | None = None,
        loss: Loss | None = None,
        *,
        schema: Schema | None = None,
        vocabulary_from: ParentSource | None = None,
    ) -> None:
        self._linear = model if isinstance(model, LinearModel) else None
        super().__init__(None if self._linear else model, loss)
        self.schema: Any = (
            model.schema if isinstance(model, TwoTowerModel | LinearModel) else schema
        )
        if vocabulary_from is not None:
            self.vocabularies = [Parent.open(vocabulary_from, "same")]
        self._discovered = [DiscoveredVocabulary.of(v.release, "ids") for v in self.vocabularies]

    def batch_loss(self, examples: Any) -> tf.Tensor:
        public, sensitive, *targets = examples
        schema = self.schema or _binary_schema(public.shape[-1], sensitive.shape[-1])
        logits = logits_of(self.model, schema, public, sensitive, training=True)
        return tf.reduce_mean(objective_for(schema).losses(logits, *targets))

    @contextmanager
    def weights_as(self, weights: Sequence[tf.Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            for part in parts_beside(self.model):
                stack.enter_context(substituted_weights(part, constants_of(part.weights)))
            yield stack.enter_context(super().weights_as(weights))

    def read(self, data: Any, validation_data: Any, holdout: float | None) -> Devices:
        return self._read(data, self._schema_for(data), validation_data, holdout)

    def prepare(self, setup: Setup) -> Prepared:
        if isinstance(self.model, Broadcast):  # An earlier run's.
            self.model = None
        is_linear = self._is_linear(setup)
        if setup.parent and is_linear:
            self._take_schema(setup.parent)
        elif setup.parent:
            self._start_from(setup.parent)
        latest = self._schema_for(setup.data, setup.parent)
        if not began_with_user_ids(setup.resumed):
            latest = _without_user_ids(latest)
        self.schema = as_started(latest, setup.resumed, setup.is_upgraded)
        devices = self._read(setup.data, self.schema, setup.validation_data, setup.holdout)
        devices = devices._replace(population=_as_read(devices.population, self.schema))
        prepared = (self._prepare_linear if is_linear else self._prepare_towers)(setup, devices)
        return replace(
            prepared,
            assumptions=["A device is one user id. All of its rows and columns are protected."],
            identity={"schema": identity_text(self.schema), **prepared.identity},
        )

    def _is_linear(self, setup: Setup) -> bool:
        """Towers can learn the ids that a central linear model lacks, so they stand beside it."""
        can_go_on = setup.parent is None or is_linear_release(setup.parent)
        if self._linear and not can_go_on:
            raise InputError(
                "Devices go on with a linear model only from a federated run of one. Leave the "
                "model out, and they train towers."
            )
        if self._linear and setup.wants_local_sgd:
            raise InputError(
                "Devices send a linear model's gradient, and its rounds choose their own clip and "
                "steps. Leave out the settings of local training, the clip, the secure sum and the "
                "server's optimizer, or choose a neural model."
            )
        has_own_loss = type(self).batch_loss is not AdsTask.batch_loss
        began_with_towers = bool(setup.resumed) and IDENTITY.keys().isdisjoint(setup.resumed)
        needs_towers = setup.wants_local_sgd or has_own_loss or began_with_towers
        return bool(self._linear) or (self.model is None and can_go_on and not needs_towers)

    def _prepare_linear(self, setup: Setup, devices: Devices) -> Prepared:
        frequent_ids = {}
        for vocabulary in self._discovered:
            self._require_same_rules(vocabulary)
            frequent_ids = vocabulary.ids
        model = self._linear or LinearModel(self.schema)
        self.model, prepared = prepare_linear(model, self.schema, frequent_ids, setup, devices)
        return prepared

    def _prepare_towers(self, setup: Setup, devices: Devices) -> Prepared:
        self.model = self.model or TwoTowerMLP(self.schema)
        if isinstance(self.model, TwoTowerModel):
            if self.model.is_adapted and not is_trained(self.model):
                raise InputError(
                    "A central run has fitted this model's tables to its public columns, and on "
                    "devices no column is public. Start from a new model."
                )
            if setup.is_upgraded:
                self.model.fill_open_settings(FIRST_TOWERS)
            self.model.fill_open_settings(_SMOOTH)
        self._build(setup.sizing_count(devices) // _DEVICES_PER_ROW + 1, setup.seed)
        return Prepared(
            devices,
            replace(DEFAULTS[self.name], **client_rates(self.model, self.schema, _CLIP_NORM)),
            release=partial(_release, self.model, self.schema),
            evaluate=Scorer(self.model, self.schema, sensitive=True).evaluate,
        )

    def _take_schema(self, release: Release) -> None:
        if self.schema:
            require_same_schema(release, self.schema)
        self.schema = release.schema()

    def _start_from(self, release: Release) -> None:
        if self.schema:
            require_same_schema(release, self.schema)
        self.model = towers_for(release, self.model)
        self.schema = super()._start_from(release).schema
        if self.schema.raw_inputs:
            raise InputError(f"The model of {release.path} takes raw columns, which devices lack.")
        reset_tower_factors(self.model)

    def _schema_for(self, data: Any, parent: Release | None = None) -> Schema:
        if not isinstance(data, Population):
            return following_inputs(choose_schema(data, self.schema), data, parent)
        if self.schema is None:
            raise InputError("A Population does not say what its inputs hold. Pass schema=.")
        return self.schema

    def _read(
        self, data: Any, schema: Schema, validation_data: Any, holdout: float | None
    ) -> Devices:
        schema.require_plain_labels("federated training")
        if isinstance(data, Population):
            population, held_out, digest = super().read(data, validation_data, holdout)
            test = held_out and Table(**dict(zip(_FIELDS, held_out, strict=False)))
            return Devices(population, test, digest)
        table, users = read_by_user(data, schema)
        digest = digest_of([users, table.require_labels()])
        held = is_held_out(users, held_out_users(validation_data, holdout))
        train = table.take(~held)
        test = table.take(held)
        if validation_data is not None:
            test = read_evaluation(validation_data, schema, table)
        examples = tuple(train.fields[name] for name in _FIELDS if name in train.fields)
        population = Population.by_device(examples, users[~held])
        return Devices(population, test if len(test) else None, digest)

    def _build(self, rows: int, seed: int | None) -> None:
        if isinstance(self.model, TwoTowerModel):
            self.model.use_token_rules(self.schema.token_rules)
            self.model.leave_unread(self.schema.unread)
        for vocabulary in self._discovered:
            self._use_ids(vocabulary)
        if not self.model.built:
            # The first weights need no secrecy. Fixing them gives a resume the same defaults.
            seed_keras(seed or 0)
            if isinstance(self.model, TwoTowerModel):
                self.model.build_for(rows)
        build(self.model, self.schema)

    def _use_ids(self, vocabulary: DiscoveredVocabulary) -> None:
        if not isinstance(self.model, TwoTowerModel):
            raise InputError("Only a TwoTowerModel has tables that can take a vocabulary's ids.")
        self._require_same_rules(vocabulary)
        self.model.use_frequent_ids(vocabulary.ids)

    def _require_same_rules(self, vocabulary: DiscoveredVocabulary) -> None:
        if vocabulary.settings.get("token_rules") != self.schema.token_rules:
            raise InputError(
                "The vocabulary's ids were encoded by other token rules than this log's. Discover "
                "them in this very log or store."
            )


def _release(
    model: keras.Model, schema: Schema, privacy: Statement, settings: dict[str, Any]
) -> Run:
    if isinstance(model, TwoTowerModel):
        model.erase_unread()
    return Run(model, schema, privacy, settings)


def _without_user_ids(schema: Schema) -> Schema:
    unread = (c.name for c in schema.features if c.kind == "user" or c.name in schema.unread)
    return replace(schema, unread=tuple(unread))


def _as_read(population: Population, schema: Schema) -> Population:
    """With the schema's unread features missing."""
    public, sensitive, *targets = population.examples
    rows = Table(public, sensitive).as_read(schema)
    return Population((rows.public, rows.sensitive, *targets), population.sizes, population.ids)


def client_rates(model: keras.Model, schema: Schema, clip_norm: float) -> dict[str, Any]:
    """The client's learning rate and the clip norm, which is given in gradient scales of a step."""
    scale = float(f"{gradient_scale(model, schema):.2g}")
    rate = _CLIENT_RATE / scale**2
    return {"client_learning_rate": rate, "clip_norm": clip_norm * _CLIENT_RATE / scale}


def _binary_schema(public: int, sensitive: int) -> Schema:
    """Stands in where `Rounds` is given a user's own model and no schema."""
    roles = ["public"] * public + ["sensitive"] * sensitive
    slots = (Column(f"slot {number}", "numeric", role) for number, role in enumerate(roles))
    return Schema((Column("label", "label"), *slots))
