"""One pass over a whole log, which checks the guessed kinds and samples rows for advice."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dpads.data.ads.drafting.kinds import Guess, filled, guess, ignored
from dpads.data.column import Column
from dpads.data.encoding import ID_COUNT, encode
from dpads.data.formats.block import Block
from dpads.data.formats.cells import is_text, plain
from dpads.data.formats.doubts import DoubtfulCellError
from dpads.data.schema import Schema
from dpads.errors import InputError

# Of each class.
_SAMPLE_ROWS = 10_000
_SAMPLE_CELLS = 1_000_000


class Spelling(NamedTuple):
    """The settings of a schema that a cell's value depends on."""

    decimal: str | None
    quoting: str
    missing: tuple[str, ...] = ()


class Sample:
    """Random rows, up to a limit for each class, so that a rare label is well represented.

    Attributes:
        rows, positives: counts over the whole log.
        labels: of the sampled rows.
        values: by column, one encoded number for each sampled row; NaN where it is not known.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self.rows = self.positives = 0
        self.labels = np.empty(0, np.float32)
        self.values = {name: np.empty(0, np.float32) for name in names}
        self._limit = min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(len(self.values), 1))
        self._draws = np.empty(0)
        self._random = np.random.default_rng(0)

    def add(self, labels: np.ndarray, values: dict[str, np.ndarray]) -> None:
        self.rows += len(labels)
        self.positives += int((labels > 0).sum())
        draws = np.append(self._draws, self._random.random(len(labels)))
        unknown = np.full(len(labels), np.nan, np.float32)
        labels = np.append(self.labels, labels)
        kept = np.zeros(len(labels), bool)
        for rows in map(np.flatnonzero, (labels > 0, labels == 0)):
            if len(rows) > self._limit:
                rows = rows[np.argpartition(draws[rows], self._limit)[: self._limit]]
            kept[rows] = True
        self._draws = draws[kept]
        self.labels = labels[kept]
        for name, old in self.values.items():
            self.values[name] = np.append(old, values.get(name, unknown))[kept]


class Survey:
    """Replaces each guess that fails on a later row by one that reads every row.

    Labels reach only `sample` and `label_error`, never `guesses` or `spelling`.

    Attributes:
        settled: advice on each cell in doubt, with the setting that the draft takes for it.
    """

    def __init__(
        self,
        guesses: dict[str, Guess],
        unseen: dict[str, bool],
        label: Column | None,
        spelling: Spelling,
    ) -> None:
        """`unseen` are the columns that were empty so far, and whether each is untyped."""
        self.guesses = dict(guesses)
        self._unseen = dict(unseen)
        self._label = label
        self.spelling = spelling
        self.settled: list[str] = []
        self._orders: dict[str, list[bool]] = {}
        self.sample = Sample(name for name, g in guesses.items() if g.column.kind != "ignored")
        self.label_error = ""

    def add(self, block: Block) -> None:
        values = {}
        for name in self.sample.values:
            if self.guesses[name].column.kind == "ignored":
                continue
            if name not in block.columns:
                self.guesses[name] = ignored(name, "Some files of the log lack this column.")
                continue
            cells = block.columns[name]
            if name in self._unseen and len(filled(cells)):
                self.guesses[name] = guess(
                    name, cells, self._unseen.pop(name), self.spelling.decimal
                )
            try:
                values[name] = self._settled(block, name)
            except InputError as error:
                self.guesses[name] = _fallback(self.guesses[name].column, block, error)
                self.sample.values[name][:] = np.nan
                if self.guesses[name].column.width:
                    values[name] = self._settled(block, name)
        if self._label and not self.label_error:
            try:
                self.sample.add(read_column(block, self._label, self.spelling), values)
            except InputError as error:
                self.label_error = str(error)

    def result(self) -> dict[str, Guess]:
        """The guesses, with the order of day and month that all rows allow."""
        guesses = dict(self.guesses)
        for name, orders in self._orders.items():
            if guesses[name].either_order and len(orders) == 1:
                guesses[name] = Guess(replace(guesses[name].column, dayfirst=orders[0]))
            elif guesses[name].either_order:
                guesses[name] = ignored(
                    name,
                    'Dates that can be read both ways: set kind = "time", and dayfirst = true or '
                    "false.",
                )
        return guesses

    def _settled(self, block: Block, name: str) -> np.ndarray:
        """Reads a column, and takes for each cell in doubt the setting that its doubt proposes."""
        guessed = self.guesses[name]
        try:
            return self._read(block, guessed)
        except InputError as error:
            if not isinstance(error.__cause__, DoubtfulCellError):
                raise
            setting, value = error.__cause__.setting
            if setting == "kind":
                raise
            self.settled.append(f"{error} The draft sets {setting}: check that.")
        if setting == "missing":
            self.spelling = self.spelling._replace(missing=(*self.spelling.missing, value))
        else:
            self.guesses[name] = replace(
                guessed, column=replace(guessed.column, **{setting: value})
            )
        return self._settled(block, name)

    def _read(self, block: Block, guessed: Guess) -> np.ndarray:
        column = guessed.column
        if not guessed.either_order:
            return read_column(block, column, self.spelling)
        orders = self._orders.setdefault(column.name, [False, True])
        for dayfirst in list(orders):
            try:
                times = read_column(block, replace(column, dayfirst=dayfirst), self.spelling)
            except InputError:
                orders.remove(dayfirst)
                if not orders:
                    raise
        return times


def read_column(block: Block, column: Column, spelling: Spelling) -> np.ndarray:
    """One number a row, through the encoder that training uses. A list gives a sum of its ids."""
    fillers = (
        Column(f"{column.name} public", "numeric", "public"),
        *([] if column.kind == "label" else [Column(f"{column.name} label", "label")]),
    )
    table = encode(block.select([column.name]), Schema((column, *fillers), **spelling._asdict()))
    if column.kind in ("label", "time"):
        return np.asarray(table.labels if column.kind == "label" else table.times, np.float32)
    return np.fmod(table.sensitive.sum(1, np.float64), ID_COUNT + 1).astype(np.float32)


def _fallback(column: Column, block: Block, error: InputError) -> Guess:
    name = column.name
    if column.kind in ("numeric", "time", "tokens") and is_text(plain(block.columns[name])):
        advice = f"is categorical, because not every cell is {column.kind}. {error}"
        if column.kind != "tokens" and "ambiguous" not in advice:
            advice += (
                f' If it means "no value", list it in missing, and set kind = "{column.kind}".'
            )
        return Guess(Column(name, "categorical"), advice=advice)
    return ignored(name, "Some of its cells cannot be read.", f"is ignored. {error}")
