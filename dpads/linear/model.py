"""The linear model: its tables, its predictions and its stored form."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from scipy import special

from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.errors import InputError, require_between, require_count
from dpads.linear import vectors
from dpads.linear.cells import Cells

VIEWS = 3  # Ways in which a cross can group a column's cells.
MOST_CROSSED = 3  # Columns in one cross.
MOST_EDGES = 8191  # Between the cells of a number.
USUAL_CROSSES = 12
MOST_CROSSES = 32
LEAST_EXPOSURE = 1e-6
LARGEST_EXPOSURE = 1e15
_TILE_VALUES = 1 << 15


@dataclass(frozen=True, eq=False)
class Support:
    """What a fit knew of a term's cells. It explains a model, and changes no logit.

    Attributes:
        shares: of the rows in each cell. Of a list or a vector, the mean that a row gives it.
        errors: each weight's standard error, by noise and by chance.
    """

    shares: np.ndarray
    errors: np.ndarray

    def of_cells(self, cells: np.ndarray) -> "Support":
        """A cell that is split shares out its rows. Those of a dropped one go to cell 0."""
        shares = self.shares[cells] / np.bincount(cells)[cells]
        shares[0] += max(self.shares.sum() - shares.sum(), 0)
        return Support(shares, self.errors[cells])

    def with_each(self, change: Callable[[np.ndarray], np.ndarray]) -> "Support":
        return Support(change(self.shares), change(self.errors))


@dataclass(frozen=True, eq=False)
class ColumnTable:
    """One column's cells, with their weights.

    Attributes:
        modulus: an id's *code* is its encoded value modulo this. It is 0 for a number.
        keys: rising float32s. Of an id, the code `keys[i]` has the cell i + 1. Of a number they are
            edges, and a value with i edges at or below it has the cell i + 1.
        weights: of each cell.
        groups: [VIEWS, cells], each cell's group in each view.
    """

    modulus: int
    keys: np.ndarray
    weights: np.ndarray
    groups: np.ndarray
    support: Support | None = None

    @classmethod
    def of(cls, modulus: int, keys: np.ndarray) -> Self:
        """A table whose weights are zero."""
        cells = keys.size + (1 if modulus else 2)
        groups = np.zeros((VIEWS, cells), np.int32)
        return cls(modulus, keys.astype(np.float32), np.zeros(cells), groups)

    @property
    def is_blank(self) -> bool:
        """Whether it holds nothing, so that a fit can make it anew."""
        return not (self.keys.size or self.weights.any() or self.groups.any())

    @cached_property
    def cells(self) -> Cells:
        """Gives the cell of each encoded value."""
        return Cells(self.modulus, self.keys)

    def with_codes(self, codes: np.ndarray) -> Self:
        """Gives these codes cells of their own too, which changes no logit."""
        keys = np.union1d(self.keys, codes).astype(np.float32)
        before = np.append(0, self.cells(keys))
        return self._of_cells(before, keys)

    def with_edges(self, edges: np.ndarray) -> Self:
        """Splits a number's cells at these edges too, which changes no logit."""
        keys = np.union1d(self.keys, edges).astype(np.float32)
        before = np.append([0, 1], 1 + np.searchsorted(self.keys, keys, "right"))
        return self._of_cells(before, keys)

    def with_all_codes(self, modulus: int) -> Self:
        """A cell for every code of this multiple of its modulus, which changes no logit."""
        keys = np.arange(modulus, dtype=np.float32)
        before = np.append(0, self.cells(keys))
        return replace(self._of_cells(before, keys), modulus=modulus)

    def with_unknown(self, change: float) -> Self:
        """Adds to the weight of the ids that it has no cell for."""
        return replace(self, weights=self.weights + change * (np.arange(self.weights.size) == 0))

    def pruned(self) -> Self:
        """Without the ids that do just what an unknown one does. A number keeps all its cells."""
        if not self.modulus:
            return self
        differs = (self.weights != self.weights[0]) | (self.groups != self.groups[:, :1]).any(0)
        kept = np.append(0, np.flatnonzero(differs))
        return self._of_cells(kept, self.keys[kept[1:] - 1])

    def _of_cells(self, cells: np.ndarray, keys: np.ndarray) -> Self:
        groups = self.groups.take(cells, 1)
        support = self.support and self.support.of_cells(cells)
        return replace(self, keys=keys, weights=self.weights[cells], groups=groups, support=support)


Part = tuple[int, int]  # A column's number among `Schema.features`, and one of its views.
Parts = tuple[Part, ...]


