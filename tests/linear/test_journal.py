"""A killed linear fit goes on from its journal of noisy sums."""

import numpy as np
import pytest

import dpads
from dpads.linear.journal import open_journal
from dpads.privacy.randomness import GaussianBudget
from tests.helpers import SCHEMA
from tests.linear.test_privacy import FRAME, contents


@pytest.mark.parametrize("unit", ["row", "user"])
def test_a_resumed_fit_takes_no_sum_again_and_ends_as_an_unbroken_one(unit, tmp_path, monkeypatch):
    noises, release, stop = [], GaussianBudget.release, None

    def counted(budget, *given):
        if len(noises) == stop:
            raise KeyboardInterrupt
        noises.append((budget._key.secret, budget._count))
        return release(budget, *given)

    def train(out, **more):
        trainer = dpads.HybridPlus(dpads.LinearModel(SCHEMA), 4, seed=0)
        return trainer.fit(FRAME[:900], unit=unit, out=tmp_path / out, verbose=False, **more)

    monkeypatch.setattr(GaussianBudget, "release", counted)
    whole = train("whole")
    expected, noises[:], stop = noises[:], [], 70
    with pytest.raises(KeyboardInterrupt):
        train("broken")
    stop = None
    resumed = train("broken", resume=True)
    assert noises == expected
    np.testing.assert_array_equal(*(contents(run.model.heads[0]) for run in (resumed, whole)))
    assert not list(tmp_path.glob("*/private/*.journal"))


SUMS = [np.array(2.5), np.arange(6.0).reshape(2, 3), np.zeros(0), np.ones(4)]


@pytest.fixture
def path(tmp_path):
    with open_journal(tmp_path / "sums", "fit") as journal:
        for noisy in SUMS:
            journal.add(1.0, 3.0, noisy)
    return tmp_path / "sums"


def recalled(path, name="fit", stddevs=(3.0,) * 4):
    with open_journal(path, name) as journal:
        found = [journal.recall(1.0, stddev) for stddev in stddevs]
    count = sum(each is not None for each in found)
    np.testing.assert_equal(found, [*SUMS[:count], *[None] * (4 - count)])
    return count


def test_a_journal_ends_where_it_is_cut_or_damaged(path):
    whole = path.read_bytes()
    assert recalled(path) == 4
    for place in range(len(whole)):
        flipped = bytes([whole[place] ^ 0x40])
        for content in (whole[:place], whole[:place] + flipped + whole[place + 1 :]):
            path.write_bytes(content)
            assert recalled(path) < 4


def test_a_sum_of_another_cost_or_another_fit_is_never_used(path):
    assert recalled(path, stddevs=(3.0, 3.0, 2.9, 3.0)) == 2
    assert recalled(path) == 2
    assert recalled(path, "fat") == 0
