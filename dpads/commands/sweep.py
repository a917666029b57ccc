"""`dpads sweep` and `dpads tune`, which take the options of `dpads train` as lists."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import click

from dpads.commands import options, sweep_options, train_options
from dpads.commands.output import columns, emit, saved, table
from dpads.commands.train import train
from dpads.errors import InputError
from dpads.methods.catalog import TUNABLE

log = logging.getLogger(__name__)

_LISTS = ("epsilon", "delta", *TUNABLE)


@click.command()
@options.data
@options.schema
@train_options.reading
@sweep_options.lists(
    (str(param.name), param.type) for param in train.params if param.name in _LISTS
)
@sweep_options.shared
@options.config
def sweep(
    data: tuple[Path, ...],
    schema: str | None,
    eval_data: tuple[Path, ...],
    out: Path,
    repeats: int,
    seed: int | None,
    budget: Path | None,
    keep_best: bool,
    as_json: bool,
    **lists: Any,
) -> None:
    """Train at every combination of settings, and report.

    The options of `dpads train` take comma lists here.

    It evaluates on --eval-data, or else on a --holdout: by default time:0.2 if DATA has a public
    time, and else 0.2. Each model also gets a reference run without privacy. To release a tuned
    model, see `dpads tune`.
    """
    from dpads.data.ads.reader import choose_schema
    from dpads.data.selection import Lottery
    from dpads.data.storage.sources import find_sources
    from dpads.methods.rows import DataOptions
    from dpads.methods.unit_choice import settled
    from dpads.privacy.randomness import Key
    from dpads.reports.page import columns_by_role
    from dpads.runs.budget import open_budget
    from dpads.runs.migrations import as_started
    from dpads.runs.token_rules import following_inputs
    from dpads.sweeps import ads
    from dpads.sweeps.holdout import default_holdout
    from dpads.sweeps.record import Sweep, flags, is_sweep, open_sweep

    reading = options.take(lists, *train_options.READING)
    earlier = Sweep.read(out) if is_sweep(out) else None
    sources = find_sources(data, stores=True)
    chosen = following_inputs(choose_schema(sources, schema), sources)
    if earlier:
        chosen = as_started(chosen, earlier.identity, earlier.is_upgraded)
    limit = open_budget(budget)
    points = ads.private_points(chosen, options.take(lists, *lists))
    for point in points:
        if not ("epsilon" in point or point["method"] == "non-private" or (limit and limit.runs)):
            raise InputError(f"--method {point['method']} needs budgets, such as --epsilon 1,4.")

    if not eval_data and "holdout" not in reading:
        began = earlier.identity.get("users or downsampling", "") if earlier else ""
        reading["holdout"] = str(default_holdout(sources, chosen, began))
    is_private = any(point["method"] != "non-private" for point in points)
    data_options = settled(
        DataOptions(**reading, keeps_features=bool(earlier and earlier.is_upgraded)),
        chosen,
        private=is_private,
        begun=earlier.unit if earlier else None,
        budget=limit,
    )
    read = partial(data_options.read, sources, eval_data or None, chosen, timed=bool(limit))
    new_lottery = Lottery(Key.new(seed).derive("rows"))
    rows = read(earlier.lottery if earlier else new_lottery)
    if is_private:
        rows.announce_unit()
    points = ads.with_references(points)
    evaluation = [word for path in eval_data for word in ("--eval-data", str(path))]
    spelled = {"schema": schema, **rows.unit.settings(), **data_options.unit_record(), **reading}
    fixed = flags(options.take(spelled, *spelled))
    command = ["dpads", "train", *map(str, data), *evaluation, *fixed]
    with open_sweep(out, "train", command, ads.identity_of(rows, limit)) as opened:
        waiting = opened.waiting(points, repeats)
        if waiting and rows.lottery.assumptions:  # No new run is made on rows that need more.
            rows = read(new_lottery)
            log.warning(f"An earlier dpads chose the rows of {out} by place. New runs get others.")
        opened.lottery = rows.lottery
        opened.unit = data_options.unit_record()
        opened.identity = ads.identity_of(rows, limit)
        runs = ads.AdsSweep(opened, ads.AdsRuns(rows), limit, keep_best, seed)
        runs.require_room(waiting)
        opened.run(points, repeats, seed, runs)
        about = {
            "Log": ", ".join(map(str, data)),
            "Rows": f"{len(rows.train):,} to train on, {len(rows.held_out or ()):,} to evaluate on",
            **columns_by_role(chosen),
        }
        sweep_options.report(opened, about, keep_best, as_json)


@click.command()
@options.data
@click.option("--out", type=options.PATH, required=True, help="A new folder for the run.")
@click.option("--epsilon", type=float, help="For all trials, the choice and the last run together.")
@click.option("--delta", type=float, help="[default: the budget's, or below 1 / units]")
@options.schema
@train_options.reading
@sweep_options.lists((str(p.name), p.type) for p in train.params if p.name in TUNABLE)
@options.budget
@options.resume
@options.seed
@options.config
@options.as_json
def tune(
    data: tuple[Path, ...], out: Path, eval_data: tuple[Path, ...], as_json: bool, **given: Any
) -> None:
    """Choose settings and train the best, all within one epsilon.

    The options of `dpads train` take comma lists here.

    Trials are scored on --eval-data, or else on a --holdout: by default time:0.2 if DATA has a
    public time, and else 0.2. Without lists, it tries the linear model and three kinds of towers.
    With just --model linear, it tries three numbers of crosses.
    """
    from dpads.runs.checkpoint import require_openable

    require_openable(out, given["resume"])
    from dpads.sweeps import tuning
    from dpads.sweeps.record import flags

    grid = options.take(given, *TUNABLE)
    run = tuning.tune(data, grid=grid, validation_data=eval_data or None, out=out, **given)
    found = run.settings["tuning"]
    trials = [{name: each[name] for name in ("settings", "score")} for each in found["trials"]]
    lines = [
        [
            "diverged" if trial["score"] is None else f"{trial['score']:.4f}",
            " ".join(flags(trial["settings"])),
            "chosen" if flags(trial["settings"]) == flags(found["chosen"]) else "",
        ]
        for trial in trials
    ]
    result = {"run": str(out), "chosen": found["chosen"], "trials": trials, "metrics": run.metrics}
    result["model"] = run.settings["model"]
    emit(
        as_json,
        result | {"privacy": run.privacy.to_dict()},
        run.privacy.summary(),
        columns([["private AUC", "trial", ""], *lines]),
        table(run.metrics),
        saved(out, run.privacy),
    )
