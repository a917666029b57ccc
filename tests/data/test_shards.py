"""Windows on a log, its shards, and what adds up over them."""

import pickle
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, strategies as st

from dpads import mapped
from dpads.data import tally
from dpads.data.selection import bound_users
from dpads.data.shards import Shards
from dpads.data.table import Blanked, Joined, Selection, Table
from dpads.data.tally import Tally
from dpads.mapped import SharedFolder, Spool, window
from dpads.privacy.randomness import Key
from dpads.privacy.units import Periods
from dpads.workers import Workers, total
from tests.helpers import LOTTERY

seeds = st.integers(0, 2**32)


@given(seeds)
def test_a_window_has_the_rows_of_a_slice_and_travels_by_path(tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    folder = SharedFolder(tmp_path_factory.mktemp("kept"))
    whole = rng.random((3000, 3)).astype("f4")
    cuts = np.unique(rng.integers(1, 3000, 4))
    joined = Joined([folder.keep(part).map() for part in np.split(whole, cuts)])
    rows = np.flatnonzero(rng.random(3000) < 0.5)
    selected = Blanked(Selection(joined, rows), [1])
    for lazy, plain in ((joined, whole), (selected, whole[rows] * [1, 0, 1])):
        start, stop = np.sort(rng.choice(np.append(rng.integers(0, 1300, 4), cuts % 1300), 2))
        sent = pickle.dumps(window(lazy, start, stop))
        np.testing.assert_array_equal(pickle.loads(sent)[:], plain[start:stop])
    assert len(pickle.dumps(window(joined, 0, 3000))) < 3000


def test_a_spool_holds_no_more_than_its_room_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "MOST_KEPT_BYTES", 10_000)
    monkeypatch.setattr(Spool, "_kept_bytes", 0)
    spool = Spool(tmp_path)
    arrays = [np.arange(500) + number for number in range(5)]
    kept = list(map(spool.keep, arrays))
    assert [isinstance(each, np.ndarray) for each in kept] == [True, True, False, False, False]
    np.testing.assert_array_equal([each[:] for each in kept], arrays)
    del kept[0]
    assert isinstance(spool.keep(arrays[0]), np.ndarray)
    assert not list(tmp_path.iterdir())


@given(seeds, st.integers(1, 300), st.booleans())
def test_each_unit_is_whole_in_one_shard(seed, shard_rows, has_periods):
    rng = np.random.default_rng(seed)
    numbers = np.arange(200, dtype="f4")[:, None]
    users = rng.integers(0, 30, 200).astype(np.uint64)  # 0 is no user.
    table = Table(numbers, numbers, users=users, times=rng.random(200) * 3 * 86_400)
    periods = Periods.parse("1d") if has_periods else None

    def units(shard):
        starts = np.flatnonzero(np.diff(shard.public.owners)) + 1
        assert shard.public.units == starts.size + 1
        return [own.tolist() for own in np.split(shard.rows.sensitive[:, 0], starts)]

    found = Shards.of(table, True, periods, shard_rows=max(shard_rows, 25)).sum(units)
    expected = bound_users(table, None, LOTTERY, periods)[1]
    assert sorted(found) == sorted(
        own.tolist() for own in np.split(expected.rows, expected.starts[1:-1])
    )


@given(seeds, st.sampled_from(["f4", "f8"]), st.sampled_from([40, 1000]))
def test_a_tally_of_numbers_is_bounded_and_the_same_however_they_are_parted(seed, kind, most):
    rng = np.random.default_rng(seed)
    values = np.append(1 + rng.random(300), rng.choice([0.0, -0.0, -3.3, -np.inf], 99)).astype(kind)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tally, "MOST_NUMBERS", most)
        whole = Tally.of_numbers(values)
        parts = list(map(Tally.of_numbers, np.split(rng.permutation(values), [7, 7, 150, 390])))
        for added in (total(parts), reduce(Tally.__add__, parts)):
            np.testing.assert_equal(vars(added), vars(whole))
    assert whole.values.size <= most
    np.testing.assert_array_equal(whole.counts.cumsum(), (values <= whole.values[:, None]).sum(1))
    assert np.array_equal(whole.values, np.unique(values)) == (most == 1000)


def test_threads_give_results_and_errors_in_order():
    def items():
        yield from (1, 2, 0, 4)
        raise KeyError

    results = Workers(threads=4).map(lambda number: 4 // number, items())
    assert [next(results), next(results)] == [4, 2]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_the_shard_of_a_user_follows_a_secret_and_not_the_id_alone():
    numbers = np.arange(200, dtype="f4")[:, None]
    table = Table(numbers, numbers, users=np.arange(1, 201, dtype=np.uint64))
    layouts = (Shards.of(table, True, key=Key.new(seed), shard_rows=50) for seed in (0, 0, 1))
    one, again, other = (each.sum(lambda s: s.rows.public.tolist()) for each in layouts)
    assert one == again != other
