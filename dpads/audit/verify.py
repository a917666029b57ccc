"""Checks a release against itself, without TensorFlow and without running anything in it."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from dpads.files import DAMAGED_ARCHIVE, read_json
from dpads.privacy.accounting.composition import (
    event_of,
    is_evaluation,
    joint_epsilon,
    loss_of,
    period_of,
    plain_total,
)
from dpads.privacy.accounting.events import NOISY_TOTALS, OUTSIDE_MECHANISMS
from dpads.privacy.accounting.filter import Tuning
from dpads.privacy.accounting.guarantee import covers
from dpads.privacy.accounting.loss import PrivacyLoss
from dpads.privacy.statements.statement import TOLD, Statement
from dpads.privacy.units import Unit, periods_of
from dpads.runs.folder import WORDS, Release

_SECRETS = ("seed", "secret", "key", "digest")
_WEIGHTS_NAME = re.compile(
    r"arr_\d+|tower_factors|preprocessing/\d+|"
    r"linear/\d+/(intercept|moduli|cell_counts|keys|weights|groups|crosses|cross_weights|support)"
)
_TOLERANCE = 1e-3  # For another release of the accountant's libraries.


def verify(path: Path) -> dict[str, list[str]]:
    """For each check, what is wrong. A release that cannot be opened is an `InputError`."""
    release = Release.open(path)
    checks: dict[str, Callable[[Release], list[str]]] = {
        "contents": _contents,
        "hashes": _hashes,
        "statement": _statement,
    }
    found = {}
    for name, check in checks.items():
        try:
            found[name] = check(release)
        except (*DAMAGED_ARCHIVE, AttributeError, ArithmeticError) as error:
            found[name] = [f"It cannot be checked: {error!r}"]
    return found


def _contents(release: Release) -> list[str]:
    found = {file.name: file for file in release.path.iterdir()}
    expected = release.files
    problems = [f"{name} does not belong in a release." for name in sorted(set(found) - expected)]
    problems += [f"{name} is missing." for name in sorted(expected - set(found))]
    problems += [
        f"{n} is not a plain file." for n, f in found.items() if f.is_symlink() or not f.is_file()
    ]
    problems += [
        f"The settings hold {name!r}." for name in _names(release.settings) if name in _SECRETS
    ]
    if WORDS in expected:
        if set(read_json(release.path / WORDS)) != {"format_version", "words", "counts"}:
            problems.append(f"{WORDS} holds something other than words and their counts.")
        return problems
    with np.load(release.path / "weights.npz", allow_pickle=False) as arrays:
        if not all(map(_WEIGHTS_NAME.fullmatch, arrays)):
            problems.append("weights.npz holds more than a model's weights.")
        elif any(
            array.dtype.kind not in "biuf" + "US" * name.startswith("preprocessing/")  # Its words.
            for name, array in arrays.items()
        ):
            problems.append("weights.npz holds something other than numbers.")
    return problems


def _hashes(release: Release) -> list[str]:
    return [f"{name} is not the file that was released." for name in release.changed_files()]


def _statement(release: Release) -> list[str]:
    privacy = release.privacy
    problems = []
    if (release.path / "PRIVACY.txt").read_text("utf-8") != f"{privacy}\n":
        problems.append("PRIVACY.txt does not say what privacy.json does.")
    if privacy.epsilon is None:
        return problems
    for phase in privacy.phases:
        event = event_of(phase)
        if not covers(event.adjacency, privacy.adjacency):
            problems.append(f"{phase['mechanism']} is accounted {event.adjacency}.")
        for name, value in event.describe().items():
            if isinstance(value, int | float) and not _agree(phase[name], value):
                problems.append(
                    f"{phase['mechanism']} states {name} {phase[name]}, and has {value}."
                )
    problems += _totals(privacy)
    problems += _unit(release)
    problems += _outside_noise(release)
    own = [p for p in privacy.phases if "run" not in p and not is_evaluation(p)]
    if not own and release.task != "personalized":  # Whose devices may have trained alone.
        problems.append("The statement lists no mechanism for this run.")
    limit = event_of(own[0]) if own else None
    if isinstance(limit, Tuning):
        tuning = release.settings["tuning"]
        own = tuning["last_run"]
        trials = [trial["phases"] for trial in tuning["trials"]]
        scores = PrivacyLoss(tuning["score_mu"] * math.sqrt(len(trials)))
        load = limit.load([scores, *map(loss_of, [*trials, own])])
        if load > 1 + _TOLERANCE or len(trials) >= limit.runs:
            problems.append(
                "The trials, their scores and the last run are past the tuning's limit."
            )
    schedule = release.settings.get("phases", {}).get("dp-sgd")
    if schedule and own[-1]["steps"] < schedule["steps"]:
        problems.append("The settings show more steps of DP-SGD than were accounted.")
    if any(each["privacy"] not in privacy.phases for each in release.private_metrics()):
        problems.append("The release has metrics whose cost is not in its statement.")
    return problems


def _outside_noise(release: Release) -> list[str]:
    """No one can recompute that epsilon. It must be the one that the release was told."""
    problems = []
    for phase in (p for p in release.privacy.phases if p["mechanism"] in OUTSIDE_MECHANISMS):
        if not any(line.startswith(TOLD) for line in release.privacy.assumptions):
            problems.append("The statement does not say that someone else added the noise.")
        if "run" in phase:
            continue
        if phase["mechanism"] == NOISY_TOTALS:
            told = sum(release.settings["totals"]["epsilons"].values())
        else:  # Of one row. A user may have more.
            told = sum(label.randomized or math.inf for label in release.schema().labels)
        if phase["epsilon"] < told * (1 - 1e-9):
            problems.append(f"{phase['mechanism']} states epsilon {phase['epsilon']}, not {told}.")
    return problems


def _unit(release: Release) -> list[str]:
    privacy = release.privacy
    problems = []
    if "unit" in release.settings and Unit.of(release.settings).name != privacy.unit:
        problems.append(f"The statement is for one {privacy.unit}, and the settings are not.")
    periods = periods_of(privacy.unit)
    for period in filter(None, map(period_of, privacy.phases)):
        if periods and periods.widened(period.start, period.end) != (period.start, period.end):
            problems.append(f"The period {period} is not made of whole periods of {periods}.")
    return problems


def _totals(privacy: Statement) -> list[str]:
    names = ("epsilon_sum", "delta_sum") if privacy.accountant else ("epsilon", "delta")
    problems = []
    for name, total in zip(names, plain_total(privacy.phases), strict=True):
        stated = getattr(privacy, name)
        if not math.isclose(stated, total, rel_tol=1e-9):
            problems.append(f"The statement says {name} {stated}, and its phases come to {total}.")
    if privacy.accountant:
        joint = joint_epsilon(privacy.phases, privacy.delta or 0)
        if not _agree(privacy.epsilon or 0, joint):
            problems.append(
                f"The statement says epsilon {privacy.epsilon}, and its phases come to {joint}."
            )
    return problems


def _agree(stated: float, computed: float) -> bool:
    return math.isclose(stated, computed, rel_tol=_TOLERANCE)


def _names(node: Any) -> set[str]:
    if isinstance(node, dict):
        return {*node, *_names(list(node.values()))}
    return {name for item in node for name in _names(item)} if isinstance(node, list) else set()
