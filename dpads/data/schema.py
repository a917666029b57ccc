"""What each column of a log holds, and whether it is public."""

import codecs
import re
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from itertools import accumulate
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from dpads.data.column import ROLES, TRAINING_KINDS, Column, ModelInput, of_files, require_flags
from dpads.errors import (
    InputError,
    naming_damage,
    require_choice,
    require_count,
)
from dpads.files import read_toml

MAX_COLUMNS = 4096
MAX_LABELS = 32
FORMAT_VERSION = 1  # Of the TOML and JSON forms, and of the encoding that they imply.
TOKEN_RULES = 2  # The latest version in `dpads.data.formats.token_rules`.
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
    "inputs": [],
}
QUOTINGS = ("double", "backslash", "escaped", "none")
# What R, databases, Python and spreadsheets write where there is no value.
NULL_WORDS = ("NA", "N/A", "#N/A", "<NA>", "NULL", "null", "NaN", "nan", "NaT", "None")
BUILT_IN_NAMES = ("display-ads", "sponsored-search", "attribution")


def name_key(name: object) -> str:
    """A column's name without the case, spaces and punctuation in which headers differ."""
    text = str(name).strip().casefold()
    return re.sub(r"[\W_]+", "", text) or text


class RawInput(NamedTuple):
    """A column that a model takes raw, with its slots on that column's side."""

    input: ModelInput
    column: Column
    span: slice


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
        inputs: those of a user's own model that takes raw columns, or a dict. A run sets it too.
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
    null_words: bool = of_files(False)
    totals: bool | None = of_files(None)
    strict: bool = of_files(True)
    unread: tuple[str, ...] = field(default=(), compare=False)
    inputs: tuple[ModelInput, ...] = field(default=(), compare=False)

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
        for each in self.inputs:
            sides = ROLES if each.form == "encoded" else ()
            require_choice("An input", each.name, [*(c.name for c in self.features), *sides])
        require_flags(self, "")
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
        with naming_damage("The list of the model's inputs"):
            settings["inputs"] = tuple(ModelInput(**each) for each in settings.get("inputs", ()))
        return cls(tuple(columns), **settings)

    def to_dict(self) -> dict[str, Any]:
        entries = [column.to_dict() for column in self.columns]
        columns = {entry.pop("name"): entry for entry in entries}
        settings = {each.name: getattr(self, each.name) for each in fields(self)}
        settings["inputs"] = list(map(asdict, self.inputs))
        document = {"version": FORMAT_VERSION, **settings, "columns": columns}
        return {k: v for k, v in document.items() if (k, v) not in _UNLESS_STORED.items()}

    def encode(self, data: Any, public_only: bool = False) -> dict[str, np.ndarray]:
        """The float32 matrices "public" and "sensitive", which ONNX and TensorFlow Lite take.

        `data` is a DataFrame, or anything else that `predict` reads. Call this on the `schema` of
        the run that was exported.

        Args:
            public_only: read no sensitive column, and take each as missing.
        """
        from dpads.data.ads.reader import encoded_inputs

        return encoded_inputs(data, self, sensitive=not public_only)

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
    def raw_inputs(self) -> tuple[RawInput, ...]:
        """The `inputs` that are not encoded. Their slots come after the encoded ones."""
        found = []
        ends = dict(zip(ROLES, self.widths, strict=True))
        columns = {column.name: column for column in self.features}
        for each in self.inputs:
            if each.slots:
                column = columns[each.name]
                start = ends[column.role]
                ends[column.role] += column.width * each.slots
                found.append(RawInput(each, column, slice(start, ends[column.role])))
        return tuple(found)

    @property
    def row_widths(self) -> tuple[int, int]:
        """`widths` with the slots of any `raw_inputs`, as a table of rows has them."""
        ends = dict(zip(ROLES, self.widths, strict=True))
        ends |= {column.role: span.stop for _, column, span in self.raw_inputs}
        return ends["public"], ends["sensitive"]

    @cached_property
    def unread_slots(self) -> tuple[list[int], list[int]]:
        """Those of the `unread` features, in the public input and in the sensitive one."""
        slots: dict[str, list[int]] = {role: [] for role in ROLES}
        raw = ((column, span) for _, column, span in self.raw_inputs)
        for column, span in (*zip(self.features, self.spans, strict=True), *raw):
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


def _require_known(given: dict[str, Any], cls: type, where: str) -> None:
    known = [each.name for each in fields(cls)]
    for key in given:
        require_choice(f"A setting of {where}", key, known)
