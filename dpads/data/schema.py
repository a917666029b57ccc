"""What each column of a log holds, and whether it is public."""

import codecs
import math
import re
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from functools import cached_property
from itertools import accumulate
from os import PathLike
from pathlib import Path
from typing import Any, cast

from dpads.errors import (
    InputError,
    require_between,
    require_choice,
    require_count,
    require_positive,
)
from dpads.files import read_toml

FEATURE_KINDS = ("numeric", "categorical", "tokens", "user")
KINDS = ("label", *FEATURE_KINDS, "time", "weight", "consent", "ignored")
LABEL_TYPES = ("binary", "value", "count")
ID_KINDS = ("categorical", "tokens")  # Whose values many users can have.
TRAINING_KINDS = ("label", "weight", "consent")  # Rows to predict on need not have these.
ROLES = ("public", "sensitive")
MAX_COLUMNS = 4096
MAX_LABELS = 32
FORMAT_VERSION = 1  # Of the TOML and JSON forms, and of the encoding that they imply.
TOKEN_RULES = 2  # The latest version in `dpads.data.formats.token_rules`.
_SETTINGS_OF_KIND = {
    "tokens": ("separator", "array"),
    "time": ("dayfirst", "format", "unit"),
    "label": ("time", "window", "randomized"),
}
_WINDOW = re.compile(r"([1-9][0-9]{0,4})([dh])")
_BUILT_IN = Path(__file__).with_name("schemas")
# What `to_dict` writes and a person does not.
_ALWAYS_STORED = {"version", "name", "missing", "needs_header", "decimal", "encoding"}
# The settings that came later, as they are in a schema that was stored without them.
_UNLESS_STORED = {
    "quoting": "double",
    "token_rules": 1,
    "null_words": False,
    "totals": None,
    "strict": False,
    "unread": (),
}
QUOTINGS = ("double", "backslash", "escaped", "none")
UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# What R, databases, Python and spreadsheets write where there is no value.
NULL_WORDS = ("NA", "N/A", "#N/A", "<NA>", "NULL", "null", "NaN", "nan", "NaT", "None")
BUILT_IN_NAMES = ("display-ads", "sponsored-search", "attribution")


def name_key(name: object) -> str:
    """A column's name without the case, spaces and punctuation in which headers differ."""
    text = str(name).strip().casefold()
    return re.sub(r"[\W_]+", "", text) or text


def _of_files(default: Any) -> Any:
    """A setting that tells no schemas apart, and is no part of a run's identity."""
    return field(default=default, compare=False, repr=False)


