"""Ad prediction on a device. The task carries the schema."""

import inspect
from collections import Counter
from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

import numpy as np
import tensorflow as tf

from dpads.data.ads.reader import columns_for
from dpads.data.column import TRAINING_KINDS
from dpads.data.encoding import ID_COUNT, encode
from dpads.data.formats.block import Block
from dpads.data.formats.nested import to_array
from dpads.data.schema import Schema, name_key
from dpads.data.synth.any_log import CLICKS, generate
from dpads.deploy.records import AdReader
from dpads.deploy.store import Record
from dpads.deploy.workloads.base import Workload, require_size
from dpads.errors import InputError, require_between, require_choice
from dpads.federated import AdsTask, Task, train_centrally
from dpads.federated.tasks.ads import client_rates
from dpads.models import TOWER_MODELS, model_name
from dpads.models.ads import TwoTowerMLP, TwoTowerModel, is_built_in
from dpads.models.beside import reset_tower_factors
from dpads.models.logits import logits_of
from dpads.models.objectives import objective_for
from dpads.models.public_values import MOST_FREQUENT_IDS
from dpads.privacy.statements.statement import Statement
from dpads.runs.released.ad_model import Run

MOST_SLOTS = 1024
_MOST_LAYERS = 8
_MOST_WIDTH = 1024
_MOST_SIZES = {"embedding_dim": 128, "buckets": ID_COUNT + 1, "cross_layers": _MOST_LAYERS}
_ACTIVATIONS = ("elu", "gelu", "linear", "relu", "selu", "sigmoid", "softplus", "swish", "tanh")
_OF_TABLES = ("frequent_ids", "grids", "edges")
_MOST_EDGES = 1024
_MOST_IN_CELL = 64
_MOST_CROSSES = 1024
_CLIP_NORM = 0.2  # See `client_rates`.
_BASE_ROWS = 8000


class Ads(Workload):
    """Any built-in ad model. Its linear part, if it has one, is carried along and never trained.

    The outcomes are for the first label. A device's AUC is the share of its pairs of rows with
    unequal labels that the model puts in order, and a half if it has no such pair.
    """

    outcome_names = ("auc", "brier_score")
    most_examples = 1024

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        super().__init__(inputs)
        stored = inputs["schema"]
        self._schema = schema = Schema.from_dict({**stored, "columns": dict(stored["columns"])})
        schema.require_plain_labels("a device")
        require_size("The number of the schema's slots", sum(schema.widths), MOST_SLOTS)
        self._names = columns_for(schema).required
        self._needed = [c.name for c in schema.columns if c.kind in TRAINING_KINDS]
        weights = [()] if schema.find("weight") else []
        shapes = (*((width,) for width in schema.widths), schema.label_shape, *weights)
        self.spec = tuple(tf.TensorSpec((None, *shape)) for shape in shapes)

    def task(self, model: Mapping[str, Any]) -> Task:
        require_choice("The model", model["kind"], TOWER_MODELS)
        require_choice("fine_tune", model["fine_tune"], self.parts)
        kind = resolve_name(f"dpads:{TOWER_MODELS[model['kind']].class_name}")
        known = inspect.signature(kind).parameters.keys() - {"schema", "name", "kwargs"}
        for name, value in model["config"].items():
            require_choice("A setting of the model", name, sorted({*known, *_OF_TABLES}))
            _require_bounded(name, value)
        built = kind.from_config({**model["config"], "schema": self._schema})
        built.build_for()
        if model["wide"]:
            built.add_linear_parts()
            for table, shape in zip(_linear_tables(built), model["wide"], strict=True):
                _resize(table, shape)
        self.train_only(built, model["fine_tune"])
        return AdsTask(built)

    def examples(self, records: Sequence[Record]) -> tuple[np.ndarray, ...]:
        rows = list(map(self._row, records))
        columns = {n: to_array([row.get(name_key(n)) for row in rows]) for n in self._names}
        table = encode(Block(columns, len(rows), lambda row: f"record {row + 1}"), self._schema)
        fields = (table.public, table.sensitive, table.labels, table.weights)
        return tuple(field for field in fields if field is not None)

    def outcomes(self, model: TwoTowerModel, examples: Sequence[tf.Tensor]) -> tf.Tensor:
        public, sensitive, *targets = examples
        objective = objective_for(self._schema)
        logits = objective.by_head(logits_of(model, self._schema, public, sensitive))[:, 0]
        shares, counted = (each[:, 0] for each in objective.targets(*targets))
        pairs = tf.cast(shares[:, None] > shares, tf.float32) * counted[:, None] * counted
        lead = tf.reduce_sum(pairs * tf.sign(logits[:, None] - logits))
        errors = tf.reduce_sum(counted * tf.square(tf.sigmoid(logits) - shares))
        auc = (1 + tf.math.divide_no_nan(lead, tf.reduce_sum(pairs))) / 2
        return tf.stack([auc, errors / tf.reduce_sum(counted)])

    @staticmethod
    def inputs_of(released: Run) -> dict[str, Any]:
        """The columns are a list, because their order matters and a task's keys are sorted."""
        stored = released.schema.to_dict()
        return {"schema": {**stored, "columns": list(stored["columns"].items())}}

    def describe(self, model: Any) -> dict[str, Any]:
        if not is_built_in(model):
            raise InputError(
                f"A device builds only the ad models {', '.join(TOWER_MODELS)}, and takes no "
                "architecture from the server. Start from a run of one of those."
            )
        config = {k: v for k, v in model.get_config().items() if k not in ("name", "schema")}
        wide = [list(table.numpy().shape) for table in _linear_tables(model)]
        return {"kind": model_name(type(model).__name__), "config": config, "wide": wide}

    def train_only(self, model: TwoTowerModel, part: str) -> None:
        model.public_tower.trainable = model.sensitive_tower.trainable = part == "all"

    def make_trainable(self, model: TwoTowerModel) -> None:
        reset_tower_factors(model)

    def default_settings(self, model: TwoTowerModel, part: str) -> dict[str, Any]:
        return client_rates(model, self._schema, _CLIP_NORM)

    @staticmethod
    def synthetic_baseline() -> Run:
        model = TwoTowerMLP(CLICKS, 4, 64, tower_units=(8,), common_units=(8,))
        model.build_for()
        released = Run(model, CLICKS, Statement.not_private(), {})
        records = _records(CLICKS, _BASE_ROWS, seed=0, drifted=False)
        examples = Ads(Ads.inputs_of(released)).examples(records)
        train_centrally(AdsTask(model), examples, 2, public=True, verbose=False)
        return Run(model, CLICKS, Statement.not_private(), {"central_epochs": 2})

    def synthetic_records(self, count: int) -> list[Record]:
        return _records(self._schema, count, seed=1, drifted=True)

    def _row(self, record: Record) -> dict[str, Any]:
        """A feature that the record lacks is missing, but it must have the labels and weight."""
        AdReader.check(record)
        row = {name_key(name): cell for name, cell in record["row"].items()}
        for name in self._needed:
            if name_key(name) not in row:
                raise InputError(f"Its row has no column {name}.")
        return row


