"""One column of a log, and the form in which a user's own model takes it."""

import math
import re
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from typing import Any, cast

from dpads.errors import (
    InputError,
    require_between,
    require_choice,
    require_count,
    require_positive,
)

FEATURE_KINDS = ("numeric", "categorical", "tokens", "vector", "user")
KINDS = ("label", *FEATURE_KINDS, "time", "weight", "consent", "ignored")
LABEL_TYPES = ("binary", "value", "count")
ID_KINDS = ("categorical", "tokens")  # Whose values many users can have.
TRAINING_KINDS = ("label", "weight", "consent")  # Rows to predict on need not have these.
ROLES = ("public", "sensitive")
UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
FORMS = ("text", "integer", "number", "encoded")
MOST_NUMBERS = 4096  # Of a vector.
MOST_BYTES = 4096  # Of a text that a model takes raw.
SLOT_BYTES = 3  # What a float32 holds exactly.
_SETTINGS_OF_KIND = {
    ("tokens", "vector"): ("separator", "array"),
    ("vector",): ("size",),
    ("time",): ("dayfirst", "format", "unit"),
    ("label",): ("time", "window", "randomized"),
}
_WINDOW = re.compile(r"([1-9][0-9]{0,4})([dh])")


def of_files(default: Any) -> Any:
    """A setting that tells no schemas apart, and is no part of a run's identity."""
    return field(default=default, compare=False, repr=False)


@dataclass(frozen=True)
class Column:
    """One column of a log.

    Attributes:
        kind: label, numeric, categorical, tokens (a list of ids), vector (a list of numbers), user,
            time, weight, consent or ignored.
        role: public or sensitive.
        scale: a numeric column's unit; it is encoded by log(1 + abs(x) / scale).
        whole: a numeric column holds counts, so that "1,234" has a thousands separator.
        max_tokens: how many tokens of a list are kept.
        type: of a label: binary, value (any amount from 0) or count.
        max: of a value, a count or a weight. A larger one counts as this.
        given: the binary label without which this label is 0, as a sale is without a click.
        exposure: the numeric column, such as a duration, to which a count is in proportion.
        separator: what stands between the tokens of a list, if not white space.
        dayfirst: whether a time such as 3/4/2024 starts with its day. By default it is refused.
        array: lists are as a database prints them, such as {a,b} or [Cape Town, Oslo].
        format: of a time, for `strptime`, such as "%Y%m%d%H".
        unit: of a time that is a number: s, ms, us or ns.
        literal: ids are meant as written, also those that look like a null or a misspelling.
        time: of a late label, the column that says when its conversion came.
        window: of a late label, such as "30d" or "12h". A later conversion does not count.
        randomized: the epsilon of the randomized response that a binary label has had already.
        size: how many numbers a vector has.
        max_bytes: of a value that a user's own model takes as a string. It tells longer ones apart.
    """

    name: str
    kind: str
    role: str = "sensitive"
    scale: float = 1.0
    whole: bool = False
    max_tokens: int = 16
    type: str = "binary"
    max: float | None = None
    given: str | None = None
    exposure: str | None = None
    separator: str | None = None
    dayfirst: bool | None = None
    array: bool = field(default=False, repr=False)
    format: str | None = of_files(None)
    unit: str | None = of_files(None)
    literal: bool = of_files(False)
    time: str | None = None
    window: str | None = None
    randomized: float | None = None
    size: int | None = None
    max_bytes: int = of_files(48)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip()):
            raise InputError(f"A column needs a name, not {self.name!r}.")
        require_choice(f"The kind of column {self.name}", self.kind, KINDS)
        require_choice(f"The role of column {self.name}", self.role, ROLES)
        require_positive(f"The scale of column {self.name}", self.scale)
        require_count(f"max_tokens of column {self.name}", self.max_tokens)
        require_between(f"max_tokens of column {self.name}", self.max_tokens, 1, 256)
        require_count(f"max_bytes of column {self.name}", self.max_bytes)
        require_between(f"max_bytes of column {self.name}", self.max_bytes, 1, MOST_BYTES)
        require_flags(self, f" of column {self.name}")
        if self.kind == "label" and self.role == "public":
            raise InputError(f"The label {self.name} cannot be public.")
        if self.kind == "consent" and self.role != "public":
            raise InputError(f'Who consents is not hidden, so {self.name} needs role = "public".')
        if self.kind == "vector":
            if self.size is None:
                raise InputError(f"The vector {self.name} needs its size, such as size = 64.")
            require_count(f"The size of column {self.name}", self.size)
            require_between(f"The size of column {self.name}", self.size, 1, MOST_NUMBERS)
        self._check_label_settings()
        self._check_spelling_settings()
        self._check_source_settings()

    def _check_source_settings(self) -> None:
        if (self.time, self.window) != (None, None):
            if not (isinstance(self.time, str) and _WINDOW.fullmatch(str(self.window))):
                raise InputError(
                    f'The late label {self.name} needs both time = "COLUMN", and a window in days '
                    'or hours, such as "30d" or "12h".'
                )
            if self.type == "count":
                raise InputError(f"The count {self.name} cannot be late: it has no one time.")
        if self.randomized is not None:
            require_between(f"The epsilon of the randomized {self.name}", self.randomized, 0.01, 50)
            if self.type != "binary" or self.time or self.given:
                raise InputError(
                    f"{self.name} is randomized, so it must be binary, without time or given."
                )

    def _check_spelling_settings(self) -> None:
        for kinds, names in _SETTINGS_OF_KIND.items():
            given = [name for name in names if name in self.to_dict()]
            if given and self.kind not in kinds:
                raise InputError(
                    f"Only a {kinds[0]} column takes {given[0]}; {self.name} is {self.kind}."
                )
        if self.separator is not None and not (isinstance(self.separator, str) and self.separator):
            raise InputError(f'The separator of column {self.name} must be text, such as "|".')
        if self.unit is not None:
            require_choice(f"The unit of column {self.name}", self.unit, tuple(UNITS_PER_SECOND))
        if self.format is not None:
            if self.unit is not None:
                raise InputError(f"Column {self.name} takes a format or a unit, not both.")
            _require_time_format(self.format, self.name)

    def _check_label_settings(self) -> None:
        require_choice(f"The type of column {self.name}", self.type, LABEL_TYPES)
        if self.kind != "label" and (self.type != "binary" or self.given is not None):
            raise InputError(f"Only a label takes type or given, and {self.name} is {self.kind}.")
        if self.exposure is not None and self.type == "binary":
            raise InputError(f"Only a count or a value takes an exposure, and {self.name} is none.")
        if self.kind != "weight" and self.type == "binary":
            if self.max is not None:
                raise InputError(f"Only a value, a count or a weight takes a max, not {self.name}.")
        elif self.max is None:
            raise InputError(
                f"Column {self.name} needs a max, such as max = 100. The noise is scaled to it, so "
                "it must be chosen without looking at the data."
            )
        else:
            require_between(f"The max of column {self.name}", self.max, 1e-9, 1e15)
            if self.type == "count" and self.max % 1:
                raise InputError(f"The max of the count {self.name} must be a whole number.")

    @property
    def bound(self) -> float:
        """The largest that a label or a weight can be."""
        return self.max or 1

    @property
    def window_seconds(self) -> int:
        found = _WINDOW.fullmatch(self.window or "")
        return int(found[1]) * (86_400 if found[2] == "d" else 3600) if found else 0

    @property
    def flip_chance(self) -> float:
        """That a label is not the true one."""
        return 1 / (1 + math.exp(self.randomized)) if self.randomized else 0.0

    @property
    def width(self) -> int:
        """How many slots of a model's input this column fills."""
        if self.kind == "tokens":
            return self.max_tokens
        return self.size or int(self.kind in FEATURE_KINDS)

    @property
    def holds_ids(self) -> bool:
        return self.kind in (*ID_KINDS, "user")

    def to_dict(self) -> dict[str, Any]:
        defaults = {each.name: each.default for each in fields(self) if each.name != "role"}
        return {k: v for k, v in vars(self).items() if v != defaults.get(k)}


