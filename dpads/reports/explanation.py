"""What a released linear model leans on: as figures, and as a page."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from dpads.data.ads.reader import columns_for
from dpads.data.ads.scan import Found, Scan
from dpads.data.formats import cells, lists
from dpads.data.formats.block import Block
from dpads.data.formats.header import Wanted, listing
from dpads.data.schema import Schema
from dpads.data.storage.sources import Data, find_sources
from dpads.data.table import Table
from dpads.errors import InputError, naming_damage
from dpads.files import new_output
from dpads.linear.effects import MISSING, NEARLY_ALL, Effects, Names, effects_of
from dpads.linear.model import Head, read_heads, slots_of
from dpads.models import model_name, model_title
from dpads.models.stored import LINEAR_CLASS, WEIGHTS_FILE
from dpads.reports import page
from dpads.runs.folder import Release, require_outside_release
from dpads.runs.logit_parts import NO_LINEAR_PART

NOT_FOR_SHARING = "Not for sharing: the ids' names were read from a log, without noise."
_READING = (
    "A term is a column, or a cross of columns. Its effect is what it adds to a row's logit, "
    "beside an average row: 0.1 raises the odds by about a tenth. Its importance is the standard "
    "deviation of that effect over the rows. A value that ends in … shares its weight with others."
)
_OF_NOISE = (
    "Bands and whiskers reach two standard errors, of the privacy noise and of chance together. "
    "What lies within them of zero may be noise, and so may a term whose importance is below twice "
    "its noise."
)
_WITHOUT_SUPPORT = (
    "For {}, this release does not say how common each value is, or how sure each weight. So all "
    "values count alike in the importance, which makes it a rough guide."
)
_WITH_TOWERS = "This covers the linear part alone. The towers add to its logit."


@dataclass(frozen=True)
class Explanation:
    """A release's linear model, term by term.

    Attributes:
        names: for each head, those that a log has given its ids.
    """

    release: Release
    schema: Schema
    heads: Sequence[Head]
    names: Sequence[Names] = ()

    @classmethod
    def of(cls, release: Release) -> Self:
        schema = release.schema()
        with naming_damage(release.path / WEIGHTS_FILE):
            heads = read_heads(release.model.named, schema)
        if not heads:
            raise InputError(NO_LINEAR_PART)
        return cls(release, schema, heads)

    def by_label(self) -> Iterator[tuple[str, list[Effects], Names]]:
        """Each label's terms, with the most important first."""
        for number, (label, terms) in enumerate(zip(self.schema.labels, self._terms, strict=True)):
            yield label.name, terms, self.names[number] if self.names else {}

    @cached_property
    def _terms(self) -> list[list[Effects]]:
        """For each head, those of the columns that the model reads."""
        schema = self.schema
        columns = (
            schema.features if self.release.settings.get("reads_sensitive", True) else schema.public
        )
        read = {number for number, column in enumerate(columns) if column.name not in schema.unread}
        return [
            sorted(
                (term for term in effects_of(head, schema) if read.issuperset(term.numbers)),
                key=lambda term: -term.importance,
            )
            for head in self.heads
        ]

    @property
    def title(self) -> str:
        return model_title(model_name(self.release.model.class_name), True)

    @property
    def notes(self) -> list[str]:
        terms = [term for _, own, _ in self.by_label() for term in own if term.importance]
        rough = list(dict.fromkeys(term.name for term in terms if not term.support))
        whose = listing(rough) if any(term.support for term in terms) else "any term"
        has_towers = self.release.model.class_name != LINEAR_CLASS
        return [*[_WITH_TOWERS] * has_towers, *[_WITHOUT_SUPPORT.format(whose)] * bool(rough)]

    def to_dict(self) -> dict[str, Any]:
        """What `dpads explain --json` prints."""
        terms = [
            {"label": label, **term.to_dict(names)}
            for label, own, names in self.by_label()
            for term in own
        ]
        notes = [*[NOT_FOR_SHARING] * bool(self.names), *self.notes]
        return {"release": self.release.id, "terms": terms, "notes": notes}

    def with_names(self, data: Data) -> Self:
        """Names each id that is shown after the most frequent value of its cell in `data`."""
        shown: dict[tuple[int, int], list[int]] = defaultdict(list)
        for head, (_, terms, _) in enumerate(self.by_label()):
            for term in terms:
                for number, own in term.shown().items():
                    shown[head, number] += own
        counts = _values_by_cell(data, self.schema, self.heads, shown)
        names: list[dict] = [defaultdict(dict) for _ in self.heads]
        for (head, number, cell), values in counts.items():
            ((value, count),) = values.most_common(1)
            others = ", …" * (count < NEARLY_ALL * values.total())
            names[head][number][cell] = (value or MISSING) + others
        return replace(self, names=names)

    def write(self, out: Path) -> None:
        require_outside_release(out, "holds only its own files")
        with new_output(out) as draft:
            draft.touch(mode=0o600 if self.names else 0o666)
            page.write(draft, f"What release {self.release.id} leans on", self._page())

    def _page(self) -> Iterator[str]:
        if self.names:
            yield page.warning(NOT_FOR_SHARING)
        privacy = self.release.privacy
        yield (page.warning if privacy.epsilon is None else page.lead)(privacy.headline)
        if not self.names:
            yield page.paragraph(
                "This page is made from the release alone, and is as safe to share. The release "
                "knows an id only by a hash, such as #1234."
            )
        yield from map(page.paragraph, [f"The model is {self.title}.", *self.notes])
        yield page.paragraph(_READING) + page.paragraph(_OF_NOISE)
        for label, terms, names in self.by_label():
            yield page.heading(f"Terms for {label}")
            yield importance_table(terms)
            yield page.heading(f"Effects on {label}")
            yield page.panels(_panel(term, names) for term in terms if term.importance)


