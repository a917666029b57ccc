"""Settings for the population at hand, for a run that gives an epsilon and no schedule.

They follow from public facts alone: the number of devices, the model's size, and the budget as the
mu of Gaussian DP. docs/benchmarks.md says on what data the constants were chosen.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from dpads.federated.settings import DEFAULTS, FederatedSettings


class _Part(NamedTuple):
    """How a part of the language model is trained.

    Attributes:
        least_strength: devices times mu, over the root of the whole model's number of weights.
        noise: the deviation that one round's noise may add to a weight.
        most_step: the server's learning rate times the clip norm, where noise sets no limit.
    """

    least_strength: float
    client_learning_rate: float
    clip_norm: float
    noise: float
    most_step: float


NEXT_WORD_PARTS = {
    "all": _Part(0.8, 0.25, 0.2, 0.002, 0.5),
    "adapter": _Part(0.25, 0.25, 0.05, 0.007, 1.5),
    "bias": _Part(0.0, 5.0, 0.1, 0.015, 0.7),
}
_MOST_ROUNDS = 500
_ENOUGH_SIGNAL = 1500  # A cohort times mu. Beyond it, the noise is less than Gboard's own.
_FEW_APP_DEVICES = 20_000
_LINEAR_ROUNDS = 30
_MOST_LINEAR_COHORT = 50_000


def next_word_part(population: int, mu: float, weights: int) -> str:
    """The largest part of the model that this many devices can train above the noise."""
    strength = population * mu / math.sqrt(weights)
    return next(name for name, part in NEXT_WORD_PARTS.items() if strength >= part.least_strength)


def next_word_rates(part: str) -> FederatedSettings:
    """The defaults for a schedule that the user gave."""
    if part == "all":
        return DEFAULTS["gboard"]
    own = NEXT_WORD_PARTS[part]
    return replace(
        DEFAULTS["gboard"], client_learning_rate=own.client_learning_rate, clip_norm=own.clip_norm
    )


def next_word_recipe(population: int, mu: float, part: str) -> FederatedSettings:
    """One pass in which each device reports at most once, with BLT noise that is fitted to it."""
    own = NEXT_WORD_PARTS[part]
    rounds = min(math.ceil(0.3 * math.sqrt(population * mu)), _MOST_ROUNDS, population)
    cohort = min(population // rounds, math.ceil(_ENOUGH_SIGNAL / mu))
    step = min(own.noise * cohort * mu, own.most_step)
    return replace(
        DEFAULTS["gboard"],
        rounds=rounds,
        clients_per_round=cohort,
        mechanism="blt-fitted",
        client_learning_rate=own.client_learning_rate,
        clip_norm=own.clip_norm,
        max_examples=16,
        server_learning_rate=float(f"{step / own.clip_norm:.2g}"),
    )


def app_recipe(population: int) -> FederatedSettings:
    """The paper's settings are for a million devices with a request each. These are for few."""
    if population >= _FEW_APP_DEVICES:
        return DEFAULTS["apps"]
    return replace(
        DEFAULTS["apps"],
        rounds=200,
        clients_per_round=min(math.ceil(population / 7), 1000),
        client_learning_rate=0.1,
        local_epochs=1,
        local_batch_size=32,
        server_learning_rate=0.01,
    )


def linear_ads_recipe(population: int, defaults: FederatedSettings) -> FederatedSettings:
    """Few rounds of all devices. Their mean has as little noise as a single release would."""
    return replace(
        defaults,
        rounds=_LINEAR_ROUNDS,
        clients_per_round=min(population, _MOST_LINEAR_COHORT),
        mechanism="gaussian",
        sampling="timer",
    )
