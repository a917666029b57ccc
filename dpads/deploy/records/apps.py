"""A record of app selection is a request and the user's choice."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from dpads.data.apps.app_records import read_request_blocks
from dpads.data.apps.device_records import read_device_records
from dpads.data.formats.block import Block
from dpads.deploy.records.base import Record, RecordReader


class AppReader(RecordReader):
    @staticmethod
    def check(record: Mapping[str, Any]) -> None:
        """An app may store any record, and a task leaves out those that it cannot read."""

    def blocks(self) -> Iterator[Block]:
        found = read_request_blocks(self.data, ["choice"], ["user", "time", "metadata"])
        return (block for block, _, _ in found)

    def records(self, block: Block) -> list[Record | None]:
        columns = {name: raw for name, raw in block.columns.items() if name != "user"}
        return [*read_device_records(pa.table(columns))]

    def of_device(self) -> list[Record]:
        return read_device_records(self.data)
