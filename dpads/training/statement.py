"""The words of a semi-sensitive run's privacy statement."""

from dpads.data.schema import Column, Schema
from dpads.privacy.ledger import Ledger
from dpads.privacy.statement import Statement


def semi_sensitive_statement(ledger: Ledger, schema: Schema, rows: int, seeded: bool) -> Statement:
    public = [
        column for column in schema.columns if column.role == "public" and column.kind != "ignored"
    ]
    not_covered = [
        "A user with several rows: the guarantee is for one row, and weakens with more.",
        f"The public columns, which the model may reveal: {_names(public)}.",
        "The presence of a row, and the number of rows.",
        "A log that was filtered by label or by a sensitive column, as by downsampling negatives: "
        "the presence of a row then leaks those values.",
    ]
    return Statement.of(
        ledger,
        unit="row",
        scope={
            "setting": "central differential privacy with semi-sensitive features.",
            "neighbours": f"two logs of {rows:,} rows that differ in one row's label and sensitive "
            "columns, and share all public columns.",
            "protected": f"{_names([schema.label, *schema.sensitive])}.",
            "output": "the release, and the model's weights at every step of this one run.",
            "composition": "the phases' epsilons and deltas are added.",
        },
        assumptions=[
            "The schema, the settings and the model's first weights were chosen without looking at "
            "labels or sensitive columns.",
            "No public column, and nothing about the order of the rows, gives away a label or a "
            "sensitive value.",
            "Each event appears in one row only.",
        ],
        not_covered=not_covered,
        seeded=seeded,
    )


def _names(columns: list[Column]) -> str:
    return ", ".join(column.name for column in columns) or "none"
