"""What each column of a log holds, and whether it is public."""

import codecs
import re
from dataclasses import asdict, dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any

from dpads.errors import (
    InputError,
    require_between,
    require_choice,
    require_count,
    require_positive,
)
from dpads.files import read_toml

KINDS = ("label", "numeric", "categorical", "tokens", "user", "time", "weight", "ignored")
LABEL_TYPES = ("binary", "value", "count")
FEATURE_KINDS = ("numeric", "categorical", "tokens", "user")
ID_KINDS = ("categorical", "tokens")  # Whose values many users can have.
TRAINING_KINDS = ("label", "weight")  # Rows to predict on need not have these.
ROLES = ("public", "sensitive")
MAX_COLUMNS, MAX_LABELS = 4096, 32
FORMAT_VERSION = 1  # Of the TOML and JSON forms, and of the encoding that they imply.
TOKEN_RULES = 2  # The latest version in `dpads.data.formats.token_rules`.
_BUILT_IN = Path(__file__).with_name("schemas")
# What `to_dict` writes and a person does not. Stored without `token_rules`, it has the first ones.
_ALWAYS_STORED = {"version", "name", "missing", "needs_header", "decimal", "encoding"}
BUILT_IN_NAMES = ("display-ads", "sponsored-search", "attribution")


def name_key(name: object) -> str:
    """A column's name without the case, spaces and punctuation in which headers differ."""
    text = str(name).strip().casefold()
    return re.sub(r"[\W_]+", "", text) or text


@dataclass(frozen=True)
class Column:
    """One column of a log.

    Attributes:
        kind: label, numeric, categorical, tokens (a list), user, time, weight or ignored.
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

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip()):
            raise InputError(f"A column needs a name, not {self.name!r}.")
        require_choice(f"The kind of column {self.name}", self.kind, KINDS)
        require_choice(f"The role of column {self.name}", self.role, ROLES)
        require_positive(f"The scale of column {self.name}", self.scale)
        require_count(f"max_tokens of column {self.name}", self.max_tokens)
        require_between(f"max_tokens of column {self.name}", self.max_tokens, 1, 256)
        if not isinstance(self.whole, bool):
            raise InputError(f"whole of column {self.name} must be true or false.")
        if self.kind == "label" and self.role == "public":
            raise InputError(f"The label {self.name} cannot be public.")
        self._check_label_settings()
        self._check_spelling_settings()

    def _check_spelling_settings(self) -> None:
        for name, kind in (("separator", "tokens"), ("dayfirst", "time")):
            if getattr(self, name) is not None and self.kind != kind:
                raise InputError(f"Only a {kind} column takes {name}; {self.name} is {self.kind}.")
        if self.separator is not None and not (isinstance(self.separator, str) and self.separator):
            raise InputError(f'The separator of column {self.name} must be text, such as "|".')
        if not isinstance(self.dayfirst, bool | None):
            raise InputError(f"dayfirst of column {self.name} must be true or false.")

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
    def width(self) -> int:
        """How many slots of a model's input this column fills."""
        return self.max_tokens if self.kind == "tokens" else int(self.kind in FEATURE_KINDS)

    def to_dict(self) -> dict[str, Any]:
        defaults = {each.name: each.default for each in fields(self) if each.name != "role"}
        return {k: v for k, v in asdict(self).items() if v != defaults.get(k)}


