"""`fit_totals`: a run whose labels are noisy totals that someone else has measured."""

import json
import logging
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import numpy as np

from dpads.data.ads.reader import columns_for, read_table
from dpads.data.ads.schema_difference import schema_difference
from dpads.data.schema import Schema
from dpads.data.shards import Shards
from dpads.data.storage.sources import Data
from dpads.data.table import Table, digest_of
from dpads.errors import InputError
from dpads.linear.model import LinearModel
from dpads.methods.learner import Learner
from dpads.metrics import warn_unless_informative
from dpads.privacy.accounting.composition import Ledger
from dpads.privacy.accounting.events import NOISY_TOTALS, OutsideNoise
from dpads.privacy.statements import lineage
from dpads.privacy.statements.statement import PLANNED_TABLES, TOLD, Statement, round_up
from dpads.privacy.units import Unit
from dpads.progress import progress_bar
from dpads.runs.budget import BudgetSource, require_continued
from dpads.runs.charge import marked
from dpads.runs.checkpoint import Checkpoint, OpenRun
from dpads.runs.parent import column_digests
from dpads.runs.released.ad_model import Run
from dpads.runs.run import Job, RunOptions, SimpleStage, Start, run
from dpads.totals.fit import BucketSums, fit_head_to_totals
from dpads.totals.plan import SEEDED_SIMULATION, TotalsPlan
from dpads.totals.received import Totals
from dpads.workers import Workers

log = logging.getLogger(__name__)

_UNNAMED = "the service that returned the totals"
# Tables that agree by a smaller chance are taken to have no noise.
_UNLIKELY, _UNLIKELY_IF_NAMED = 0.1, 1e-5


def fit_totals(
    data: Data,
    plan: TotalsPlan | str | PathLike[str],
    totals: Data,
    *,
    schema: Schema | None = None,
    added_by: str | None = None,
    validation_data: Data | None = None,
    budget: BudgetSource | None = None,
    out: str | PathLike[str] | OpenRun | None = None,
    resume: bool = False,
    verbose: bool = True,
) -> Run:
    """Fits a `LinearModel` to noisy totals. It reads no label and no sensitive column of `data`.

    The arguments that are not listed here are those of a trainer's `fit`.

    Args:
        data: the impressions that the totals are of: all of them, and no others.
        plan: a `TotalsPlan`, or its file.
        totals: files or DataFrames with the columns table, bucket and total.
        schema: says how `data` is written, if not as the plan's rows were.
        added_by: who added the noise, for the statement.
    """
    plan = plan if isinstance(plan, TotalsPlan) else TotalsPlan.load(plan)
    if schema and (difference := schema_difference(plan.schema, schema)):
        raise InputError(f"The plan was made for another schema: {difference}.")
    schema = replace(schema or plan.schema, token_rules=plan.schema.token_rules)
    if plan.origin:
        require_continued(plan.origin.privacy, f"The plan's earlier run {plan.origin.run}", budget)

    def prepare(start: Start) -> Job[Run]:
        received = Totals.read(totals, plan)
        workers = Workers(start.scratch)
        rows = read_table(data, schema, plan.wanted, workers)
        digests = column_digests(rows, schema)
        rows = Table(rows.public, np.empty((len(rows), 0), np.float32))
        held_out = None
        if validation_data is not None:
            wanted = columns_for(schema, sensitive=False)
            held_out = read_table(validation_data, schema, wanted, workers, for_training=False)
        sums = BucketSums(plan, rows, Shards.of(rows, workers=workers))
        received.require_possible(plan, [sums.counts[own] for own in sums.places])
        statement = marked(_statement(plan, received, len(rows), added_by), start.budget)
        if origin := plan.origin:
            statement = lineage.after(
                statement, origin.privacy, origin.run, origin.relation, PLANNED_TABLES
            )
        identity = {
            "data": rows.digest(),
            "plan": json.dumps(plan.to_dict()),
            "totals": digest_of(received.values),
        }
        if start.saved:
            start.saved.require_same(identity, start.folder.path if start.folder else "the run")
        learner = Learner(LinearModel(schema), schema)

        def steps(_: int) -> Generator[None, None, None]:
            with progress_bar("linear", None, verbose, unit="steps") as bar:
                learner.assign([fit_head_to_totals(sums, received, bar)], [1.0])
            yield

        def checkpoint(done: int) -> Checkpoint:
            own: Any = {
                "identity": identity,
                "secret": start.key.secret,
                "progress": {"steps": done},
            }
            return replace(learner.state(), **own)

        def release(stated: Statement) -> Run:
            scorer = learner.finish(sensitive=False)
            metrics = scorer.evaluate(held_out, workers) if held_out else None
            warn_unless_informative(metrics)
            settings = {"method": "totals", "rows": len(rows), "reads_sensitive": False}
            settings |= {**Unit().settings(), "totals": _record(plan, received)}
            released = Run(learner.model, schema, stated, settings, metrics, rows_used=len(rows))
            released._data_digests = (digests,)
            return released

        done = start.saved.progress["steps"] if start.saved else 0
        stage = SimpleStage("linear", 1, steps, checkpoint)
        training = partial(learner.training, start.saved)
        return Job(statement, [stage], done, release, schema=schema, training=training)

    options = RunOptions(out, resume, budget=budget, note="train on totals", reopens_finished=True)
    return run(prepare, options)


def _record(plan: TotalsPlan, totals: Totals) -> dict:
    return {"batches": totals.batches, "epsilons": {t.name: t.epsilon for t in plan.tables}}


def _statement(plan: TotalsPlan, totals: Totals, rows: int, added_by: str | None) -> Statement:
    who = added_by or " and ".join(totals.added_by)
    if not who.isprintable():
        raise InputError(f"Who added the noise must be plain text, not {who!r}.")
    if totals.chance < (_UNLIKELY_IF_NAMED if who else _UNLIKELY):
        unless = (
            "" if totals.chance < _UNLIKELY_IF_NAMED else " If it has, name it with --added-by."
        )
        log.warning(
            "The tables add up to the very same number, so they lack the plan's noise, and this "
            f"run is not private. A clean room must add the noise itself.{unless}"
        )
        return Statement.not_private()
    who = who or _UNNAMED
    event = OutsideNoise(NOISY_TOTALS, plan.epsilon, who)
    label = plan.schema.label.name
    public = ", ".join(plan.buckets)
    return Statement.of(
        Ledger(event.adjacency, (event,)),
        unit="row",
        scope={
            "setting": "label differential privacy, from noisy totals.",
            "neighbours": f"two logs of {rows:,} rows that differ in one row's label.",
            "protected": f"{label}.",
            "noise": f"it was added by {who}. dpads was told epsilon {round_up(plan.epsilon)} for "
            f"all {len(plan.tables)} tables together. It added none, and saw no row's label.",
            "output": "the release, which follows from the totals and the public columns alone.",
        },
        assumptions=[
            f"{TOLD} Each total must have Laplace noise of its table's scale in the plan, or "
            "other noise of no larger an epsilon, and no delta.",
            "Each row is in one batch, and is counted once in each table. Whether a bucket has a "
            "total depends on its noisy total and on public columns alone.",
            "No public column gives away a label.",
        ],
        not_covered=[
            "A user with several rows, unless whoever added the noise bounds each user's part, as "
            "a browser does for each week.",
            f"The public columns, which the model may reveal: {public}.",
            "The presence of a row, and the number of rows.",
        ],
        seeded=SEEDED_SIMULATION in totals.added_by,
    )
