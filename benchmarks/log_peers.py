"""What dpads is compared with on the real logs. Each peer predicts the test rows' label."""

import math
from importlib.util import find_spec

import numpy as np
import pandas as pd

from dpads import Schema
from dpads.data.table import Table
from dpads.privacy.accounting.loss import gaussian_mu

PACKAGES = {"LightGBM": "lightgbm", "DP-EBM": "interpret"}
STOPPING_SHARE = 0.1

# DP-EBM needs each number's range, known without the data. One outside it counts as the bound.
USUAL_RANGE = (0, 1000)
RANGES = {"year": (1900, 2010), "Density": (0, 30_000)}
# These were chosen on the last fifth of the training rows of adkdd, retail_later and airbnb.
EBM_SETTINGS = {"learning_rate": 1.0, "max_rounds": 20, "bin_budget_frac": 0.2}
BINS_A_LEAF = 4
LEAST_BIN = 6  # In standard deviations of the noise on its count.
MOST_BINS = 4096  # More would make a run slow.


def installed() -> list[str]:
    return [peer for peer, package in PACKAGES.items() if find_spec(package)]


def stopping_rows(train: Table) -> np.ndarray:
    """Marks the latest tenth of rows that have times, and else a random tenth."""
    if train.times is None:
        return np.random.default_rng(0).random(len(train)) < STOPPING_SHARE
    return train.times >= np.quantile(train.times, 1 - STOPPING_SHARE)


def lightgbm(train: Table, test: Table, schema: Schema) -> np.ndarray:
    """LightGBM without privacy on the encoded columns, stopped early on `stopping_rows`."""
    import lightgbm

    columns = schema.features
    kinds = np.repeat([column.kind for column in columns], [column.width for column in columns])
    both = np.vstack([np.hstack([part.public, part.sensitive]) for part in (train, test)])
    frame = pd.DataFrame(both[:, both.any(0)])
    frame = frame.astype(
        {n: "category" for n, k in enumerate(kinds[both.any(0)]) if k != "numeric"}
    )
    own = frame[: len(train)]
    stops = stopping_rows(train)
    settings = {"objective": "binary", "learning_rate": 0.1, "num_leaves": 63, "verbose": -1}
    booster = lightgbm.train(
        settings,
        lightgbm.Dataset(own[~stops], train.labels[~stops]),
        1000,
        [lightgbm.Dataset(own[stops], train.labels[stops])],
        callbacks=[lightgbm.early_stopping(30, verbose=False)],
    )
    return booster.predict(frame[len(train) :])


def dp_ebm(train: Table, test: Table, schema: Schema, epsilon: float, delta: float) -> np.ndarray:
    """InterpretML's DP-EBM, which protects every column against adding or removing a row.

    It keeps an id whose noisy count is at least rows / bins, and pools the others. The bins are as
    many as leave that threshold `LEAST_BIN` deviations of the noise above zero, so that the model
    does not name an id that one row has.
    """
    from interpret.privacy import DPExplainableBoostingClassifier

    columns = schema.features
    bounds = {}
    for column in columns:
        if column.kind == "numeric":
            ends = np.array(RANGES.get(column.name, USUAL_RANGE))
            bounds[column.name] = tuple(np.sign(ends) * (1 + np.log1p(ends / column.scale)))
    binning_mu = gaussian_mu(EBM_SETTINGS["bin_budget_frac"] * epsilon, delta / 2)
    count_noise = math.sqrt(len(columns)) / binning_mu
    bins = int(np.clip(len(train) / (LEAST_BIN * count_noise), 3, MOST_BINS))
    model = DPExplainableBoostingClassifier(
        feature_types=["continuous" if column.name in bounds else "nominal" for column in columns],
        privacy_bounds=bounds,
        epsilon=epsilon,
        delta=delta,
        max_bins=bins,
        max_leaves=max(3, bins // BINS_A_LEAF),
        n_jobs=1,
        **EBM_SETTINGS,
    )
    model.fit(_one_cell_a_column(train, schema, bounds), train.labels.astype(int))
    return model.predict_proba(_one_cell_a_column(test, schema, bounds))[:, 1]


def _one_cell_a_column(table: Table, schema: Schema, bounds: dict[str, tuple]) -> pd.DataFrame:
    """Encoded numbers within their bounds, and ids. A list of tokens counts as its first."""
    frame = {}
    for column, span in zip(schema.features, schema.spans, strict=True):
        cells = (table.public if column.role == "public" else table.sensitive)[:, span.start]
        if column.name in bounds:
            frame[column.name] = cells.astype(float).clip(*bounds[column.name])
        else:
            frame[column.name] = pd.Categorical(cells.astype(int))
    return pd.DataFrame(frame)