@dataclass(frozen=True)
class ModelInput:
    """A named input of a user's own model. `dpads.data.raw` gives the raw forms their slots.

    Attributes:
        name: a feature's, or "public" or "sensitive".
        form: text, integer, number or encoded.
        is_flat: it has no axis but the rows.
        max_bytes: of a text.
    """

    name: str
    form: str
    is_flat: bool = False
    max_bytes: int = 0

    def __post_init__(self) -> None:
        require_choice(f"The form of the input {self.name}", self.form, FORMS)
        require_count(f"max_bytes of the input {self.name}", self.max_bytes, least=0)
        require_between(f"max_bytes of the input {self.name}", self.max_bytes, 0, MOST_BYTES)

    @property
    def slots(self) -> int:
        """How many slots one value fills, beside its encoded one."""
        of_text = 1 + math.ceil(self.max_bytes / SLOT_BYTES)
        return {"text": of_text, "integer": 3, "number": 1, "encoded": 0}[self.form]


def require_flags(settings: Any, whose: str) -> None:
    for each in fields(settings):
        is_flag = each.type in (bool, bool | None)
        if is_flag and not isinstance(getattr(settings, each.name), cast(type, each.type)):
            raise InputError(f"{each.name}{whose} must be true or false.")


def _require_time_format(format: str, name: str) -> None:
    try:
        written = datetime(2024, 3, 14, tzinfo=UTC).strftime(format)
        has_year = datetime.strptime(written, format).year == 2024
    except (TypeError, ValueError, re.error):
        has_year = False
    if not has_year:
        raise InputError(
            f'The format of column {name} must be one for strptime with a year, such as "%Y%m%d%H".'
        )
