"""The runs of an ads sweep or tuning, which share the rows and each model's compiled steps."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dpads.data.schema import Schema
from dpads.errors import DivergedError, InputError
from dpads.methods import catalog
from dpads.methods.job import central_job
from dpads.methods.learner import Watching
from dpads.methods.rows import TrainingData
from dpads.privacy.accounting.calibration import Allowance
from dpads.privacy.randomness import Key
from dpads.runs.budget import Budget, Entry
from dpads.runs.checkpoint import seed_check
from dpads.runs.identity import identity_text
from dpads.runs.released.ad_model import Run
from dpads.runs.run import Job, RunOptions, Start, run
from dpads.sweeps.best import drop_beaten_models
from dpads.sweeps.record import Point, Result, Sweep, flags, grid, name_of, new_run_id, reference_of

log = logging.getLogger(__name__)


def private_points(schema: Schema, lists: Mapping[str, Sequence[Any]]) -> list[Point]:
    """Every combination, without the settings that its method and its model would ignore."""
    combinations = grid(lists)
    if "method" not in lists:
        for given in {catalog.default_method(each): each for each in combinations}.values():
            catalog.announce_default_method(given)
    points = []
    used = set()
    for given in combinations:
        given = {"method": catalog.default_method(given), **given}
        if given.get("model") == "linear" and len(lists["model"]) > 1:
            given = {name: given[name] for name in given if name not in _OF_TOWERS}
        point = {name: given[name] for name in given if name not in catalog.unused(given)}
        used |= set(point)
        if not point.get("freeze") or point.get("split") in (0, 1):
            point.pop("freeze", None)
        if point.get("split") == "auto":
            del point["split"]
        if point["method"] == "hybrid" and point.get("split") == 0:
            point = {name: value for name, value in point.items() if not name.startswith("label_")}
        # This refuses bad settings now.
        trainer = catalog.make_trainer(catalog.make_model(schema, point), point, schema)
        model = catalog.named_model(point) or ("mlp" if trainer.wants_towers else "linear")
        if point.get("wide_share") == 1:
            point = {name: point[name] for name in point if name not in catalog.TOWER_SETTINGS}
            model = "linear"
        points.append({"method": point["method"], "model": model, **point} | {"model": model})
    if idle := sorted(set(lists) - used):
        raise InputError(f"--{idle[0].replace('_', '-')} applies to none of these runs.")
    return list({name_of(point): point for point in points}.values())


# Where several models are listed, these are meant for the others.
_OF_TOWERS = set(catalog.TUNABLE) - {"method", "model", "crosses", "calibrate"}


def with_references(points: Sequence[Point]) -> list[Point]:
    """The points by model, each model's non-private reference first."""
    by_model: dict[str, list[Point]] = {}
    for point in points:
        by_model.setdefault(name_of(reference_of(point)), [reference_of(point)]).append(point)
    return [point for own in by_model.values() for point in own]


def identity_of(rows: TrainingData, budget: Budget | None) -> dict[str, str]:
    """What all runs of one sweep share."""
    return {
        "schema": identity_text(rows.schema),
        "data": rows.train.digest(),
        "times": rows.times_digest,
        "evaluation data": rows.held_out.digest() if rows.held_out else "",
        "users or downsampling": identity_text((rows.options, rows.users and rows.users.digest())),
        "budget": budget.id if budget else "",
    }


