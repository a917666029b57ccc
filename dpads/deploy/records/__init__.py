"""What a device stores for each workload. No module here needs TensorFlow."""

from collections.abc import Mapping
from typing import Any

from dpads.data.storage.sources import Data
from dpads.deploy.records.ads import AdReader
from dpads.deploy.records.apps import AppReader
from dpads.deploy.records.base import RecordReader
from dpads.deploy.records.text import TextReader
from dpads.errors import InputError, require_choice

READERS: dict[str, type[RecordReader]] = {"apps": AppReader, "gboard": TextReader, "ads": AdReader}


def reader_of(workload: str, data: Data, options: Mapping[str, Any]) -> RecordReader:
    require_choice("The task", workload, READERS)
    for name in options.keys() - READERS[workload].options:
        raise InputError(f"--{name.replace('_', '-')} does not apply to the task {workload}.")
    return READERS[workload](data, **options)
