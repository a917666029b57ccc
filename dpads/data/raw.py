"""Raw values as slots, for a user's own model that takes strings, integer ids or plain numbers.

They travel in the same two float32 matrices as the encoded columns, after those. So whatever
selects, samples, hides or digests a row's column does so to its raw value too, and what a model is
given for one row depends on that row alone. Zeros stand for a missing value.

- A number is one slot.
- An integer is its 8 bytes, the lowest first, in 3 slots.
- A text is its length, and then its first `max_bytes` bytes of UTF-8, with 3 in each slot.

`dpads.serving.encoding` computes the same in TensorFlow, and `dpads.models.inputs` undoes it.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpads.data.column import SLOT_BYTES, Column, ModelInput
from dpads.data.formats import cells, lists
from dpads.data.formats.block import CellError
from dpads.data.schema import Schema

_INTEGER = r"^(-?[0-9]{1,19})?$"


def raw_slots(raw: pa.Array, given: ModelInput, column: Column, schema: Schema) -> np.ndarray:
    """[rows, column.width * given.slots], from a column's cells."""
    if given.form == "number":
        numbers = cells.to_numbers(raw, schema.missing, schema.decimal, column.whole)
        return np.nan_to_num(numbers.astype(np.float32))[:, None]
    if column.kind != "tokens":
        return value_slots(raw, given, schema)
    slots = np.zeros((len(raw), column.width, given.slots), np.float32)
    for items, rows, places in lists.first_tokens(raw, column, schema.token_rules):
        try:
            slots[rows, places] = value_slots(items, given, schema)
        except CellError as error:
            raise error.at(int(rows[error.row])) from None
    return slots.reshape(len(raw), column.width * given.slots)


def value_slots(raw: pa.Array, given: ModelInput, schema: Schema) -> np.ndarray:
    """[cells, given.slots], for ids. A text stays as it is written, without spaces at its ends."""
    values, indices = cells.distinct(raw)
    tokens = cells.to_tokens(values, schema.markers, schema.token_rules)
    if given.form == "integer":
        try:
            slots = _packed(_integers(tokens).astype("<i8").view("S8"), given.slots)
        except CellError as error:
            raise error.at(int((indices == error.row).argmax())) from None
    else:
        written = pc.ascii_trim_whitespace(cells.to_text(values, schema.token_rules))
        texts = pc.if_else(pc.equal(tokens, ""), "", written).cast(pa.binary())
        lengths = np.minimum(pc.binary_length(texts).to_numpy(), given.max_bytes + 1)
        starts = np.array(texts.to_pylist(), f"S{given.max_bytes}")
        slots = np.column_stack([lengths, _packed(starts, given.slots - 1)])
    return np.pad(slots.astype(np.float32), [(0, 1), (0, 0)]).take(indices, 0)


def _integers(tokens: pa.Array) -> np.ndarray:
    cause = 'is no integer of 64 bits, as the model takes it. Give that input dtype="string".'
    is_plain = pc.match_substring_regex(tokens, _INTEGER).to_numpy(zero_copy_only=False)
    cells.refuse(~is_plain, tokens, cause)
    numbers = [int(token or 0) for token in tokens.to_pylist()]
    cells.refuse(np.array([not -(2**63) <= n < 2**63 for n in numbers], bool), tokens, cause)
    return np.array(numbers, np.int64)


def _packed(strings: np.ndarray, slots: int) -> np.ndarray:
    """[strings, slots], from an array of byte strings."""
    padded = strings.astype(f"S{slots * SLOT_BYTES}").view(np.uint8)
    return padded.reshape(-1, slots, SLOT_BYTES) @ (256 ** np.arange(SLOT_BYTES))
