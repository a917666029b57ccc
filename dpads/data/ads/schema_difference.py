"""Whether rows that one schema encoded are rows of another."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from dpads.data.column import Column
from dpads.data.schema import Schema, name_key

# Settings that only say how raw text is read. Any other one, also a new one, is a difference.
_OF_RAW_TEXT = {"encoding", "decimal", "needs_header", "stripped_tabs", "quoting"}
_OF_RAW_TEXT |= {"whole", "separator", "dayfirst", "array", "format", "unit", "literal"}
_OF_RAW_TEXT |= {"null_words", "totals", "strict", "max_bytes"}
_CHECKED_APART = {"name", "columns", "token_rules", "unread", "inputs"}


def schema_difference(one: Schema, other: Schema) -> str | None:
    """The first thing in which `one` encodes rows unlike `other`, in words that call it "it"."""
    return next(_differences(one, other), None)


def shared_difference(one: Schema, other: Schema) -> str | None:
    """Like `schema_difference`, but in any order, and only the labels must be in both."""
    own = _by_name(one)
    others = _by_name(other)
    found = [
        *(f"it lacks the label {c.name}" for c in other.labels if name_key(c.name) not in own),
        *(f"it has the extra label {c.name}" for c in one.labels if name_key(c.name) not in others),
        *_changed_columns(own, others),
        *(f"it has {setting}" for setting in _settings(one, other)),
    ]
    return next(iter(found), None)


def _by_name(schema: Schema) -> dict[str, Column]:
    return {name_key(column.name): column for column in schema.columns if column.kind != "ignored"}


def _changed_columns(own: dict[str, Column], others: dict[str, Column]) -> Iterator[str]:
    for key, column in own.items():
        if key in others:
            yield from (f"its column {column.name} has {s}" for s in _settings(column, others[key]))


def _differences(one: Schema, other: Schema) -> Iterator[str]:
    own = _by_name(one)
    others = _by_name(other)
    yield from (f"it lacks the column {c.name}" for key, c in others.items() if key not in own)
    yield from (f"it has the extra column {c.name}" for key, c in own.items() if key not in others)
    yield from _changed_columns(own, others)
    for group in ("public", "sensitive", "labels"):
        for first, second in zip(getattr(one, group), getattr(other, group), strict=True):
            if name_key(first.name) != name_key(second.name):
                yield f"its columns are in another order, with {first.name} before {second.name}"
    yield from (f"it has {setting}" for setting in _settings(one, other))


def _settings(one: Schema | Column, other: Schema | Column) -> Iterator[str]:
    for name in (field.name for field in fields(one)):
        if name not in _CHECKED_APART | _OF_RAW_TEXT:
            own = _value(one, name)
            others = _value(other, name)
            if own != others:
                yield f"{name} = {own!r}, not {others!r}"


def _value(settings: Schema | Column, name: str) -> Any:
    value = getattr(settings, name)
    return sorted(set(value)) if name == "missing" else value
