"""Splits rows' logits into what each term of a linear model adds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from dpads.data.table import Table
from dpads.errors import InputError
from dpads.linear.effects import Effects, effects_of
from dpads.linear.model import Head, LinearModel, log_exposures
from dpads.models.stored import heads_of
from dpads.runs.personal import Offsets
from dpads.runs.scorer import Scorer

NO_LINEAR_PART = (
    "Only a linear model, or a linear part beside towers, can be explained, and this model has "
    "none. The default method, hybrid-plus, trains one."
)


@dataclass(frozen=True, eq=False)
class LogitParts:
    """A label's parts add up to its logit. They are named like "logit:site", or "sale:site"."""

    scorer: Scorer
    offsets: Offsets | None

    def __post_init__(self) -> None:
        if not self.heads:
            raise InputError(NO_LINEAR_PART)

    @cached_property
    def heads(self) -> Sequence[Head]:
        return heads_of(self.scorer.model)

    @cached_property
    def _terms(self) -> list[list[Effects]]:
        schema = self.scorer.schema
        read = len(schema.features if self.scorer.sensitive else schema.public)
        every = (effects_of(head, schema) for head in self.heads)
        return [[term for term in own if max(term.numbers) < read] for own in every]

    def of(self, rows: Table) -> pd.DataFrame:
        names, parts = zip(*self._parts(rows), strict=True)
        return pd.DataFrame(np.stack(parts, 1).astype(np.float32), columns=list(names))

    def _parts(self, rows: Table) -> Iterator[tuple[str, np.ndarray]]:
        scorer, schema = self.scorer, self.scorer.schema
        read = rows.as_read(schema).read()
        exposures = log_exposures(read, schema, scorer.sensitive)
        logits = None if isinstance(scorer.model, LinearModel) else scorer.logits(rows)
        for number, label in enumerate(schema.labels):
            head, terms = self.heads[number], self._terms[number]
            added = head.terms(read, schema, scorer.sensitive)
            parts = [("(base)", np.full(len(rows), head.intercept + sum(t.mean for t in terms)))]
            for term, own in zip(terms, added, strict=True):
                if term.name not in schema.unread:
                    parts.append((term.name, own - term.mean))
            if label.exposure:
                parts.append(("(exposure)", exposures[:, number]))
            if logits is not None:
                parts.append(("(towers)", logits[:, number] - sum(part for _, part in parts)))
            if self.offsets:
                parts.append(("(history)", self.offsets.of(rows)[:, number]))
            whose = label.name if schema.label_shape else "logit"
            yield from ((f"{whose}:{name}", part) for name, part in parts)
