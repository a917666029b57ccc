"""`dpads text`, for a released next-word model."""

from pathlib import Path

import click

from dpads.commands import options
from dpads.commands.output import emit
from dpads.commands.release import load

_prefix = click.option("--prefix", default="", help="The letters of the next word typed so far.")


@click.group()
def text() -> None:
    """Use a released next-word model."""


@text.command()
@options.run
@click.argument("typed")
@click.option("--count", default=3, show_default=True)
@_prefix
@options.as_json
def suggest(run: Path, typed: str, count: int, prefix: str, as_json: bool) -> None:
    """Suggest the word after TYPED."""
    _emit_ranking(
        as_json, "suggestions", "probability", load(run, "gboard").suggest(typed, count, prefix)
    )


@text.command()
@options.run
@click.argument("typed")
@click.option("--max-words", default=5, show_default=True)
@_prefix
@options.as_json
def complete(run: Path, typed: str, max_words: int, prefix: str, as_json: bool) -> None:
    """Go on with the phrase TYPED."""
    completion = load(run, "gboard").complete(typed, max_words, prefix)
    emit(as_json, {"completion": completion}, completion)


@text.command()
@options.run
@click.argument("typed")
@click.argument("candidates", nargs=-1, required=True)
@options.as_json
def rescore(run: Path, typed: str, candidates: tuple[str, ...], as_json: bool) -> None:
    """Rank CANDIDATES as continuations of TYPED."""
    _emit_ranking(
        as_json, "candidates", "log_probability", load(run, "gboard").rescore(typed, candidates)
    )


def _emit_ranking(as_json: bool, name: str, figure: str, ranking: list[tuple[str, float]]) -> None:
    result = {name: [{"text": words, figure: value} for words, value in ranking]}
    emit(as_json, result, "\n".join(f"{value:9.4f}  {words}" for words, value in ranking))