class AdsRuns:
    """Trains points on these rows. A Keras model is used again by the next run of its shape."""

    def __init__(self, rows: TrainingData) -> None:
        self._rows = rows
        self._shape = ""
        self._shared: dict[bool, Any] = {}

    def train(
        self,
        point: Point,
        repeat: int = 0,
        seed: int | None = None,
        allowance: Allowance | None = None,
        options: RunOptions | None = None,
    ) -> Run:
        options = options or RunOptions(verbose=False)
        return run(lambda start: self.job(point, start, repeat, seed, allowance), options)

    def job(
        self,
        point: Point,
        start: Start,
        repeat: int = 0,
        seed: int | None = None,
        allowance: Allowance | None = None,
    ) -> Job[Run]:
        """`point` is one of `private_points`, or its reference."""
        schema = self._rows.schema
        graphs = None if point["model"] == "linear" else self._new_towers(point, repeat)
        model = graphs.model if graphs else catalog.make_model(schema, point)
        trainer = catalog.make_trainer(model, {**point, "seed": seed})
        return central_job(trainer, self._rows, start, allowance, Watching(graphs=graphs))

    def _new_towers(self, point: Point, repeat: int) -> Any:
        """New first weights, in the model that the last run's graphs were traced for."""
        from dpads.models.beside import assign_heads
        from dpads.neural.graph_cache import GraphCache
        from dpads.runs.provenance import mark_trained, seed_keras

        seed_keras(repeat)  # They need no secrecy, and settings compare better from one start.
        new = catalog.make_model(self._rows.schema, point)
        new.adapt(self._rows.train)
        shape = name_of(reference_of(point))
        if shape != self._shape:
            self._shape = shape
            self._shared = {}
        # An empty linear part changes no result, but would slow the methods that have none.
        takes_share = "wide_share" in catalog.METHODS[point["method"]].settings
        may_have_one = takes_share and point.get("wide_share") != 0
        graphs = self._shared.setdefault(may_have_one, GraphCache(new, self._rows.schema))
        pairs = zip(graphs.model.trainable_weights, new.trainable_weights, strict=True)
        for weight, first in pairs:
            weight.assign(first)
        assign_heads(graphs.model, graphs.schema, (), ())
        mark_trained(graphs.model, False)
        return graphs


@dataclass
class AdsSweep:
    """The runs of `dpads sweep`: each one's result, its charge to a budget, and its model."""

    sweep: Sweep
    runs: AdsRuns
    budget: Budget | None = None
    keeps_best: bool = False
    seed: int | None = None

    def require_room(self, waiting: Iterable[tuple[Point, int]]) -> None:
        """Refuses, before any run is charged, a sweep that does not fit its budget as a whole."""
        if self.budget is None:
            return
        entries: list[Entry] = []
        for point, repeat in waiting:
            if point["method"] != "non-private":
                allowance, options = self._terms(point, repeat, entries)
                job = self.runs.job(point, Start(Key.new(), self.budget), allowance=allowance)
                entries += job.charge(self.budget, options.note, options.key).entries()
        self.budget.add(entries, dry_run=True)
        self.sweep.save()

    def __call__(self, point: Point, repeat: int, seed: int | None) -> Result:
        try:
            run = self.runs.train(point, repeat, seed, *self._terms(point, repeat))
        except DivergedError as error:  # That is a result, and it has its cost.
            log.warning(error)
            return {"metrics": {}, "privacy": error.privacy.to_dict()}
        id = new_run_id()
        if self.keeps_best and run.privacy.epsilon is not None:
            drop_beaten_models(self.sweep)
            run.write_release(self.sweep.model_of({"id": id}))
        facts = {"parameters": run.model.count_params(), "label_share": run.settings.get("split")}
        return {
            "id": id,
            "metrics": run.metrics,
            "privacy": run.privacy.to_dict(),
            "facts": facts,
            "reliability": getattr(run.metrics, "reliability", []),
        }

    def _terms(
        self, point: Point, repeat: int, pending: Sequence[Entry] = ()
    ) -> tuple[Allowance | None, RunOptions]:
        """With the same key, a run that was killed has the same noise and the same charge."""
        if self.budget is None or point["method"] == "non-private":
            return None, RunOptions(verbose=False)
        inputs = (*self.sweep.identity.values(), name_of(point), str(repeat), seed_check(self.seed))
        options = RunOptions(
            budget=self.budget,
            verbose=False,
            note=f"sweep {self.sweep.path} {' '.join(flags(point))}",
            key=self.sweep.key.derive(*inputs),
        )
        return None if "epsilon" in point else self.budget.share(pending), options
