"""Which table rows a value reads, and what may decide that."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, strategies as st

import dpads
from dpads.data.ads.reader import read_table
from dpads.models import storage
from dpads.models.table_rows import GRIDS, NumberRows
from tests.helpers import SCHEMA, make_frame

TABLE = read_table(make_frame(400), SCHEMA)
INPUTS = [TABLE.public, TABLE.sensitive]
NUMBERS = st.floats(-90, 90, width=32, allow_subnormal=False)


@given(st.sets(NUMBERS, min_size=1, max_size=20), st.lists(NUMBERS, min_size=1, max_size=9))
def test_a_number_reads_a_row_of_each_grid_and_the_finest_is_between_its_edges(edges, numbers):
    edges = sorted(edges)
    numbers = np.array([*numbers, *edges], np.float32)
    rows = NumberRows(GRIDS, [edges, ()])
    found = np.array(rows(tf.constant(np.stack([numbers, numbers], 1))))
    assert (found >= 0).all()
    assert (found < rows.sizes[:, None]).all()
    cells = np.where(numbers == 0, 0, 1 + np.searchsorted(edges, numbers, "right"))
    np.testing.assert_array_equal(found[-1, :, 0], cells)


def adapted(rows, schema=SCHEMA):
    model = dpads.FactorizationMachine(schema, 2, 16)
    model.adapt(rows)
    return model


def test_tables_follow_from_the_public_columns_alone_in_any_order():
    order = np.random.default_rng(0).permutation(len(TABLE))
    other = replace(TABLE.take(order), sensitive=TABLE.sensitive * 0 + 7, labels=TABLE.labels * 0)
    config = adapted(TABLE).get_config()
    assert adapted(other).get_config() == config
    assert (set(config["frequent_ids"]), set(config["edges"])) == ({"site", "title"}, {"price"})
    assert "site" not in adapted(TABLE, replace(SCHEMA, unread=("site",))).frequent_ids


def test_close_numbers_and_public_ids_get_embeddings_of_their_own():
    frame = make_frame(400).assign(
        price=1990 + np.arange(400) % 20, site=np.arange(400) % 16, age=50 + np.arange(400) % 4 * 2
    )
    rows = read_table(frame, SCHEMA)
    model = adapted(rows)
    model.set_weights([np.random.default_rng(0).normal(size=w.shape) for w in model.weights])
    site, price, _ = np.moveaxis(model.public_tower(rows.public), 1, 0)
    _, age, _ = np.moveaxis(model.sensitive_tower(rows.sensitive), 1, 0)
    assert [len(np.unique(each, axis=0)) for each in (site, price, age)] == [16, 20, 4]


def test_a_relu_tower_that_starts_at_zero_still_learns():
    model = dpads.TwoTowerMLP(SCHEMA, activation="relu", tower_units=(8, 8))
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(model(INPUTS))
    gradient = tape.gradient(total, model.sensitive_tower.table.embeddings)
    assert np.abs(gradient.values).max() > 1e-3
    np.testing.assert_allclose(model.logits(*INPUTS), model.truncated(INPUTS[0]), atol=1e-4)


@pytest.mark.parametrize("is_built", [False, True])
def test_a_new_model_takes_the_settings_of_the_one_that_is_loaded_into_it(is_built):
    """One that is built already has a finer grid too, which starts at zero."""
    settings = {"buckets": 16, "activation": "elu", "gain": 3.0}
    first = dpads.TwoTowerMLP(SCHEMA, grids=GRIDS[:1], **settings)
    new = dpads.TwoTowerMLP(SCHEMA, **(settings if is_built else {}))
    if is_built:
        first.build_for()
        new.build_for()
    first.adapt(TABLE)
    first.set_weights([np.random.default_rng(0).normal(0, 0.2, w.shape) for w in first.weights])
    storage.load_model(storage.stored_form(first), new, SCHEMA)
    np.testing.assert_allclose(new(INPUTS), first(INPUTS), atol=1e-6)


@pytest.mark.parametrize("other", [{"gain": 3.0}, {"activation": "elu"}, {"edges": {"price": [2]}}])
def test_weights_are_refused_by_a_built_model_that_would_read_them_otherwise(other):
    first, new = (
        dpads.TwoTowerMLP(SCHEMA, buckets=16, **{"edges": {"price": [1]}, **settings})
        for settings in ({}, other)
    )
    first.build_for()
    new.build_for()
    with pytest.raises(dpads.InputError, match=f"another {next(iter(other))}="):
        storage.load_model(storage.stored_form(first), new, SCHEMA)


def test_devices_take_no_tables_that_were_fitted_to_a_logs_public_columns():
    from dpads import federated

    settings = federated.FederatedSettings(epsilon=8, rounds=1, clients_per_round=5)
    trainer = federated.FederatedTrainer(federated.AdsTask(adapted(TABLE)), settings)
    with pytest.raises(dpads.InputError, match="no column is public"):
        trainer.fit(make_frame(400))
