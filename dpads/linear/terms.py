"""The terms of a linear fit: their tables, their frequent features, and the head they make."""

import math
from collections.abc import Sequence
from dataclasses import replace
from operator import methodcaller

import numpy as np
from scipy import sparse, special

from dpads.data.column import Column
from dpads.data.encoding import ID_COUNT
from dpads.data.schema import Schema
from dpads.data.tally import Tally
from dpads.linear import crosses, vectors
from dpads.linear.by_row import Point
from dpads.linear.carry import blank_head
from dpads.linear.descent import State
from dpads.linear.features import (
    ZOOMS,
    KeptTerm,
    Term,
    bases_of,
    cross_shape,
    public_edges,
    sensitive_edges,
)
from dpads.linear.labels import Labels
from dpads.linear.layout import Features, Layout
from dpads.linear.model import MOST_EDGES, ColumnTable, Cross, Head, Parts, Support
from dpads.linear.settings import LinearSettings
from dpads.linear.sums import Chance, Noisy, Sums

_NUMBER_SHARE = 0.01  # Of the budget, to find the ranges of all sensitive numbers.
_MOST_IDS = 1 << 18  # Of a public column, or buckets of a sensitive one.
_IDS_OF_ALL_COLUMNS = 1 << 22
# A long log has many rare public ids. Those are left out that have less than one in so many of its
# rows, and fewer rows than the second number over mu, which noise would drown.
_ROWS_A_COUNT, _DROWNED = 2_000_000, 20
_INTERCEPT_SCALE = 3.0
_OTHERS_INTERCEPT_SCALE = 0.1
_FINALISTS = 24  # Crosses that are scored twice.
_OUTER_EDGES = 64  # That a warm start may add beyond a public number's earlier range.
_NEW_IDS = 0.05  # The share of served rows whose id is taken to be new, and not just rare.
_NO_COUNTS = Noisy(np.zeros(0), 0.0)


