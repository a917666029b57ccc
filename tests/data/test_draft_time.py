"""The time column that a draft chooses, and when it proposes it as public."""

import re
import tomllib

import numpy as np
import pandas as pd
import pytest

from dpads.data.ads.draft import Choices, make_draft

HOURS = pd.Series(pd.date_range("2024-01-01", periods=600, freq="h"))
BOUGHT = pd.Series(np.random.default_rng(0).binomial(1, 0.3, 600))
LATER = (HOURS + pd.Timedelta("1h")).where(BOUGHT == 1)


def draft(public=(), label="bought", labels=BOUGHT, **times):
    log = pd.DataFrame({"site": np.resize(list("abc"), 600), label: labels, **times})
    made = make_draft(log, Choices(label, public))
    time = next(column for column in made.columns if column.kind == "time")
    return time, " ".join(made.advice), made.text


def test_the_time_stays_sensitive_and_the_proposed_flag_and_line_make_it_public():
    time, advice, text = draft(("site",), shown_at=HOURS)
    assert time.role == "sensitive"
    assert re.search(r'# Set role = "public".*\n#.*\nshown_at =', text)
    flag, line = re.search(r"--public (\S+), or change its line to: (.*)", advice).groups()
    time, advice, text = draft(tuple(flag.split(",")), shown_at=HOURS)
    assert (flag, time.role, advice) == ("site,shown_at", "public", "")
    assert tomllib.loads(line)["shown_at"] == tomllib.loads(text)["columns"]["shown_at"]
    assert "Set role" not in text


@pytest.mark.parametrize(
    "times",
    [
        {"conversion_time": LATER, "shown_at": HOURS},
        {"conversion_time": HOURS, "click_time": HOURS},
        {"date": LATER, "shown_at": HOURS},
        {"created_at": HOURS, "timestamp": HOURS},
    ],
    ids=lambda times: " ".join(times),
)
def test_the_time_of_the_event_is_chosen(times):
    time, advice, _ = draft(**times)
    assert time.name == list(times)[1]
    assert f"--public {time.name}," in advice


def test_the_time_that_is_named_public_is_chosen():
    assert draft(("shown_at",), timestamp=HOURS, shown_at=HOURS)[0].name == "shown_at"


@pytest.mark.parametrize(
    ("label", "times"),
    [
        ("bought", {"conversion_time": HOURS}),
        ("clicked", {"click_time": HOURS}),
        ("bought", {"time": LATER}),
        ("bought", {"time": HOURS + BOUGHT * pd.Timedelta("90D")}),
    ],
)
@pytest.mark.parametrize("is_named", [False, True])
def test_a_time_that_may_tell_the_label_is_advised_against(label, times, is_named):
    _, advice, _ = draft(tuple(times) if is_named else (), label, **times)
    assert "should not be public" in advice
    assert "--public" not in advice


def test_the_text_is_the_same_whatever_the_labels_are():
    time = HOURS + BOUGHT * pd.Timedelta("90D")
    assert draft(time=time)[2] == draft(labels=BOUGHT.to_numpy()[::-1], time=time)[2]
