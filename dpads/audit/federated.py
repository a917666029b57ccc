"""Canary devices for the federated mechanisms (Andrew et al., 2023). The result is an estimate."""

import math

import numpy as np
import tensorflow as tf

from dpads import federated as fed
from dpads.audit.bounds import Audit, Finding
from dpads.compat.keras import keras
from dpads.federated.clients.base import Device, Weights
from dpads.privacy.accounting.zcdp import gaussian_epsilon
from dpads.privacy.randomness import Key

DELTA = 1e-6
_SIZE, _ROUNDS, _TURNS = 100_000, 16, 2


def _direction(number: tf.Tensor) -> tf.Tensor:
    """A canary's update: the same in every round, and far longer than the clip norm."""
    return tf.random.stateless_normal([_SIZE], tf.stack([number, 0]))


def _canary(weights: Weights, device: Device) -> tuple[Weights, tf.Tensor]:
    return [weights[0] + _direction(device.examples[0])[None]], tf.constant(0.0)


def audit_federated(mechanism: str, audit: Audit) -> Finding:
    """Compares the canaries' cosines with the model's whole change to those of absent ones."""
    count, epsilon, seed = audit.canaries or 1000, audit.epsilon, audit.seed
    model = keras.Sequential([keras.layers.Dense(_SIZE, None, False, "zeros", input_dim=1)])
    numbers = Key.new(seed).generator().choice(2**30, 2 * count, replace=False).astype(np.int32)
    cohort = max(count * _TURNS // _ROUNDS, 1)
    plan = fed.RoundPlan.create(
        count, _ROUNDS, cohort, mechanism=mechanism, epsilon=epsilon, delta=DELTA
    )
    rounds = fed.Rounds(
        fed.Task(model),
        fed.Population(numbers[:count], [1] * count),
        plan,
        client=_canary,
        server=fed.server_optimizer("sgd", 1.0, 0.0),
        seed=seed,
    )
    fed.simulate(rounds, verbose=False)
    change = tf.math.l2_normalize(model.weights[0][0])
    scores = tf.map_fn(
        lambda n: tf.tensordot(_direction(n), change, 1), numbers, fn_output_signature=tf.float32
    )
    present, absent = np.split(scores.numpy(), 2)
    # An absent canary's score is a standard normal, so the mean is the mechanism's shift.
    shift, error = float(present.mean()), 1 / math.sqrt(count)

    def to_epsilon(mu: float) -> float:
        return gaussian_epsilon(mu**2 / 2, DELTA) if mu > 0 else 0.0

    spread = [to_epsilon(shift + side * error) for side in (-2, 2)]
    details = {"mechanism": mechanism, "canaries": count, "estimate_range": spread}
    return Finding(
        rounds.statement().epsilon, DELTA, present, absent, None, to_epsilon(shift), details
    )
