"""`dpads account`: epsilon from noise, or noise from epsilon."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from dpads.commands import options
from dpads.commands.output import emit
from dpads.errors import InputError, require_count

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
    from dpads.privacy.accounting.budget import Adjacency
    from dpads.privacy.accounting.events import SampledGaussian

    setting = (sampling_rate, steps, delta, Adjacency(adjacency))
    if epsilon is None:
        event = SampledGaussian(noise_multiplier, *setting)
    else:
        event = SampledGaussian.calibrated(epsilon, *setting)
    emit(as_json, event.describe())


@account.command()
@click.argument("runs", nargs=-1, required=True, type=options.PATH)
@click.option("--delta", type=float, help="[default: the largest of any one run]")
@options.as_json
def runs(runs: tuple[Path, ...], delta: float | None, as_json: bool) -> None:
    """The total of releases and sweeps whose data may overlap. A shared parent counts once."""
    from dpads.privacy.accounting.budget import Adjacency, require_delta
    from dpads.privacy.statements import lineage
    from dpads.runs.folder import Release
    from dpads.sweeps.record import Sweep, is_sweep

    if delta is not None:
        require_delta(delta)
    found, sources, user_columns = [], [], set()
    for path in runs:
        if is_sweep(path):
            own = (sweep := Sweep.read(path)).private_runs()
            if not own:
                raise InputError(f"The sweep {path} has no private run.")
            user_columns.add(sweep.user_column)
        else:
            release = Release.open(path)
            own = [(release.id, release.privacy)]
            user_columns.add(release.settings.get("user_column"))
        found += own
        sources += [path] * len(own)
    narrow = (privacy.adjacency for _, privacy in found if privacy.adjacency != Adjacency.EITHER)
    adjacency = next(narrow, Adjacency.EITHER)
    found = [(name, privacy.under(adjacency)) for name, privacy in found]
    for path, (_, privacy) in zip(sources, found, strict=True):
        lineage.require_composable(privacy, found[0][1].unit, found[0][1].adjacency, path)
    if len(user_columns) > 1:
        raise InputError("These runs tell users apart by different columns.")
    total = lineage.side_by_side(found, delta)
    terms = f"Accountant: {total.accountant or 'the plain sum'}. --json has the full terms."
    emit(as_json, total.to_dict(), total.summary(), terms)


_schedule = options.stack(
    click.option("--rounds", type=int, required=True),
    click.option(
        "--min-separation", type=int, required=True, help="Idle rounds between two turns."
    ),
    click.option("--max-participation", type=int, help="[default: all that the separation allows]"),
    click.option("--restarts", type=options.Numbers(int), help="Restart after these rounds."),
)


@account.command()
@_noise_or_epsilon
@_schedule
@options.as_json
def tree(**settings: Any) -> None:
    """DP-FTRL with tree aggregation."""
    from dpads.privacy.accounting.tree import Tree

    _account_schedule(lambda *_: Tree(), **settings)


@account.command()
@_noise_or_epsilon
@_schedule
@click.option("--fit", is_flag=True, help="Fit the parameters to this run.")
@click.option("--buffer-decay", type=options.Numbers(float), help="[default: the published ones]")
@click.option("--output-scale", type=options.Numbers(float), help="[default: the published ones]")
@options.as_json
def blt(fit: bool, **settings: Any) -> None:
    """DP-FTRL with buffered linear Toeplitz noise."""
    from dpads.privacy.accounting.blt import Blt

    parameters = options.take(settings, "buffer_decay", "output_scale")
    if fit:
        options.refuse_unused(parameters, "--fit")
    _account_schedule(Blt.fitted if fit else lambda *_: Blt(**parameters), **settings)


def _account_schedule(
    make_strategy: Callable[..., Any],
    noise_multiplier: float,
    epsilon: float | None,
    delta: float,
    rounds: int,
    min_separation: int,
    max_participation: int | None,
    restarts: tuple[int, ...] | None,
    as_json: bool,
) -> None:
    options.require_one(noise_multiplier=noise_multiplier, epsilon=epsilon)
    from dpads.privacy.accounting.calibration import calibrate
    from dpads.privacy.accounting.zcdp import ScheduledGaussian, segments_of

    segments = segments_of(rounds, restarts or ())
    require_count("min_separation", min_separation, least=0)
    if max_participation is None:
        max_participation = -(-rounds // (min_separation + 1))
    require_count("max_participation", max_participation)
    schedule = (segments, min_separation, max_participation)
    setting = (make_strategy(*schedule), *schedule, delta)
    if epsilon is not None:
        noise_multiplier = calibrate(
            lambda noise: ScheduledGaussian(noise, *setting).epsilon, epsilon
        )
    emit(as_json, ScheduledGaussian(noise_multiplier, *setting).describe())
