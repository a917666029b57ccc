"""The constants of the linear fit."""

from dataclasses import dataclass

from dpads.linear.model import USUAL_CROSSES


@dataclass(frozen=True)
class LinearSettings:
    """The fit's constants. `python -m benchmarks.fit_linear` searches the first ten.

    Attributes:
        prior_scale: the expected size of a weight, before any evidence.
        finer_scale: multiplies that at each finer resolution of a number.
        cross_scale: the expected size of a cross's weight.
        noise_ridge: the ridge that noise adds; 1 would be right if features did not overlap.
        memory: discounts earlier rounds' gradients, which were measured at other weights.
        fill: a row's mean squared norm before it is clipped to 1.
        gain_power: how sharply the gains fall for features that the noise would drown.
        count_share: of the budget, at most, for counting the sensitive columns' values.
        choice_share: for each choice of crosses. Counting their cells takes a quarter as much.
        damping: added to the bound on the curvature, so that noisy steps stay short.
        round_steps: the gradient steps of each round. A round's budget is in proportion.
        crosses: the most that are added, in equal parts before each round but the first.
        calibrates: whether a slope and a shift are fitted last.
        is_timed: the rows have a public time, and the model is for later ones.
        is_long: the fit follows that of a sample, and takes `LongSteps`.
        is_for_others: the rows consent, and their model is the start for other people's.
        is_of_others: the fit starts from such a model, whose level may not be the whole log's.
        least_change: in a warm start, the least scale of an id's change, over that of its weight.
    """

    prior_scale: float = 0.2
    finer_scale: float = 0.5
    cross_scale: float = 0.08
    noise_ridge: float = 0.8
    memory: float = 0.95
    fill: float = 3.0
    gain_power: float = 3.0
    count_share: float = 0.18
    choice_share: float = 0.02
    damping: float = 6.0

    round_steps: tuple[int, ...] = (16, 16, 16, 32)
    crosses: int = USUAL_CROSSES
    calibrates: bool = True
    is_timed: bool = False
    is_long: bool = False
    is_for_others: bool = False
    is_of_others: bool = False
    least_change: float = 0.0