@dataclass(frozen=True)
class Schema:
    """The columns of a log, in the order of a file that has no header.

    A column that is not named here is never read.

    Attributes:
        missing: cell texts that mean "no value", beside the empty cell.
        needs_header: refuse files without a header, because the order of columns is not known.
        stripped_tabs: accept rows that lost their trailing tabs even where a row that lost another
            cell would move a sensitive value into a public column.
        decimal: "." or ",". By default, numbers that could be read both ways are refused.
        encoding: of text files that have no byte-order mark.
        quoting: how a quoted cell holds a quote: "double" or "backslash". With "none", no cell is
            quoted.
        token_rules: the version of the rules that make one token of a value's spellings. A run
            takes it from its store, parent or checkpoint, so it does not tell schemas apart.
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

    def __post_init__(self) -> None:
        if not isinstance(self.missing, list | tuple):
            raise InputError('missing must be a list, such as ["-1"].')
        object.__setattr__(self, "columns", tuple(self.columns))
        object.__setattr__(self, "missing", tuple(map(str, self.missing)))
        texts = [*self.missing, *(c.name + (c.separator or "") for c in self.columns)]
        if re.search("[\ud800-\udfff]", "".join(texts)):
            raise InputError("A name or a missing value of the schema is not valid Unicode.")
        if len(self.columns) > MAX_COLUMNS:
            raise InputError(f"A schema has at most {MAX_COLUMNS:,} columns.")
        seen: dict[str, Column] = {}
        for column in self.columns:
            if (other := seen.setdefault(name_key(column.name), column)) is not column:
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
            self.conditions(label), self.exposure(label)  # Each refuses a wrong name.
        for kind in ("user", "time", "weight"):
            if kinds.count(kind) > 1:
                raise InputError(f"A schema has at most one {kind} column.")
        if not self.public and not self.sensitive:
            raise InputError("A schema needs at least one feature column.")
        if not (isinstance(self.needs_header, bool) and isinstance(self.stripped_tabs, bool)):
            raise InputError("needs_header and stripped_tabs must be true or false.")
        if self.decimal not in (None, ".", ","):
            raise InputError(f'decimal must be "." or ",", not {self.decimal!r}.')
        require_choice("quoting", self.quoting, ("double", "backslash", "none"))
        require_count("token_rules", self.token_rules)
        if self.token_rules > TOKEN_RULES:
            raise InputError(f"token_rules = {self.token_rules} needs a newer dpads.")
        require_encoding(self.encoding)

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
        try:
            return cls.from_dict({"name": path.stem, "token_rules": TOKEN_RULES, **document})
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> "Schema":
        """Reads the form of a TOML schema: settings, and a table of columns by name."""
        if not isinstance(document, dict):
            raise InputError("A schema must be a table of settings and columns.")
        settings = dict(document)
        if settings.keys() >= _ALWAYS_STORED:
            settings.setdefault("token_rules", 1)
        if (version := settings.pop("version", 1)) != FORMAT_VERSION:
            raise InputError(f"Schema version {version!r} needs a newer dpads.")
        entries = settings.pop("columns", None)
        if not isinstance(entries, dict):
            raise InputError('A schema needs a [columns] table, with lines like click = "label".')
        _require_known(settings, cls, "the schema")
        columns = []
        for name, entry in entries.items():
            entry = entry if isinstance(entry, dict) else {"kind": entry}
            _require_known(entry, Column, f"column {name}")
            columns.append(Column(**{"kind": None, **entry, "name": name}))
        return cls(tuple(columns), **settings)

    def to_dict(self) -> dict[str, Any]:
        entries = [column.to_dict() for column in self.columns]
        columns = {entry.pop("name"): entry for entry in entries}
        document = {"version": FORMAT_VERSION, **asdict(self), "columns": columns}
        if self.token_rules == 1:  # A dpads that knows only these refuses the setting.
            del document["token_rules"]
        if self.quoting == "double":
            del document["quoting"]
        return document

    @property
    def label(self) -> Column:
        """The first label."""
        return self.labels[0]

    @property
    def labels(self) -> tuple[Column, ...]:
        """In the order of a model's outputs."""
        return tuple(column for column in self.columns if column.kind == "label")

    @property
    def without_labels(self) -> tuple[Column, ...]:
        """The columns of a file that has neither labels nor weights."""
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
        while (name := chain[-1].given) is not None:
            given = self._named(name)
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
        column = self._named(label.exposure)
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

    @property
    def sensitive(self) -> tuple[Column, ...]:
        """The features of a model's second input, in the order of their slots."""
        return tuple(c for c in self.columns if c.width and c.role == "sensitive")

    @property
    def widths(self) -> tuple[int, int]:
        """The number of slots in a model's public input and in its sensitive input."""
        return sum(c.width for c in self.public), sum(c.width for c in self.sensitive)

    def find(self, kind: str) -> Column | None:
        return next((column for column in self.columns if column.kind == kind), None)

    def _named(self, name: str) -> Column | None:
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