@dataclass(frozen=True, eq=False)
class Cross:
    """A weight for each combination of some columns' groups, with an axis for each part."""

    parts: Parts
    weights: np.ndarray
    support: Support | None = None


_Term = TypeVar("_Term", ColumnTable, Cross)


@dataclass(frozen=True, eq=False)
class Head:
    """The logistic regression for one label.

        logit = intercept + sum over columns of weights[cell] + sum over crosses of weights[groups]

    A token list adds its tokens' weights over the root of their number, and gives a cross its
    first token. A vector adds the weights of its codes, times their values: see `vectors`.
    """

    columns: Sequence[ColumnTable]
    crosses: Sequence[Cross] = ()
    intercept: float = 0.0

    def logits(self, rows: Table, schema: Schema, sensitive: bool = True) -> np.ndarray:
        """Without `sensitive`, every term that reads a sensitive column is left out."""
        total = np.full(len(rows), self.intercept)
        for term in self.terms(rows, schema, sensitive):
            total += term
        return total

    def terms(self, rows: Table, schema: Schema, sensitive: bool = True) -> Iterator[np.ndarray]:
        """What each column adds to the rows' logits, and then each cross."""
        known = schema.features if sensitive else schema.public
        widths = schema.widths  # Any slots after these are raw.
        hidden = column_major(rows.sensitive[:, : widths[1]]) if sensitive else None
        rows = Table(column_major(rows.public[:, : widths[0]]), hidden)
        first_cells = []
        for number, column in enumerate(known):
            table = self.columns[number]
            slots = slots_of(rows, schema, number)
            if column.kind == "vector":
                slots, values = vectors.codes_and_values(slots, column)
            first_cells.append(table.cells(slots[:, 0]).astype(np.intp))
            if column.kind == "vector":
                yield np.einsum("ij,ij->i", table.weights.take(table.cells(slots)), values)
            elif column.kind == "tokens":
                tokens, lengths = tokens_of(slots)
                owners = np.repeat(np.arange(len(rows)), lengths)
                totals = np.bincount(owners, table.weights.take(table.cells(tokens)), len(rows))
                yield totals / np.sqrt(np.maximum(lengths, 1))
            else:
                yield table.weights.take(first_cells[-1])
        for cross in self.crosses_within(len(known)):
            cells = np.zeros(len(rows), np.int32)
            for (number, view), size in zip(cross.parts, cross.weights.shape, strict=True):
                cells *= size
                cells += self.columns[number].groups[view].take(first_cells[number])
            yield cross.weights.take(cells)

    def crosses_within(self, columns: int) -> list[Cross]:
        """Those that read only so many of the first columns."""
        return [c for c in self.crosses if all(number < columns for number, _ in c.parts)]

    def scaled(self, factors: np.ndarray | float, shift: float = 0.0) -> "Head":
        """With each of `terms` times its factor, and `shift` added to the intercept."""
        count = len(self.columns)
        each = np.broadcast_to(factors, count + len(self.crosses))
        columns = zip(self.columns, each[:count], strict=True)
        crosses = zip(self.crosses, each[count:], strict=True)
        return Head(
            [_scaled(table, factor) for table, factor in columns],
            [_scaled(cross, factor) for cross, factor in crosses],
            self.intercept + shift,
        )

    def arrays(self) -> dict[str, np.ndarray]:
        """The stored form: all columns' cells end to end, and likewise all crosses' weights.

        `keys` has one entry for each cell. It is -inf for a cell 0, and for a number's cell 1.
        `crosses` has each part's column, view and number of groups; (0, 0, 1) pads it.
        `support`, which may be absent, has the share and the error of each weight, or NaN.
        """
        keys = [
            np.append(np.full(table.weights.size - table.keys.size, -np.inf), table.keys)
            for table in self.columns
        ]
        # The first cross is empty, since TensorFlow Lite takes no tensor without elements.
        crosses = [Cross((), np.zeros(())), *self.crosses]
        parts = np.tile(np.array([0, 0, 1], np.int32), (len(crosses), MOST_CROSSED, 1))
        for row, cross in zip(parts, crosses, strict=True):
            for place, part in enumerate(cross.parts):
                row[place] = (*part, cross.weights.shape[place])
        return {
            "intercept": np.array(self.intercept, np.float32),
            "moduli": np.array([table.modulus for table in self.columns], np.int32),
            "cell_counts": np.array([table.weights.size for table in self.columns], np.int32),
            "keys": np.concatenate(keys, dtype=np.float32),
            "weights": np.concatenate([table.weights for table in self.columns], dtype=np.float32),
            "groups": np.hstack([table.groups for table in self.columns]).T.astype(np.int32),
            "crosses": parts,
            "cross_weights": np.concatenate([c.weights.ravel() for c in crosses], dtype=np.float32),
            **self._stored_support(),
        }

    def _stored_support(self) -> dict[str, np.ndarray]:
        terms: list[ColumnTable | Cross] = [*self.columns, *self.crosses]
        if not any(term.support for term in terms):
            return {}
        parts = [
            np.reshape([term.support.shares, term.support.errors], (2, -1))
            if term.support
            else np.full((2, term.weights.size), np.nan)
            for term in terms
        ]
        return {"support": np.hstack(parts, dtype=np.float32)}

    def with_support(self, stored: np.ndarray | None) -> Self:
        """From that of `arrays`."""
        if stored is None:
            return self
        terms: list[Any] = [*self.columns, *self.crosses]
        ends = np.cumsum([term.weights.size for term in terms])
        for number, own in enumerate(np.split(stored.astype(float), ends[:-1], axis=1)):
            if np.isfinite(own).all():
                support = Support(*np.abs(own).reshape(2, *terms[number].weights.shape))
                terms[number] = replace(terms[number], support=support)
        return replace(self, columns=terms[: len(self.columns)], crosses=terms[len(self.columns) :])

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """The inverse of `arrays`. Raises `ValueError` or `LookupError` if they do not fit."""
        ends = np.cumsum(arrays["cell_counts"])
        if {len(arrays[name]) for name in ("keys", "weights", "groups")} != {ends[-1]}:
            raise ValueError("its cells are not as many as it says")
        columns = []
        for modulus, count, end in zip(arrays["moduli"], arrays["cell_counts"], ends, strict=True):
            own = slice(end - count, end)
            keys = arrays["keys"][own][1 if modulus else 2 :]
            weights = arrays["weights"][own].astype(float)
            table = ColumnTable(int(modulus), keys, weights, arrays["groups"][own].T.copy())
            _require_sound(table)
            columns.append(table)
        crosses = []
        start = 1
        for row in arrays["crosses"][1:].tolist():
            parts = tuple((column, view) for column, view, size in row if size > 1)
            shape = tuple(size for _, _, size in row if size > 1)
            if any(columns[n].groups[v].max() >= s for (n, v), s in zip(parts, shape, strict=True)):
                raise ValueError("a cross has too few weights")
            weights = arrays["cross_weights"][start : start + math.prod(shape)]
            crosses.append(Cross(parts, weights.astype(float).reshape(shape)))
            start += weights.size
        return cls(columns, crosses, float(arrays["intercept"])).with_support(arrays.get("support"))


