"""Refuses a log in which one user has two ids, such as 1000 and 1,000.

Such a user would count as two, and so have twice the weight that the guarantee allows for. Each id
is brought to its plainest spelling, and no two ids may share one.
"""

import unicodedata
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dpads.data.formats import cells
from dpads.data.formats.block import Block, CellError
from dpads.data.formats.doubts import LITERAL, ROUNDED, Doubt
from dpads.data.formats.token_rules import respelled, where_matching
from dpads.data.schema import NULL_WORDS, TOKEN_RULES, Schema
from dpads.errors import InputError

_UNMERGED_IDS = 1 << 20
_TWO_USERS = (
    " If they are two, as 007 and 7 or Ab and ab may be, set literal = true for the column."
)
_ANY_NULL = "|".join(NULL_WORDS)
_NO_USER = Doubt(
    rf"^({_ANY_NULL}|\\N|-|\((?i:not set|none|null|unknown)\)|\[deleted\])$",
    "seems to stand for no user, so no user's guarantee covers its rows.",
)
_AS_MISSING = "List it under missing in a TOML schema, or remove them."
# Quotes, Excel's ="...", a GUID's braces, the mark of hex, padding and invisible signs.
_AROUND_AN_ID = r"""^(b'|=?"|'|\{|\\x)|["'}]$|[\x00\p{Cf}]"""
_GROUPED_ID = (
    r"^-?[0-9]{1,3}((,[0-9]{2,3})+|(\.[0-9]{3})+|(['\x{2019} ][0-9]{3})+)$"
    "|^[[:xdigit:]]{8}(-[[:xdigit:]]{4}){4}[[:xdigit:]]{8}$"
)


class Spellings:
    """The ids so far in the column `name`, if there is one, each with its first place."""

    def __init__(self, name: str | None, schema: Schema | None) -> None:
        column = schema.named(name) if schema and name else None
        self._name = name
        self._schema = schema
        self._literal = column is not None and column.literal
        self._seen: list[pd.DataFrame] = []
        self._places: list[Callable[[int], str]] = []

    def of(self, block: Block) -> pd.DataFrame | None:
        """For `add`. It changes nothing, so any thread may call it."""
        if self._name is None or self._name not in block.columns:
            return None
        read = partial(_spellings, schema=self._schema, literal=self._literal)
        return block.convert(self._name, read)

    def add(self, ids: pd.DataFrame | None, locate: Callable[[int], str]) -> None:
        if ids is not None:
            self._keep(ids.assign(block=np.int32(len(self._places))))
            self._places.append(locate)

    def extend(self, later: "Spellings") -> None:
        for ids in later._seen:
            self._keep(ids.assign(block=ids.block + len(self._places)))
        self._places += later._places

    def refuse_twins(self) -> None:
        if not any((ids.token != ids.plain).any() for ids in self._seen):
            return
        spellings = self._distinct()
        repeated = spellings.plain[spellings.plain.duplicated()]
        if len(repeated):
            pair = spellings[spellings.plain == repeated.iloc[0]][:2]
            first, second = (self._places[each.block](each.row) for each in pair.itertuples())
            raise InputError(
                f"{first} and {second}, column {self._name}: one user seems to have two ids, which "
                "differ only in thousands separators, leading zeros, case or the like. That user "
                "would count twice, so spell the ids alike."
                + (_TWO_USERS if self._schema and not self._literal else "")
            )

    def _keep(self, ids: pd.DataFrame) -> None:
        """Memory follows the distinct ids."""
        self._seen.append(ids)
        if sum(map(len, self._seen)) > 2 * len(self._seen[0]) + _UNMERGED_IDS:
            self._seen = [self._distinct()]

    def _distinct(self) -> pd.DataFrame:
        return pd.concat(self._seen).drop_duplicates(["token", "plain"])


def _spellings(raw: pa.Array, schema: Schema | None, literal: bool) -> pd.DataFrame:
    """For each id: its first row, and hashes of its token and of its plainest spelling."""
    values, indices = cells.distinct(raw)
    rows = pd.Series(indices).drop_duplicates()
    rows = rows[rows >= 0].sort_values().index.to_numpy(np.int32)
    try:
        markers = schema.markers if schema else ()
        tokens = cells.to_tokens(values, markers, schema.token_rules if schema else 1)
        is_known = pc.not_equal(tokens, "")
        plain = tokens
        if not pa.types.is_integer(values.type):
            written = pc.utf8_trim_whitespace(cells.to_text(values, TOKEN_RULES))
            plain = _plainest(pc.if_else(is_known, written, ""), schema, literal)
    except CellError as error:
        raise error.at(int(rows[error.row])) from None
    found = pd.DataFrame({"token": _hashes(tokens), "row": rows})
    found["plain"] = found.token if plain.equals(tokens) else _hashes(plain)
    return found[is_known.to_numpy(zero_copy_only=False)]


def _hashes(text: pa.Array) -> np.ndarray:
    return pd.util.hash_array(text.to_numpy(zero_copy_only=False), categorize=False)


def _plainest(ids: pa.Array, schema: Schema | None, literal: bool) -> pa.Array:
    """Ids without all that tools add to them. Refuses those that name no one user."""
    cells.refuse(ROUNDED.among(ids), ids, ROUNDED.cause)
    if not literal:
        remedy = f"{_AS_MISSING} {LITERAL}" if schema else "Remove them."
        cells.refuse(_NO_USER.among(ids), ids, f"{_NO_USER.cause} {remedy}")
    ids = where_matching(ids, "[^[:alnum:]]", _without_marks)
    if not literal:
        ids = pc.replace_substring_regex(ids, r"^\+?0*([0-9]+)$", r"\1")
    # Short ids may differ in case alone, and only a schema can say so.
    has_no_case = "" if schema and not literal else "^[[:xdigit:]]{16,}$|@"
    return where_matching(ids, has_no_case, pc.utf8_lower)


def _without_marks(ids: pa.Array) -> pa.Array:
    ids = pa.array([unicodedata.normalize("NFKC", each) for each in ids.to_pylist()])
    ids = pc.replace_substring_regex(ids, _AROUND_AN_ID, "")
    ids = pc.replace_substring_regex(ids, r"([0-9])[.,]00?$", r"\1")
    joined = partial(pc.replace_substring_regex, pattern=r"[,.'\x{2019} ]|\b-", replacement="")
    return respelled(where_matching(ids, _GROUPED_ID, joined), TOKEN_RULES)
