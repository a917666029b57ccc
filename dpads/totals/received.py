"""Reads the totals that came back, and refuses those that do not fit their plan."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from dpads.data.formats import cells
from dpads.data.formats.block import Block
from dpads.data.formats.header import Wanted
from dpads.data.formats.records import read_records
from dpads.data.storage.sources import Data, find_sources
from dpads.errors import InputError
from dpads.totals.plan import PlannedTable, TotalsPlan

_WANTED = Wanted(("table", "bucket", "total"), ("batch", "added_by"))
_FAR_OUT = 20  # Deviations. Laplace noise goes so far less than once in 10¹² draws.
_AGAINST_TWINS = 14  # The log odds at which equal batches are copies.
_MOST_RATIO = 1.6  # Between two tables' sums. Browsers' spent budgets drop some conversions.


@dataclass(frozen=True)
class Totals:
    """For each table, its buckets' totals over all batches, as shares of the label's `max`.

    Attributes:
        variances: of their noise. It is infinite for a bucket that no batch has.
        added_by: who added the noise, as far as the files say.
        chance: that the plan's noise would let the tables' sums agree as they do, at most.
    """

    values: list[np.ndarray]
    variances: list[np.ndarray]
    batches: int
    added_by: list[str]
    chance: float

    @classmethod
    def read(cls, data: Data, plan: TotalsPlan) -> Self:
        """A batch is one file's lines of a table, or those of them with one value of `batch`."""
        lines = pd.concat(_lines(data), ignore_index=True)
        unknown = lines[~lines.table.isin([table.name for table in plan.tables])]
        if len(unknown):
            raise InputError(
                f"{unknown.place.iloc[0]}: the plan has no table {unknown.table.iloc[0]!r}. Are "
                "these the totals of another plan?"
            )
        by_table = [_by_batch(lines[lines.table == t.name], t, plan) for t in plan.tables]
        batches = max(map(len, by_table))
        for table, own in zip(plan.tables, by_table, strict=True):
            if len(own) < batches:
                raise InputError(
                    f"The table {table.name} is in {len(own)} of the {batches} batches. Each table "
                    "must cover all of the rows."
                )
        _refuse_copies(by_table, plan)
        bound = plan.schema.label.bound
        noises = [2 * plan.aggregators * (plan.noise_scale(t) / bound) ** 2 for t in plan.tables]
        pairs = [_summed(own / bound, noise) for own, noise in zip(by_table, noises, strict=True)]
        values, variances = map(list, zip(*pairs, strict=True))
        added_by = sorted(set(lines.added_by) - {""})
        return cls(values, variances, batches, added_by, _chance(by_table, plan))

    def require_possible(self, plan: TotalsPlan, counts: list[np.ndarray]) -> None:
        """Refuses totals that rows with these counts by table and bucket cannot have."""
        sums = []
        for table, *own in zip(plan.tables, self.values, self.variances, counts, strict=True):
            values, variances, rows = own
            if (too_large := values > rows + _FAR_OUT * np.sqrt(variances) + 1e-6).any():
                bucket = too_large.argmax()
                raise InputError(
                    f"In the table {table.name}, the total of the bucket {bucket} is more than its "
                    f"{rows[bucket]:,.0f} rows can have. DATA must hold all rows of all batches, "
                    "and each must have been put in the bucket that `dpads totals assign` gives."
                )
            is_known = np.isfinite(variances)
            stddev = math.sqrt(variances[is_known].sum())
            sums.append((values[is_known].sum(), stddev, rows[is_known].sum() > 0.99 * rows.sum()))
        whole = [(value, stddev) for value, stddev, is_whole in sums if is_whole]
        usual, doubt = np.median(whole, 0) if len(whole) > 2 else (0.0, np.inf)
        for table, (value, stddev, is_whole) in zip(plan.tables, sums, strict=True):
            slack = _FAR_OUT / 2 * math.hypot(stddev, doubt)
            least = usual / _MOST_RATIO - slack if is_whole else -np.inf
            if not least <= value <= _MOST_RATIO * usual + slack:
                bound = plan.schema.label.bound
                raise InputError(
                    f"The table {table.name} adds up to {value * bound:,.0f}, and the others to "
                    f"about {usual * bound:,.0f}. All must be of the same rows."
                )