def column_terms(sums: Sums, labels: Labels, settings: LinearSettings) -> list[Term]:
    """Each has the earlier run's table or a new one, with a cell for all that can be learned."""
    columns = sums.schema.features
    start = sums.start.head if sums.start else None
    sensitive_numbers = sum(column.kind == "numeric" for column in sums.schema.sensitive)
    id_columns = sum(column.holds_ids for column in columns)
    most_ids = min(_MOST_IDS, _IDS_OF_ALL_COLUMNS // max(id_columns, 1))
    least_count = max(min(sums.rows / _ROWS_A_COUNT, _DROWNED / sums.budget.mu), 2)
    tallied = [n for n, c in enumerate(columns) if c.role == "public" and c.kind != "vector"]
    tallies = sums.public_values(tallied)

    def sensitive_table(number: int, earlier: ColumnTable | None) -> ColumnTable:
        if columns[number].kind != "numeric":
            modulus = (min(sums.rows // 2, most_ids - 1) | 1) + 2
            table = earlier or ColumnTable.of(modulus, np.zeros(0))
            if table.modulus > ID_COUNT:  # It holds consenting users' own ids.
                return table
            return table.with_all_codes(table.modulus * max(modulus // table.modulus, 1))
        if earlier:
            return earlier
        share = _NUMBER_SHARE / (ZOOMS * sensitive_numbers)
        stddev = sums.stddev(math.sqrt(2), share)
        edges = sensitive_edges(
            lambda knots: sums.histogram(number, knots, share).value, stddev, labels.count
        )
        return ColumnTable.of(0, edges)

    def public_table(number: int, earlier: ColumnTable | None, tally: Tally) -> ColumnTable:
        if columns[number].kind != "numeric":
            table = earlier or ColumnTable.of(ID_COUNT + 1, np.zeros(0))
            return table.with_codes(tally.commonest(most_ids, least_count))
        return _widened(earlier, tally) if earlier else ColumnTable.of(0, public_edges(tally))

    def term_of(number: int) -> Term:
        column = columns[number]
        earlier = start.columns[number] if start and not start.columns[number].is_blank else None
        if column.kind == "vector":
            return _vector_term(
                column, number, earlier or blank_head([column]).columns[0], settings
            )
        tally = next(tallies) if column.role == "public" else None
        if column.name in sums.schema.unread:  # So it has no feature.
            table = blank_head([column]).columns[0]
        elif tally:
            table = public_table(number, earlier, tally)
        else:
            table = sensitive_table(number, earlier)
        cells = table.weights.size
        counts = np.bincount(table.cells(tally.values), tally.counts, cells) if tally else None
        return column_term(sums.schema, number, table, counts, settings)

    return list(map(term_of, range(len(columns))))


def column_term(
    schema: Schema,
    number: int,
    table: ColumnTable,
    counts: np.ndarray | None,
    settings: LinearSettings,
) -> Term:
    """`counts` are a public column's values in each cell."""
    column = schema.features[number]
    # Over time, an id's count says when it came, and an unknown id is new, not rare.
    by_count = not settings.is_timed and column.name not in schema.unread
    bases = bases_of(column, table, counts, by_count)
    fall = settings.finer_scale if column.kind == "numeric" else 1.0
    priors = settings.prior_scale * fall ** np.arange(len(bases))
    return Term(number, (), [table], counts is not None, bases, priors)


def _vector_term(column: Column, number: int, table: ColumnTable, settings: LinearSettings) -> Term:
    """Its bases are the knots of its length, and the codes of its direction."""
    count = vectors.code_count(column)
    table = table.with_codes(1 + np.arange(count))
    of_codes = sparse.csr_array(sparse.eye(table.weights.size, count, -1))
    bases = [of_codes[:, 2 * column.width :], of_codes[:, : 2 * column.width]]
    priors = settings.prior_scale * np.array([1, vectors.direction_scale(column)])
    return Term(number, (), [table], column.role == "public", bases, priors)


def _widened(table: ColumnTable, values: Tally) -> ColumnTable:
    """A public number's table, with cells for the values beyond its range too."""
    if not table.keys.size or table.keys.size + _OUTER_EDGES > MOST_EDGES:
        return table
    is_outside = (values.values < table.keys[0]) | (values.values > table.keys[-1])
    outside = values.values[is_outside & (values.values != 0)]
    return table.with_edges(outside[:: outside.size // _OUTER_EDGES + 1])


def cross_term(
    schema: Schema, parts: Parts, tables: Sequence[ColumnTable], settings: LinearSettings
) -> Term:
    own = [tables[column] for column, _ in parts]
    basis = sparse.csr_array(sparse.eye(math.prod(cross_shape(parts, own))))
    is_public = all(schema.features[column].role == "public" for column, _ in parts)
    of_intercept = _OTHERS_INTERCEPT_SCALE if settings.is_of_others else _INTERCEPT_SCALE
    prior = settings.cross_scale if parts else of_intercept
    return Term(None, parts, own, is_public, [basis], np.array([prior]))


def with_terms(
    state: State, terms: Sequence[Term], sums: Sums, labels: Labels, share: float
) -> State:
    """Adds the terms' frequent features. Only sensitive terms spend `share`, on their counts."""
    if not terms:
        return state
    public = [term for term in terms if term.public]
    exact = iter(sums.public_counts(public) if public else ())
    noisy = iter(_sensitive_counts([t for t in terms if not t.public], sums, labels, share))
    before = state.point.features
    kept = list(before.terms)
    costs = [before.cost]
    for term in terms:
        if term.public:
            by_cell, squares = next(exact)
            by_cell = by_cell * (labels.count / sums.weight)
            counts = [Noisy(basis.T @ by_cell, 0.0) for basis in term.bases]
        else:
            counts = [next(noisy) if basis.shape[1] else _NO_COUNTS for basis in term.bases]
            counts = [_before_the_clip(each, term, sums.schema) for each in counts]
        kept.append(own := KeptTerm.of(term, counts, sums.budget.mu))
        costs.append(own.matrix.power(2).T @ squares if term.public else own.mass / labels.count)
    layout = Layout.of(sums.schema, kept)
    is_public = np.repeat([own.term.public for own in kept], [own.mass.size for own in kept])
    repeats = sums.repeats(layout, is_public)
    return state.with_features(Features(tuple(kept), layout, np.concatenate(costs), repeats))


def _before_the_clip(counts: Noisy, term: Term, schema: Schema) -> Noisy:
    """A vector is counted at the norm 1, and has about the norm √(size + 1)."""
    size = 0 if term.column is None else schema.features[term.column].size or 0
    norm = math.sqrt(size + 1)
    return Noisy(norm * counts.value, norm * counts.stddev)


def _sensitive_counts(
    terms: Sequence[Term], sums: Sums, labels: Labels, share: float
) -> list[Noisy]:
    """For each basis that has features. A second release goes where the first is unclear.

    The two are pooled. Where little is unclear, some of the share is left over.
    """
    bases = [
        (number, basis)
        for number, term in enumerate(terms)
        for basis, matrix in enumerate(term.bases)
        if matrix.shape[1]
    ]
    if not bases:
        return []
    counts = sums.feature_counts(terms)
    first_share = 0.3 * share / len(bases)
    firsts = [counts(term, basis, first_share) for term, basis in bases]
    clear = np.array([each.value[each.value > 8 * each.stddev].sum() for each in firsts])
    needs = np.clip(1 - clear / labels.count, 0.03, 1)
    pooled = []
    for (term, basis), first, need in zip(bases, firsts, needs, strict=True):
        second_share = 0.7 * share * need / max(needs.sum(), 1.2)
        second = counts(term, basis, second_share)
        trust = first_share / (first_share + second_share)
        value = trust * first.value + (1 - trust) * second.value
        pooled.append(Noisy(value, first.stddev * math.sqrt(trust)))
    return pooled


def grouped(
    state: State, sums: Sums, labels: Labels, settings: LinearSettings, taken: Sequence[Parts]
) -> list[ColumnTable]:
    """The columns' tables with groups to cross. A column in a cross keeps those that it has."""
    columns = sums.schema.features
    features = state.point.features
    terms = features.terms[: len(columns)]
    weights = features.by_term(state.point.weights)[: len(columns)]
    # A user's group tells the labels of the user's past sessions, which later rows do not share.
    usable = [n for n, c in enumerate(columns) if not (settings.is_timed and c.kind == "user")]
    usable = [number for number in usable if columns[number].kind != "vector"]
    tables = crosses.grouped(columns, terms, weights, labels.count, usable)
    for column in {column for parts in taken for column, _ in parts}:
        tables[column] = terms[column].term.tables[0]
    return tables


def choose_crosses(
    state: State,
    sums: Sums,
    labels: Labels,
    settings: LinearSettings,
    tables: Sequence[ColumnTable],
    taken: Sequence[Parts],
    most: int,
) -> list[Parts]:
    """Those whose cells' summed residuals most exceed chance, and the noise that they would get."""
    tried = crosses.candidates(tables, taken)
    if not tried:
        return []
    noise = sums.budget.stddev(math.sqrt(sums.most_weight), 1 / len(state.point.features.terms))
    chance = Chance(labels.dispersion * state.mean_curvature, noise)
    # The noise grows with the number of scores, so the best few are scored again.
    first, _ = sums.cross_scores(state.point, tables, tried, chance, 0.6 * settings.choice_share)
    tried = [tried[number] for number in np.argsort(-first)[:_FINALISTS]]
    share = 0.4 * settings.choice_share
    scores, stddevs = sums.cross_scores(state.point, tables, tried, chance, share)
    return crosses.best(tried, scores, 1.5 * stddevs, most)


def folded(
    point: Point,
    tables: Sequence[ColumnTable],
    start: Head | None,
    supports: Sequence[Support] | None = None,
) -> Head:
    """The head whose logit is the start's plus the point's. `supports` are of the point's terms."""
    terms = point.features.terms
    changes = [
        kept.matrix @ weights
        for kept, weights in zip(terms, point.features.by_term(point.weights), strict=True)
    ]
    count = len(tables)  # The columns' terms come first, then the intercept, then the crosses.
    earlier = {cross.parts: cross.weights for cross in start.crosses} if start else {}
    known: Sequence[Support | None] = supports or [None] * len(terms)
    crossed = []
    for kept, change, own in list(zip(terms, changes, known, strict=True))[count + 1 :]:
        shaped = methodcaller("reshape", kept.term.shape)
        weights = shaped(change)
        if kept.term.parts in earlier:  # `for_new_ids` may have emptied its last groups.
            weights = weights + earlier[kept.term.parts][tuple(map(slice, weights.shape))]
        crossed.append(Cross(kept.term.parts, weights, own and own.with_each(shaped)))
    used = {column for cross in crossed for column, _ in cross.parts}
    columns = []
    for number, (table, change) in enumerate(zip(tables, changes, strict=False)):
        groups = table.groups * (number in used)
        changed = replace(
            table, weights=table.weights + change, groups=groups, support=known[number]
        )
        columns.append(changed.pruned())
    intercept = point.constant + (start.intercept if start else 0) + changes[count][0]
    return Head(columns, crossed, float(intercept))


def for_new_ids(head: Head, point: Point, sums: Sums, labels: Labels) -> Head:
    """Moves the weight of an unknown id towards that of an average row's id.

    An unknown id is a rare one, or one that did not exist yet. The fit has seen only rare ones, and
    where those are few, most unknown ids will be new.
    """
    columns = list(head.columns)
    weights = point.features.by_term(point.weights)
    for number, column in enumerate(sums.schema.features):
        kept = point.features.terms[number]
        is_new = not kept.term.tables[0].weights.any()
        is_value = kept.basis == len(kept.term.bases) - 1
        if column.kind in ("categorical", "user") and is_value.any():
            by_cell = kept.matrix @ weights[number]
            effects = kept.matrix[:, is_value].T @ by_cell
            shares = kept.mass[is_value] / max(kept.mass[is_value].sum(), labels.count)
            rare = 1 - shares.sum()
            mean = shares @ effects + rare * by_cell[0]
            centre = labels.base_logit - mean
            rate = shares @ special.expit(centre + effects) / shares.sum()
            change = special.logit(rate) - centre - by_cell[0]
            table = columns[number].with_unknown(change * _NEW_IDS / (_NEW_IDS + rare))
            if is_new and rare < _NEW_IDS and table.keys.size:
                nearest = 1 + np.abs(table.weights[1:] - table.weights[0]).argmin()
                groups = table.groups.copy()
                for view in (crosses.COARSE, crosses.FINE):
                    if not np.array_equal(groups[view], groups[crosses.FULL]):
                        groups[view, 0] = groups[view, nearest]
                table = replace(table, groups=groups)
            columns[number] = table
    return replace(head, columns=columns)
