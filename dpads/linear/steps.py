"""From a round's noisy gradients to its steps: a preconditioner, and Nesterov's momentum."""

import numpy as np

_MOMENTUM = 0.9
_LAST_STEP = 3  # In usual steps.
_STEEPEST = 0.8  # Steps diverge from about 1.3. Noise alone shows as up to 0.55.


class Steps:
    """Each weight moves by its `rate` times its gradient, which is stable on any log."""

    has_slowed = False

    def __init__(self, rate: np.ndarray) -> None:
        self._rate = rate
        self._velocity = np.zeros(rate.size)

    def shares(self, steps: int) -> np.ndarray:
        """Each step's part of the round's budget, and of the round's means."""
        return np.full(steps, 1 / steps)

    def step(self, gradient: np.ndarray) -> np.ndarray:
        return self._preconditioned(self._with_momentum(gradient))

    def last(self, mean_gradient: np.ndarray) -> np.ndarray:
        return _LAST_STEP * self._preconditioned(mean_gradient)

    def _with_momentum(self, gradient: np.ndarray) -> np.ndarray:
        self._velocity = _MOMENTUM * self._velocity + gradient
        return _MOMENTUM * self._velocity + gradient

    def _preconditioned(self, gradient: np.ndarray) -> np.ndarray:
        return self._rate * gradient


class LongSteps(Steps):
    """For the few gradients of a long log.

    Usual steps are short because every term can shift all logits, and so all would at once. Here
    that direction has its own curvature in the preconditioner, and the rates are `speed` times
    the usual ones:

        (diag(1 / (speed rate)) + c cᵀ / total)⁻¹

    That is unstable where many columns repeat each other. Two gradients in a row then show too much
    curvature along the step between them. It is taken back, and the usual rates hold from there on.

    Args:
        by_feature: c, the sum of the rows' curvatures times each feature.
        total: the sum of the rows' curvatures.
    """

    def __init__(
        self, rate: np.ndarray, speed: float, by_feature: np.ndarray, total: float
    ) -> None:
        super().__init__(speed * rate)
        self._shift = self._rate * by_feature / np.sqrt(total + self._rate @ by_feature**2)
        self._speed = speed
        self._before: tuple[np.ndarray, np.ndarray, float] | None = None

    def shares(self, steps: int) -> np.ndarray:
        """The later steps are nearer to the end, so they count more."""
        return np.arange(1, steps + 1) / (steps * (steps + 1) / 2)

    def step(self, gradient: np.ndarray) -> np.ndarray:
        if self._before and not self.has_slowed:
            earlier, step, stable = self._before
            if (earlier - gradient) @ step > _STEEPEST * stable:
                self.has_slowed = True
                self._velocity = np.zeros(gradient.size)
                return -step
        direction = self._with_momentum(gradient)
        step = self._preconditioned(direction)
        self._before = gradient, step, direction @ step
        return step

    def last(self, mean_gradient: np.ndarray) -> np.ndarray:
        """No gradient follows it, so it is as short as that of usual steps."""
        return super().last(mean_gradient) / (1 if self.has_slowed else self._speed)

    def _preconditioned(self, gradient: np.ndarray) -> np.ndarray:
        step = self._rate * gradient - self._shift * (self._shift @ gradient)
        return step / self._speed if self.has_slowed else step
