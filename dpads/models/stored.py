"""A model as a release holds it: JSON and plain arrays. It needs no TensorFlow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from dpads.data.table import digest_of
from dpads.errors import InputError
from dpads.files import DAMAGED_ARCHIVE, read_json, write_json
from dpads.linear.model import Head, LinearModel
from dpads.models import linear_parts

ARCHITECTURE_FILE = "model.json"
WEIGHTS_FILE = "weights.npz"
TOWER_FACTORS = "tower_factors"
LINEAR_CLASS = "LinearModel"
KERAS_VERSION = "keras_version"  # In the architecture of a Keras 3 model, or all of it.


@dataclass(frozen=True)
class StoredModel:
    """A Keras model, a linear model, or their sum.

    Attributes:
        architecture: as Keras writes it; None if it would hold code.
        weights: the Keras model's, in its order. Keras's names for them differ from one process to
            the next.
        named: the linear model's arrays; beside towers, `TOWER_FACTORS`; and any vocabularies.
        source: the folder that it was read from.
    """

    architecture: Any
    weights: Sequence[np.ndarray] = ()
    named: Mapping[str, np.ndarray] = field(default_factory=dict)
    source: Path = Path()

    @classmethod
    def read(cls, folder: Path) -> Self:
        architecture = read_json(folder / ARCHITECTURE_FILE)
        try:
            with np.load(folder / WEIGHTS_FILE, allow_pickle=False) as arrays:
                weights, named = parted(arrays)
        except DAMAGED_ARCHIVE as error:
            raise InputError(f"{folder / WEIGHTS_FILE} is damaged: {str(error)[:200]}") from None
        return cls(architecture, weights, named, folder)

    def write(self, folder: Path) -> None:
        write_json(folder / ARCHITECTURE_FILE, self.architecture)
        np.savez(folder / WEIGHTS_FILE, *self.weights, **self.named)

    def digest(self) -> str:
        return digest_of([*self.weights, *self.named.values()])

    @property
    def has_linear_part(self) -> bool:
        return any(name.startswith("linear/") for name in self.named)

    @property
    def is_keras_3(self) -> bool:
        return isinstance(self.architecture, dict) and KERAS_VERSION in self.architecture

    @property
    def class_name(self) -> str | None:
        return self.architecture.get("class_name") if isinstance(self.architecture, dict) else None

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of the model's constructor, if they are stored."""
        settings = self.architecture.get("config") if self.class_name else None
        return settings if isinstance(settings, dict) else {}


def heads_of(model: Any) -> list[Head]:
    """Those of a linear model, or of a Keras model's linear parts."""
    if isinstance(model, LinearModel):
        return list(model.heads)
    return list(filter(None, (part.read() for part in linear_parts(model))))


def parted(arrays: Mapping[str, np.ndarray]) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """The arrays of an npz file that were saved in order, and those that were saved by name."""
    named = {name: arrays[name] for name in arrays if not name.startswith("arr_")}
    return [arrays[f"arr_{index}"] for index in range(len(arrays) - len(named))], named
