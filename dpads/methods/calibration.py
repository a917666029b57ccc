"""`calibrate`: a method that trains nothing, and corrects a release's slope and shift."""

import logging
import math
from dataclasses import replace
from os import PathLike
from typing import Any, Never

import numpy as np

from dpads.data.late import Moment
from dpads.data.storage.sources import Data
from dpads.errors import InputError, refuse_keywords
from dpads.methods.job import central_job
from dpads.methods.learner import Learner, Watching
from dpads.methods.plan import DelaysStage, Plan, PublicFacts, RefreshStage
from dpads.methods.rows import TrainingData
from dpads.methods.trainer import Trainer
from dpads.models.stored import LINEAR_CLASS
from dpads.privacy.accounting.calibration import Allowance
from dpads.privacy.accounting.events import GaussianSums
from dpads.privacy.accounting.guarantee import choose_delta
from dpads.privacy.statements.statement import Statement
from dpads.runs.budget import BudgetSource
from dpads.runs.checkpoint import OpenRun
from dpads.runs.folder import Release
from dpads.runs.parent import Parent, ParentSource
from dpads.runs.released.ad_model import Run, linear_model_of
from dpads.runs.run import Job, Start

log = logging.getLogger(__name__)


def calibrate(
    run: ParentSource,
    data: Data,
    epsilon: float | None = None,
    delta: float | None = None,
    *,
    validation_data: Data | None = None,
    holdout: str | float | None = None,
    unit: str | None = None,
    period: str | None = None,
    user_column: str | None = None,
    max_rows_per_user: int | None = None,
    negative_rate: float | None = None,
    as_of: Moment | None = None,
    init_data: str = "same",
    budget: BudgetSource | None = None,
    out: str | PathLike[str] | OpenRun | None = None,
    resume: bool = False,
    seed: int | None = None,
    model: Any = None,
    verbose: bool = True,
    **unknown: Never,
) -> Run:
    """Privately corrects the slope and the shift of an ad model's logits on fresh rows.

    The result is a new run whose statement includes the cost of `run`, which stays as it is. The
    arguments that are not listed here are those of a trainer and its `fit`.

    Args:
        run: a `Run`, or its folder.
        epsilon: the cost of this refresh alone. A budget that plans its runs can set it.
        unit, period, user_column, max_rows_per_user: by default those of `run`.
        negative_rate: the share of negatives that `data` kept; by default that of `run`.
        model: a newly made Keras model to take the weights, if `run` has layers of your own.
    """
    refuse_keywords("calibrate", unknown)
    release = Parent.open(run, init_data).release
    earlier = release.settings
    if negative_rate is None and (earlier.get("negative_rate") or 1) < 1:
        negative_rate = earlier["negative_rate"]
        log.warning(
            f"The data is taken to keep {negative_rate:g} of its negatives, as the run's did. For "
            "a whole log, pass --negative-rate 1."
        )
    if unit != "row":  # Also where the run's data is declared public.
        user_column = earlier.get("user_column") if user_column is None else user_column
        if max_rows_per_user is None:
            max_rows_per_user = earlier.get("max_rows_per_user")
    return _Calibration(release, model, epsilon, delta, seed).fit(
        data,
        validation_data,
        holdout=holdout,
        verbose=verbose,
        unit=unit,
        period=period,
        user_column=user_column,
        max_rows_per_user=max_rows_per_user,
        negative_rate=negative_rate,
        as_of=as_of,
        init_from=run,
        init_data=init_data,
        out=out,
        resume=resume,
        budget=budget,
    )


class _Calibration(Trainer):
    """Its plan is one stage of Gaussian sums."""

    method = "calibration"
    keeps_features = True

    def __init__(
        self,
        release: Release,
        model: Any,
        epsilon: float | None,
        delta: float | None,
        seed: int | None,
    ) -> None:
        reads_sensitive = release.settings.get("reads_sensitive", True)
        schema = release.schema()
        super().__init__(None, schema, seed, epsilon, delta, reads_sensitive=reads_sensitive)
        self._release = release
        self._given_model = model

    def plan_at(self, facts: PublicFacts, epsilon: float, delta: float, is_share: bool) -> Plan:
        # Also a model that reads no sensitive column gets Gaussian noise here, and so a delta.
        delta = delta or choose_delta(self.delta or facts.delta, facts.units)
        delays, mu = DelaysStage.before(facts, GaussianSums.calibrated(epsilon, delta).mu)
        return Plan((*delays, RefreshStage(mu)), delta, {"epsilon": epsilon})

    def plan_without_noise(self, facts: PublicFacts) -> Plan:
        return Plan((RefreshStage(math.inf),))

    def _note(self, has_folder: bool) -> str:
        return "calibrate"

    def _job(
        self, rows: TrainingData, start: Start, allowance: Allowance | None, watching: Watching
    ) -> Job[Run]:
        if not self.reads_sensitive:  # A store has those columns all the same.
            missing = np.broadcast_to(np.float32(0), rows.train.sensitive.shape)
            rows = replace(rows, train=replace(rows.train, sensitive=missing))
        job = central_job(self, rows, start, allowance, watching, self._learner(rows))
        # The weights may stay as they are, so they cannot name this run.
        # After a resume the key may be a seed's alone, so the rows have a say too.
        run_id = start.key.derive("run id", rows.digest).secret.hex()[:16]
        settings: dict[str, Any] = {"run_id": run_id}
        if not self._release.settings.get("probability_by_range", True):
            settings["probability_by_range"] = False

        def release(statement: Statement) -> Run:
            run = job.release(statement)
            run.settings |= settings
            run._seen_ids = start.parent.seen_ids if start.parent else None  # It learns no id.
            return run

        return replace(job, release=release)

    def _learner(self, rows: TrainingData) -> Learner:
        if self._release.model.class_name == LINEAR_CLASS:
            if self._given_model is not None:
                raise InputError("model= is for layers of your own, and this run is linear.")
            return Learner(linear_model_of(self._release), rows.schema)
        from dpads.methods.fixed_towers import FixedTowers

        return FixedTowers(self._release, self._given_model)
