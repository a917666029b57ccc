"""The fixed encoding of rows. Nothing in it is fitted on data.

A model's two inputs are float32 matrices, in which a column of zeros always means "missing":

- a number x is sign(x) (1 + log(1 + |x| / scale)), with sign(0) = 1;
- a token is 1 + FarmHash's Fingerprint64 of it modulo `ID_COUNT`, which a float32 holds exactly;
- a token list is the ids of its first `max_tokens` tokens, then zeros;
- a vector is its `size` numbers as they are.

`dpads.serving.encoding` computes the same in TensorFlow.
"""

from collections.abc import Callable, Sequence
from functools import partial

import farmhash
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dpads.data.column import Column
from dpads.data.formats import cells, doubts, lists
from dpads.data.formats.block import Block, CellError
from dpads.data.formats.times import read_times
from dpads.data.formats.vectors import read_vectors
from dpads.data.labels import read_consents, read_labels, read_weights, require_exposures
from dpads.data.late import with_delays
from dpads.data.raw import raw_slots
from dpads.data.schema import Schema
from dpads.data.table import Table

ID_COUNT = 2**24 - 1

# The last argument says whether the cells are from delimited text.
Encoder = Callable[[pa.Array, Column, Schema, bool], np.ndarray]

# FarmHash's constants, and the lengths of the ids that `plain_fingerprints` takes.
_K1 = np.uint64(0xB492B66FBE98F273)
_K2 = 0x9AE16A3B2F90404F
_LENGTHS = range(8, 33)
_OFFSETS = {pa.string(): np.int32, pa.large_string(): np.int64}

_SAMPLE_ROWS = 1024  # Of each block, for a `NumberCheck`.
_FEW_INPUTS = 8
_MANY_VALUES = 16


def encode(block: Block, schema: Schema) -> Table:
    """Encodes the columns that `block` has; a feature that it lacks is missing in every row."""

    def optional(kind: str, encoder: Encoder) -> np.ndarray | None:
        column = schema.find(kind)
        if column is None or column.name not in block.columns:
            return None
        return _encoded(block, column, schema, encoder)

    require_exposures(block, schema)
    rows = Table(
        labels=read_labels(block, schema),
        weights=read_weights(block, schema),
        public=_with_raw(_features(block, schema.public, schema), "public", block, schema),
        sensitive=_with_raw(_features(block, schema.sensitive, schema), "sensitive", block, schema),
        users=optional("user", _prints),
        times=optional("time", _times),
        consents=read_consents(block, schema),
    )
    return with_delays(rows, block, schema)


