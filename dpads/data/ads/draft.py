"""Drafts a TOML schema for a log of unknown format, with advice on it.

A schema is released. So the text holds only names, kinds and spellings, and does not depend on the
labels; whatever is found from them is advice.
"""

import difflib
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from dpads.data.ads.drafting import advice, names, time_column
from dpads.data.ads.drafting.kinds import Guess, decimal_mark, filled, guess, ignored
from dpads.data.ads.drafting.survey import Spelling, Survey, read_column
from dpads.data.ads.scan import read_blocks
from dpads.data.column import Column
from dpads.data.formats.base import Preview
from dpads.data.formats.block import Block
from dpads.data.formats.doubts import TotalLineError
from dpads.data.formats.header import Wanted, listing
from dpads.data.formats.records import preview
from dpads.data.formats.textfile import TextStyle
from dpads.data.schema import Schema, name_key, require_encoding
from dpads.data.storage.sources import Data
from dpads.errors import InputError

_OUTCOME = "Named like another outcome, which is not known when a prediction is made."

_PREAMBLE = """\
# A draft: check each kind, and mark a column public only if it is known without the user's data.
# Kinds: label, numeric, categorical, tokens, user, time, ignored. Ignore any column that is
# recorded after the outcome. Only kinds were guessed from the rows; no size or value was taken.
"""


@dataclass(frozen=True)
class Choices:
    """The flags of `inspect --draft`. Names are matched as headers are."""

    label: str | None = None
    public: tuple[str, ...] = ()
    user: str | None = None
    ignore: tuple[str, ...] = ()
    label_type: str | None = None
    label_max: float | None = None
    style: TextStyle = field(default_factory=TextStyle)

    def __post_init__(self) -> None:
        require_encoding(self.style.encoding)
        is_bounded = self.label_type not in (None, "binary")
        if is_bounded and self.label_max is None:
            raise InputError(
                f"A {self.label_type} label needs --label-max. The noise is scaled to it, so "
                "choose it without looking at the data."
            )
        if self.label_max is not None and not is_bounded:
            raise InputError("--label-max needs --label-type value or --label-type count.")
        if self.label_type and self.label is None:
            raise InputError("--label-type needs --label, to name the column.")

    def matched(self, header: Sequence[str]) -> "Choices":
        """With the header's spellings, and a label and a user found by name if none was given."""
        by_key = {name_key(name): name for name in header}

        def find(flag: str, name: str) -> str:
            if name_key(name) in by_key:
                return by_key[name_key(name)]
            close = difflib.get_close_matches(name_key(name), by_key, 1)
            hint = f" Did you mean {by_key[close[0]]!r}?" if close else ""
            known = listing(list(map(names.shown, header)), 40)
            raise InputError(f"--{flag}: no column is named {name!r}.{hint} The log has {known}.")

        public = tuple(find("public", name) for name in self.public)
        ignore = tuple(find("ignore", name) for name in self.ignore)
        label = None if self.label is None else find("label", self.label)
        user = None if self.user is None else find("user", self.user)
        free = [name for name in header if name not in (*ignore, label, user)]
        label = label or next((name for name in free if name_key(name) in names.LABELS), None)
        user = user or next((name for name in free if name_key(name) in names.USERS), None)
        chosen = replace(self, label=label, public=public, user=user, ignore=ignore)
        chosen._refuse_conflicts()
        return chosen

    def label_column(self) -> Column | None:
        if self.label is None:
            return None
        return Column(self.label, "label", type=self.label_type or "binary", max=self.label_max)

    def _refuse_conflicts(self) -> None:
        if self.label in self.public:
            raise InputError(f"The label {self.label!r} cannot be public. Take it out of --public.")
        if self.label is not None and self.label == self.user:
            raise InputError(f"--label and --user both name {self.label!r}. Choose one.")
        for flag, given in (
            ("label", [self.label]),
            ("user", [self.user]),
            ("public", self.public),
        ):
            both = [name for name in self.ignore if name in given]
            if both:
                raise InputError(f"--{flag} and --ignore both name {both[0]!r}. Choose one.")


@dataclass(frozen=True)
class Draft:
    """A schema's text and columns, and what its author should be told. Advice is not private.

    Attributes:
        suspects: the features that the advice would have ignored.
    """

    text: str
    columns: tuple[Column, ...]
    advice: tuple[str, ...]
    suspects: tuple[str, ...]