def _lines(data: Data) -> Iterator[pd.DataFrame]:
    for number, source in enumerate(find_sources(data)):
        for block in read_records(source, _WANTED):
            texts = {name: _texts(block, name) for name in ("table", "batch", "added_by")}
            numbers = {name: _numbers(block, name, texts["table"]) for name in ("bucket", "total")}
            places = list(map(block.locate, range(block.rows)))
            yield pd.DataFrame({**texts, **numbers, "file": number, "place": places})


def _texts(block: Block, name: str) -> list[str]:
    if name not in block.columns:
        return [""] * block.rows
    return block.convert(name, cells.to_tokens).to_pylist()


def _numbers(block: Block, name: str, tables: list[str]) -> np.ndarray:
    named = Block(
        block.columns, block.rows, lambda row: f"{block.locate(row)}, table {tables[row]!r}"
    )
    return named.convert(name, cells.to_numbers)


def _by_batch(lines: pd.DataFrame, table: PlannedTable, plan: TotalsPlan) -> np.ndarray:
    """[batches, buckets], with NaN where there is no total."""
    size = plan.size(table)
    if lines.total.isna().all():
        raise InputError(f"The totals have nothing of the table {table.name}, which the plan has.")
    problems = {
        f"has the buckets 0 to {size - 1}, and not": ~lines.bucket.isin(range(size)),
        "needs a column named batch to have a second total for": lines.duplicated(
            ["file", "batch", "bucket"]
        ),
    }
    for problem, is_wrong in problems.items():
        if is_wrong.any():
            line = lines[is_wrong].iloc[0]
            raise InputError(f"{line.place}: the table {table.name} {problem} {line.bucket:g}.")
    batches = lines.groupby(["file", "batch"]).ngroup().to_numpy()
    totals = np.full((batches.max() + 1, size), np.nan)
    totals[batches, lines.bucket.to_numpy(int)] = lines.total
    return totals


def _refuse_copies(by_table: list[np.ndarray], plan: TotalsPlan) -> None:
    """Noise makes no two batches of a table equal, unless it has few buckets."""
    for table, own in zip(plan.tables, by_table, strict=True):
        filled = np.count_nonzero(np.nan_to_num(own), 1).min()
        is_telling = filled * math.log1p(plan.noise_scale(table)) > _AGAINST_TWINS
        if is_telling and pd.DataFrame(own).duplicated().any():
            raise InputError(f"Two batches of the table {table.name} are the same. Give each once.")
    if pd.DataFrame(np.hstack(by_table)).duplicated().any():
        raise InputError(f"Two batches are the same in every table, from {plan.tables[0].name} on.")


def _summed(batches: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """A bucket that some batches lack is scaled up, by the others' share of the conversions."""
    is_known = np.isfinite(batches)
    in_all = batches[:, is_known.all(0)]
    sizes = np.maximum(in_all.sum(1), 0) + math.sqrt(noise * in_all.shape[1]) + 1
    shares = np.maximum(sizes @ is_known / sizes.sum(), 1e-9)
    values = np.nansum(batches, 0) / shares
    variances = (noise * is_known.sum(0) / shares + np.abs(values) * abs(1 - shares)) / shares
    return values, np.where(is_known.any(0), variances, np.inf)


def _chance(by_table: list[np.ndarray], plan: TotalsPlan) -> float:
    sums = np.array([np.nansum(own) for own in by_table])
    is_same = np.isclose(sums, np.median(sums), rtol=1e-7, atol=1e-3)
    # Under discrete Laplace noise, no one value of a table's sum has a larger chance.
    scales = np.array([plan.noise_scale(table) for table in plan.tables])
    counts = np.array([np.isfinite(own).sum() for own in by_table])
    chances = np.sort(np.tanh(0.5 / (scales * np.sqrt(counts))))
    same = int(is_same.sum())
    if not 2 * same > sums.size > 1:
        return 1.0
    return math.comb(sums.size, same) * chances[1 - same :].prod()
