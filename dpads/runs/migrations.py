"""Brings what earlier releases stored to today's form. No other module knows the old forms.

Each function takes version 1 of a format, as commits 06e364e and 6f25934 wrote it.
"""

import ast
import hashlib
import json
import re
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpads.data.schema import Schema, name_key
from dpads.data.selection import Lottery
from dpads.data.table import Table
from dpads.errors import InputError
from dpads.linear.features import cross_shape
from dpads.linear.model import USUAL_CROSSES, ColumnTable, Cross, Head, stored_heads
from dpads.models.stored import LINEAR_CLASS, TOWER_FACTORS, StoredModel
from dpads.privacy.randomness import Key
from dpads.runs.identity import identity_text

# Schemas


def as_started(schema: Schema, identity: Mapping[str, str], is_upgraded: bool) -> Schema:
    """`schema` as the run or the sweep of this identity read its data when it began.

    Under version 1, NA was an id also in the built-in schemas, and no cell in doubt was refused.
    """
    if is_upgraded:
        schema = replace(schema, null_words=False, strict=False)
    earlier = (replace(schema, token_rules=rules) for rules in range(1, schema.token_rules))
    return next((s for s in earlier if identity_text(s) == identity.get("schema")), schema)


def began_with_user_ids(identity: Mapping[str, str]) -> bool:
    """Whether the federated run of this identity took the user's id as a feature."""
    return "schema" in identity and "unread=" not in identity["schema"]


# Units

_ROWS_PER_USER = 8
_READING = re.compile(r"Reading\(holdout=.*?, negative_rate=[^)]*\)")


def _reading(text: str, schema: str) -> dict[str, Any]:
    """The data options in an identity's `text`, with the unit spelled out as it is today.

    A run was by row unless an option was about users, and then kept 8 rows of each by default.
    """
    reading = _parsed(_READING.findall(text)[0])
    name = reading["user_column"]
    if name is None and reading["max_rows_per_user"] is None:
        return reading
    for column in _parsed(schema)["columns"]:
        if name_key(column["name"]) == name_key(name) if name else column["kind"] == "user":
            reading["user_column"] = column["name"]
    return {**reading, "max_rows_per_user": reading["max_rows_per_user"] or _ROWS_PER_USER}


def _unit_record(reading: Mapping[str, Any]) -> dict[str, Any]:
    return {name: reading.get(name) for name in ("user_column", "period", "max_rows_per_user")}


# Budgets and sweeps

FIRST_FEDERATED_MODEL = "mlp"  # Of a sweep of federated ads that names none.


def upgrade_budget(db: sqlite3.Connection) -> None:
    """From version 1, whose entries do not say which columns their runs protect, or version 2.

    Neither had a Rényi filter. Their other filters hold all of delta, and may have been counted on
    already, so it gets none.
    """
    db.execute("CREATE TABLE filter (renyi_share REAL NOT NULL)")
    db.execute("INSERT INTO filter VALUES (0)")
    for id, text in db.execute("SELECT id, entry FROM entries").fetchall():
        with suppress(ValueError, TypeError, KeyError):  # A damaged entry is reported when read.
            entry = {"roles": {}, **json.loads(text)}
            entry["cost"]["divergence_slack"] = entry["cost"]["slack"]
            db.execute("UPDATE entries SET entry = ? WHERE id = ?", (json.dumps(entry), id))