def _scaled(term: _Term, factor: float) -> _Term:
    support = term.support and replace(term.support, errors=abs(factor) * term.support.errors)
    return replace(term, weights=factor * term.weights, support=support)


class Fitted(NamedTuple):
    """One label's model: logit = the head's + factor times that of any towers that were trained."""

    head: Head
    factor: float = 1.0


class LinearModel:
    """A logistic regression over curves of numbers, ids, and crosses of columns.

    It is the model that `dpads train` fits by default. Train it with `HybridPlus` or `NonPrivate`.
    It needs TensorFlow only to be exported. Like the Keras models, it can be called on the encoded
    inputs [public, sensitive], and returns each label's expected value as [rows, labels].

    Args:
        crosses: the most crosses of two or three columns that the fit may add.

    Attributes:
        heads: one for each label; none until the model is trained.
    """

    def __init__(self, schema: Schema, crosses: int = USUAL_CROSSES) -> None:
        if not isinstance(schema, Schema):
            raise InputError(f"LinearModel takes a Schema, not {type(schema).__name__}.")
        require_count("crosses", crosses, least=0)
        require_between("crosses", crosses, 0, MOST_CROSSES)
        self.schema = schema
        self.crosses = crosses
        self.heads: Sequence[Head] = ()

    def __call__(self, inputs: Sequence[Any]) -> np.ndarray:
        public, sensitive = (np.asarray(each, np.float32) for each in inputs)
        return self.predict(Table(public, sensitive)).reshape(len(public), -1)

    def assign_heads(self, heads: Sequence[Head]) -> None:
        """Takes the heads as they would be stored, so that a saved model predicts the same."""
        self.heads = [Head.from_arrays(head.arrays()) for head in heads]

    def logits(self, rows: Table, sensitive: bool = True) -> np.ndarray:
        """[rows, labels], before any exposure is added."""
        if not self.heads:
            raise InputError("This linear model has not been trained.")
        return np.stack([head.logits(rows, self.schema, sensitive) for head in self.heads], 1)

    def predict(self, rows: Table, sensitive: bool = True) -> np.ndarray:
        """Each label's expected value."""
        logits = self.logits(rows, sensitive) + log_exposures(rows, self.schema, sensitive)
        return expected_labels(logits, self.schema)

    def count_params(self) -> int:
        stored = stored_heads(self.heads)
        return sum(array.size for name, array in stored.items() if name.endswith("weights"))


