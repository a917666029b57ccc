"""The device workflow: a store on each device, a server, and two aggregators."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dpads.deploy.assistant import Assistant
    from dpads.deploy.store import Criteria, DeviceStore

__all__ = ["Assistant", "Criteria", "DeviceStore"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that an aggregator loads no TensorFlow."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "assistant" if name == "Assistant" else "store"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