def _records(schema: Schema, count: int, seed: int, drifted: bool) -> list[Record]:
    return [{"row": row} for row in generate(schema, count, seed, drifted).to_pylist()]


def _require_bounded(name: str, value: Any) -> None:
    if name == "activation":
        require_choice(name, value, _ACTIVATIONS)
    elif name == "gain":
        require_between(name, value, 1e-6, 1e6)
    elif name == "grids":  # A tower checks their values, and those of the edges.
        require_between("The number of grids", len(value), 1, _MOST_LAYERS)
    elif name == "edges":
        for own in value.values():
            require_between("The number of a column's edges", len(own), 0, _MOST_EDGES)
    elif name == "frequent_ids":
        count = sum(map(len, value.values()))
        require_between("The number of frequent ids", count, 0, MOST_FREQUENT_IDS)
        for ids in value.values():
            for each in ids:
                require_size("A frequent id", each, ID_COUNT)
            # `IdRows` pads every cell of its hash table to the fullest.
            loads = Counter(each % (len(ids) + 1) for each in ids).values()
            require_between("Frequent ids in one cell", max(loads, default=0), 0, _MOST_IN_CELL)
    elif isinstance(value, list):
        require_between(f"The length of {name}", len(value), 0, _MOST_LAYERS)
        for width in value:
            require_size(name, width, _MOST_WIDTH)
    elif not isinstance(value, bool):
        require_size(name, value, _MOST_SIZES.get(name, _MOST_WIDTH))


def _linear_tables(model: TwoTowerModel) -> list[tf.Variable]:
    """The variables whose sizes depend on the data that the linear part was fitted on."""
    weights = (weight for part in model.linear_parts for weight in part.weights)
    return [weight for weight in weights if not weight.shape.is_fully_defined()]


def _resize(table: tf.Variable, shape: Sequence[int]) -> None:
    """The zeros are made as a variable, so that they count towards the limit on weights."""
    rows, *widths = shape
    most_rows = _MOST_CROSSES if table.name.startswith("crosses") else ID_COUNT
    require_size("The length of a linear part's table", rows, most_rows)
    for width in widths:
        require_size("The width of a linear part's table", width, _MOST_IN_CELL)
    table.assign(tf.Variable(lambda: tf.zeros(shape, table.dtype), shape=tf.TensorShape(shape)))
