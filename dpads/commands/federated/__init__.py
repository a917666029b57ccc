"""`dpads federated`: one command for each task, a sweep over them, and TFF's worker."""

import shlex
from pathlib import Path
from typing import Any

import click

from dpads.commands import options, sweep_options
from dpads.commands.federated.tasks import TASKS, vocabulary
from dpads.errors import InputError

_LISTS = {
    "mechanism": str, "epsilon": float, "noise_multiplier": float, "clients_per_round": int,
    "rounds": int, "clip_norm": float, "client_learning_rate": float, "server_learning_rate": float,
    "algorithm": str,
}  # fmt: skip


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("task", type=click.Choice(list(TASKS)))
@click.argument("arguments", nargs=-1, required=True, type=click.UNPROCESSED)
@sweep_options.lists(_LISTS.items())
@sweep_options.shared
@click.pass_context
def sweep(
    ctx: click.Context,
    task: str,
    arguments: tuple[str, ...],
    out: Path,
    repeats: int,
    seed: int | None,
    budget: Path | None,
    keep_best: bool,
    as_json: bool,
    **lists: Any,
) -> None:
    """Run a task at every combination of settings, and report. ARGUMENTS are the task's."""
    from dpads.runs.budget import open_budget
    from dpads.runs.migrations import FIRST_FEDERATED_MODEL
    from dpads.sweeps.federated import FederatedRuns, federated_identity, federated_points
    from dpads.sweeps.record import flags, open_sweep

    def parse(settings: dict[str, Any]) -> click.Context:
        if budget and settings.get("mechanism") != "none":  # Those runs are references.
            settings = {**settings, "budget": budget}
        return TASKS[task].make_context(task, [*arguments, *flags(settings)], ctx.parent)

    def fit(settings: dict[str, Any]) -> None:
        with parse(settings) as parsed:
            if opened.is_upgraded and task == "ads" and not parsed.params["init_from"]:
                parsed.params["model"] = parsed.params["model"] or FIRST_FEDERATED_MODEL
            TASKS[task].fit(parsed)

    points = federated_points(options.take(lists, *lists))
    for point in points:
        parse({**point, "out": out}).close()  # Refuses a bad option before any run.
    command = ["dpads", "federated", task, *arguments]
    limit = open_budget(budget)
    identity = federated_identity(arguments, out) | {"budget": limit.id if limit else ""}
    with open_sweep(out, task, command, identity) as opened:
        opened.run(points, repeats, seed, FederatedRuns(out, fit))
        about = {"Command": shlex.join(command), "Public columns": "none, in a federated run"}
        sweep_options.report(opened, about, keep_best, as_json)


@click.group(commands=[vocabulary, *TASKS.values(), sweep])
def federated() -> None:
    """Simulate private federated training."""


@federated.command()
@click.option(
    "--port",
    type=click.IntRange(1024, 65535),
    help="Open this port instead, on every interface: anyone who reaches it can run code as you.",
)
def worker(port: int | None) -> None:
    """Run a TFF worker for --workers, and print its Unix socket, which only you can reach."""
    from dpads.federated.runtimes.worker import can_isolate, open_worker, private_worker

    if port:
        with open_worker(port) as process:
            raise InputError(f"The worker ended with code {process.wait()}. Is port {port} in use?")
    if not can_isolate(allow_open_port=True):
        raise InputError(
            "This system gives TFF's worker no network of its own. Enable unprivileged user "
            "namespaces or, on a machine and a network that you trust, pass --port."
        )
    with private_worker() as (path, process):
        click.echo(f"unix:{path}")
        raise InputError(f"The worker ended with code {process.wait()}.")
