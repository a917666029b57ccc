"""The settings of a federated run, and each task's defaults. It needs no TensorFlow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from dpads.errors import InputError

if TYPE_CHECKING:
    from dpads.privacy.accounting.zcdp import Strategy
    from dpads.privacy.round_plan import RoundPlan
    from dpads.runs.budget import Budget

MECHANISMS = ("tree", "blt", "blt-fitted", "gaussian", "none")
SERVER_OPTIMIZERS = ("sgd", "adamw")
RUNTIMES = ("local", "tff")

# A number of TFF workers to start, or the "host:port" of each that is running.
Workers = int | Sequence[str]

# The personalized algorithms, each with the settings that only it takes.
ALGORITHM_SETTINGS: dict[str, tuple[str, ...]] = {
    "feddpa": ("threshold", "personal_penalty", "shared_penalty", "fisher", "constraint"),
    "dp-fedavg": (),
    "blur-lus": ("penalty", "sparsity"),
    "ppsgd": ("ratio",),
    "dp-fedsam": ("radius",),
    "local": (),
}


@dataclass(frozen=True, kw_only=True)
class FederatedSettings:
    """The options of `dpads federated`, by their names. What is None takes the task's default.

    Attributes:
        clients_per_round: the report goal, by which every round's sum is divided.
        mechanism: tree, blt, blt-fitted, gaussian (DP-FedAvg) or none; or a `Blt` of your own.
        epsilon: the budget to calibrate the noise to, in place of `noise_multiplier`.
        adaptive_clip: follow the median norm of the updates.
        estimate_clip: do so for this many rounds, and then fix the clip norm.
        population: a published number of devices to base Poisson sampling's rate on. By default
            it is the true number, rounded up to two digits.
        max_examples: of one device in one round.

    `RoundPlan.create` describes the others.
    """

    rounds: int | None = None
    clients_per_round: int | None = None
    mechanism: "str | Strategy | None" = None
    epsilon: float | None = None
    noise_multiplier: float | None = None
    delta: float | None = None
    imitate_cohort: int | None = None
    clip_norm: float | None = None
    adaptive_clip: bool = False
    estimate_clip: int | None = None
    restarts: tuple[int, ...] | None = None
    secure_sum_bits: int | None = None
    sampling: str | None = None
    min_separation: int | None = None
    max_participation: int | None = None
    availability: float = 1.0
    dropout: float = 0.0
    population: int | None = None
    client_learning_rate: float | None = None
    local_epochs: int | None = None
    local_batch_size: int | None = None
    max_examples: int | None = None
    server_optimizer: str | None = None
    server_learning_rate: float | None = None
    server_momentum: float | None = None

    @property
    def adapts_clip(self) -> bool:
        return self.adaptive_clip or self.estimate_clip is not None

    @property
    def samples_by_poisson(self) -> bool:
        limits = self.min_separation, self.max_participation
        suits = self.mechanism == "gaussian" and limits == (None, None)
        return self.sampling == "poisson" or (self.sampling is None and suits)

    @property
    def leaves_recipe_open(self) -> bool:
        """Whether nothing is said of who reports when, or of the kind of noise."""
        given = (getattr(self, name) for name in _SCHEDULE)
        return all(value is None for value in given) and not self.adapts_clip

    @property
    def wants_local_sgd(self) -> bool:
        """Whether a setting is given that the linear ad model's rounds have no use for."""
        return self.adapts_clip or any(getattr(self, name) is not None for name in _OF_LOCAL_SGD)

    def takes_share(self, budget: "Budget") -> bool:
        """Whether the run is one of those that the budget plans, and has its epsilon from there."""
        return bool(budget.runs) and self.epsilon is None and self.noise_multiplier is None

    def resolve(
        self, defaults: "FederatedSettings", budget: "Budget | None"
    ) -> "FederatedSettings":
        """`with_defaults`, where a budget's delta and planned epsilon come before the task's."""
        if budget:
            if (self.mechanism or defaults.mechanism) == "none":
                raise InputError("A run without privacy has no epsilon to charge to a budget.")
            defaults = replace(defaults, delta=budget.delta)
            if self.takes_share(budget):
                defaults = replace(defaults, epsilon=budget.share().epsilon)
        return self.with_defaults(defaults)

    def with_defaults(self, defaults: "FederatedSettings") -> "FederatedSettings":
        """These settings, with each None filled in where the default applies. Refuses a misfit."""
        private = (self.mechanism or defaults.mechanism) != "none"
        if not private and self.delta is not None:
            raise InputError("--delta does not apply to --mechanism none.")
        usual = dict(vars(defaults))
        if not private:
            usual |= {"epsilon": None, "delta": None, "clip_norm": None}
        if self.noise_multiplier is not None:
            usual["epsilon"] = None
        if self.adapts_clip:
            usual["clip_norm"] = None
        filled = replace(self, **{k: v for k, v in usual.items() if getattr(self, k) is None})
        if private and (filled.epsilon is None) == (filled.noise_multiplier is None):
            raise InputError("Give either --epsilon or --noise-multiplier.")
        if filled.population is not None and not filled.samples_by_poisson:
            raise InputError("--population does not apply to the timer.")
        return filled

    def plan(self, population: int) -> "RoundPlan":
        """The plan of these settings, which must have their defaults."""
        from dpads.privacy.round_plan import AdaptiveClip, RoundPlan

        adaptive = AdaptiveClip(self.estimate_clip) if self.adapts_clip else None
        given = {name: getattr(self, name) for name in _PLAN_SETTINGS}
        return RoundPlan.create(population, adaptive_clip=adaptive, **given)