def upgrade_sweep(stored: dict[str, Any]) -> dict[str, Any]:
    """The default model was called mlp, also where only its linear part was trained.

    The first release's runs have no id, and are known by their place and their time.
    """
    for result in stored["results"]:
        mechanisms = [phase["mechanism"] for phase in result["privacy"]["phases"]]
        is_usual_reference = result["settings"] == {"method": "non-private", "model": "mlp"}
        has_id = "id" in result  # As in the first release that had a linear part.
        known_by = json.dumps([result.get(name) for name in ("settings", "repeat", "seconds")])
        result.setdefault("id", hashlib.sha256(known_by.encode()).hexdigest()[:16])
        if mechanisms == ["gaussian-sums"] or (is_usual_reference and has_id):
            result["settings"]["model"] = "linear"
    identity: dict[str, Any] = {**stored["identity"], "times": None}
    unit = {}
    if stored["task"] == "train":
        text = identity["users or downsampling"]
        reading = _reading(text, identity["schema"])
        options = ", ".join(f"{name}={value!r}" for name, value in reading.items())
        identity["users or downsampling"] = _READING.sub(lambda _: f"Reading({options})", text)
        unit = _unit_record(reading)
    return {**stored, "identity": identity, "unit": unit, "is_upgraded": True}


@dataclass(frozen=True)
class PlaceLottery(Lottery):
    """Chooses rows by their places, to finish what began so."""

    key: Key = Key(b"")  # noqa: RUF009
    assumptions = ("Nothing about the order of the rows gives away a label or a sensitive value.",)

    def tickets(self, table: Table, owners: np.ndarray | None = None) -> np.ndarray:
        shuffled = np.random.default_rng(0).permutation(len(table))
        return shuffled if owners is None else np.argsort(shuffled)


# Releases

# The settings of a built-in model that had other defaults.
FIRST_TOWERS = {"grids": [1.5], "activation": "elu", "gain": 8.0}


def upgrade_settings(settings: dict[str, Any], task: str) -> dict[str, Any]:
    """A user's own ad model without this setting was trained with its output as a logit."""
    return {"probability_by_range": False, **settings} if task == "ads" else settings


def upgrade_model(stored: StoredModel, settings: Mapping[str, Any]) -> StoredModel:
    """The linear part was a layer of the towers' model, even if the towers were never trained."""
    weights, named = _without_wide_layers(stored.weights)
    if named and list(settings.get("phases", ())) == ["wide"] and not named[TOWER_FACTORS].any():
        del named[TOWER_FACTORS]
        return StoredModel({"class_name": LINEAR_CLASS, "config": {}}, (), named, stored.source)
    return replace(stored, weights=weights, named=named)


def unused_towers(stored: StoredModel) -> StoredModel:
    """Those that `upgrade_model` leaves out. Devices may have begun to train them."""
    return replace(stored, weights=_without_wide_layers(stored.weights)[0])


# The variables of one such layer, in order, each with its kind of number and its number of axes.
_WIDE_LAYER = {
    "intercept": "f0", "sizes": "i1", "lows": "f1", "scales": "f1", "first_cells": "i1",
    "codes": "i1", "weights": "f1", "groups": "i2", "buckets": "i2", "crossed_columns": "i2",
    "crossed_views": "i2", "crossed_sizes": "i2", "cross_weights": "f1", "tower_factor": "f0",
}  # fmt: skip


def _without_wide_layers(arrays: Sequence[np.ndarray]) -> tuple[list, dict[str, np.ndarray]]:
    """The other arrays, and those of the layers in today's form."""
    others = list(arrays)
    layers = []
    start = 0
    while start < len(others):
        own = others[start : start + len(_WIDE_LAYER)]
        if [f"{array.dtype.kind}{array.ndim}" for array in own] == list(_WIDE_LAYER.values()):
            layers.append(dict(zip(_WIDE_LAYER, own, strict=True)))
            del others[start : start + len(own)]
        else:
            start += 1
    if all((layer["sizes"] == 1).all() for layer in layers):  # None has been fitted.
        return others, {}
    factors = np.array([layer["tower_factor"] for layer in layers], np.float32)
    return others, {**stored_heads(list(map(_head, layers))), TOWER_FACTORS: factors}


