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
    from dpads.data.storage.sources import Sources
    from dpads.methods.trainer import Trainer

log = logging.getLogger(__name__)


@click.command()
@options.data
@click.option("--out", type=options.PATH, required=True, help="A new folder for the run.")
@options.schema
@train_options.method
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
    has_budget = settings["epsilon"] is not None or settings["budget"] is not None
    of_the_run = "init_from", "init_data", "budget", "cluster"
    fitting = options.take(settings, *train_options.READING, *of_the_run)
    if "init_from" not in fitting:
        options.refuse_given(["init_data"], "a run without --init-from")
    from dpads.runs.checkpoint import open_run

    strategy = None
    if os.environ.get("TF_CONFIG"):
        from dpads.neural.workers import strategy_from_environment

        strategy = strategy_from_environment()
    # The folder comes before the slow imports, so that a kill during them leaves a run to resume.
    with nullcontext(out) if strategy else open_run(out, resume, finished_too=True) as folder:
        from dpads.data.storage.sources import find_sources

        sources = find_sources(data, stores=True)
        trainer = _make_trainer(sources, schema, fitting.get("init_from"), settings)
        if trainer.private and not (has_budget or trainer.schema.is_randomized):
            raise InputError("Private training needs a budget, such as --epsilon 4.")
        run = trainer.fit(
            sources,
            eval_data or None,
            out=folder,
            resume=resume,
            checkpoint_seconds=checkpoint_every,
            strategy=strategy,
            **fitting,
        )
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
