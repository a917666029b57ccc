"""What a plan of totals expects of the columns, from an earlier model or from nothing."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Self

import numpy as np
from scipy import special

from dpads.data.schema import Schema, name_key
from dpads.data.table import Table
from dpads.errors import InputError
from dpads.linear.carry import carried
from dpads.linear.model import ColumnTable, Head, log_exposures
from dpads.privacy.accounting.guarantee import Adjacency
from dpads.privacy.statements.lineage import require_composable
from dpads.privacy.statements.statement import ONCE_PUBLIC
from dpads.runs.parent import Parent, ParentSource, column_digests
from dpads.runs.released.ad_model import linear_model_of, load_heads
from dpads.totals.buckets import Buckets
from dpads.totals.plan import Origin

log = logging.getLogger(__name__)

# The deviation of the effects in a table of so many columns.
_USUAL = {1: 0.2, 2: 0.09}
_BESIDE_A_MODEL = {1: 0.08, 2: 0.03}  # That is expected beyond what it shows.


@dataclass(frozen=True)
class Priors:
    """The label's mean, and the earlier model's tables and deviations by the columns' names."""

    rate: float = 0.05
    tables: dict[str, ColumnTable] = field(default_factory=dict)
    spreads: dict[frozenset[str], float] = field(default_factory=dict)
    origin: Origin | None = None

    @classmethod
    def of(
        cls,
        source: ParentSource | None,
        relation: str | None,
        schema: Schema,
        rows: Table,
        sample: Table,
    ) -> Self:
        if source is None:
            if relation is not None:
                raise InputError("--init-data is about an earlier run, which --init-from names.")
            return cls()
        parent = Parent.open(source, relation)
        parent.require_relation([column_digests(rows, schema)])
        head = _head_of(parent, schema)
        names = [column.name for column in schema.public]
        tables = {n: own for n, own in zip(names, head.columns, strict=False) if not own.is_blank}
        crosses = ([names[number] for number, _ in cross.parts] for cross in head.crosses)
        terms = list(head.terms(sample, schema, sensitive=False))
        spreads: dict[frozenset[str], float] = {}
        for columns, term in zip([*([name] for name in names), *crosses], terms, strict=True):
            for key in map(frozenset, combinations(columns, min(len(columns), 2))):
                spreads[key] = float(np.hypot(spreads.get(key, 0), term.std()))
        logits = head.intercept + sum(terms) + log_exposures(sample, schema, False)[:, 0]
        rate = float(np.clip(special.expit(logits).mean(), 1e-4, 1 - 1e-4))
        return cls(rate, tables, spreads, _origin(parent, schema))

    def scale(self, columns: tuple[str, ...]) -> float:
        if not self.tables.keys() >= set(columns):
            return _USUAL[len(columns)]
        return self.spreads.get(frozenset(columns), 0) + _BESIDE_A_MODEL[len(columns)]

    def strongest(self, columns: Iterable[str]) -> list[str]:
        return sorted(columns, key=lambda name: -self.scale((name,)))

    def effects(self, buckets: Buckets) -> np.ndarray | None:
        """The earlier model's weight for each bucket of an id."""
        table = self.tables.get(buckets.column.name)
        if table is None or buckets.is_number:
            return None
        return table.weights[np.append(0, table.cells(buckets.table.keys)).astype(int)]


def _head_of(parent: Parent, schema: Schema) -> Head:
    """For this schema's features, with those of its public ones that are encoded as they were."""
    model = linear_model_of(parent.release)
    load_heads(model, parent.release)
    before = model.schema
    labels = [name_key(label.name) for label in before.labels]
    if name_key(schema.label.name) not in labels:
        raise InputError(f"{parent.release.path} does not predict {schema.label.name}.")
    head = model.heads[labels.index(name_key(schema.label.name))]
    own = {(name_key(c.name), c.kind, c.scale) for c in before.features}
    kept = [c for c in schema.public if (name_key(c.name), c.kind, c.scale) in own]
    return carried(carried(head, before.features, kept), kept, schema.features)


def _origin(parent: Parent, schema: Schema) -> Origin:
    """Refuses now what the statement could not say once the totals are paid for."""
    release, relation = parent.release, parent.relation
    if relation in ("same", None):
        try:
            require_composable(release.privacy, "row", Adjacency.REPLACE_ONE, "The earlier run")
            relation = "same"
        except InputError as error:
            if relation:
                raise
            log.warning(f"{error} A model from this plan will list that run as not covered.")
    # No later run may claim to protect what that one took for public.
    public = {name_key(column.name) for column in schema.columns if column.role == "public"}
    once = (c for c in release.schema().columns if c.role == "public" and c.kind != "ignored")
    lines = [f"{ONCE_PUBLIC}{c.name}." for c in once if name_key(c.name) not in public]
    privacy = replace(release.privacy, not_covered=(*release.privacy.not_covered, *lines))
    return Origin(release.id, privacy, relation)
