"""`dpads account`: epsilon from noise, or noise from epsilon."""

import click

from dpads.commands import options
from dpads.commands.output import emit

_noise_or_epsilon = options.stack(
    click.option("--noise-multiplier", type=float, help="Find the epsilon of this noise."),
    click.option("--epsilon", type=float, help="Find the least noise for this epsilon."),
    click.option("--delta", type=float, required=True),
)


@click.group()
def account() -> None:
    """Compute a guarantee without training."""


@account.command()
@_noise_or_epsilon
@click.option("--sampling-rate", type=float, required=True, help="Expected batch size / rows.")
@click.option("--steps", type=int, required=True)
@click.option(
    "--adjacency",
    type=click.Choice(["replace-one", "add-remove"]),
    default="replace-one",
    show_default=True,
    help="`dpads train` uses replace-one; most other libraries report add-remove.",
)
@options.as_json
def sgd(
    noise_multiplier: float,
    epsilon: float | None,
    delta: float,
    sampling_rate: float,
    steps: int,
    adjacency: str,
    as_json: bool,
) -> None:
    """DP-SGD or DP-FedAvg with Poisson sampling."""
    options.require_one(noise_multiplier=noise_multiplier, epsilon=epsilon)
    from dpads.privacy.budget import Adjacency
    from dpads.privacy.events import SampledGaussian

    setting = (sampling_rate, steps, delta, Adjacency(adjacency))
    if epsilon is None:
        event = SampledGaussian(noise_multiplier, *setting)
    else:
        event = SampledGaussian.calibrated(epsilon, *setting)
    emit(as_json, event.describe())
