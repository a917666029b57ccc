"""`dpads federated`: one command for each task, a sweep over them, and TFF's worker."""

import click

from dpads.commands.federated import ads, apps, gboard, personalized, sweep, vocabulary
from dpads.errors import InputError


@click.group()
def federated() -> None:
    """Simulate private federated training."""


@federated.command()
@click.option("--port", type=click.IntRange(1024, 65535), required=True)
def worker(port: int) -> None:
    """Run a TFF worker for --workers. It runs any graph that anyone sends to its port."""
    from dpads.federated.runtimes.worker import worker as start

    with start(port) as process:
        raise InputError(f"The worker ended with code {process.wait()}. Is port {port} in use?")


for _command in (
    vocabulary.vocabulary,
    gboard.gboard,
    apps.apps,
    ads.ads,
    personalized.personalized,
    sweep.sweep,
):
    federated.add_command(_command)
