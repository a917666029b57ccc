"""Two ad models, and their base. They map encoded inputs to expected labels.

They are those of Chua et al., 2024, "Training Differentially Private Ad Prediction Models with
Semi-Sensitive Features".
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf

from dpads.compat.bridge import UsableInKeras3
from dpads.compat.keras import keras
from dpads.compat.tensorflow import converted
from dpads.data.column import ID_KINDS
from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.errors import InputError, refuse_keywords, require_count
from dpads.models.inputs import as_read, log_exposures
from dpads.models.linear_part import LinearPart
from dpads.models.objectives import Objective
from dpads.models.public_values import public_settings
from dpads.models.table_rows import GRIDS, UNSTATED_GRIDS
from dpads.models.tower import KERAS_KEYWORDS, DisjointEmbedding, Tower, dense_layers

_ROWS_IF_UNKNOWN = 1_000_000
_LEAST_BUCKETS = 2**8
_MOST_BUCKETS = 2**14


class TwoTowerModel(UsableInKeras3, keras.Model):
    """A public tower and a sensitive tower, joined by `combine`.

    The sensitive tower starts with an output of zero, so a model whose other weights were trained
    through `truncated` predicts the same when the tower is switched on. A call returns
    [batch, labels]: each label's expected value, which for a binary one is its probability.

    A setting that is None stays open until the weights are made. It then is that of the run which
    the model is loaded from or continues, or else follows from the log's public facts.

    Args:
        frequent_ids, grids, edges: see `Tower`.
    """

    built: bool
    _USUAL: ClassVar[Mapping[str, Any]] = {"buckets": _MOST_BUCKETS, "grids": GRIDS}

    def __init__(
        self,
        schema: Schema | dict[str, Any],
        embedding_dim: int,
        buckets: int | None,
        frequent_ids: Mapping[str, Sequence[int]] | None = None,
        grids: Sequence[float] | None = None,
        edges: Mapping[str, Sequence[float]] | None = None,
        **kwargs: Any,
    ) -> None:
        refuse_keywords(type(self).__name__, kwargs, KERAS_KEYWORDS)
        super().__init__(**kwargs)
        require_count("embedding_dim", embedding_dim)
        given = schema if isinstance(schema, Schema) else Schema.from_dict(schema)
        self.schema = replace(given, inputs=())
        if buckets is not None:
            require_count("buckets", buckets, least=2)
        self.embedding_dim = embedding_dim
        self.buckets = buckets or 0
        self._frequent_ids: dict[str, np.ndarray] = {}
        self.use_frequent_ids(frequent_ids or {})
        self._grids = None if grids is None else np.array(grids, float)
        self._edges = {name: np.array(own, np.float32) for name, own in (edges or {}).items()}

    @property
    def frequent_ids(self) -> dict[str, list[int]]:
        """By column, the encoded ids that have table rows of their own. A release shows them."""
        return {name: ids.tolist() for name, ids in self._frequent_ids.items()}

    def use_frequent_ids(self, frequent_ids: Mapping[str, Sequence[int]]) -> None:
        """Sets `frequent_ids`, which must be public, or a private release that is accounted for."""
        wanted = {name: list(ids) for name, ids in frequent_ids.items()}
        if wanted == self.frequent_ids:
            return
        if self.built:
            raise InputError(
                "The model's tables were made without these frequent ids. Start from a new model."
            )
        names = {c.name for c in self.schema.columns if c.kind in ID_KINDS}
        unknown = sorted(wanted.keys() - names)
        if unknown:
            raise InputError(
                f"There are frequent ids for {unknown[0]}, which is no categorical or tokens "
                "column of the schema. Discover them with this schema."
            )
        self._frequent_ids = {name: np.array(ids, np.int32) for name, ids in wanted.items()}

    def fill_open_settings(self, settings: Mapping[str, Any]) -> None:
        """Takes those of these constructor arguments that are still open, column by column."""
        if self.built:
            return
        self.buckets = self.buckets or settings.get("buckets") or 0
        self.use_frequent_ids({**settings.get("frequent_ids", {}), **self.frequent_ids})
        if self._grids is None and settings.get("grids"):
            self._grids = np.array(settings["grids"], float)
        for name, own in settings.get("edges", {}).items():
            self._edges.setdefault(name, np.array(own, np.float32))

    def adapt(self, rows: Table) -> None:
        """Makes the weights, with tables that suit the public columns of a central run's rows."""
        if not self.built:
            self.fill_open_settings({"buckets": default_buckets(len(rows))})
            self.fill_open_settings(public_settings(rows, self.schema, most_ids=self.buckets))
            self._is_adapted = True
            self.build_for()

    @property
    def is_adapted(self) -> bool:
        """Whether its tables show exact values of some log's public columns."""
        return getattr(self, "_is_adapted", False)

    def use_token_rules(self, version: int) -> None:
        """For a run that follows its store, parent or checkpoint. No layer depends on them."""
        # Keras's own assignment would reorder the attributes, of which a checkpoint holds a digest.
        object.__setattr__(self, "schema", replace(self.schema, token_rules=version))

    def leave_unread(self, names: Sequence[str]) -> None:
        """From now on it takes these features as missing, and reads all others."""
        if tuple(names) != self.schema.unread:
            object.__setattr__(self, "schema", replace(self.schema, unread=tuple(names)))
            self.predict_function = self.test_function = self.train_function = None  # Keras's.

    def erase_unread(self) -> None:
        """Makes the tables say of every value of an unread feature what they say of a missing one.

        Those rows hold mere noise, or what an earlier run learned of single users. They keep their
        places, so that the weights still fit a run that reads the feature.
        """
        for tower in (self.public_tower, self.sensitive_tower):
            tower.erase(self.schema.unread)

    def build_for(self, rows: int = _ROWS_IF_UNKNOWN) -> None:
        """Makes the weights, with tables sized for a log of `rows` unless `buckets` was given."""
        if not self.built:
            self.buckets = self.buckets or default_buckets(rows)
            self([np.zeros((1, width), np.float32) for width in self.schema.widths])

    def build(self, input_shape: Any = None) -> None:
        if not self.built:
            self.fill_open_settings(self._USUAL)
            tables = self._table_settings()
            self.public_tower = self.make_tower(self.schema.public, name="public_tower", **tables)
            self.sensitive_tower = self.make_tower(
                self.schema.sensitive, name="sensitive_tower", initial_scale=0.0, **tables
            )
            self.built = True

    @property
    def linear_parts(self) -> Sequence[LinearPart]:
        """For each label, the layer whose logit is added to the towers'; at first there is none."""
        return getattr(self, "_linear_parts", ())

    @property
    def wide(self) -> Any:
        """The first label's `LinearPart`, or None."""
        return next(iter(self.linear_parts), None)

    def add_linear_parts(self) -> None:
        """Builds the towers, and adds empty linear parts, which change no logit."""
        if not self.linear_parts:
            self.build_for()
            heads = range(len(self.schema.labels))
            self._linear_parts = [LinearPart(self.schema, f"linear_{head}") for head in heads]

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        public, sensitive = inputs
        logits = converted(self.logits)(public, sensitive)
        if self.schema.is_binary:
            return keras.activations.sigmoid(logits)
        objective = Objective(self.schema)
        logits += log_exposures(self.schema, public, sensitive)
        return objective.shares(logits) * objective.bounds

    def logits(
        self, public: tf.Tensor, sensitive: tf.Tensor | None, linear: tf.Tensor | None = None
    ) -> tf.Tensor:
        """The logits, of shape [batch, labels], before any exposure is added.

        Args:
            linear: the linear parts' logits, if they have been computed beforehand.
        """
        public, sensitive = as_read(self.schema, public, sensitive)
        hidden = self.public_tower(public)
        logits = converted(self.combine)(
            hidden, None if sensitive is None else self.sensitive_tower(sensitive)
        )
        if not self.linear_parts:
            return logits
        if linear is None:
            linear = tf.concat([part(public, sensitive) for part in self.linear_parts], 1)
        return tf.stack([part.tower_factor for part in self.linear_parts]) * logits + linear

    def truncated(self, public: tf.Tensor) -> tf.Tensor:
        """The logits with the sensitive tower's output and the sensitive linear terms at zero."""
        return converted(self.logits)(public, None)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `fit`, which trains the towers and leaves a linear part as it is."""
        for part in self.linear_parts:
            part.tower_factor.assign(1.0)
        return super().fit(*args, **kwargs)

    def scale_logits(self, slopes: np.ndarray) -> None:
        """Multiplies the towers' logit for each label. Here they end in the dense layer `head`."""
        for weight in self.head.weights:
            weight.assign(weight * slopes)

    def make_tower(self, columns: Sequence[Any], **kwargs: Any) -> Tower:
        raise NotImplementedError

    def combine(self, public: tf.Tensor, sensitive: tf.Tensor | None) -> tf.Tensor:
        """Logits of shape [batch, labels] from the towers' outputs."""
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "schema": self.schema.to_dict(),
            "embedding_dim": self.embedding_dim,
            "buckets": self.buckets or None,
            **self._table_settings(),
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(**{"grids": UNSTATED_GRIDS, **config})

    def get_build_config(self) -> Any:
        config = super().get_build_config()
        return config if self.wide is None else {**(config or {}), "wide": True}

    def build_from_config(self, config: Any) -> None:
        self.build_for()
        if config.get("wide"):
            self.add_linear_parts()

    def _table_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"grids": None if self._grids is None else self._grids.tolist()}
        if self._frequent_ids:
            settings["frequent_ids"] = self.frequent_ids
        if self._edges:
            settings["edges"] = {name: own.tolist() for name, own in self._edges.items()}
        return settings