def make_draft(data: Data, asked: Choices) -> Draft:
    """Guesses kinds from the first rows, and checks them against all."""
    try:
        return _draft(data, asked)
    except TotalLineError as error:
        made = _draft(data, replace(asked, style=asked.style._replace(totals=True)))
        return replace(made, advice=(f"{error} The draft sets totals = true.", *made.advice))


def _draft(data: Data, asked: Choices) -> Draft:
    first = preview(data, asked.style)
    header = [name for name in first.columns if name.strip()]
    if len(header) < 2:
        raise InputError("A log needs a label and a feature, and this has fewer than two columns.")
    chosen = asked.matched(header)
    label = chosen.label_column()
    by_name = {name: _by_name(name, chosen) for name in header}
    fixed = {name: each for name, each in by_name.items() if each}
    free = {name: first.columns[name] for name in header if name not in fixed}
    decimal = decimal_mark(cells for name, cells in free.items() if name in first.text)
    guesses = {n: guess(n, cells, n in first.text, decimal) for n, cells in free.items()}
    unseen = {n: n in first.text for n, cells in free.items() if not len(filled(cells))}
    guesses |= {name: fixed[name] for name in fixed if name != chosen.label}
    survey = Survey(guesses, unseen, label, Spelling(decimal, asked.style.quoting))
    if label and asked.label and not first.has_header:
        _require_labels(first, label, survey.spelling)
    told: list[str] = []
    wanted = Wanted((label.name,) if label else (), tuple(survey.sample.values))
    blocks = _blocks(data, header, first.has_header, label, wanted, asked.style)
    for block in _until_refused(blocks, told):
        survey.add(block)
        if survey.label_error and asked.label:
            raise InputError(_label_problem(survey.label_error, label))
    found = {**fixed, **survey.result()}
    times = [name for name in header if found[name].column.kind == "time"]
    doubts = {n: time_column.doubt(n, chosen.label or "", first.columns[n]) for n in times}
    time = time_column.choose(times, doubts, chosen.public)
    found |= {n: ignored(n, "A schema has one time column.") for n in times if n != time}
    drafted = _with_roles([found[name] for name in header], chosen.public)
    user = found.get(str(chosen.user))
    if asked.user and user and user.column.kind != "user":
        raise InputError(f"--user needs one id a row, and {chosen.user!r} has none. {user.note}")
    columns = tuple(each.column for each in drafted)
    told += [*survey.settled, *_remarks(drafted, asked, chosen)]
    suspects: list[str] = []
    if label:
        if not any(column.width for column in columns):
            raise InputError(" ".join(["The log has no column that can be a feature.", *told]))
        if survey.sample.rows or survey.label_error:
            more, suspects = _from_labels(survey, label, columns, chosen)
            told += more
    if time:
        told += _on_time(columns[header.index(time)], doubts[time], survey, chosen)
    proposed = time if time and not doubts[time] and time not in chosen.public else None
    text = to_toml(drafted, first.has_header, survey.spelling, asked.style, proposed)
    return Draft(text, columns, (*told,), (*suspects,))


def _by_name(name: str, chosen: Choices) -> Guess | None:
    """For a column whose cells need no look."""
    label = chosen.label_column()
    if label and name == label.name:
        return Guess(label)
    if name == chosen.user:
        return Guess(Column(name, "user"))
    if name in chosen.ignore:
        return ignored(name, "")
    if name in chosen.public:
        return None
    if name_key(name) in names.ROW_IDS:
        return ignored(name, "")
    return ignored(name, _OUTCOME) if names.is_outcome(name) else None


def _blocks(
    data: Data,
    header: Sequence[str],
    has_header: bool,
    label: Column | None,
    wanted: Wanted,
    style: TextStyle,
) -> Iterator[Block]:
    """The raw cells that are wanted, under a schema that says only where they stand."""
    columns = [label if label and n == label.name else Column(n, "categorical") for n in header]
    if not label:
        columns.append(Column(max(map(name_key, header), key=len) + " label", "label"))
    if wanted.names:
        schema = Schema(tuple(columns), "draft", needs_header=has_header)
        schema = replace(schema, **style._asdict())
        yield from read_blocks(data, schema, wanted)


def _until_refused(blocks: Iterator[Block], told: list[str]) -> Iterator[Block]:
    """A row that cannot be split ends the check, not the draft: a setting in it may be the cure."""
    try:
        yield from blocks
    except TotalLineError:
        raise
    except InputError as error:
        told.append(f"The draft does not read the whole log yet. {error}")


