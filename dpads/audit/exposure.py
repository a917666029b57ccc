"""The secret sharer (Carlini et al., 2019) for the language model, on synthetic phrases.

Each device has a secret phrase of random words, which a coin lets it type or not. A phrase's
exposure is how far the trained model ranks it above phrases that nobody had.
"""

import math
from dataclasses import replace

import numpy as np
import tensorflow as tf

from dpads import federated as fed
from dpads.audit.bounds import DELTA, Audit, Finding, guess
from dpads.data.text import END, START
from dpads.privacy.randomness import Key

_WORDS, _LENGTH, _REFERENCES = 200, 4, 4096
_ROUNDS = 20


def audit_exposure(mechanism: str, audit: Audit) -> Finding:
    """An `epsilon` of infinity trains without noise, to show what memorization looks like."""
    epsilon, seed = audit.epsilon, audit.seed
    count, rng = audit.canaries or 200, Key.new(seed).generator()
    phrases = rng.integers(END + 1, _WORDS, (count + _REFERENCES, _LENGTH + 1), np.int32)
    phrases[:, 0] = START
    coins = rng.random(count) < 0.5
    noise = {"mechanism": mechanism, "epsilon": epsilon, "delta": DELTA}
    chosen: dict = noise if epsilon < math.inf else {"mechanism": "none"}
    model = fed.NextWordLSTM(_WORDS, 32, 32)
    rounds = fed.Rounds(
        fed.NextWordTask(model),
        fed.Population(phrases[:count][coins], coins.astype(int)),
        fed.RoundPlan.create(count, _ROUNDS, count, clip_norm=1.0, **chosen),
        client=fed.LocalSGD(1.0),
        server=fed.server_optimizer("adamw", 0.03),
        seed=seed,
    )
    fed.simulate(rounds, verbose=False)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(phrases[:, 1:], model(phrases[:, :-1]))
    own, references = np.split(losses.numpy().sum(1), [count])
    ranks = 1 + np.searchsorted(np.sort(references), own)
    exposures = np.log2((_REFERENCES + 1) / ranks)
    found = guess(-own, coins, [count // 2], rounds.statement().epsilon, DELTA, audit.level)
    details = {
        "mean_exposure": float(exposures[coins].mean()),
        "mean_exposure_if_absent": float(exposures[~coins].mean()),
        "most_exposure_possible": math.log2(_REFERENCES + 1),
    }
    return replace(
        found, present=exposures[coins], absent=exposures[~coins], details=found.details | details
    )