@keras.utils.register_keras_serializable("dpads")
class TwoTowerMLP(TwoTowerModel):
    """Two multilayer perceptrons whose outputs feed a common one.

    Args:
        buckets: the rows of each categorical column's table; by default it follows the log's size.
        tower_units: the widths of each tower's dense layers.
        common_units: the widths of the common dense layers.
        activation: by default relu, which learns interactions that a smoother one misses. A
            federated run takes elu.
        bin_numbers, gain: see `Tower`.
    """

    _USUAL: ClassVar[Mapping[str, Any]] = {
        **TwoTowerModel._USUAL,
        "activation": "relu",
        "gain": 12.0,
    }

    def __init__(
        self,
        schema: Schema | dict[str, Any],
        embedding_dim: int = 8,
        buckets: int | None = None,
        tower_units: Sequence[int] = (32,),
        common_units: Sequence[int] = (32,),
        activation: str | None = None,
        bin_numbers: bool = True,
        gain: float | None = None,
        name: str = "two_tower_mlp",
        **kwargs: Any,
    ) -> None:
        super().__init__(schema, embedding_dim, buckets, name=name, **kwargs)
        require_count("The number of tower layers", len(tower_units))
        self.tower_units = tuple(tower_units)
        self.activation: Any = activation
        self.bin_numbers = bin_numbers
        self.gain: Any = gain
        self.common = dense_layers(common_units, activation, "common")
        self.head = keras.layers.Dense(len(self.schema.labels), name="head")

    def fill_open_settings(self, settings: Mapping[str, Any]) -> None:
        super().fill_open_settings(settings)
        # Past Keras's own assignment, as in `use_token_rules`.
        object.__setattr__(self, "gain", self.gain or settings.get("gain"))
        if self.activation is None and settings.get("activation"):
            object.__setattr__(self, "activation", settings["activation"])
            for layer in self.common:
                object.__setattr__(layer, "activation", keras.activations.get(self.activation))

    def make_tower(self, columns: Sequence[Any], **kwargs: Any) -> Tower:
        return Tower(
            columns,
            self.embedding_dim,
            self.buckets,
            self.tower_units,
            self.activation,
            self.bin_numbers,
            gain=self.gain,
            **kwargs,
        )

    def combine(self, public: tf.Tensor, sensitive: tf.Tensor | None) -> tf.Tensor:
        if sensitive is None:
            sensitive = tf.zeros((tf.shape(public)[0], self.sensitive_tower.output_width))
        hidden = tf.concat([public, sensitive], -1)
        for layer in self.common:
            hidden = layer(hidden)
        return self.head(hidden)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "tower_units": list(self.tower_units),
            "common_units": [layer.units for layer in self.common],
            "activation": self.activation,
            "bin_numbers": self.bin_numbers,
            "gain": self.gain,
        }