def _require_labels(first: Preview, label: Column, spelling: Spelling) -> None:
    """Without a header, the reader would take a wrong label for a wrong order of columns."""
    cells = first.columns[label.name]
    try:
        block = Block({label.name: cells}, len(cells), lambda row: f"Row {row + 1}")
        read_column(block, label, spelling)
    except InputError as error:
        raise InputError(_label_problem(str(error), label)) from None


def _label_problem(error: str, label: Column | None) -> str:
    if label and label.type != "binary":
        return error
    return (
        f"{error} If the label is an amount or a count, name it with --label and add --label-type "
        "value or count, and a --label-max chosen without looking at the data. Otherwise give "
        "every row 0 or 1, or name another column."
    )


def _with_roles(guesses: list[Guess], public: Sequence[str]) -> list[Guess]:
    return [
        replace(each, column=replace(each.column, role="public"))
        if each.column.name in public
        else each
        for each in guesses
    ]


def _remarks(guesses: Sequence[Guess], asked: Choices, chosen: Choices) -> Iterator[str]:
    """On what was guessed, and on what was left out."""
    if chosen.label is None:
        yield "No column is named like a label. Name it with --label."
    for each in guesses:
        column = each.column
        name = names.shown(each.column.name)
        if each.advice or each.note:
            yield f"{name} {each.advice or 'is ignored. ' + each.note}"
        elif chosen.user is None and column.kind == "categorical" and names.is_person(column.name):
            yield (
                f"If {name} is a person's id, name it with --user, to protect whole users. As a "
                "feature it lets the release show each one's own rate."
            )


def _on_time(column: Column, doubt: str, survey: Survey, chosen: Choices) -> list[str]:
    """Proposes the time as public, unless it may tell the label."""
    label = chosen.label_column()
    if label and survey.sample.rows and not survey.label_error:
        doubt = advice.find_telling_time(survey.sample, label, column) or doubt
    flag = _flag([*chosen.public, column.name])
    text = time_column.advice(column, doubt, flag, _line(replace(column, role="public")))
    return [text] if text else []


def _flag(columns: Sequence[str]) -> str:
    """Names match without their punctuation, so a comma in one need not be typed."""
    spelled = (n if n.isprintable() and "," not in n else name_key(n) for n in columns)
    return shlex.quote(",".join(spelled))


def _from_labels(
    survey: Survey, label: Column, columns: Sequence[Column], chosen: Choices
) -> tuple[list[str], list[str]]:
    """Advice, and the columns that it would have ignored."""
    if survey.label_error:
        return [_label_problem(survey.label_error, label)], []
    features = [column for column in columns if column.width]
    reasons = advice.find_suspects(survey.sample, label, features)
    for name in advice.find_row_ids(survey.sample, features, skip=reasons):
        reasons[name] = "never repeats, like a row's id, so it can teach nothing"
    told = [f"{names.shown(name)} {reason}." for name, reason in reasons.items()]
    if reasons:
        flag = _flag([*map(name_key, chosen.ignore), *reasons])
        told.append(
            "Keep a column only if it is known when a prediction is made. To drop those named "
            f"above, delete the draft and make it again with --ignore {flag}"
        )
    return [*advice.find_lacks(survey.sample, label, features), *told], list(reasons)


def to_toml(
    guesses: Sequence[Guess],
    has_header: bool,
    spelling: Spelling,
    style: TextStyle,
    proposed: str | None,
) -> str:
    """A line for each column. No comment holds a name, which could break out of it.

    Args:
        proposed: the time column, if a comment is to propose it as public.
    """
    lines = [_PREAMBLE]
    if not any(each.column.kind == "label" for each in guesses):
        lines.append('# No column is named like a label. Give one the kind "label".\n')
    lines += ["version = 1", f"needs_header = {_value(has_header)}"]
    for setting, value in (spelling._asdict() | style._asdict()).items():
        if value and value not in TextStyle():
            lines.append(f"{setting} = {_value(value)}")
    lines += ["", "[columns]"]
    for each in guesses:
        if each.column.name == proposed:
            lines.append(time_column.COMMENT)
        lines.append(_line(each.column) + (f"  # {each.note}" if each.note else ""))
    return "\n".join(lines) + "\n"


def _line(column: Column) -> str:
    settings = column.to_dict()
    name = settings.pop("name")
    key = name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _value(name)
    entry = ", ".join(f"{setting} = {_value(value)}" for setting, value in settings.items())
    return f"{key} = {{ {entry} }}"


def _value(value: object) -> str:
    """JSON's spelling is TOML's too, once every character that does not print is escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08X}" for char in text)
