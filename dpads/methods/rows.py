"""A log as a trainer takes it: weighted, split for evaluation, and bounded by user."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from dpads.data.ads.reader import columns_for, read_evaluation, read_table
from dpads.data.ads.units import require_units, with_unit_columns
from dpads.data.column import TRAINING_KINDS
from dpads.data.labels import downsampled_head
from dpads.data.late import Moment
from dpads.data.randomized import require_randomized
from dpads.data.repeats import row_hashes
from dpads.data.schema import Schema, name_key
from dpads.data.selection import Holdout, Lottery, bound_users
from dpads.data.shards import Shards
from dpads.data.storage.sources import Data
from dpads.data.table import (
    BLOCK_ROWS,
    LONG_BLOCK_ROWS,
    Table,
    blocks_of,
    digest_by_parts,
    digest_of,
)
from dpads.data.tally import Tally
from dpads.data.users import MOST_ROWS_PER_USER, UserRows
from dpads.errors import (
    InputError,
    require_between,
    require_choice,
    require_count,
    require_positive,
)
from dpads.linear.timeline import Timeline, oldest_if_missing
from dpads.methods.label_sources import as_seen, scored_rows
from dpads.privacy.accounting.composition import Period
from dpads.privacy.randomness import Key
from dpads.privacy.units import UNITS, Periods, Unit
from dpads.runs.charge import period_charged, public_time
from dpads.runs.parent import TELLING_ROWS, column_digests, is_telling
from dpads.workers import Workers, total

log = logging.getLogger(__name__)

_MAX_WEIGHT = 10.0


@dataclass(frozen=True)
class RowWeights:
    """See `Trainer.fit`. Each factor is divided by its bound, which no data decides."""

    sample_weight: Any = None
    class_weight: Mapping[int, float] | None = None
    max_weight: float | None = None

    def __post_init__(self) -> None:
        if self.max_weight is not None:
            require_positive("max_weight", self.max_weight)
            if self.sample_weight is None:
                raise InputError("max_weight bounds sample_weight, which was not given.")
        if self.class_weight is not None:
            if not (isinstance(self.class_weight, Mapping) and set(self.class_weight) <= {0, 1}):
                raise InputError("class_weight must be a dict with the keys 0 and 1.")
            for label, weight in self.class_weight.items():
                require_between(f"The class_weight of {label}", weight, 1e-9, 1e9)

    def __bool__(self) -> bool:
        return self.sample_weight is not None or self.class_weight is not None

    def applied_to(self, table: Table, schema: Schema) -> Table:
        if not self:
            return table
        weights = np.ones(len(table)) if table.weights is None else table.weights.astype(float)
        if self.sample_weight is not None:
            weights *= self._of_samples(len(table))
        if self.class_weight is not None:
            if not schema.is_binary or schema.inexact_labels:
                raise InputError("class_weight needs one binary label, not late or randomized.")
            by_class = np.array([self.class_weight.get(label, 1.0) for label in (0, 1)])
            weights *= (by_class / by_class.max())[table.require_labels().astype(int)]
        return replace(table, weights=weights.astype(np.float32))

    def _of_samples(self, rows: int) -> np.ndarray:
        try:
            weights = np.asarray(self.sample_weight, float).reshape(rows)
        except (TypeError, ValueError):
            raise InputError(
                f"sample_weight must hold one number for each of the {rows:,} rows."
            ) from None
        if (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
            raise InputError(
                f"sample_weight is {weights[bad.argmax()]} at row {bad.argmax() + 1}. A weight "
                "must be a finite number, and not negative."
            )
        if self.max_weight is None:
            if weights.max(initial=0) > _MAX_WEIGHT:
                raise InputError(
                    f"A sample weight is above {_MAX_WEIGHT:g}, the default bound. Pass "
                    "max_weight, chosen without looking at the data. Larger ones count as that."
                )
            log.warning(
                f"The noise is scaled to sample weights of {_MAX_WEIGHT:g}. Pass max_weight, as "
                "small as your weights allow."
            )
        return np.minimum(weights / (self.max_weight or _MAX_WEIGHT), 1)


@dataclass(frozen=True)
class DataOptions:
    """How a log is read. See `Trainer.fit`, and `unit_choice.settled` for the default unit.

    Attributes:
        keeps_features: the model reads the features that its schema says, whatever the unit.
            Otherwise a model that protects users does not read their ids.
    """

    holdout: str | float | None = None
    user_column: str | None = None
    max_rows_per_user: int | None = None
    negative_rate: float | None = None
    period: str | None = None
    # These are no part of an identity, since the user column, the schema and the times show them.
    unit: str | None = field(default=None, repr=False, compare=False)
    keeps_features: bool = field(default=False, repr=False, compare=False)
    as_of: Moment | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.max_rows_per_user is not None:
            require_count("max_rows_per_user", self.max_rows_per_user)
            require_between("max_rows_per_user", self.max_rows_per_user, 1, MOST_ROWS_PER_USER)
        if self.user_column is not None and not str(self.user_column).strip():
            raise InputError("The user column's name is empty.")
        if self.negative_rate is not None:
            require_between("negative_rate", self.negative_rate, 1e-6, 1)
        if self.period is not None:
            Periods.parse(self.period)
        if self.unit is not None:
            require_choice("The unit", self.unit, UNITS)
        if self.unit == "row" and self.asks_for_users:
            raise InputError(
                "--user-column, --max-rows-per-user and --period are about users, and --unit row "
                "protects single rows. Leave out one or the other."
            )

    @property
    def asks_for_users(self) -> bool:
        return self.unit == "user" or any((self.user_column, self.max_rows_per_user, self.period))

    def unit_record(self) -> dict[str, Any]:
        """What a checkpoint or a sweep keeps, so that it goes on with its unit unasked."""
        return {
            name: getattr(self, name) for name in ("user_column", "period", "max_rows_per_user")
        }

    def read(
        self,
        data: Data,
        validation_data: Data | None,
        schema: Schema,
        lottery: Lottery,
        sensitive: bool = True,
        workers: Workers | None = None,
        weights: RowWeights | None = None,
        timed: bool = False,
        to_score: bool = False,
    ) -> "TrainingData":
        """Reads, and chooses the rows.

        Args:
            timed: rows with a public time get their `period`, as user-periods always do.
            to_score: `data` is for validation, and so keeps only the rows whose labels are final.
        """
        if (self.negative_rate or 1) < 1:
            downsampled_head(schema)
        if validation_data is not None and self.holdout is not None:
            raise InputError("Give either evaluation data or a holdout, not both.")
        workers = workers or Workers()
        holdout = None if self.holdout is None else Holdout.parse(self.holdout)
        unit = self.unit_in(schema)
        user = unit.user_column
        also = holdout.columns(schema) if holdout and not (user and holdout.by == "user") else ()
        consent = [column.name for column in schema.columns if column.kind == "consent"]
        wanted = columns_for(schema, sensitive=sensitive, also=[*also, *consent])
        if not (holdout and holdout.by == "time"):
            wanted = replace(wanted, optional=public_time(schema), uncompared=public_time(schema))
        table = read_table(data, schema, with_unit_columns(wanted, unit, schema), workers, user)
        require_units(table, unit, data, schema)
        require_randomized(table, schema)
        digests = *_source_digests(table), column_digests(table, schema)
        table = weights.applied_to(table, schema) if weights else table
        table, as_of = as_seen(table, data, schema, self.as_of)
        weight = schema.find("weight")
        ids = (c.name for c in schema.features if user and (c.kind == "user" or c.name == user))
        rows = TrainingData(
            schema if self.keeps_features else replace(schema, unread=tuple(ids)),
            self,
            scored_rows(table, schema, as_of) if to_score else table,
            user_column=user,
            source_digests=digests,
            as_of=as_of,
            weights_are_public=not weights and weight is not None and weight.role == "public",
            lottery=lottery,
            workers=workers,
        )
        if holdout:
            rows = replace(rows, **holdout.split(rows.train, schema, lottery, user)._asdict())
        elif validation_data is not None:
            held_out = read_evaluation(validation_data, schema, rows.train, sensitive, workers)
            rows = replace(rows, held_out=held_out)
        if timed or unit.periods:
            rows = replace(rows, period=period_charged(unit, schema, rows.train.times))
        if user and self.max_rows_per_user:
            kept, users = bound_users(rows.train, self.max_rows_per_user, lottery, unit.periods)
            if not kept.all():
                log.info(f"{kept.sum():,} of {kept.size:,} rows are kept.")
            train = rows.train if kept.all() else rows.train.select(kept)
            rows = replace(rows, train=train, bounded_users=users)
        test = rows.held_out and scored_rows(rows.held_out, schema, as_of)
        if test and not consent:  # A model may read consenting users' ids.
            test = test.as_read(rows.schema)
        return replace(rows, train=rows.train.as_read(rows.schema), held_out=test)

    def unit_in(self, schema: Schema) -> Unit:
        """The unit that these options ask for. It is the row unless one of them is about users."""
        periods = None if self.period is None else Periods.parse(self.period)
        return Unit(self._user_column(schema) if self.asks_for_users else None, periods)

    def _user_column(self, schema: Schema) -> str:
        """As the schema spells it; by default the one that it declares."""
        if self.user_column is None:
            declared = schema.find("user")
            if declared is None:
                raise InputError(f"The schema {schema.name} names no user. Pass --user-column.")
            return declared.name
        known = {name_key(column.name): column for column in schema.columns}
        column = known.get(name_key(self.user_column))
        if column and column.kind in TRAINING_KINDS:
            raise InputError(
                f"The {column.kind} cannot be the user column: who shares a value is not hidden."
            )
        if name_key(self.user_column) in map(name_key, schema.conversion_times):
            raise InputError("A conversion's time cannot be the user column: it would show labels.")
        return column.name if column else self.user_column


@dataclass(frozen=True)
class TrainingData:
    """A log's rows for training and for evaluation.

    Attributes:
        masked_rate: the public share of training rows that were held out and have no label.
        bounded_users: the `users`, where a bound on their rows has grouped them already.
        period: the stretch of time that the run is charged to, if not all of it.
        source_digests: recognize the log in a later run. They are never released.
        lottery: that chose the rows.
        workers: that read them.
        as_of: if a label is late, the time until which its conversions are known.
    """

    schema: Schema
    options: DataOptions
    train: Table
    held_out: Table | None = None
    masked_rate: float = 0.0
    bounded_users: UserRows | None = None
    user_column: str | None = None
    source_digests: tuple[str, ...] = ()
    weights_are_public: bool = False
    period: Period | None = None
    lottery: Lottery = field(default_factory=lambda: Lottery(Key.new()))
    workers: Workers = field(default_factory=Workers)
    as_of: float | None = None

    @property
    def unit(self) -> Unit:
        return Unit.of({"user_column": self.user_column, "period": self.options.period})

    @cached_property
    def users(self) -> UserRows | None:
        """Which rows belong to one user or, with periods, to one user's period.

        This holds a few numbers for every row. Only towers need it.
        """
        if self.bounded_users or not self.user_column:
            return self.bounded_users
        return bound_users(self.train, None, self.lottery, self.unit.periods)[1]

    @cached_property
    def shards(self) -> Shards:
        return self.shards_on(self.workers)

    def shards_on(self, workers: Workers) -> Shards:
        table = replace(self.train, times=self.public_times)
        return Shards.of(
            table, bool(self.user_column), self.unit.periods, workers, self.lottery.key
        )

    @cached_property
    def _unit_sizes(self) -> Tally:
        if not self.user_column:
            return Tally(np.ones(1, int), np.array([len(self.train)]))
        thin = replace(self.train.thin(), labels=None, weights=None)
        shards = Shards.of(thin, True, self.unit.periods, self.workers)
        return shards.sum(lambda shard: Tally.of(np.bincount(shard.public.owners)))

    @property
    def units(self) -> int:
        """The number of rows, of users, or of users' periods."""
        return int(self._unit_sizes.counts.sum())

    @cached_property
    def labelled(self) -> int:
        """The number of rows that are not masked. It is not public."""
        blocks = self.train.thin().blocks(LONG_BLOCK_ROWS)
        return sum(int(np.count_nonzero(block.is_labelled())) for block in blocks)

    @cached_property
    def consenting(self) -> "TrainingData | None":
        """Those rows. They are sharded by themselves, so no other row has a say in their sums."""
        if self.train.consents is None or not self.train.consents.any():
            return None
        consents = np.asarray(self.train.consents)
        return replace(self, train=self.train.select(consents), bounded_users=None)

    @property
    def has_users(self) -> bool:
        """Whether any unit has several rows."""
        return self.units < len(self.train)

    @cached_property
    def digest(self) -> str:
        """Of all that a fit may read of the training rows."""
        users = self.train.users if self.user_column else None
        return digest_by_parts(replace(self.train, users=users, times=None), self.workers)

    def announce_unit(self) -> None:
        counted = self.unit.counted(self.units)
        if self.user_column:
            log.info(f"Protecting {self.unit.rows}, by {self.user_column}: {counted}.")
        else:
            log.info(f"Protecting {self.unit.rows}, not a person's several rows: {counted}.")

    @property
    def public_times(self) -> np.ndarray | None:
        """The training rows' times. A store holds sensitive ones too, which no fit may read."""
        return self.train.times if public_time(self.schema) else None

    @cached_property
    def times_digest(self) -> str:
        times = self.public_times
        as_of = [] if self.as_of is None else [np.array(self.as_of)]
        return "" if times is None else digest_of([times, *as_of])

    @cached_property
    def timeline(self) -> Timeline | None:
        """None unless a public time tells the latest rows from the others."""
        times = self.public_times
        if times is None:
            return None
        tallies = (Tally.of_numbers(oldest_if_missing(block)) for block in blocks_of(times))
        return Timeline.of(total(tallies))

    def unit_fingerprints(self) -> Iterator[np.ndarray]:
        """Of the user, or the user's period, of each row that has an id and is learned from."""
        periods = self.unit.periods
        for rows in self.train.thin().blocks(LONG_BLOCK_ROWS) if self.user_column else ():
            users = np.asarray(rows.users)
            is_known = (users != 0) & rows.is_labelled()
            if periods:
                users = row_hashes([users, periods.numbers(np.asarray(rows.times))])
            yield users[is_known]

    def is_latest(self) -> np.ndarray:
        """For each training row. Without a timeline, none is."""
        times = self.public_times
        if times is None or self.timeline is None:
            return np.zeros(len(self.train), bool)
        return times > self.timeline.cut

    def without_latest(self) -> Table:
        """The training rows, with the latest ones masked."""
        labels = self.train.require_labels().copy()
        labels[self.is_latest()] = np.nan
        return replace(self.train, labels=labels)

    @property
    def most_rows(self) -> int:
        return self.options.max_rows_per_user or int(self._unit_sizes.values[-1])

    @property
    def user_sizes(self) -> np.ndarray | None:
        """Each user's number of rows, unless a bound on those was given."""
        return self.users.sizes if self.users and not self.options.max_rows_per_user else None


def _source_digests(table: Table) -> tuple[str, ...]:
    """Recognize a log, whatever is held out of it, and whichever of its columns are read.

    One is of the labels with the public columns. The others are of the labels with one column that
    follows no pattern, so that no other log has it by chance.
    """
    labels = table.require_labels()
    of_labels = digest_of([labels])
    first = table.take(slice(TELLING_ROWS))
    slots = (np.ascontiguousarray(slot) for slot in (*first.public.T, *first.sensitive.T))
    telling = filter(is_telling, slots)
    with_public = digest_of([labels, table.public[:BLOCK_ROWS]])
    return with_public, *(of_labels[:16] + digest_of([slot])[:16] for slot in telling)
