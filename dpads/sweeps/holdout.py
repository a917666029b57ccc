"""Which rows a sweep or a tuning holds out, unless it is told."""

import ast
import logging
import re

from dpads.data.ads.reader import read_time_column
from dpads.data.schema import Schema
from dpads.data.selection import latest_rows
from dpads.data.storage.sources import Data
from dpads.errors import InputError
from dpads.runs.charge import public_time

log = logging.getLogger(__name__)

SHARE = 0.2
# Rows of one time stay together, so a log with few times may have no latest fifth.
_LEAST_SHARE = 0.05
_MOST_SHARE = 0.6


def default_holdout(data: Data, schema: Schema, began: str = "") -> str | float:
    """The latest fifth of the rows if public times tell it, and else a fifth by lottery.

    The choice reads the public time alone, so it is the same in all neighbouring logs.

    Args:
        began: the identity of a stored sweep's or tuning's `DataOptions`, whose holdout it keeps.
    """
    stored = re.search(r"\(holdout=('[^']*'|[\d.]+),", began)
    if stored:
        return ast.literal_eval(stored[1])
    if not public_time(schema):
        return SHARE
    name = public_time(schema)[0]
    try:
        times = read_time_column(data, schema)
    except InputError as error:
        log.info(f"A random fifth is held out, since {name} cannot be read. {error}")
        return SHARE
    if not _LEAST_SHARE <= latest_rows(times, SHARE).mean() <= _MOST_SHARE:
        log.info(f"A random fifth is held out, since {name} has too few values to tell the latest.")
        return SHARE
    log.info(f"The latest rows by {name} are held out. For random ones, pass --holdout {SHARE}.")
    return f"time:{SHARE}"