def expected_labels(logits: np.ndarray, schema: Schema) -> np.ndarray:
    """From [rows, labels] logits: each label's `max`, times its own and its conditions' chances."""
    labels = schema.labels
    chances = special.expit(logits)
    expected = np.empty(chances.shape, np.float32)
    for head, label in enumerate(labels):
        chain = [head, *map(labels.index, schema.conditions(label))]
        expected[:, head] = label.bound * chances[:, chain].prod(1)
    return expected.reshape(len(logits), *schema.label_shape)


def stored_heads(heads: Sequence[Head]) -> dict[str, np.ndarray]:
    """The arrays of all heads, under names like linear/0/weights."""
    return {
        f"linear/{number}/{name}": array
        for number, head in enumerate(heads)
        for name, array in head.arrays().items()
    }


def read_heads(stored: Mapping[str, np.ndarray], schema: Schema) -> list[Head]:
    """The inverse of `stored_heads`. Raises `ValueError` or `LookupError` for other arrays."""
    if not any(name.startswith("linear/") for name in stored):
        return []
    heads = []
    for number in range(len(schema.labels)):
        start = f"linear/{number}/"
        own = {name.removeprefix(start): stored[name] for name in stored if name.startswith(start)}
        head = Head.from_arrays(own)
        are_numbers = [column.kind == "numeric" for column in schema.features]
        if [not table.modulus for table in head.columns] != are_numbers:
            raise ValueError("its columns are not those of the schema")
        heads.append(head)
    return heads


def slots_of(rows: Table, schema: Schema, number: int) -> np.ndarray:
    """The [rows, width] part of the inputs that holds `schema.features[number]`."""
    inputs = rows.public if schema.features[number].role == "public" else rows.sensitive
    return inputs[:, schema.spans[number]]


def column_major(inputs: np.ndarray) -> np.ndarray:
    """The same numbers, with each column's side by side. They are copied a tile at a time."""
    if inputs.flags.f_contiguous:
        return inputs
    out = np.empty(inputs.shape, inputs.dtype, order="F")
    step = _TILE_VALUES // inputs.shape[1] + 1
    for start in range(0, len(inputs), step):
        out[start : start + step] = inputs[start : start + step]
    return out


def tokens_of(slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A list column's tokens, row after row, and each row's number of them."""
    is_present = slots > 0
    used = np.flatnonzero(is_present.any(0)).max(initial=0) + 1
    is_present = is_present[:, :used]
    return slots[:, :used][is_present], np.count_nonzero(is_present, 1)


def log_exposures(rows: Table, schema: Schema, sensitive: bool = True) -> np.ndarray:
    """By row and label, what its exposure adds to the logit. A missing one counts as 1."""
    offsets = np.zeros((len(rows), len(schema.labels)))
    for head, label in enumerate(schema.labels):
        column = schema.exposure(label)
        if column and (sensitive or column.role == "public"):
            slots = slots_of(rows, schema, schema.features.index(column))[:, 0].astype(float)
            exposures = np.clip(
                column.scale * np.expm1(slots - 1), LEAST_EXPOSURE, LARGEST_EXPOSURE
            )
            offsets[:, head] = np.where(slots > 0, np.log(exposures), 0)
    return offsets


def _require_sound(table: ColumnTable) -> None:
    steps = np.diff(table.keys)
    is_in_order = (steps > 0).all() if table.modulus else (steps >= 0).all()
    has_room = table.modulus > 0 or (table.modulus == 0 and table.keys.size <= MOST_EDGES)
    has_groups = table.groups.shape == (VIEWS, table.weights.size) and table.groups.min() >= 0
    if not (is_in_order and has_room and has_groups and np.isfinite(table.weights).all()):
        raise ValueError("a column's table is not in order")
