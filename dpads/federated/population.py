"""Devices: their examples, the packs in which a round hands them out, and what they keep."""

import tempfile
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from dpads.data.partition import held_out_within, places_within
from dpads.data.table import digest_of
from dpads.errors import InputError

Pack = OrderedDict[str, Any]
_MOST_BYTES_IN_MEMORY = 1 << 30  # Of the devices' states.


class Population:
    """All devices' examples, one device after another. A device may have none.

    The arrays' other axes are shared by all devices, so their lengths must be public, or be padding
    that changes no device's loss.

    Args:
        examples: arrays in any nesting, with one entry for each example on their first axis.
        sizes: each device's number of examples.
        ids: the 64-bit fingerprints of their users' ids, by which a later run can recognize them.
    """

    def __init__(
        self, examples: Any, sizes: Sequence[int] | np.ndarray, ids: np.ndarray | None = None
    ) -> None:
        self.ids = np.zeros(0, np.uint64) if ids is None else ids
        self.examples = tf.nest.map_structure(_as_array, examples)
        self.sizes = np.asarray(sizes, np.int64)
        self._arrays = tf.nest.flatten(self.examples)
        self._starts = np.cumsum(self.sizes) - self.sizes
        if (self.sizes < 0).any() or any(len(a) != self.sizes.sum() for a in self._arrays):
            raise InputError("The devices' sizes do not add up to the number of examples.")

    @classmethod
    def by_device(cls, examples: Any, devices: np.ndarray) -> "Population":
        """Groups `examples` by the id beside each; the devices are in the order of their ids."""
        order = np.argsort(devices, kind="stable")
        ids, sizes = np.unique(devices, return_counts=True)
        in_order = tf.nest.map_structure(lambda array: np.asarray(array)[order], examples)
        return cls(in_order, sizes, ids if ids.dtype == np.uint64 else None)

    @classmethod
    def from_client_data(cls, client_data: Any) -> "Population":
        """Reads TFF's `ClientData`, whose elements must be single examples of one shape."""
        batches = []
        sizes = []
        for client in client_data.client_ids:
            dataset = client_data.create_tf_dataset_for_client(client)
            try:
                own = list(dataset.batch(4096).as_numpy_iterator())
            except tf.errors.InvalidArgumentError:
                raise InputError(f"Client {client}'s examples differ in shape. Pad them.") from None
            sizes.append(sum(len(tf.nest.flatten(batch)[0]) for batch in own))
            batches += own
        if not batches:
            raise InputError("The ClientData has no examples.")
        return cls(tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches), sizes)

    def __len__(self) -> int:
        return self.sizes.size

    @property
    def pack_spec(self) -> Pack:
        arrays = [tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in self._arrays]
        return OrderedDict(
            examples=arrays,
            sizes=tf.TensorSpec([None], tf.int32),
            devices=tf.TensorSpec([None], tf.int32),
        )

    def split(self, fraction: float) -> tuple["Population", "Population"]:
        """The same devices twice: without, and with only, `fraction` of each one's examples."""
        owners = np.repeat(np.arange(len(self)), self.sizes)
        held = held_out_within(owners, fraction)

        def part(rows: np.ndarray) -> Population:
            examples = tf.nest.map_structure(lambda array: array[rows], self.examples)
            return Population(examples, np.bincount(owners[rows], minlength=len(self)))

        return part(~held), part(held)

    def digest(self) -> str:
        return digest_of([self.sizes, *self._arrays])

    def packs(
        self, cohort: np.ndarray, count: int, max_examples: int, rng: Any, apart: bool = False
    ) -> list[Pack]:
        """Deals a cohort into `count` packs of about equal work, each in the order of size.

        A device's examples are shuffled and cut to `max_examples`. They are drawn for the whole
        cohort at once, so they do not depend on `count`, unless a resumed run began drawing them
        `apart`. A device that has none would send zeros, so it is left out.
        """
        cohort = cohort[self.sizes[cohort] > 0]
        cohort = cohort[np.argsort(self.sizes[cohort], kind="stable")]
        if apart:
            return [self.pack(cohort[index::count], max_examples, rng) for index in range(count)]
        rows, sizes = self._draw(cohort, max_examples, rng)
        pack_of_row = np.repeat(np.arange(cohort.size) % count, sizes)
        return [
            self._pack(cohort[index::count], sizes[index::count], rows[pack_of_row == index])
            for index in range(count)
        ]

    def pack(self, devices: np.ndarray, max_examples: int, rng: np.random.Generator) -> Pack:
        """One pack of these devices, with at most `max_examples` of each."""
        rows, sizes = self._draw(devices, max_examples, rng)
        return self._pack(devices, sizes, rows)

    def _draw(
        self, devices: np.ndarray, max_examples: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows that the devices train on, one device after another, and each one's count."""
        sizes = self.sizes[devices]
        owners = np.repeat(np.arange(devices.size), sizes)
        places = places_within(sizes)
        rows = self._starts[devices][owners] + places
        rows = rows[np.lexsort((rng.random(owners.size), owners))][places < max_examples]
        return rows, np.minimum(sizes, max_examples)

    def _pack(self, devices: np.ndarray, sizes: np.ndarray, rows: np.ndarray) -> Pack:
        return OrderedDict(
            examples=[array.take(rows, axis=0) for array in self._arrays],
            sizes=sizes.astype(np.int32),
            devices=devices.astype(np.int32),
        )


def _as_array(values: Any) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise InputError(f"Examples must be numbers, not {array.dtype}. Encode them first.")
    return array.astype(np.float32) if array.dtype == np.float64 else array


class DeviceStates:
    """A vector for each device, zero at first. It has no DP guarantee, and is never released.

    It is mapped from a file when large or in a run. Each device has two slots, and writes go to the
    one that the last checkpoint does not use. So a resume finds the states of that checkpoint.
    """

    def __init__(
        self, devices: int, size: int, path: Path | None = None, slots: np.ndarray | None = None
    ) -> None:
        shape = (2, devices, size)
        self._slots = np.zeros(devices, np.int8) if slots is None else slots.copy()
        self._saved = self._slots.copy()
        if slots is not None:
            if path is None or not path.is_file() or path.stat().st_size != 4 * np.prod(shape):
                raise InputError(f"{path} is missing or damaged, so the run cannot go on.")
            self._values: np.ndarray = np.memmap(path, np.float32, "r+", shape=shape)
        elif path:
            self._values = np.memmap(path, np.float32, "w+", shape=shape)
        elif 4 * devices * size > _MOST_BYTES_IN_MEMORY:
            with tempfile.TemporaryFile() as file:
                self._values = np.memmap(file, np.float32, "w+", shape=shape)
        else:
            self._values = np.zeros(shape, np.float32)

    def read(self, devices: np.ndarray) -> np.ndarray:
        return np.asarray(self._values[self._slots[devices], devices])

    def write(self, devices: np.ndarray, values: np.ndarray) -> None:
        self._slots[devices] = 1 - self._saved[devices]
        self._values[self._slots[devices], devices] = values

    def checkpoint(self) -> np.ndarray:
        """Makes the states durable, and returns the `slots` with which to open them again.

        Store those before the next `write`.
        """
        if isinstance(self._values, np.memmap):
            self._values.flush()
        self._saved = self._slots.copy()
        return self._saved
