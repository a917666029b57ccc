"""Which column a draft takes for the time of a row's event, and whether to make it public."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from dpads.data.ads.drafting import names
from dpads.data.ads.drafting.kinds import filled
from dpads.data.column import Column
from dpads.data.schema import name_key

COMMENT = """\
# Set role = "public" on the next line if it is when the row's event happened, and is known without
# the user's data: the model then suits later rows. Never do so for a conversion's time.\
"""
_GAINS = (
    "The fit then checks itself on the latest rows, handles new ids, and lets old rows count for "
    "less. You can hold out rows by time, and a budget charges a run only to its own period."
)
_WARNING = "Keep it sensitive if it is a conversion's time, or tells the label in any other way."
_MOST_GAPS = 0.1  # Every event has a time, but an outcome that did not happen has none.


def doubt(name: str, label: str, cells: pa.Array) -> str:
    """Why this may be an outcome's time, judged without any label."""
    if len(filled(cells)) < (1 - _MOST_GAPS) * len(cells):
        return "is often empty, like the time of an outcome"
    # Where a later outcome is predicted, the click is the row's event.
    is_of_clicks = not any(word.startswith("click") for word in names.words(label))
    words = [w for w in names.words(name) if not (is_of_clicks and w.startswith("click"))]
    if names.hints_at_outcome(" ".join(words), label):
        return "is named like the time of an outcome"
    return ""


def choose(times: Sequence[str], doubts: Mapping[str, str], public: Sequence[str]) -> str | None:
    """The first that was named public, or else is in no doubt, or else is called a time."""

    def rank(name: str) -> tuple[bool, ...]:
        return name not in public, bool(doubts[name]), name_key(name) not in names.TIMES

    return min(times, key=rank, default=None)


def advice(column: Column, reason: str, flag: str, line: str) -> str:
    """`reason` speaks against a public role. `flag` and `line` would give it one."""
    name = names.shown(column.name)
    if reason:
        return (
            f"{name} {reason}, so it should not be public. Only the time of the row's own event "
            "may be, and only if it does not tell the label."
        )
    if column.role == "public":
        return ""
    return (
        f"If {name} is when the row's event happened, and is known without the user's data, make "
        f"it public: draft again with --public {flag}, or change its line to: {line}\n"
        f"{_GAINS} {_WARNING}"
    )
