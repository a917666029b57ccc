"""The compiled passes give what plain NumPy gives on a dense matrix of features."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, strategies as st

from dpads import mapped
from dpads.compiled import compiled
from dpads.data.ads.reader import read_table
from dpads.data.encoding import ID_COUNT
from dpads.data.shards import Shards
from dpads.linear import loops
from dpads.linear.by_row import probabilities, row_clip
from dpads.linear.columns import Crosses
from dpads.linear.fit import fit_head
from dpads.linear.model import ColumnTable, slots_of
from dpads.linear.sums import Sums
from dpads.linear.user_sums import UserSums, radii
from tests.helpers import SCHEMA
from tests.linear.test_privacy import FRAME, SHORT, Transcript, contents, fitted

TABLE = read_table(FRAME, SCHEMA)
OWNERS = np.unique(TABLE.users, return_inverse=True)[1]


def cells_of(table, slots):
    if not table.modulus:
        return np.where(slots == 0, 0, 1 + (slots[..., None] >= table.keys).sum(-1))
    places = {int(key): cell for cell, key in enumerate(table.keys, 1)}
    return np.vectorize(lambda slot: places.get(int(slot) % table.modulus, 0))(slots)


def groups_of(parts, tables):
    first_cells = (
        cells_of(t, slots_of(TABLE, SCHEMA, n)[:, 0])
        for (n, _), t in zip(parts, tables, strict=True)
    )
    return [
        t.groups[view][cells]
        for (_, view), t, cells in zip(parts, tables, first_cells, strict=True)
    ]


def dense(features):
    """[rows, features]."""
    by_term = []
    for kept in features.terms:
        term, matrix = kept.term, kept.matrix.toarray()
        if term.column is None:
            groups = groups_of(term.parts, term.tables)
            cells = np.ravel_multi_index(groups, term.shape) if groups else [0] * len(TABLE)
            by_term.append(matrix[cells])
            continue
        slots = slots_of(TABLE, SCHEMA, term.column)
        counts = (slots > 0) | (SCHEMA.features[term.column].kind != "tokens")
        values = counts / np.sqrt(np.maximum(counts.sum(1, keepdims=True), 1))
        by_term.append((matrix[cells_of(term.tables[0], slots)] * values[..., None]).sum(1))
    return np.hstack(by_term)


def last_gradient(kind, monkeypatch):
    """The sums of a fit, the arguments of its last gradient, and that gradient without noise."""
    heard, calls, gradient = Transcript(mu=40.0), [], kind.gradient

    def recorded(sums, point, gains, share):
        answer = gradient(sums, point, gains, share)
        calls.append((sums, point, gains, heard.calls[-1][0]))
        return answer

    monkeypatch.setattr(kind, "gradient", recorded)
    with heard.budget() as budget:
        shards = Shards.of(TABLE, kind is UserSums, shard_rows=700)
        assert fit_head(kind(shards, budget, SCHEMA, 0), SHORT, 1.0).head.crosses
    sums, point, gains, found = calls[-1]
    x = dense(point.features)
    p = probabilities(point.constant + x @ point.weights)
    residuals = point.residuals.weights(p) * (TABLE.labels - p)
    return sums, gains, x * np.sqrt(gains.values), residuals, found


def test_the_gradient_of_rows(monkeypatch):
    _, gains, x, residuals, found = last_gradient(Sums, monkeypatch)
    is_public = gains.features.public
    squares = (np.square(x[:, side]).sum(1) for side in (is_public, ~is_public))
    public, sensitive = np.sqrt(row_clip(*squares, gains.residuals.sensitive_room))
    assert public.min() < 0.9
    clipped = x * np.where(is_public, public[:, None], sensitive[:, None])
    np.testing.assert_allclose(found, residuals @ clipped, atol=1e-5)


def test_the_gradient_of_users(monkeypatch):
    monkeypatch.setattr("dpads.linear.fit._EVIDENCE_FOR_USERS_CROSSES", 0)
    sums, gains, x, residuals, found = last_gradient(UserSums, monkeypatch)
    sizes = np.bincount(OWNERS)
    mean_squares = np.bincount(OWNERS, np.square(x).sum(1)) / sizes
    factors = np.sqrt(np.minimum(sums.most_weight / sizes, 1) / np.maximum(mean_squares, 1))
    by_user = np.zeros((sizes.size, x.shape[1]))
    np.add.at(by_user, OWNERS, x * residuals[:, None])
    by_user *= gains.scale * factors[:, None]
    norms = np.linalg.norm(by_user / np.where(by_user > 0, *radii(gains.residuals)), axis=1)
    assert norms.min() < 1 < norms.max()
    np.testing.assert_allclose(found, 1 / np.maximum(norms, 1) @ by_user, atol=1e-5)


def test_the_sums_of_crosses():
    rng = np.random.default_rng(0)
    tables = [
        ColumnTable.of(0 if c.kind == "numeric" else 7, np.arange(7)) for c in SCHEMA.features
    ]
    tables = [replace(t, groups=rng.integers(0, 4, t.groups.shape)) for t in tables]
    pairs = [((one, 0), (one + 1, 2)) for one in range(5)]
    candidates = [*pairs, ((0, 1), (2, 1), (4, 0))]
    crosses = Crosses(SCHEMA, tables, candidates)
    shards = Shards.of(TABLE, shard_rows=2500)
    found = shards.sum(lambda shard: crosses.by_cell(shard, shard.rows.labels, np.ones(len(shard))))
    for parts, own in zip(candidates, np.split(found, crosses.firsts[1:-1]), strict=True):
        groups = groups_of(parts, [tables[column] for column, _ in parts])
        cells = np.unique(groups, axis=1, return_inverse=True)[1].ravel()
        expected = zip(np.bincount(cells, TABLE.labels), np.bincount(cells), strict=True)
        assert sorted(map(tuple, own[own[:, 1] > 0])) == sorted(expected)


@given(st.integers(0, 2**32), st.sampled_from([1, 3, 8]), st.sampled_from([np.uint16, np.uint32]))
def test_both_halves_of_a_pass_for_any_number_of_terms(seed, terms, kind):
    rng = np.random.default_rng(seed)
    block = mapped.read_only(rng.integers(0, 5, (terms, 30)).astype(kind))
    firsts = 5 * np.arange(terms, dtype=np.uint32)
    matrix = np.zeros((30, 5 * terms))
    matrix[np.arange(30), block + firsts[:, None]] = 1
    table, by_row = (mapped.read_only(rng.normal(size=size)) for size in (5 * terms, 30))
    of_rows, of_patterns = np.ones(30), np.ones(5 * terms)
    compiled(loops.add_by_row)(block, tuple(firsts), table, of_rows)
    compiled(loops.add_by_pattern)(block, tuple(firsts), by_row, of_patterns)
    np.testing.assert_allclose(of_rows, 1 + matrix @ table)
    np.testing.assert_allclose(of_patterns, 1 + by_row @ matrix)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("count", [0, 1, 2, 500])
@pytest.mark.parametrize("modulus", [0, 3, 1009, ID_COUNT + 1])
def test_each_value_finds_its_cell(modulus, count, is_compiled, monkeypatch):
    monkeypatch.setattr("dpads.linear.cells.is_loaded", lambda: is_compiled)
    monkeypatch.setattr("dpads.linear.cells._MOST_SEARCHED", math.inf)
    rng = np.random.default_rng(count)
    if modulus:
        ids = np.append(rng.integers(0, ID_COUNT + 1, count), np.arange(count // 9))
        keys = np.unique(ids % modulus)
        others = ids, np.minimum(ids + 1, ID_COUNT), [0, ID_COUNT, ID_COUNT // modulus * modulus]
    else:
        crowded = 1 + rng.integers(0, 200, count) * 1e-7
        keys = np.where(rng.random(count) < 0.3, crowded, rng.normal(0, 9, count))
        keys = np.unique(keys.astype("f4"))
        near = (np.nextafter(keys, np.float32(side)) for side in (-np.inf, np.inf))
        others = *near, rng.normal(0, 20, 999), [0, 3e38, -3e38]
    values = np.tile(np.concatenate([keys, *others]).astype("f4"), 3)
    table = ColumnTable.of(modulus, keys)
    np.testing.assert_array_equal(table.cells(values), cells_of(table, values))
    with np.errstate(invalid="ignore"):
        wild = table.cells(np.array([np.nan, np.inf, -np.inf, -5, 3e38], "f4"))
    assert wild.max() < table.weights.size


@pytest.mark.parametrize("by_user", [False, True])
def test_a_fit_with_all_its_caches_on_disk_is_the_same(by_user, monkeypatch):
    in_memory = fitted(FRAME, Transcript(), by_user, None, timed=True)
    monkeypatch.setattr(mapped, "MOST_KEPT_BYTES", 0)
    on_disk = fitted(FRAME, Transcript(), by_user, None, timed=True)
    np.testing.assert_array_equal(contents(on_disk), contents(in_memory))
