"""TF Privacy's per-example clipping. Its last release is for TensorFlow 2.14 and Python 3.11."""

import importlib
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from dpads.compat.keras import fused_optimizers
from dpads.errors import InputError

_OPTIMIZERS = "tensorflow_privacy.privacy.optimizers.dp_optimizer_keras"


class ClippingOptimizer:
    """A DP-Keras optimizer without noise, used for its clipped gradients alone."""

    def __init__(self, clip_norm: float | tf.Variable) -> None:
        kind = _import_optimizers().make_keras_optimizer_class(fused_optimizers().SGD)
        self._optimizer = kind(l2_norm_clip=clip_norm, noise_multiplier=0.0)

    def mean_gradients(
        self,
        losses: tf.Tensor,
        tape: tf.GradientTape,
        weights: Sequence[tf.Variable],
        factors: Callable[[tf.Tensor], tf.Tensor] | None = None,
    ) -> list[tf.Tensor]:
        """For each weight, the mean over `losses` of their gradients, each clipped by itself.

        Args:
            tape: that recorded the losses.
            factors: from the gradients' norms to what they are multiplied by before the clip.
        """
        if factors:  # The optimizer has no hook for this, but takes its gradients from the tape.
            tape.jacobian = partial(_scaled, tape.jacobian, factors)
        pairs = self._optimizer._compute_gradients(losses, list(weights), tape=tape)
        return [mean for mean, _ in pairs]


def _scaled(jacobian: Callable, factors: Callable, *args: Any, **kwargs: Any) -> list[tf.Tensor]:
    gradients = jacobian(*args, **kwargs)
    squares = [tf.reduce_sum(tf.square(g), list(range(1, g.shape.rank))) for g in gradients]
    own = factors(tf.sqrt(tf.add_n(squares)))
    return [g * tf.reshape(own, [-1] + [1] * (g.shape.rank - 1)) for g in gradients]


def _import_optimizers() -> Any:
    """The package's own `__init__` imports Estimator, which is gone, unless this flag is set."""
    if sys.version_info >= (3, 12):
        vars(sys)["skip_tf_privacy_import"] = True
    try:
        return importlib.import_module(_OPTIMIZERS)
    except ImportError as error:
        raise InputError(
            f"The tf-privacy engine needs TF Privacy ({error}). It declares older requirements "
            "than this engine has, so install it with:\n"
            "  pip install --no-deps --ignore-requires-python tensorflow-privacy==0.9.0"
        ) from None
