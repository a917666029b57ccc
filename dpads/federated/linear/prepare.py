"""A federated run of the linear ad model, from the devices' rows to its release."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.federated.linear.cells import Cells
from dpads.federated.linear.client import LinearGradient
from dpads.federated.linear.messages import CLIP_NORM, Broadcast
from dpads.federated.linear.server import LinearNewton
from dpads.federated.population import Population
from dpads.federated.recipes import linear_ads_recipe
from dpads.federated.settings import DEFAULTS
from dpads.federated.task import Algorithm, Devices, Metrics, Prepared, Setup
from dpads.linear.model import LinearModel
from dpads.models.stored import LINEAR_CLASS
from dpads.privacy.round_plan import RoundPlan
from dpads.privacy.statements.statement import Statement
from dpads.runs.folder import Release
from dpads.runs.provenance import mark_trained, require_untrained
from dpads.runs.released.ad_model import Run, load_heads
from dpads.runs.scorer import Scorer

# Raise it when the rounds change, so that an interrupted run is not finished by other rules.
IDENTITY = {"linear rounds": "2"}

_DEFAULTS = replace(DEFAULTS["ads"], clip_norm=CLIP_NORM, max_examples=4096)
_BUCKETS_PER_DEVICE = 8  # An empty cell costs time, but adds no noise to a prediction.
_LEAST_BUCKETS = 2**10
_MOST_BUCKETS = 2**16


def is_linear_release(release: Release) -> bool:
    """Whether it is of a run like this, whose cells a later run can go on with."""
    is_federated_ads = release.task == Run.task and "rounds" in release.settings
    return is_federated_ads and release.model.class_name == LINEAR_CLASS


def prepare_linear(
    model: LinearModel,
    schema: Schema,
    frequent_ids: Mapping[str, Sequence[int]],
    setup: Setup,
    devices: Devices,
) -> tuple[Broadcast, Prepared]:
    """The model of the rounds, and all else that the run needs. Its release trains `model`."""
    if setup.parent:
        load_heads(model, setup.parent)
    else:
        require_untrained(bool(model.heads))
    wanted = 2 ** math.ceil(math.log2(_BUCKETS_PER_DEVICE * max(setup.sizing_count(devices), 1)))
    buckets = min(max(wanted, _LEAST_BUCKETS), _MOST_BUCKETS)
    cells = Cells(schema, buckets, frequent_ids, model.heads)
    broadcast = Broadcast(cells)
    mark_trained(broadcast, bool(setup.parent))

    def algorithm(plan: RoundPlan) -> Algorithm:
        # Each device finds the cells of its own rows, once.
        public, sensitive, *targets = devices.population.examples
        rows = Table(public, sensitive)
        examples = *cells.of_rows(rows), cells.start_logits(rows), *targets
        population = Population(examples, devices.population.sizes)
        server = LinearNewton(cells, plan)
        return Algorithm(population, LinearGradient(cells, server.phases), server)

    def trained(linear: LinearModel) -> LinearModel:
        linear.schema = schema
        linear.assign_heads(cells.heads(broadcast.cell_weights()))
        return linear

    def release(privacy: Statement, settings: dict[str, Any]) -> Run:
        return Run(trained(model), schema, privacy, settings)

    def evaluate(held_out: Table) -> Metrics:
        return Scorer(trained(LinearModel(schema)), schema, sensitive=True).evaluate(held_out)

    defaults = _DEFAULTS
    if setup.wants_recipe:
        defaults = linear_ads_recipe(setup.reached_count(devices), defaults)
    prepared = Prepared(
        devices, defaults, release, evaluate, identity=IDENTITY, algorithm=algorithm
    )
    return broadcast, prepared