@keras.utils.register_keras_serializable("dpads")
class FactorizationMachine(TwoTowerModel):
    """A bias, a weight for each value, and the dot products of all pairs of embeddings.

    Args:
        buckets: the rows of each categorical column's table; by default it follows the log's size.
    """

    def __init__(
        self,
        schema: Schema | dict[str, Any],
        embedding_dim: int = 8,
        buckets: int | None = None,
        name: str = "factorization_machine",
        **kwargs: Any,
    ) -> None:
        super().__init__(schema, embedding_dim, buckets, name=name, **kwargs)
        heads = len(self.schema.labels)
        self.bias = DisjointEmbedding(1, heads, embeddings_initializer="zeros", name="bias")
        if heads > 1:  # Labels share the embeddings, and each weighs their coordinates.
            self.pair_weights = keras.layers.Dense(
                heads, use_bias=False, kernel_initializer="ones", name="pair_weights"
            )

    def make_tower(self, columns: Sequence[Any], **kwargs: Any) -> Tower:
        # The last coordinates of an embedding are the value's own weights, one for each label.
        width = self.embedding_dim + len(self.schema.labels)
        return Tower(columns, width, self.buckets, flatten=False, **kwargs)

    def combine(self, public: tf.Tensor, sensitive: tf.Tensor | None) -> tf.Tensor:
        fields = public if sensitive is None else tf.concat([public, sensitive], 1)
        total = tf.reduce_sum(fields, 1)
        heads = len(self.schema.labels)
        # The sum over pairs is half of (the square of the sum - the sum of the squares).
        pairs = (tf.square(total) - tf.reduce_sum(tf.square(fields), 1))[:, :-heads] / 2
        # Scaled, so that the noise of many pairs does not swamp the values' own weights.
        count = self.public_tower.field_count + self.sensitive_tower.field_count
        bias = self.bias(tf.zeros(tf.shape(public)[:1], tf.int32))
        linear = bias + total[:, -heads:]
        summed = self.pair_weights(pairs) if heads > 1 else tf.reduce_sum(pairs, 1, keepdims=True)
        return linear + summed / math.sqrt(count)

    def scale_logits(self, slopes: np.ndarray) -> None:
        self.bias.embeddings.assign(self.bias.embeddings * slopes)
        if slopes.size > 1:
            self.pair_weights.kernel.assign(self.pair_weights.kernel * slopes)
        for tower in (self.public_tower, self.sensitive_tower):
            tower.scale_embeddings(self._coordinate_factors(slopes))

    def _coordinate_factors(self, slopes: np.ndarray) -> np.ndarray:
        """What `scale_logits` multiplies an embedding by."""
        of_pairs = math.sqrt(slopes[0]) if slopes.size == 1 else 1.0
        return np.append(np.full(self.embedding_dim, of_pairs), slopes).astype(np.float32)


def is_built_in(model: keras.Model) -> bool:
    """Whether all of a model's code is dpads's own. A user's subclass is not."""
    return isinstance(model, TwoTowerModel) and type(model).__module__.startswith("dpads.models.")


def default_buckets(rows: int) -> int:
    """About a row for every 8 examples, which keeps the frequent ids apart from each other."""
    return min(max(2 ** round(math.log2(rows / 8)), _LEAST_BUCKETS), _MOST_BUCKETS)