def _head(layer: Mapping[str, np.ndarray]) -> Head:
    by_cell = (np.split(layer[n], layer["first_cells"][1:]) for n in ("codes", "weights", "groups"))
    columns = []
    for size, low, scale, codes, weights, groups in zip(
        layer["sizes"], layer["lows"], layer["scales"], *by_cell, strict=True
    ):
        if scale:  # A number had an unused cell before that of a missing value.
            edges = _edges(weights.size - 3, low, scale)
            columns.append(ColumnTable(0, edges, weights[1:], groups[1:].T))
        else:
            columns.append(ColumnTable(int(size), codes[1:], weights, groups.T))
    crosses = []
    by_cross = np.split(layer["cross_weights"], np.cumsum(layer["crossed_sizes"].prod(1)))
    for number, sizes in list(enumerate(layer["crossed_sizes"]))[1:]:
        crossed = np.stack([layer["crossed_columns"][number], layer["crossed_views"][number]], 1)
        parts = tuple(map(tuple, crossed[sizes > 1].tolist()))
        used = cross_shape(parts, [columns[column] for column, _ in parts])
        weights = by_cross[number].reshape(sizes[sizes > 1])[tuple(map(slice, used))]
        crosses.append(Cross(parts, weights))
    return Head(columns, crosses, float(layer["intercept"]))


def _edges(count: int, low: np.float32, scale: np.float32) -> np.ndarray:
    """Where floor((x - low) * scale), in float32, first reaches 1, 2 and so on; by bisection."""
    below = np.full(count, -1e3)
    above = np.full(count, 1e3)
    for _ in range(40):
        middle = (below + above) / 2
        has_reached = np.floor((middle.astype(np.float32) - low) * scale) > np.arange(count)
        below = np.where(has_reached, below, middle)
        above = np.where(has_reached, middle, above)
    return above.astype(np.float32)


# Checkpoints

_MOST_DEVICES_OF_LEAST_TABLES = 23_000


def upgrade_checkpoint(header: dict[str, Any], arrays: list[np.ndarray]) -> dict[str, Any]:
    """The fields of today's `Checkpoint`. An entry of None in an identity is not compared."""
    identity = dict(header["identity"])
    progress = header.get("progress", {})
    secret = bytes.fromhex(header["secret"])
    fields = {"identity": identity, "secret": secret, "history": header["history"]}
    is_tuning = "evaluation data" in identity
    is_central = "scale" in progress
    reading = {}
    if is_tuning or is_central:
        reading = _reading(identity["settings"], identity["schema"])
        progress["unit"] = _unit_record(reading)
    if is_central:
        _, texts = _parsed(identity["settings"])
        stages = {"linear" if name == "wide" else name: _stage(name, text) for name, text in texts}
        users = {stage.pop("users") for stage in stages.values() if "users" in stage}
        trained = [stage.pop("trained") for stage in stages.values() if "trained" in stage]
        progress["first stages"] = stages
    if is_tuning or (is_central and not progress["steps"] and identity["callbacks"] == "False"):
        # Nothing of it can have been seen. It starts again with new noise, and keeps its charge.
        names = ("charge", "first stages", "unit") if "charge" in progress else ("unit",)
        kept = {name: progress[name] for name in names if name in progress}
        new_secret = Key(secret).derive("version 2").secret
        return {
            "identity": {},
            "secret": new_secret,
            "history": [],
            "arrays": [],
            "progress": kept,
        }
    if "frozen weights" in identity:
        return _simulation({**fields, "arrays": arrays, "progress": progress})
    if not is_central:  # It is a campaign's. The first release added its stages' epsilons.
        progress = {
            "is_joint": False,
            "is_relaid": "'wide': [[" in identity["settings"],
            **progress,
        }
        identity["settings"] = re.sub(r"'wide': \[[][\d, ]*\], ", "", identity["settings"])
        return {**fields, "arrays": arrays, "progress": progress}

    weights, named = _without_wide_layers(arrays)
    if identity["callbacks"] == "True" and _is_before_a_fit(progress["steps"], stages):
        raise InputError(
            "an earlier dpads stopped it in a linear fit that its callbacks may have seen, and "
            "that fit cannot be repeated with the same noise"
        )
    progress |= {"lottery": "by place", "seed inputs": [identity["model"], *(t for _, t in texts)]}
    identity |= {
        "settings": json.dumps({"version": 2, "stages": stages}, sort_keys=True),
        "holdout, users or downsampling": json.dumps(reading, sort_keys=True),
        "users": (users.pop() or "") if users else None,
        "times": None,
        "trained weights": json.dumps(trained),
        "model": identity["model"] if len(weights) == len(arrays) else None,
    }
    if list(stages) == ["linear"] and not named.get(TOWER_FACTORS, np.zeros(1)).any():
        named.pop(TOWER_FACTORS, None)
        weights = []
    return {**fields, "arrays": weights, "named": named, "progress": progress}


