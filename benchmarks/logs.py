"""The real logs, and how they are opened."""

from dataclasses import replace
from pathlib import Path

from dpads import Column, Schema
from dpads.data.selection import Lottery
from dpads.methods.rows import DataOptions, TrainingData
from dpads.privacy.randomness import Key

# The test rows of a timed log are its last fifth, and those of a random log any fifth.
TIMED_LOGS = ("ebnerd", "globo", "retail_later", "airbnb")
RANDOM_LOGS = ("adkdd", "claims", "movielens", "retail")
LOGS = (*TIMED_LOGS, *RANDOM_LOGS, "sale", "criteo")
# The columns in which a timed log's test rows have many ids that are new.
CHANGING_IDS = {
    "ebnerd": ("article",),
    "globo": ("article",),
    "retail_later": ("product", "customer"),
}
# Other labels of those logs, which take the place of the one in the log's schema.
OTHER_LABELS = {
    "click and sale": ("adkdd", [Column("click", "label"), Column("sale", "label", given="click")]),
    "claim counts": (
        "claims",
        [Column("ClaimNb", "label", type="count", max=4, exposure="Exposure")],
    ),
    "order values": ("retail", [Column("value", "label", type="value", max=100)]),
}


def open_log(data: Path, name: str) -> tuple[Path, Path, Schema]:
    """A log's training file, its test file and its schema."""
    if name in OTHER_LABELS:
        log, labels = OTHER_LABELS[name]
        train, test, schema = open_log(data, log)
        return train, test, replace(schema, columns=(*labels, *schema.without_labels))
    if name == "criteo":
        return data / "criteo/train.tsv.gz", data / "criteo/test.tsv.gz", Schema.display_ads()
    folder = data / "logs" / ("adkdd" if name == "sale" else name)
    schema = Schema.load(folder / ("sale.toml" if name == "sale" else "schema.toml"))
    return folder / "train.parquet", folder / "test.parquet", schema


def read_rows(train: Path, test: Path, schema: Schema) -> TrainingData:
    """Reads a log once, for many runs."""
    return DataOptions().read(train, test, schema, Lottery(Key.new()))
