"""Commands that count privacy and train nothing: `account`, `budget` and `plan`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from dpads.commands import options
from dpads.commands.output import columns, emit, table
from dpads.errors import InputError, require_count

log = logging.getLogger(__name__)

_noise_or_epsilon = options.stack(
    click.option("--noise-multiplier", type=float, help="Find the epsilon of this noise."),
    click.option("--epsilon", type=float, help="Find the least noise for this epsilon."),
    click.option("--delta", type=float, required=True),
)

_file = click.argument("file", type=options.PATH)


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
    from dpads.privacy.accounting.events import SampledGaussian
    from dpads.privacy.accounting.guarantee import Adjacency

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
    from dpads.privacy.accounting.guarantee import Adjacency, require_delta
    from dpads.privacy.statements import lineage
    from dpads.runs.folder import Release
    from dpads.sweeps.record import Sweep, is_sweep

    if delta is not None:
        require_delta(delta)
    found = []
    sources = []
    user_columns = set()
    for path in runs:
        if is_sweep(path):
            sweep = Sweep.read(path)
            own = sweep.private_runs()
            if not own:
                raise InputError(f"The sweep {path} has no private run.")
            user_columns.add(sweep.unit.get("user_column"))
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


@click.group()
def budget() -> None:
    """Keep all runs on the same data within one epsilon. Pass them --budget FILE."""


@budget.command()
@_file
@click.option("--epsilon", type=float, required=True, help="The limit for all runs together.")
@click.option("--delta", type=float, required=True)
@click.option("--runs", type=int, help="Plan so many equal shares, for runs without --epsilon.")
@options.as_json
def init(file: Path, epsilon: float, delta: float, runs: int | None, as_json: bool) -> None:
    """Write a new budget."""
    from dpads.runs.budget import Budget

    _show(Budget.create(file, epsilon, delta, runs).to_dict(), as_json)


@budget.command()
@_file
@options.as_json
def show(file: Path, as_json: bool) -> None:
    """What a budget has spent, and on what."""
    from dpads.runs.budget import Budget

    _show(Budget(file).to_dict(), as_json)


def _show(state: dict[str, Any], as_json: bool) -> None:
    from dpads.privacy.accounting.composition import Period
    from dpads.privacy.statements.statement import round_down, round_up

    planned = {}
    if state["runs"]:
        planned["planned runs"] = f"{state['runs']}, each with epsilon {round_down(state['share'])}"
    if state["filter"] == "renyi":
        planned["filter"] = "Renyi, as settled by the first run"
    totals = {
        "limit": f"epsilon {state['epsilon']:g}, delta {state['delta']:g}",
        **planned,
        "spent": round_up(state["spent"]),
        "remaining": round_down(state["remaining"]),
        "one more run can have": f"epsilon {round_down(state['next_run'])}, on any rows",
    }
    rows = [
        [
            entry["time"],
            round_up(entry["epsilon"]),
            round_up(entry["spent"]),
            str(Period(**entry["period"]) if entry["period"] else "all"),
            entry["note"],
        ]
        for entry in state["entries"]
    ]
    header = ["charged", "epsilon", "total", "period", "run"]
    emit(as_json, state, table(totals), rows and columns([header, *rows]))


@click.command()
@click.option("--population", type=int, required=True, help="The devices that can take part.")
@click.option("--rounds", type=int, required=True)
@click.option("--simulation-noise", type=float, help="The most noise that kept utility.")
@click.option("--simulation-cohort", type=int, help="That run's clients a round.")
@click.option(
    "--simulation-mechanism", type=click.Choice(["tree", "blt"]), default="tree", show_default=True
)
@click.option("--from-sweep", type=options.PATH, help="Take those three from a federated sweep.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 1),
    default=0.01,
    show_default=True,
    help="The share of that sweep's best score that noise may cost.",
)
@click.option("--epsilon", type=float, help="The target: find the least report goal that meets it.")
@click.option("--clients-per-round", type=int, help="The report goal; with --epsilon, its limit.")
@click.option("--delta", type=float, help="[default: a power of ten below 1 / population]")
@click.option("--availability", default=1.0, help="The chance that a device is reached in a round.")
@click.option("--rounds-per-day", default=200.0, show_default=True, help="Sets the timer period.")
@options.as_json
def plan(
    population: int,
    rounds: int,
    simulation_noise: float,
    simulation_cohort: int,
    simulation_mechanism: str,
    from_sweep: Path | None,
    tolerance: float,
    epsilon: float | None,
    clients_per_round: int | None,
    delta: float | None,
    availability: float,
    rounds_per_day: float,
    as_json: bool,
) -> None:
    """Scale a small simulation up to a deployment. It is for tree and BLT noise."""
    if epsilon is None and clients_per_round is None:
        raise InputError("Give a target --epsilon, or --clients-per-round.")
    options.require_one(simulation_noise=simulation_noise, from_sweep=from_sweep)
    if from_sweep:
        from dpads.sweeps.record import Sweep
        from dpads.sweeps.summary import Summary

        options.refuse_given(["simulation_cohort", "simulation_mechanism"], "--from-sweep")
        row = Summary(Sweep.read(from_sweep)).noisiest(tolerance)
        simulation_noise = row["noise_multiplier"]
        simulation_cohort = row["clients_per_round"]
        simulation_mechanism = row["noise"]
        log.info(
            f"Taking {row['noise']} noise {simulation_noise:g} at a cohort of {simulation_cohort}."
        )
    require_count("--simulation-cohort", simulation_cohort)
    require_count("--population", population)
    from dpads.privacy.accounting.blt import Blt
    from dpads.privacy.accounting.guarantee import choose_delta
    from dpads.privacy.accounting.tree import Tree
    from dpads.privacy.deployment import Deployment

    strategies: dict[str, Tree | Blt] = {"tree": Tree(), "blt": Blt()}
    deployment = Deployment(
        population,
        rounds,
        simulation_noise / simulation_cohort,
        choose_delta(delta, population),
        availability,
        rounds_per_day,
        strategies[simulation_mechanism],
    )
    result = {}
    for name, strategy in strategies.items():
        if epsilon is None:
            result[name] = deployment.settings(strategy, clients_per_round or 0)
            continue
        found = deployment.settings(
            strategy, deployment.least_goal(strategy, epsilon, clients_per_round)
        )
        result[name] = {**found, "meets_target": found["epsilon"] <= epsilon}
        if found["epsilon"] > epsilon:
            log.warning(
                f"{name} cannot reach epsilon {epsilon:g}; its closest settings are shown. "
                "It needs more devices, fewer rounds, or a model that bears more noise."
            )
    emit(as_json, result, *(f"{name}\n{table(settings)}" for name, settings in result.items()))
