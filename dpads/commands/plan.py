"""`dpads plan`."""

import logging
from pathlib import Path

import click

from dpads.commands import options
from dpads.commands.output import emit, table
from dpads.errors import InputError, require_count

log = logging.getLogger(__name__)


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
        simulation_noise, simulation_cohort = row["noise_multiplier"], row["clients_per_round"]
        simulation_mechanism = row["noise"]
        log.info(
            f"Taking {row['noise']} noise {simulation_noise:g} at a cohort of {simulation_cohort}."
        )
    require_count("--simulation-cohort", simulation_cohort)
    require_count("--population", population)
    from dpads.privacy.accounting.blt import Blt
    from dpads.privacy.accounting.budget import choose_delta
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
