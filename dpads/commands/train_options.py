"""The options of `dpads train`, which `dpads sweep` takes as lists."""

from typing import Any

import click

from dpads.commands import options
from dpads.methods.catalog import METHODS
from dpads.models import MODELS, TOWER_MODELS
from dpads.neural import ENGINES, OPTIMIZERS


class Split(click.ParamType):
    name = "auto|SHARE"

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        return value if value == "auto" else click.FLOAT.convert(value, param, ctx)


method = options.stack(
    click.option(
        "--method",
        type=click.Choice(list(METHODS)),
        help="[default: hybrid-plus; hybrid given a learning rate, another optimizer or engine]",
    ),
    click.option("--epsilon", type=float, help="Needed, unless a --budget plans its runs."),
    click.option("--delta", type=float, help="[default: the budget's, or below 1 / units]"),
    click.option("--split", type=Split(), help="The share of epsilon for labels. [default: auto]"),
    click.option(
        "--wide-share",
        type=float,
        help="The budget's share for the linear part beside towers; 0 is none. "
        "[default: 0.75 to 0.95]",
    ),
    click.option("--freeze", is_flag=True, help="Keep the public tower fixed during DP-SGD."),
    click.option(
        "--calibrate/--no-calibrate",
        default=None,
        help="Correct the predictions, within the budget. [default: yes]",
    ),
)

_OF_THE_UNIT = ("unit", "period", "user_column", "max_rows_per_user")
READING = ("holdout", *_OF_THE_UNIT, "negative_rate", "as_of")
reading = options.stack(
    click.option("--eval-data", type=options.DATA, multiple=True, help="Rows to evaluate on."),
    click.option("--holdout", metavar="0.1|time:0.1|user:0.1", help="Evaluate on a part of DATA."),
    click.option(
        "--unit",
        type=click.Choice(["user", "row"]),
        help="What is protected. [default: the parent's or the budget's, or the schema's user]",
    ),
    click.option("--period", metavar="7d|12h", help="Protect each user's rows of each period."),
    click.option("--user-column", help="Tells the users apart. [default: the schema's]"),
    click.option("--max-rows-per-user", type=int, help="Keep at most so many. [default: all]"),
    click.option("--negative-rate", type=float, help="The share of negatives that DATA kept."),
    options.as_of,
)

_sizes = options.stack(
    click.option("--embedding-dim", type=int, help="[default: 8]"),
    click.option("--buckets", type=int, help="Rows of each column's table. [default: by size]"),
    click.option(
        "--tower-units", type=options.Numbers(int), help="The MLP's towers. [default: 32]"
    ),
    click.option(
        "--common-units", type=options.Numbers(int), help="The top's layers. [default: 32]"
    ),
    click.option("--cross-layers", type=int, help="Of dcn. [default: 2]"),
    click.option("--cross-rank", type=int, help="Of dcn's cross layers. [default: 16]"),
)
model = options.stack(
    click.option(
        "--model",
        type=click.Choice(list(MODELS)),
        help="[default: linear; mlp given an option of the towers]",
    ),
    click.option("--crosses", type=int, help="The linear model's, at most. [default: 12]"),
    _sizes,
)
towers = options.stack(
    click.option("--model", type=click.Choice(list(TOWER_MODELS)), help="[default: mlp]"), _sizes
)

optimization = options.stack(
    click.option("--optimizer", type=click.Choice(OPTIMIZERS), help="[default: sgd]"),
    click.option("--epochs", type=float, help="Of the last phase. [default: by size]"),
    click.option("--batch-size", type=int, help="Of the last phase. [default: by size]"),
    click.option("--learning-rate", type=float, help="Of the last phase. [default: by size]"),
    click.option("--momentum", type=float, help="[default: 0.9]"),
    click.option("--weight-decay", type=float, help="L2 on the towers' weights. [default: 0]"),
    click.option("--label-epochs", type=float, help="Of Hybrid's first phase."),
    click.option("--label-batch-size", type=int, help="Of Hybrid's first phase."),
    click.option("--label-learning-rate", type=float, help="Of Hybrid's first phase."),
    click.option(
        "--clip-norm", type=float, help="The bound on a unit's gradient. [default: by model]"
    ),
    click.option("--engine", type=click.Choice(list(ENGINES)), help="[default: fast]"),
)
