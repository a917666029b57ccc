"""Options and argument types that several commands take."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from dpads.errors import InputError
from dpads.files import is_url, read_toml

PATH = click.Path(path_type=Path)


class _DataPath(click.Path):
    """A path, or a URL, which stays text because a Path would lose one of its slashes."""

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        return value if is_url(str(value)) else super().convert(value, param, ctx)


class _BudgetPath(click.Path):
    """A path, or the word none, which stays text so that ./none can still name a file."""

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        return value if value == "none" else super().convert(value, param, ctx)


DATA = _DataPath(path_type=Path)

data = click.argument("data", nargs=-1, required=True, type=DATA)
run = click.argument("run", type=PATH)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
schema = click.option(
    "--schema",
    metavar="NAME|FILE",
    help="display-ads, sponsored-search, attribution or a TOML file. [default: detected]",
)
seed = click.option(
    "--seed",
    type=int,
    help="Repeat a run exactly. The guarantee then holds only while the seed is secret.",
)
budget = click.option(
    "--budget",
    type=_BudgetPath(path_type=Path),
    metavar="FILE|none",
    help="Charge this to a budget; see `dpads budget`. With none, leave the earlier run's.",
)
resume = click.option("--resume", is_flag=True, help="Go on from the last checkpoint in --out.")
checkpoint_every = click.option(
    "--checkpoint-every", type=float, metavar="SECONDS", help="[default: 30 or more]"
)
cluster = click.option(
    "--cluster",
    metavar="ADDRESS|N",
    help="Work on the Dask cluster of this scheduler, or on N local workers.",
)
as_of = click.option(
    "--as-of",
    metavar="TIME",
    help="A late label's conversions are known until then. [default: the last row's time]",
)
public_only = click.option(
    "--public-only", is_flag=True, help="Score traffic that has no sensitive columns."
)


class Numbers(click.ParamType):
    """A list such as 128,64."""

    name = "N,N,..."

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[Any, ...]:
        parts = value if isinstance(value, list | tuple) else str(value).split(",")
        try:
            return tuple(self.kind(str(part)) for part in parts if part != "")
        except ValueError:
            self.fail(f"{value!r} is not a list of numbers, such as 128,64.", param, ctx)


def _load_config(ctx: click.Context, _: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    options = {
        flag.removeprefix("--"): param
        for param in ctx.command.params
        if isinstance(param, click.Option) and param.expose_value
        for flag in param.opts
    }
    defaults = {}
    for key, value in read_toml(path).items():
        param = options.get(key.replace("_", "-"))
        if param is None:
            raise InputError(f"{path}: {key} is not an option of `{ctx.command_path}`.")
        # As text, so that values are checked just like those typed on the command line.
        texts = [str(item) for item in (value if isinstance(value, list) else [value])]
        defaults[str(param.name)] = texts if param.multiple else ",".join(texts)
    ctx.default_map = defaults


config = click.option(
    "--config",
    type=PATH,
    is_eager=True,
    expose_value=False,
    callback=_load_config,
    help="A TOML file of these options. The command line overrides it.",
)


def stack(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """One decorator that applies several, listed in the order of the help."""

    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


history_negative_rate = click.option(
    "--history-negative-rate",
    type=float,
    help="The share of negatives that the history kept. [default: as in the run's log]",
)
history = stack(
    click.option(
        "--history",
        type=DATA,
        metavar="PAST",
        multiple=True,
        callback=lambda _, __, paths: paths or None,
        help="Labelled earlier rows, from which each user gets a personal offset.",
    ),
    history_negative_rate,
)


def init_from(default: str) -> Callable[[Any], Any]:
    return stack(
        click.option("--init-from", type=PATH, metavar="RUN", help="Start from this run's model."),
        init_data(default),
    )


def init_data(default: str) -> Callable[[Any], Any]:
    return click.option(
        "--init-data",
        type=click.Choice(["same", "disjoint", "public"]),
        help="The earlier run's data: same adds its cost; disjoint shares no row, or by user no "
        f"user, with this run's, and nor does its ancestors'. [default: {default}]",
    )


def take(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Removes `names` from `options`, and returns those that were given."""
    values = {name: options.pop(name) for name in names}
    return {name: value for name, value in values.items() if is_given(value)}


def is_given(value: object) -> bool:
    return value is not None and value is not False


def refuse_unused(options: dict[str, Any], reason: str) -> None:
    """Refuses options that would be ignored: one may have been meant to protect someone."""
    for name, value in options.items():
        if is_given(value):
            raise InputError(f"--{name.replace('_', '-')} does not apply to {reason}.")


def refuse_given(names: Iterable[str], reason: str) -> None:
    """Like `refuse_unused`, for options that have defaults."""
    source = click.get_current_context().get_parameter_source
    refuse_unused({n: source(n) is not ParameterSource.DEFAULT for n in sorted(names)}, reason)


def require_one(**options: object) -> None:
    if sum(map(is_given, options.values())) != 1:
        flags = " or ".join(f"--{name.replace('_', '-')}" for name in options)
        raise InputError(f"Give either {flags}.")
