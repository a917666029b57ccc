"""The `dpads` command: parse, call the library, print.

Each command imports what it needs when it runs, so that `--help` loads nothing heavy.
"""

import click

from dpads import __version__
from dpads.commands import (
    account,
    audit,
    calibrate,
    campaign,
    data,
    demo,
    deploy,
    evaluate,
    federated,
    release,
    sweep,
    totals,
    train,
)
from dpads.commands.shell import Shell

__all__ = ["main"]


@click.group(cls=Shell, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Train models with differential privacy. Start with `dpads demo`."""


for _command in (
    demo.demo,
    data.synth,
    data.inspect,
    data.prepare,
    data.convert,
    train.train,
    totals.totals,
    calibrate.calibrate,
    sweep.sweep,
    sweep.tune,
    evaluate.evaluate,
    release.predict,
    release.personalize,
    release.explain,
    release.export,
    release.report,
    account.account,
    account.budget,
    account.plan,
    audit.audit,
    audit.verify,
    federated.federated,
    release.text,
    campaign.fleet,
    campaign.serve,
    deploy.enroll,
    deploy.aggregate,
    deploy.device,
):
    main.add_command(_command)
