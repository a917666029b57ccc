"""Private discovery of frequent words and ids: from raw data, by a prefix trie, to a release."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dpads.data import text
from dpads.data.ads.reader import choose_schema, read_by_user
from dpads.data.column import ID_KINDS, Column
from dpads.data.schema import Schema
from dpads.data.storage.sources import Data, find_sources, require_apart
from dpads.data.table import Table
from dpads.data.users import is_held_out
from dpads.errors import (
    InputError,
    require_between,
    require_choice,
    require_count,
    require_positive,
)
from dpads.federated.task import HELD_OUT_USERS
from dpads.models.inputs import column_slots
from dpads.models.next_word import PRESETS
from dpads.privacy.accounting.events import TrieSums
from dpads.privacy.accounting.guarantee import Adjacency, choose_delta, require_delta
from dpads.privacy.accounting.loss import PrivacyLoss
from dpads.privacy.prefix_trie import Holdings, PrefixTrie
from dpads.privacy.randomness import Key
from dpads.privacy.statements.federated import trie_statement
from dpads.privacy.statements.statement import Statement
from dpads.runs.budget import Budget, BudgetSource, open_budget
from dpads.runs.charge import Charge, marked
from dpads.runs.folder import new_run_folder
from dpads.runs.identity import identity_text
from dpads.runs.released.vocabulary import DiscoveredVocabulary
from dpads.runs.token_rules import following_inputs

log = logging.getLogger(__name__)

MAX_WORDS = 10_000
# Shares of the budget for each byte. Few prefixes are that short or that long, so devices' votes
# for them are large, and bear more noise.
WORD_SHARES = (
    0.005, 0.03, 0.07, 0.09, 0.09, 0.08, 0.07, 0.05, 0.04, 0.03, 0.02, 0.015,
    *[0.01] * 4, *[0.005] * 8,
)  # fmt: skip
ID_SHARES = (0.005, 0.015, 0.1, 0.22, 0.22)  # Two bytes for the column, and three for the id.

Counts = Mapping[bytes, int]  # How often one device has each string.


def discover_words(
    data: Any,
    public_text: Data,
    *,
    epsilon: float | None = None,
    delta: float | None = None,
    preset: str = "small",
    vocabulary_size: int | None = None,
    user_column: str = "user",
    text_column: str = "text",
    holdout: float = HELD_OUT_USERS,
    max_words: int = MAX_WORDS,
    out: str | PathLike[str] | None = None,
    budget: BudgetSource | None = None,
    seed: int | None = None,
) -> DiscoveredVocabulary:
    """Finds the words that many users have and that the public vocabulary lacks.

    Args:
        data, public_text, preset, vocabulary_size, user_column, text_column: as for `NextWordTask`.
        epsilon: may be left out under a budget that plans its runs.
        delta: by default the budget's, or a power of ten below 1 / devices.
        holdout: the share of users to leave out. Training with that share leaves out the same.
        out: a new run folder.
        budget: a `Budget`, or its file, to charge.
        seed: makes the run repeatable. The guarantee then rests on the seed staying secret.
    """
    discovery = _Discovery(epsilon, delta, holdout, max_words, out, open_budget(budget), seed)
    require_choice("The preset", preset, PRESETS)
    size = PRESETS[preset][0] if vocabulary_size is None else vocabulary_size
    require_count("vocabulary_size", size, least=len(text.SPECIAL) + 1)
    if not hasattr(data, "client_ids"):
        require_apart(data, public_text, "is both private and public text")
    known = set(text.Vocabulary.from_public(text.read_public_text(public_text), size).tokens)
    users = {
        user: {word.encode(): count for word, count in own.items() if word not in known}
        for user, own in text.read_word_counts(data, user_column, text_column).items()
    }

    def spell(found: bytes) -> str:
        word = found.decode(errors="replace")
        return word if word not in known and text.words_of(word) == [word] else ""

    settings = {"kind": "words", "vocabulary_size": size, "columns": [user_column, text_column]}
    assumption = "The text for the vocabulary and for pre-training is public."
    return discovery.run(users, WORD_SHARES, spell, settings, assumption)


def discover_ids(
    data: Data,
    schema: Schema | str | PathLike[str] | None = None,
    *,
    epsilon: float | None = None,
    delta: float | None = None,
    holdout: float = HELD_OUT_USERS,
    max_words: int = MAX_WORDS,
    out: str | PathLike[str] | None = None,
    budget: BudgetSource | None = None,
    seed: int | None = None,
) -> DiscoveredVocabulary:
    """Finds the ids that many users have, in a log's categorical columns and token lists.

    The schema needs a user column. The other arguments are those of `discover_words`.
    """
    discovery = _Discovery(epsilon, delta, holdout, max_words, out, open_budget(budget), seed)
    data = find_sources(data, stores=True)
    schema = following_inputs(choose_schema(data, schema), data)
    columns = [column for column in schema.columns if column.kind in ID_KINDS]
    if not columns:
        raise InputError(f"The schema {schema.name} has no categorical or tokens column with ids.")

    def spell(found: bytes) -> str:
        column = int.from_bytes(found[:2])
        id = int.from_bytes(found[2:])
        is_id = len(found) == len(ID_SHARES) and column < len(columns) and id
        return f"{columns[column].name}={id}" if is_id else ""

    users = _id_counts(*read_by_user(data, schema), schema, columns)
    names = [column.name for column in columns]
    settings = {"kind": "ids", "columns": names, "token_rules": schema.token_rules}
    assumption = "A device is one user id. All of its rows and columns are protected."
    return discovery.run(users, ID_SHARES, spell, settings, assumption)


def holdings_of(devices: Sequence[Counts]) -> Holdings:
    """A string that a device repeats gets more of its vote, but not in proportion."""
    return Holdings.of({item: count**0.5 for item, count in own.items()} for own in devices)


@dataclass(frozen=True)
class _Discovery:
    """What words and ids share. It refuses bad settings before any data is read."""

    epsilon: float | None
    delta: float | None
    holdout: float
    max_words: int
    out: str | PathLike[str] | None
    budget: Budget | None
    seed: int | None

    def __post_init__(self) -> None:
        if self.epsilon is not None:
            require_positive("epsilon", self.epsilon)
        elif self.budget:
            self.budget.share()
        else:
            raise InputError("Give an epsilon, such as --epsilon 2.")
        if self.delta is not None:
            require_delta(self.delta)
        require_between("The holdout", self.holdout, 0, 0.9)
        require_count("max_words", self.max_words)
        Key.new(self.seed)

    def run(
        self,
        users: Mapping[int, Counts],
        shares: tuple[float, ...],
        spell: Callable[[bytes], str],
        settings: dict[str, Any],
        assumption: str,
    ) -> DiscoveredVocabulary:
        """`spell` gives a found string as it is released, or nothing if no device can have it."""
        held = is_held_out(np.array(list(users), np.uint64), self.holdout)
        devices = [own for own, is_held in zip(users.values(), held, strict=True) if not is_held]
        others = [own for own, is_held in zip(users.values(), held, strict=True) if is_held]
        if not devices:
            raise InputError("Every user is held out. Lower --holdout.")
        holdings = holdings_of(devices)
        trie = PrefixTrie(self._event(len(devices)), shares, self.max_words)
        key = Key.new(self.seed).derive("vocabulary")
        if self.seed is not None:  # Other inputs must get other noise, or it cancels.
            key = key.derive(holdings.digest(), identity_text(trie))
        stated = trie_statement(trie.event, seeded=self.seed is not None, assumptions=[assumption])
        # The folder is claimed first, so that a bad name costs nothing.
        with nullcontext() if self.out is None else new_run_folder(Path(self.out)) as folder:
            privacy = self._paid(stated)
            found = trie.run(holdings, key.derive("noise"))
            words = {spell(item): round(n, 3) for item, n in found.items() if spell(item)}
            run_id = key.derive("run id").secret.hex()[:16]  # Two runs may both find nothing.
            own = {"holdout": self.holdout, "max_words": self.max_words, "run_id": run_id}
            counts = tuple(words.values())
            released = DiscoveredVocabulary(tuple(words), counts, privacy, settings | own)
            released.metrics = _coverage(found, others)
            if folder:
                released.write(folder)
        if not words:
            log.warning("Nothing is frequent enough. It takes more devices, or a larger epsilon.")
        return released

    def _event(self, devices: int) -> TrieSums:
        budget = self.budget
        delta = choose_delta(budget.delta if budget and self.delta is None else self.delta, devices)

        def plan(epsilon: float) -> tuple[TrieSums, PrivacyLoss]:
            event = TrieSums.calibrated(epsilon, delta)
            return event, event.loss

        if budget and self.epsilon is None:
            return budget.share().fill(plan)[1]
        return plan(self.epsilon or 0)[0]

    def _paid(self, privacy: Statement) -> Statement:
        budget = self.budget
        if not budget:
            return privacy
        privacy = marked(privacy, budget)
        # A budget keeps to one adjacency: that of its first run, or else the timer's.
        is_poisson = any(Adjacency.ADD_REMOVE in e["protects"] for e in budget.to_dict()["entries"])
        charged = privacy.under(Adjacency.ADD_REMOVE if is_poisson else Adjacency.ZERO_OUT)
        note = f"federated vocabulary {self.out or ''}".strip()
        charge = Charge(budget, charged, note, None, self.epsilon is None)
        charge.pay()
        return charge.stated(privacy)


def _id_counts(
    table: Table, users: np.ndarray, schema: Schema, columns: Sequence[Column]
) -> dict[int, Counts]:
    """Each user's ids, as the column's number in two bytes and the id in three."""
    names, owners = np.unique(users, return_inverse=True)
    counts: list[dict[bytes, int]] = [{} for _ in names]
    public = np.asarray(table.public)
    sensitive = np.asarray(table.sensitive)
    for number, column in enumerate(columns):
        ids = column_slots(schema, column, public, sensitive).astype(np.int64)
        pairs, times = np.unique((owners[:, None] << 24 | ids)[ids > 0], return_counts=True)
        for pair, count in zip(pairs.tolist(), times.tolist(), strict=True):
            counts[pair >> 24][(number << 24 | pair & 0xFFFFFF).to_bytes(5)] = count
    return dict(zip(names.tolist(), counts, strict=True))


def _coverage(found: Mapping[bytes, float], devices: Sequence[Counts]) -> dict[str, Any] | None:
    """Of the held-out devices' unknown words or ids, with repeats, the share that was found."""
    total = sum(sum(own.values()) for own in devices)
    covered = sum(count for own in devices for item, count in own.items() if item in found)
    return {"coverage": covered / total} if total else None
