import json
import logging
from dataclasses import replace

import numpy as np
import pytest

import dpads
from dpads import Schema
from dpads.methods.hybrid import TwoPhases
from dpads.methods.plan import PublicFacts, TowerFacts
from tests.helpers import SCHEMA, make_frame

LOG = Schema.display_ads()
LARGE = PublicFacts(LOG, rows=2_000_000, units=2_000_000)
ALL_PUBLIC, NONE_PUBLIC = (
    Schema([replace(c, role=role) if c.width else c for c in LOG.columns])
    for role in ("public", "sensitive")
)


@pytest.mark.parametrize(
    ("epsilon", "facts", "settings", "split"),
    [
        (4, {}, {}, 0.25),
        (0.5, {}, {}, 0),
        (4, {"rows": 20_000}, {}, 0),
        (4, {"most_rows": 16}, {}, 0),
        (40, {"schema": ALL_PUBLIC, "user_sizes": np.full(250_000, 8)}, {}, 1),
        (40, {"schema": ALL_PUBLIC, "user_sizes": np.full(40_000, 50)}, {}, 0.25),
        (4, {"is_warm": True}, {}, 0),
        (4, {"schema": NONE_PUBLIC}, {}, 0),
        (4, {"schema": ALL_PUBLIC}, {}, 1),
        (4, {"schema": ALL_PUBLIC}, {"clip_norm": 1}, 0.25),
        (4, {"rows": 100}, {"freeze": True}, 0.25),
    ],
)
def test_the_rule(epsilon, facts, settings, split):
    assert TwoPhases(**settings).choose_split(replace(LARGE, **facts), epsilon, False)[0] == split


def test_auto_says_why_costs_nothing_and_ignores_protected_values(caplog):
    frames = (make_frame(200), make_frame(200).assign(click=1, age=0, user="u"))
    with caplog.at_level(logging.INFO, "dpads"):
        runs = [
            dpads.Hybrid(dpads.FactorizationMachine(SCHEMA), 2, epochs=0.1).fit(f, unit="row")
            for f in frames
        ]
    assert runs[0].settings["split_reason"] == runs[1].settings["split_reason"]
    assert runs[0].settings["split_reason"] in caplog.text
    assert 1.999 < runs[0].privacy.epsilon <= 2


@pytest.mark.parametrize(
    ("epsilon", "facts", "is_kept"),
    [
        (4, {}, True),
        (2, {}, False),
        (4, {"most_rows": 20}, False),  # Its labels would cost twenty times the epsilon.
        (4, {"masked_rate": 0.2}, False),
        (4, {"units": 900}, False),
    ],
)
def test_a_run_keeps_the_plan_that_it_began_with_only_on_the_same_facts(epsilon, facts, is_kept):
    then = PublicFacts(LOG, rows=1000, units=1000, towers=TowerFacts(1.0))
    first = TwoPhases(0.5, calibrate=False).plan(then, 4, 1e-6, False)
    stored = json.loads(json.dumps(first.identity()["stages"]))
    now = replace(then, **facts)
    today = TwoPhases(0.0).plan(now, epsilon, 1e-6, False)
    begun = today.as_begun(stored, now)
    assert begun.stages == (first if is_kept else today).stages
    assert begun.choices["split"] == (0.5 if is_kept else 0)
