"""`dpads train`."""

import logging
import os
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dpads.commands import options, train_options
from dpads.commands.output import emit, saved, table
from dpads.errors import InputError
from dpads.methods import catalog

if TYPE_CHECKING:
    from dpads.data.schema import Schema
    from dpads.data.storage.sources import Data, Sources
    from dpads.methods.trainer import Trainer
    from dpads.runs.released.ad_model import Run

log = logging.getLogger(__name__)


@click.command()
@options.data
@click.option("--out", type=options.PATH, required=True, help="A new folder for the run.")
@options.schema
@train_options.method
@click.option("--totals", type=options.DATA, multiple=True, help="Learn from these, not labels.")
@click.option("--plan", type=options.PATH, help="Of the totals; see `dpads totals`.")
@click.option("--added-by", metavar="NAME", help="Who added the totals' noise, for the statement.")
@train_options.reading
@train_options.model
@train_options.optimization
@options.init_from("same")
@options.budget
@options.cluster
@options.resume
@options.checkpoint_every
@options.seed
@options.config
@options.as_json
def train(
    data: tuple[Path, ...],
    out: Path,
    schema: str | None,
    eval_data: tuple[Path, ...],
    resume: bool,
    checkpoint_every: float | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Train an ad model, and state its guarantee. DATA is files, a folder or a store."""
    of_totals = {name: settings.pop(name) for name in ("totals", "plan", "added_by")}
    from dpads.runs.checkpoint import open_run

    strategy = None
    if os.environ.get("TF_CONFIG") and not any(of_totals.values()):
        from dpads.neural.workers import strategy_from_environment

        strategy = strategy_from_environment()
    # The folder comes before the slow imports, so that a kill during them leaves a run to resume.
    with nullcontext(out) if strategy else open_run(out, resume, finished_too=True) as folder:
        common: Any = {"validation_data": eval_data or None, "out": folder, "resume": resume}
        if any(of_totals.values()):
            run = _fit_totals(data, schema, settings, **of_totals, **common)
        else:
            common |= {"checkpoint_seconds": checkpoint_every, "strategy": strategy}
            run = _fit(data, schema, settings, **common)
    wrote = strategy is None or strategy.extended.should_checkpoint
    result = {"run": str(out), "model": run.settings["model"], "metrics": run.metrics}
    emit(
        as_json,
        {**result, "rows_used": run.rows_used, "privacy": run.privacy.to_dict()},
        f"Trained {run.title}, by {run.settings['method']}.",
        run.privacy.summary(),
        table(run.metrics),
        wrote and saved(out, run.privacy),
    )


def _fit(data: "Data", schema: str | None, settings: dict[str, Any], **more: Any) -> "Run":
    from dpads.data.storage.sources import find_sources

    has_budget = settings["epsilon"] is not None or settings["budget"] is not None
    of_the_run = "init_from", "init_data", "budget", "cluster"
    fitting = options.take(settings, *train_options.READING, *of_the_run)
    if "init_from" not in fitting:
        options.refuse_given(["init_data"], "a run without --init-from")
    sources = find_sources(data, stores=True)
    trainer = _make_trainer(sources, schema, fitting.get("init_from"), settings)
    if trainer.private and not (has_budget or trainer.schema.is_randomized):
        raise InputError("Private training needs a budget, such as --epsilon 4.")
    return trainer.fit(sources, **fitting, **more)


def _fit_totals(
    data: "Data",
    schema: str | None,
    settings: dict[str, Any],
    totals: tuple[Path, ...],
    plan: Path | None,
    **more: Any,
) -> "Run":
    from dpads.data.schema import Schema
    from dpads.methods.from_totals import fit_totals
    from dpads.totals.plan import TotalsPlan

    if not (totals and plan):
        raise InputError("Training on totals needs both --totals and their --plan.")
    planned = TotalsPlan.load(plan)
    if settings.pop("epsilon") not in (None, planned.epsilon):
        raise InputError(f"The totals' epsilon is their plan's, {planned.epsilon:g}.")
    budget = settings.pop("budget")
    del settings["seed"], settings["delta"]  # It adds no noise, and its delta of 0 meets any.
    if settings["model"] == "linear":
        del settings["model"]
    options.refuse_unused(settings, "a linear model that is fitted to totals")
    chosen = Schema.load(schema) if schema else None
    return fit_totals(data, planned, totals, schema=chosen, budget=budget, **more)


def take_model(schema: "Schema", settings: dict[str, Any], default: str | None = None) -> Any:
    """The model that its options describe, if they do. They are removed from `settings`."""
    given = options.take(settings, *(name for name in catalog.MODEL_SETTINGS if name in settings))
    if default:
        given.setdefault("model", default)
    idle = catalog.unused(given)
    options.refuse_unused(dict.fromkeys(idle, True), f"--model {catalog.named_model(given)}")
    return catalog.make_model(schema, given)


def _make_trainer(
    data: "Sources", schema: str | None, parent: Path | None, settings: dict[str, Any]
) -> "Trainer":
    from dpads.data.ads.reader import choose_schema
    from dpads.methods.warm_start import require_continuable
    from dpads.models.stored import LINEAR_CLASS
    from dpads.runs.folder import Release

    release = Release.open(parent) if parent else None
    chosen = choose_schema(data, schema) if schema or not release else release.schema()
    if release:
        require_continuable(release, chosen)
        if release.model.class_name != LINEAR_CLASS:
            own = {name: settings[name] for name in catalog.MODEL_SETTINGS}
            options.refuse_unused(own, "--init-from, which brings its own towers")
    model = take_model(chosen, settings)
    log.info(
        f"The schema {chosen.name!r} has {len(chosen.public)} public and {len(chosen.sensitive)} "
        "sensitive features."
    )
    given = {name: value for name, value in settings.items() if value is not None}
    if "method" not in given:
        catalog.announce_default_method(given)
        given["method"] = catalog.default_method(given)
    if given["method"] == "rr":
        given.pop("delta", None)  # Its delta is 0, which meets any.
    idle = [name for name in catalog.unused(given) if given[name] is not False]
    options.refuse_unused(dict.fromkeys(idle, True), f"--method {given['method']}")
    return catalog.make_trainer(model, given, chosen)