_SCHEDULE = (
    "rounds", "clients_per_round", "mechanism", "noise_multiplier", "restarts", "sampling",
    "min_separation", "max_participation", "imitate_cohort",
)  # fmt: skip
_OF_LOCAL_SGD = (
    "client_learning_rate", "local_epochs", "local_batch_size", "clip_norm", "secure_sum_bits",
    "server_optimizer", "server_learning_rate", "server_momentum",
)  # fmt: skip
_PLAN_SETTINGS = (
    "rounds", "clients_per_round", "mechanism", "epsilon", "noise_multiplier", "delta", "clip_norm",
    "restarts", "sampling", "min_separation", "max_participation", "availability", "dropout",
    "secure_sum_bits", "imitate_cohort",
)  # fmt: skip

_COMMON = FederatedSettings(
    rounds=200,
    clients_per_round=100,
    mechanism="tree",
    local_epochs=1,
    local_batch_size=16,
    max_examples=256,
    server_optimizer="sgd",
    server_learning_rate=1.0,
    server_momentum=0.9,
)

# By task. For towers, the ads task derives its clip norm and its client's rate from the model.
DEFAULTS = {
    "gboard": replace(_COMMON, client_learning_rate=0.25, clip_norm=0.5),
    "apps": replace(
        _COMMON,
        rounds=500,
        clients_per_round=1000,
        mechanism="gaussian",
        epsilon=2.0,
        delta=1e-6,
        clip_norm=0.1,
        client_learning_rate=0.01,
        local_epochs=3,
        server_optimizer="adamw",
        server_learning_rate=0.005,
    ),
    "ads": replace(_COMMON, clients_per_round=500, max_examples=16),
    "personalized": replace(
        _COMMON,
        rounds=50,
        mechanism="gaussian",
        client_learning_rate=0.1,
        clip_norm=0.5,
        server_momentum=0.5,
    ),
    # A device must train on many of its rows, and several times, to learn its user's taste.
    "personalized ads": replace(
        _COMMON,
        rounds=40,
        clients_per_round=450,
        mechanism="gaussian",
        local_batch_size=32,
        max_examples=64,
        server_optimizer="adamw",
        server_learning_rate=0.02,
    ),
    "custom": replace(_COMMON, client_learning_rate=0.1, clip_norm=1.0),
}