class NumberCheck:
    """Finds a numeric column whose many values become a few inputs, which a model cannot learn.

    A float32 loses numbers far below `scale`, and differences that are small beside the numbers.
    The verdict is on all blocks together, since one block of a sorted log may span little.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        # A column leaves once it has shown enough inputs, as most do in the first block.
        self._inputs: dict[Column, set[float]] = {
            column: set() for column in schema.features if column.kind == "numeric"
        }
        self._samples: dict[Column, list[np.ndarray]] = {column: [] for column in self._inputs}

    def add(self, block: Block, table: Table) -> None:
        """`table` is `block` as it was encoded."""
        schema = self._schema
        for column, span in zip(schema.features, schema.spans, strict=True):
            if column not in self._samples or column.name not in block.columns:
                continue
            inputs = (table.public if column.role == "public" else table.sensitive)[:, span.start]
            rows = np.flatnonzero(inputs)
            rows = rows[:: rows.size // _SAMPLE_ROWS + 1]
            self._inputs[column].update(inputs[rows].tolist())
            if len(self._inputs[column]) > _FEW_INPUTS:
                del self._samples[column]
                continue
            raw = cells.plain(block.columns[column.name]).take(rows)
            values = cells.to_numbers(raw, schema.missing, schema.decimal, column.whole)
            self._samples[column].append(np.stack([values, inputs[rows]], 1)[values != 0])

    def extend(self, later: "NumberCheck") -> None:
        """Adds the blocks that another has seen."""
        for column in list(self._samples):
            self._inputs[column] |= later._inputs[column]
            if len(self._inputs[column]) > _FEW_INPUTS:
                del self._samples[column]
            else:
                self._samples[column] += later._samples[column]

    def refuse_lost(self) -> None:
        """Refuses a column in which most numbers, zeros aside, share an input with many others."""
        for column, samples in self._samples.items():
            if not samples:
                continue
            values, inputs = np.concatenate(samples).T
            is_lost = pd.Series(values).groupby(inputs).transform("nunique") >= _MANY_VALUES
            if is_lost.mean() > 0.5:
                size = np.median(np.abs(values[is_lost]))
                remedy = (
                    f"They are far below its scale: set scale = {size:.0e} for it in a TOML schema."
                    if size < column.scale / 1000
                    else f"They differ little for their size of {size:.3g}: subtract the offset."
                )
                doubts.refuse_if_strict(
                    f"The many values of column {column.name} become nearly one input in float32, "
                    f"so a model would ignore them. {remedy}",
                    self._schema,
                )


def fingerprints(
    raw: pa.Array,
    missing: Sequence[str] = (),
    rules: int = 1,
    check: Callable[[pa.Array], None] | None = None,
) -> np.ndarray:
    """Each cell's 64-bit fingerprint, and 0 for a missing cell. Distinct cells are hashed once.

    `rules` are as in `cells.to_tokens`. `check` sees the distinct cells, unless they are plain.
    """
    prints = plain_fingerprints(raw, cells.token_markers(tuple(missing), rules))
    if prints is not None:
        return prints
    values, indices = cells.distinct(raw)
    try:
        prints = _hashed(values, missing, rules, check)
    except CellError as error:
        raise error.at(int((indices == error.row).argmax())) from None
    return np.append(prints, np.uint64(0))[indices]


def _hashed(
    values: pa.Array, missing: Sequence[str], rules: int, check: Callable[[pa.Array], None] | None
) -> np.ndarray:
    prints = plain_fingerprints(values, cells.token_markers(tuple(missing), rules))
    if prints is not None:
        return prints
    tokens = cells.to_tokens(values, missing, rules)
    is_known = pc.not_equal(tokens, "")
    if check and cells.is_text(values):
        check(pc.if_else(is_known, pc.ascii_trim_whitespace(values), None))
    prints = plain_fingerprints(tokens)
    if prints is not None:
        return prints
    texts = tokens.to_numpy(zero_copy_only=False)
    prints = np.fromiter(map(farmhash.Fingerprint64, texts), np.uint64, len(texts))
    return prints * is_known.to_numpy(zero_copy_only=False)


def _features(block: Block, columns: Sequence[Column], schema: Schema) -> np.ndarray:
    slots = np.zeros((sum(column.width for column in columns), block.rows), np.float32)
    start = 0
    for column in columns:
        if column.name in block.columns:
            encoders = {"numeric": _number, "tokens": _token_list, "vector": _vector}
            encoder = encoders.get(column.kind, _token)
            slots[start : start + column.width] = _encoded(block, column, schema, encoder)
        start += column.width
    return np.ascontiguousarray(slots.T)


def _with_raw(encoded: np.ndarray, role: str, block: Block, schema: Schema) -> np.ndarray:
    parts = [encoded]
    for given, column, span in schema.raw_inputs:
        if column.role == role and column.name in block.columns:
            slots = partial(raw_slots, given=given, column=column, schema=schema)
            parts.append(block.convert(column.name, slots))
        elif column.role == role:
            parts.append(np.zeros((block.rows, span.stop - span.start), np.float32))
    return np.hstack(parts) if len(parts) > 1 else encoded


def _encoded(block: Block, column: Column, schema: Schema, encoder: Encoder) -> np.ndarray:
    untyped = column.name in block.untyped
    return block.convert(column.name, lambda raw: encoder(raw, column, schema, untyped))


def _number(raw: pa.Array, column: Column, schema: Schema, untyped: bool) -> np.ndarray:
    values = cells.to_numbers(raw, schema.missing, schema.decimal, column.whole)
    return encoded_numbers(values, column)


def _vector(raw: pa.Array, column: Column, schema: Schema, untyped: bool) -> np.ndarray:
    return read_vectors(raw, column, schema).T


def decoded_numbers(inputs: np.ndarray, column: Column) -> np.ndarray:
    """About the numbers that have these encoded values, none of which is 0."""
    return np.sign(inputs) * column.scale * np.expm1(np.abs(inputs.astype(float)) - 1)


def encoded_numbers(values: np.ndarray, column: Column) -> np.ndarray:
    # A served model receives float32, so start from that here too.
    values = values.astype(np.float32).astype(np.float64)
    size = 1 + np.log1p(np.abs(values) / column.scale)
    return np.where(np.isnan(values), 0, np.where(values < 0, -size, size))


def _times(raw: pa.Array, column: Column, schema: Schema, untyped: bool) -> np.ndarray:
    doubts.check_times(raw, column, schema)
    return read_times(raw, column, schema.missing)


def _prints(raw: pa.Array, column: Column, schema: Schema, untyped: bool) -> np.ndarray:
    check = partial(doubts.check_ids, column=column, schema=schema, untyped=untyped)
    return fingerprints(raw, schema.markers, schema.token_rules, check)


def _token(raw: pa.Array, column: Column, schema: Schema, untyped: bool) -> np.ndarray:
    return ids_of(_prints(raw, column, schema, untyped))


def ids_of(prints: np.ndarray) -> np.ndarray:
    """The encoded values of these `fingerprints`."""
    count = np.uint64(ID_COUNT)  # NumPy has a fast quotient, and no fast remainder.
    return (prints - prints // count * count).astype(np.int32) + (prints != 0)


def _token_list(raw: pa.Array, column: Column, schema: Schema, untyped: bool) -> np.ndarray:
    raw = cells.plain(raw)
    if not cells.is_text(raw):
        doubts.check_lists(raw, np.ones(len(raw)), column, schema, untyped)
        return _first_ids(raw, column, schema)
    values, indices = cells.distinct(raw)  # Lists such as a product's tags come again and again.
    try:
        doubts.check_lists(values, np.bincount(indices + 1)[1:], column, schema, untyped)
        ids = _first_ids(values, column, schema)
    except CellError as error:
        raise error.at(int((indices == error.row).argmax())) from None
    return np.pad(ids, [(0, 0), (0, 1)]).take(indices, 1)


def _first_ids(raw: pa.Array, column: Column, schema: Schema) -> np.ndarray:
    """[max_tokens, rows]."""
    ids = np.zeros((column.max_tokens, len(raw)), np.float32)
    for items, rows, places in lists.first_tokens(raw, column, schema.token_rules):
        try:
            ids[places, rows] = _token(items, column, schema, untyped=False)
        except CellError as error:
            raise error.at(int(rows[error.row])) from None
    return ids


def plain_fingerprints(cells: pa.Array, markers: Sequence[str] = ()) -> np.ndarray | None:
    """Each cell's fingerprint, and 0 for an empty one or a marker; None unless cells are plain.

    Plain cells are empty, or of one length and made of ASCII from "0" up, without a backslash.
    They need no tidying. Ad logs are full of them, and hashing a whole column in NumPy takes an
    eighth of the time of a call of `farmhash` for each distinct cell.
    """
    if cells.type not in _OFFSETS or cells.null_count == len(cells):
        return None
    _, ends, data = cells.buffers()
    ends = np.frombuffer(ends, _OFFSETS[cells.type], cells.offset + len(cells) + 1)[cells.offset :]
    filled = ends[1:] != ends[:-1]
    length = int(np.diff(ends).max())
    count = int(np.count_nonzero(filled))
    if length not in _LENGTHS or ends[-1] - ends[0] != length * count:
        return None
    if cells.null_count and (filled & cells.is_null().to_numpy(zero_copy_only=False)).any():
        return None  # Arrow lets a null keep the bytes of a value.
    text = np.frombuffer(data, np.int8, length * count, int(ends[0]))
    if text.min() < ord("0") or (text == ord("\\")).any():  # Bytes past ASCII are negative.
        return None
    if count == len(cells):
        prints = _fingerprint(text, count, length)
    else:
        prints = np.zeros(len(cells), np.uint64)
        prints[filled] = _fingerprint(text, count, length)
    for marker in markers:
        if len(marker) == length:
            prints[prints == farmhash.Fingerprint64(marker)] = 0
    return prints


def _fingerprint(text: np.ndarray, count: int, length: int) -> np.ndarray:
    """FarmHash's HashLen0to16 and HashLen17to32, on `count` strings that lie end to end."""

    def word(start: int) -> np.ndarray:
        return np.ndarray(count, "<u8", text, start, length)

    factor = np.uint64(_K2 + 2 * length)
    k2 = np.uint64(_K2)
    if length <= 16:
        a = word(0) + k2
        b = word(length - 8)
        return _mix(_rotate(b, 37) * factor + a, (_rotate(a, 25) + b) * factor, factor)
    a = word(0) * _K1
    b = word(8)
    c = word(length - 8) * factor
    d = word(length - 16) * k2
    return _mix(_rotate(a + b, 43) + _rotate(c, 30) + d, a + _rotate(b + k2, 18) + c, factor)


def _rotate(words: np.ndarray, bits: int) -> np.ndarray:
    rotated = words >> np.uint64(bits)
    rotated |= words << np.uint64(64 - bits)
    return rotated


def _mix(mixed: np.ndarray, other: np.ndarray, factor: np.uint64) -> np.ndarray:
    for _ in range(2):
        mixed ^= other
        mixed *= factor
        mixed ^= mixed >> np.uint64(47)
    mixed *= factor
    return mixed
