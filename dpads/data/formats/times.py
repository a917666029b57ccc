"""Reads times, typed or as text, as Unix seconds. A time without a zone is in UTC."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dpads.data.column import UNITS_PER_SECOND, Column
from dpads.data.formats import cells
from dpads.data.formats.block import CellError, refuse_rows

_ISO_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_ISO_CLOCK = r"[T ][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]{1,6})?)?"
_ISO_FORMS = {
    f"^{_ISO_DATE}({_ISO_CLOCK})?$": pa.timestamp("us"),
    f"^{_ISO_DATE}{_ISO_CLOCK}(Z|[+-][0-9]{{2}}(:?[0-9]{{2}})?)$": pa.timestamp("us", "UTC"),
}
# Not dateutil's parser, which fills in what a cell lacks and swaps day and month to make it fit.
_WRITTEN = re.compile(
    r"\+?(?P<a>\d{1,5})(?P<mark>[-/.])(?P<b>\d\d?)(?P=mark)(?P<c>\d{1,4})"
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r" *(?P<half>[AP]M)? *(?:Z|UTC|GMT)?"
    r"(?:(?P<sign>[+-])(?P<hours>[01]\d)(?::?(?P<minutes>[0-5]\d))?)?)?",
    re.ASCII,
)
_NUMBER = r"^\s*[+-]?[0-9][0-9,]*(\.[0-9]*)?([eE][+-]?[0-9]+)?\s*$"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NO_TIME = (
    "is not a time. Use a number or a date like 2024-01-31 13:45, or give the column a format in a "
    "TOML schema."
)
# Dates without punctuation, the likeliest first.
_DIGIT_FORMATS = (
    *("%Y%m%d%H%M%S", "%Y%m%d%H%M", "%Y%m%d%H", "%Y%m%d", "%Y%m", "%Y%j"),
    *("%y%m%d%H%M%S", "%y%m%d%H%M", "%y%m%d%H", "%y%m%d", "%d%m%Y", "%m%d%Y"),
)
_YEARS = 1990, 2068  # From the first and before the second, digits may be a date.


def read_times(raw: pa.Array, column: Column, missing: Sequence[str]) -> np.ndarray:
    """A time column under its settings. Without a unit, numbers stay as they are."""
    raw = cells.plain(raw)
    if column.format is None or pa.types.is_temporal(raw.type):
        return to_times(raw, missing, column.dayfirst, UNITS_PER_SECOND[column.unit or "s"])
    text = cells.to_tokens(raw, missing)
    seconds = formatted_seconds(text, column.format)
    others = pc.if_else(np.isnan(seconds), text, "")
    wrong = f'does not have the format "{column.format}".'
    cells.refuse(~np.isnan(numbers_among(others, missing)), text, wrong)
    return np.where(np.isnan(seconds), to_times(others, missing, column.dayfirst), seconds)


def to_times(
    raw: pa.Array, missing: Sequence[str] = (), dayfirst: bool | None = None, per_second: int = 1
) -> np.ndarray:
    """Dates as Unix seconds, and numbers divided by `per_second`; NaN where there is none."""
    raw = cells.plain(raw)
    if pa.types.is_timestamp(raw.type) or pa.types.is_date(raw.type):
        micros = pc.cast(raw, pa.timestamp("us", getattr(raw.type, "tz", None)), safe=False)
        return cells.to_numbers(micros.cast(pa.int64())) / 1e6
    if not cells.is_text(raw):
        return cells.to_numbers(raw, missing) / per_second
    if missing:
        raw = pc.if_else(pc.is_in(raw, pa.array(missing, raw.type)), None, raw)
    seconds = iso_seconds(raw)
    others = pc.if_else(np.isnan(seconds), raw, None)

    def parse(text: str) -> float:
        try:
            number = cells.parse_number(text, missing, None, whole=True)
        except ValueError:
            return parse_seconds(text, dayfirst)
        if abs(number) > cells.LARGEST:
            raise ValueError("is infinite or too large.")
        return np.nan if number in cells.numeric_markers(missing) else number / per_second

    try:
        rest = cells.to_numbers(others, missing, whole=True) / per_second
    except CellError:
        rest = cells.map_distinct(others, parse)
    return np.where(np.isnan(seconds), rest, seconds)


def to_seconds(raw: pa.Array) -> np.ndarray:
    """Unix seconds. Unlike `to_times`, it refuses numbers that look like milliseconds or dates."""
    numbers = numbers_among(raw)
    if any(each.startswith("%Y%m%d") for each in digit_formats(numbers)):
        refuse_rows(numbers > 0, "the number looks like a date. Write it like 2024-01-31 13:45.")
    refuse_rows(
        np.abs(numbers) > 1e11, "the number is too large for Unix seconds. Is it milliseconds?"
    )
    return to_times(raw)


def numbers_among(raw: pa.Array, missing: Sequence[str] = ()) -> np.ndarray:
    """The times that are plain numbers, and NaN for the others."""
    raw = cells.plain(raw)
    if pa.types.is_temporal(raw.type):
        return np.full(len(raw), np.nan)
    if cells.is_text(raw):
        raw = pc.if_else(pc.match_substring_regex(raw, _NUMBER), raw, None)
    return cells.to_numbers(raw, missing, whole=True)


def digit_formats(numbers: np.ndarray, years: tuple[int, int] = _YEARS) -> list[str]:
    """The formats in which every one of these numbers spells a date, as 2024031407 does."""
    numbers = pd.unique(numbers[numbers > 0])
    if not numbers.size or (numbers % 1).any() or numbers.max() >= 1e14:
        return []
    text = pa.array(numbers.astype(np.int64)).cast(pa.string())
    first, last = (datetime(year, 1, 1, tzinfo=UTC).timestamp() for year in years)

    def fits(format: str, some: pa.Array) -> bool:
        # A year with a leading zero is too like a small count.
        if format.startswith("%y") and len(some[0].as_py()) % 2:
            return False
        seconds = formatted_seconds(some, format)
        return bool(((first <= seconds) & (seconds < last)).all())

    return [each for each in _DIGIT_FORMATS if fits(each, text[:64]) and fits(each, text)]


def is_one_clock(times: np.ndarray, column: Column | None) -> bool:
    """Whether times that were read are counts in one unit. Those of an old store may not be."""
    is_settled = column is not None and (column.unit or column.format)
    if not is_settled and digit_formats(times):
        return False
    return finer_unit(times.min()) == finer_unit(times.max())


def are_unix_seconds(times: np.ndarray, columns: Sequence[Column]) -> bool:
    """Whether times that were read under these columns' settings count seconds.

    Without a unit or a format, only times from 1990 to 2067 are taken to.
    """
    if all(column.unit or column.format for column in columns):
        return finer_unit(np.abs(times).max()) is None
    first, last = (datetime(year, 1, 1, tzinfo=UTC).timestamp() for year in _YEARS)
    return bool(first <= times.min() and times.max() < last) and not digit_formats(times)


def finer_unit(time: float) -> str | None:
    """The unit of a Unix time that is too large for seconds."""
    return (None, "ms", "us", "ns")[sum(time >= bound for bound in (1e11, 1e14, 1e17))]


def formatted_seconds(text: pa.Array, format: str) -> np.ndarray:
    """Unix seconds of the cells in this format, and NaN for the rest."""
    example = datetime(2010, 10, 10, tzinfo=UTC).strftime(format)
    if example.isdigit():
        # A number drops its leading zero, and strptime would take fields of one digit for two.
        text = pc.utf8_lpad(text, len(example), "0")
        is_whole = pc.equal(pc.utf8_length(text), len(example))
        text = pc.if_else(pc.and_not(is_whole, pc.starts_with(text, "00")), text, None)
    moments = pd.to_datetime(text.to_pandas(), format=format, errors="coerce", utc=True)
    return np.asarray(
        (moments.to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")
    )


def iso_seconds(text: pa.Array) -> np.ndarray:
    """What `parse_seconds` gives for the usual ISO forms, a column at a time; NaN for the rest."""
    seconds = np.full(len(text), np.nan)
    if not pc.match_substring(text, "-").true_count:
        return seconds
    text = pc.replace_substring(text.fill_null(""), " UTC", "Z")
    for pattern, kind in _ISO_FORMS.items():
        found = pc.match_substring_regex(text, pattern)
        with suppress(pa.ArrowInvalid):  # Such as a 13th month, which `parse_seconds` will name.
            micros = text.filter(found).cast(kind).cast(pa.int64()).to_numpy()
            seconds[found.to_numpy(zero_copy_only=False)] = micros / 1e6
    return seconds


def parse_seconds(text: str, dayfirst: bool | None) -> float:
    """Raises a ValueError that says what is wrong with `text`."""
    text = " ".join(text.split())
    try:
        year_first = re.sub(r"^([0-9]{4})/([0-9]{2})/", r"\1-\2-", text)
        moment = datetime.fromisoformat(year_first.removesuffix(" UTC"))
    except ValueError:
        return _written_micros(text.upper(), dayfirst) / 1e6
    since = moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH
    return since // timedelta(microseconds=1) / 1e6


def _written_micros(text: str, dayfirst: bool | None) -> int:
    match = _WRITTEN.fullmatch(text)
    if not match:
        raise ValueError(_NO_TIME)
    part = match.groupdict("00")
    year, month, day = _date(part["a"], part["b"], part["c"], part["mark"], dayfirst)
    hour = int(part["hour"])
    if match["half"]:
        if hour > 12:
            raise ValueError(_NO_TIME)
        hour = hour % 12 + 12 * (match["half"] == "PM")
    iso = f"{year:04}-{month:02}-{day:02}T{hour:02}:{part['minute']}:{part['second'][:9]}"
    try:  # Unlike `datetime`, NumPy knows the year 10000, which 9999 ends in east of Greenwich.
        micros = int(np.datetime64(iso, "us").astype(np.int64))
    except ValueError:
        raise ValueError(_NO_TIME) from None
    offset = (int(part["hours"]) * 60 + int(part["minutes"])) * 60_000_000
    return micros + offset if match["sign"] == "-" else micros - offset


def _date(a: str, b: str, c: str, mark: str, dayfirst: bool | None) -> tuple[int, int, int]:
    """The year, month and day."""
    first, second, last = map(int, (a, b, c))
    if len(a) >= 4:
        return first, second, last
    if len(a) > 2 or len(c) not in (2, 4) or min(first, second) > 12:
        raise ValueError(_NO_TIME)
    year = last if len(c) == 4 else last + (2000 if last < 69 else 1900)
    if dayfirst is None and mark == ".":
        dayfirst = True  # No locale puts the month first between points.
    if dayfirst is None:
        is_clear = second > 12 or (len(c) == 4 and (first > 12 or first == second))
        if not is_clear:
            raise ValueError(
                "is ambiguous: it may start with its day or its month. Set dayfirst = true or "
                "false for this column in a TOML schema, or write dates like 2024-01-31."
            )
        dayfirst = first > 12
    day, month = (first, second) if dayfirst else (second, first)
    if month > 12:
        raise ValueError(
            f"does not start with its {'day' if dayfirst else 'month'}. Set dayfirst = "
            f"{'false' if dayfirst else 'true'} for this column in a TOML schema."
        )
    return year, month, day