def _simulation(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a federated simulation's checkpoint, whose parts came one by one."""
    identity = {"model": None, "vocabulary runs": "", "recipe": "", **fields["identity"]}
    identity["population"] = re.findall(r"population=(\d+)", identity["privacy settings"])[0]
    progress = {"draws_by_pack": True, "inherits": False, "pretrained": 0, **fields["progress"]}
    if identity.get("first weights"):
        # The parent's digest settles these two, which may have covered a wide layer.
        identity |= {"frozen weights": None, "model": None}
    sends_nothing = (
        "'LocalOnly'" in identity["training settings"]
        and "strategy=None" in identity["privacy settings"]
    )
    if sends_nothing and int(identity["population"]) > _MOST_DEVICES_OF_LEAST_TABLES:
        # The tables' size showed the number of devices. Nothing was spent, so it starts again.
        identity |= {"training settings": None, "frozen weights": None, "model": None}
        fields = {**fields, "arrays": [], "history": []}
    return {**fields, "identity": identity, "progress": progress}


def _stage(name: str, text: str) -> dict[str, Any]:
    """A stage's part of `Plan.identity`, with its users' digest and what it trained."""
    if name == "wide":
        (_, mu, _, _, users), (calibrates, _) = _parsed(text.replace(")(", "), ("))
        return {"mu": mu, "calibrates": calibrates, "crosses": USUAL_CROSSES, "users": users}
    values = _parsed(text)
    if name == "blend":
        return {"mu": values[1]}
    if name == "dp-sgd":
        plan, schedule, shapes, engine, lazy, users = values
        own = {"plan": plan, "schedule": schedule, "engine": engine}
        if engine != "fast":
            own["lazy_noise"] = False
        return {**own, "trained": [shapes, lazy], "users": users}
    if name == "label-dp":
        return {"plan": values[0], "schedule": values[1]}
    return {"schedule": values}


def _is_before_a_fit(done: int, stages: Mapping[str, Mapping[str, Any]]) -> bool:
    for stage in stages.values():
        if done == 0:
            return "mu" in stage
        done -= stage["schedule"]["steps"] if "schedule" in stage else 1
    return False


def _parsed(text: str) -> Any:
    """Settings from text like that of `repr`: a call becomes a dict, and a tuple a list."""

    def value(node: ast.expr) -> Any:
        if isinstance(node, ast.Call):
            return {each.arg: value(each.value) for each in node.keywords}
        if isinstance(node, ast.Tuple | ast.List):
            return list(map(value, node.elts))
        return float(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)

    is_outermost = text.startswith("(Reading(")  # Its stages are texts, which must stay whole.
    plain = text if is_outermost else re.sub(r"<Adjacency\.\w+: ('[\w-]+')>", r"\1", text)
    return value(ast.parse(plain, mode="eval").body)


def first_stages(progress: Mapping[str, Any]) -> Mapping[str, Any]:
    """The stages of a run with this progress, if it began with towers of other defaults."""
    stages = progress.get("first stages", {})
    return stages if any("schedule" in stage for stage in stages.values()) else {}


def lottery_of(progress: Mapping[str, Any], key: Key) -> Lottery:
    """The lottery of a run with this progress."""
    return PlaceLottery() if progress.get("lottery") == "by place" else Lottery(key)