def explain(
    run: str | PathLike[str], out: str | PathLike[str] | None = None, data: Data | None = None
) -> pd.DataFrame:
    """A row for each column and cross of a saved run's linear model. It costs no epsilon.

    Args:
        out: a new HTML file, for the plots.
        data: a log that puts names to the hashed ids. The result is then as secret as that log.

    Returns:
        The `terms` of `dpads explain --json`.
    """
    return pd.DataFrame(explained(Path(run), Path(out) if out else None, data).to_dict()["terms"])


def explained(run: Path, out: Path | None, data: Data | None) -> Explanation:
    release = Release.open(run)
    release.require_unchanged()
    explanation = Explanation.of(release)
    if data is not None:
        explanation = explanation.with_names(data)
    if out:
        explanation.write(out)
    return explanation


def importance_table(terms: Sequence[Effects]) -> str:
    rows = ([term.name, f"{term.importance:.3f}", _shown(term.noise, ".3f")] for term in terms)
    bars = [(term.importance, None) for term in terms]
    return page.bar_table(["term", "importance", "noise"], rows, bars)


def _panel(term: Effects, names: Names) -> str:
    parts = [page.subheading(term.name)]
    curve, values = term.curve(), term.values(names)
    if curve:
        x, effects, errors, _ = (np.array(each, float) for each in zip(*curve, strict=True))
        parts.append(page.image(page.curve_chart(x, effects, 2 * errors), f"{term.name}'s effect"))
    if values:
        rows = ([str(p.value), _shown(p.share, ".1%"), f"{p.effect:+.2f}"] for p in values)
        bars = [(point.effect, point.error and 2 * point.error) for point in values]
        parts.append(page.bar_table(["value", "share", "effect"], rows, bars))
    return "".join(parts)


def _shown(number: float | None, format: str) -> str:
    return "" if number is None else f"{number:{format}}"


def _values_by_cell(
    data: Data, schema: Schema, heads: Sequence[Head], wanted: Mapping[tuple[int, int], list[int]]
) -> dict[tuple[int, int, int], Counter]:
    """By head, column and each `wanted` cell, how often the log has each token."""
    find_sources(data, warn=False)  # Refuses a store, which has only hashes.

    def of_block(rows: Table, block: Any) -> list[tuple[tuple[int, int, int], str, int]]:
        found = []
        for (head, number), own in wanted.items():
            for tokens, slots in _tokens(rows, block, schema, number):
                found_cells = heads[head].columns[number].cells(slots)
                kept = np.flatnonzero(np.isin(found_cells, own) & (found_cells > 0))
                pairs = zip(found_cells[kept].tolist(), tokens.take(kept).to_pylist(), strict=True)
                found += [((head, number, c), t, n) for (c, t), n in Counter(pairs).items()]
        return found

    names = columns_for(schema, label=False).required
    read = Wanted(tuple(name for name in names if name not in schema.unread) or names)
    counts: dict[tuple[int, int, int], Counter] = defaultdict(Counter)
    for found in Scan(schema, read, work=of_block).results(Found.find(data)):
        for key, token, count in found:
            counts[key][token] += count
    return counts


def _tokens(rows: Table, block: Block, schema: Schema, number: int) -> Iterator[tuple[Any, Any]]:
    """A column's tokens, with their encoded values."""
    column, slots = schema.features[number], slots_of(rows, schema, number)
    raw = block.columns[column.name]
    parts: Any = [(raw, slice(None), 0)]
    if column.kind == "tokens":
        parts = lists.first_tokens(raw, column, schema.token_rules)
    for items, own, places in parts:
        yield cells.to_tokens(items, schema.markers, schema.token_rules), slots[own, places]