@dataclass(frozen=True)
class Column:
    """One column of a log.

    Attributes:
        kind: label, numeric, categorical, tokens (a list), user, time, weight, consent or ignored.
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
    format: str | None = _of_files(None)
    unit: str | None = _of_files(None)
    literal: bool = _of_files(False)
    time: str | None = None
    window: str | None = None
    randomized: float | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip()):
            raise InputError(f"A column needs a name, not {self.name!r}.")
        require_choice(f"The kind of column {self.name}", self.kind, KINDS)
        require_choice(f"The role of column {self.name}", self.role, ROLES)
        require_positive(f"The scale of column {self.name}", self.scale)
        require_count(f"max_tokens of column {self.name}", self.max_tokens)
        require_between(f"max_tokens of column {self.name}", self.max_tokens, 1, 256)
        _require_flags(self, f" of column {self.name}")
        if self.kind == "label" and self.role == "public":
            raise InputError(f"The label {self.name} cannot be public.")
        if self.kind == "consent" and self.role != "public":
            raise InputError(f'Who consents is not hidden, so {self.name} needs role = "public".')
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
        for kind, names in _SETTINGS_OF_KIND.items():
            given = [name for name in names if name in self.to_dict()]
            if given and self.kind != kind:
                raise InputError(
                    f"Only a {kind} column takes {given[0]}; {self.name} is {self.kind}."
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
        return self.max_tokens if self.kind == "tokens" else int(self.kind in FEATURE_KINDS)

    def to_dict(self) -> dict[str, Any]:
        defaults = {each.name: each.default for each in fields(self) if each.name != "role"}
        return {k: v for k, v in vars(self).items() if v != defaults.get(k)}


@dataclass(frozen=True)
class Schema:
    """The columns of a log, in the order of a file that has no header.

    A column that is not named here is never read.

    Attributes:
        missing: cell texts that mean "no value", beside the empty cell.
        needs_header: refuse files without a header, because the order of columns is not known.
        stripped_tabs: accept rows that lost their trailing tabs. One that lost another cell looks
            the same, and could move a sensitive value into a public column.
        decimal: "." or ",". By default, numbers that could be read both ways are refused.
        encoding: of text files that have no byte-order mark.
        quoting: how a quoted cell holds a quote: "double" or "backslash". With "none", no cell is
            quoted. With "escaped", none is, and a backslash escapes a separator or a line's end.
        token_rules: the version of the rules that make one token of a value's spellings. A run
            takes it from its store, parent or checkpoint, so it does not tell schemas apart.
        null_words: `NULL_WORDS` mean "no value" too, because no id of this log is such a word.
        totals: whether lines that start with "Total" are a report's sums, and so are left out.
        strict: refuse what may be misread. Otherwise it is read as written, with a warning.
        unread: features that the model takes as missing in every row, as a model that protects
            users does their ids. A run sets it, so it does not tell schemas apart.
    """

    columns: tuple[Column, ...]
    name: str = "custom"
    missing: tuple[str, ...] = ()
    needs_header: bool = False
    stripped_tabs: bool = False
    decimal: str | None = None
    encoding: str = "utf-8"
    quoting: str = "double"
    token_rules: int = field(default=TOKEN_RULES, compare=False)
    null_words: bool = _of_files(False)
    totals: bool | None = _of_files(None)
    strict: bool = _of_files(True)
    unread: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.missing, list | tuple):
            raise InputError('missing must be a list, such as ["-1"].')
        object.__setattr__(self, "columns", tuple(self.columns))
        object.__setattr__(self, "missing", tuple(map(str, self.missing)))
        object.__setattr__(self, "unread", tuple(self.unread))
        texts = [*self.missing, *(c.name + (c.separator or "") for c in self.columns)]
        if re.search("[\ud800-\udfff]", "".join(texts)):
            raise InputError("A name or a missing value of the schema is not valid Unicode.")
        if len(self.columns) > MAX_COLUMNS:
            raise InputError(f"A schema has at most {MAX_COLUMNS:,} columns.")
        seen: dict[str, Column] = {}
        for column in self.columns:
            other = seen.setdefault(name_key(column.name), column)
            if other is not column:
                raise InputError(
                    f"Columns {other.name!r} and {column.name!r} cannot be told apart: names are "
                    "matched without regard to case, spaces and punctuation."
                )
        kinds = [column.kind for column in self.columns]
        if not 1 <= kinds.count("label") <= MAX_LABELS:
            raise InputError(
                f"A schema needs from 1 to {MAX_LABELS} labels, not {kinds.count('label')}."
            )
        for label in self.labels:
            # Each refuses a wrong name.
            self.conditions(label)
            self.exposure(label)
            self._check_source(label)
        for kind in ("user", "time", "weight", "consent"):
            if kinds.count(kind) > 1:
                raise InputError(f"A schema has at most one {kind} column.")
        if not self.public and not self.sensitive:
            raise InputError("A schema needs at least one feature column.")
        for name in self.unread:
            require_choice("An unread column", name, [column.name for column in self.features])
        _require_flags(self, "")
        if self.decimal not in (None, ".", ","):
            raise InputError(f'decimal must be "." or ",", not {self.decimal!r}.')
        require_choice("quoting", self.quoting, QUOTINGS)
        require_count("token_rules", self.token_rules)
        if self.token_rules > TOKEN_RULES:
            raise InputError(f"token_rules = {self.token_rules} needs a newer dpads.")
        require_encoding(self.encoding)

    def _check_source(self, label: Column) -> None:
        for given in self.conditions(label):
            if given.randomized or (given.time and label.time):
                why = "randomized" if given.randomized else "late too"
                raise InputError(f"{label.name} cannot be given {given.name}, which is {why}.")
        if label.time is None:
            return
        time = self.find("time")
        if time is None or time.role != "public":
            raise InputError(
                f"The late label {label.name} needs each row's age, and so a column with "
                'kind = "time" and role = "public".'
            )
        if (named := self.named(label.time)) and (named.kind, named.role) != (
            "ignored",
            "sensitive",
        ):
            raise InputError(
                f"{named.name} dates the conversions of {label.name}, and so gives that label "
                'away. Leave it out of the columns, or mark it "ignored" and not public.'
            )
        if named and named.name != label.time:
            raise InputError(f"The time of {label.name} must be spelled {named.name!r}.")

    @classmethod
    def display_ads(cls) -> "Schema":
        """Criteo Display Ads and Terabyte; the even-numbered features are sensitive."""
        return cls.load("display-ads")

    @classmethod
    def sponsored_search(cls) -> "Schema":
        """Criteo Sponsored Search; device_type, audience_id and user_id are sensitive."""
        return cls.load("sponsored-search")

    @classmethod
    def attribution(cls) -> "Schema":
        """Criteo Attribution; the user, the click and the time since the last are sensitive."""
        return cls.load("attribution")

    @classmethod
    def load(cls, source: str | PathLike[str]) -> "Schema":
        """A built-in schema by its name, or a TOML file."""
        name = "display-ads" if source == "terabyte" else source
        path = _BUILT_IN / f"{name}.toml" if name in BUILT_IN_NAMES else Path(source)
        if not path.is_file():
            raise InputError(
                f"The schema {source} is neither a file nor one of {', '.join(BUILT_IN_NAMES)}."
            )
        document = read_toml(path)
        latest = {"name": path.stem, "token_rules": TOKEN_RULES, "strict": True}
        try:
            return cls.from_dict(latest | document)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> "Schema":
        """Reads the form of a TOML schema: settings, and a table of columns by name."""
        if not isinstance(document, dict):
            raise InputError("A schema must be a table of settings and columns.")
        settings = dict(document)
        if settings.keys() >= _ALWAYS_STORED:
            settings = _UNLESS_STORED | settings
        version = settings.pop("version", 1)
        if version != FORMAT_VERSION:
            raise InputError(f"Schema version {version!r} needs a newer dpads.")
        entries = settings.pop("columns", None)
        if not isinstance(entries, dict):
            raise InputError('A schema needs a [columns] table, with lines like click = "label".')
        _require_known(settings, cls, "the schema")
        columns = []
        for name, entry in entries.items():
            entry = entry if isinstance(entry, dict) else {"kind": entry}
            _require_known(entry, Column, f"column {name}")
            role = "public" if entry.get("kind") == "consent" else "sensitive"
            columns.append(Column(**{"kind": None, "role": role, **entry, "name": name}))
        return cls(tuple(columns), **settings)

    def to_dict(self) -> dict[str, Any]:
        entries = [column.to_dict() for column in self.columns]
        columns = {entry.pop("name"): entry for entry in entries}
        settings = {each.name: getattr(self, each.name) for each in fields(self)}
        document = {"version": FORMAT_VERSION, **settings, "columns": columns}
        return {k: v for k, v in document.items() if (k, v) not in _UNLESS_STORED.items()}

    @property
    def markers(self) -> tuple[str, ...]:
        """All cells that mean "no value", beside the empty one."""
        return self.missing + (NULL_WORDS if self.null_words else ())

    @property
    def label(self) -> Column:
        """The first label."""
        return self.labels[0]

    @property
    def labels(self) -> tuple[Column, ...]:
        """In the order of a model's outputs."""
        return tuple(column for column in self.columns if column.kind == "label")

    @property
    def late_labels(self) -> tuple[Column, ...]:
        return tuple(label for label in self.labels if label.time)

    @property
    def conversion_times(self) -> tuple[str, ...]:
        """The names of the late labels' `time` columns."""
        return tuple(dict.fromkeys(label.time for label in self.labels if label.time))

    @property
    def late_columns(self) -> tuple[str, ...]:
        """What late labels are read with."""
        return (self.time.name, *self.conversion_times) if self.late_labels else ()

    @property
    def inexact_labels(self) -> tuple[Column, ...]:
        """Those that are late or randomized."""
        return tuple(label for label in self.labels if label.time or label.randomized)

    @property
    def is_randomized(self) -> bool:
        """Whether every label is."""
        return all(label.randomized for label in self.labels)

    @property
    def time(self) -> Column:
        """Of a schema that is known to have one."""
        return cast(Column, self.find("time"))

    @property
    def without_labels(self) -> tuple[Column, ...]:
        """The columns of a file that has no labels, weights or consent."""
        return tuple(column for column in self.columns if column.kind not in TRAINING_KINDS)

    @property
    def is_binary(self) -> bool:
        """Whether there is one label, of 0 or 1."""
        return [label.type for label in self.labels] == ["binary"]

    @property
    def label_shape(self) -> tuple[int, ...]:
        """Of one row's labels or predictions. A single label has no axis."""
        return (len(self.labels),) if len(self.labels) > 1 else ()

    @property
    def output_names(self) -> list[str]:
        """Of the predicted columns."""
        return ["probability"] if self.is_binary else [label.name for label in self.labels]

    def conditions(self, label: Column) -> list[Column]:
        """The label that this one is `given`, the one that that is given, and so on."""
        chain = [label]
        while chain[-1].given is not None:
            name = chain[-1].given
            given = self.named(name)
            if given is None or (given.kind, given.type) != ("label", "binary"):
                raise InputError(f"{chain[-1].name} is given {name!r}, which is no binary label.")
            if given in chain:
                raise InputError(f"The label {given.name} is given itself, in the end.")
            chain.append(given)
        return chain[1:]

    def exposure(self, label: Column) -> Column | None:
        """The column that is this label's exposure."""
        if label.exposure is None:
            return None
        column = self.named(label.exposure)
        if column is None or column.kind != "numeric":
            raise InputError(
                f"The exposure of {label.name}, {label.exposure!r}, must be a column of the schema "
                'whose kind is "numeric".'
            )
        return column

    @property
    def public(self) -> tuple[Column, ...]:
        """The features of a model's first input, in the order of their slots."""
        return tuple(c for c in self.columns if c.width and c.role == "public")

    @cached_property
    def spans(self) -> tuple[slice, ...]:
        """For each of `features`, its slots in the input that holds it."""
        ends = [
            *accumulate(c.width for c in self.public),
            *accumulate(c.width for c in self.sensitive),
        ]
        return tuple(slice(end - c.width, end) for c, end in zip(self.features, ends, strict=True))

    @cached_property
    def features(self) -> tuple[Column, ...]:
        """The public features, and then the sensitive ones."""
        return (*self.public, *self.sensitive)

    @property
    def sensitive(self) -> tuple[Column, ...]:
        """The features of a model's second input, in the order of their slots."""
        return tuple(c for c in self.columns if c.width and c.role == "sensitive")

    @property
    def widths(self) -> tuple[int, int]:
        """The number of slots in a model's public input and in its sensitive input."""
        return sum(c.width for c in self.public), sum(c.width for c in self.sensitive)

    @cached_property
    def unread_slots(self) -> tuple[list[int], list[int]]:
        """Those of the `unread` features, in the public input and in the sensitive one."""
        slots: dict[str, list[int]] = {role: [] for role in ROLES}
        for column, span in zip(self.features, self.spans, strict=True):
            if column.name in self.unread:
                slots[column.role] += range(span.start, span.stop)
        return slots["public"], slots["sensitive"]

    def require_plain_labels(self, taker: str) -> None:
        """Refuses what only central training takes."""
        for column in (*self.inexact_labels, *filter(None, [self.find("consent")])):
            what = "late" if column.time else "randomized" if column.randomized else "for consent"
            raise InputError(
                f"{column.name} is {what}, which `dpads train` takes and {taker} does not."
            )

    def find(self, kind: str) -> Column | None:
        return next((column for column in self.columns if column.kind == kind), None)

    def named(self, name: str) -> Column | None:
        return next((c for c in self.columns if name_key(c.name) == name_key(name)), None)


def require_encoding(encoding: str) -> None:
    try:
        codecs.lookup(encoding)
        "a".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise InputError(f"{encoding!r} is not a known text encoding.") from None


def _require_flags(settings: Column | Schema, whose: str) -> None:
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


def _require_known(given: dict[str, Any], cls: type, where: str) -> None:
    known = [each.name for each in fields(cls)]
    for key in given:
        require_choice(f"A setting of {where}", key, known)
