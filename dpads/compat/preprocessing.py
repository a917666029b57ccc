"""What Keras's preprocessing layers hold outside their weights, and whether data put it there."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dpads.compat.keras import classes, stored_layers

LOOKUPS = classes("layers.StringLookup", "layers.IntegerLookup")
BINS = classes("layers.Discretization")
SCALERS = classes("layers.Normalization")


def is_adapted(layer: Any) -> bool:
    """Whether it has state that no argument gave. Keras's own flag does not outlive a copy."""
    if isinstance(layer, LOOKUPS):
        return not layer._has_input_vocabulary and bool(known_values(layer))
    if isinstance(layer, BINS):
        return layer.num_bins is not None and bool(known_values(layer))
    if isinstance(layer, SCALERS) and layer.built and layer.input_mean is None:
        return bool(layer.adapt_mean.numpy().any() or (layer.adapt_variance.numpy() != 1).any())
    return bool(getattr(layer, "is_adapted", False))


def known_values(layer: Any) -> list[Any]:
    """A lookup's vocabulary, or the boundaries of bins. Any other layer has none."""
    if isinstance(layer, LOOKUPS):
        has_words = int(layer.lookup_table.size())
        return layer.get_vocabulary(include_special_tokens=False) if has_words else []
    return list(layer.bin_boundaries or ()) if isinstance(layer, BINS) else []


def preprocessing_arrays(model: Any) -> dict[str, np.ndarray]:
    """The `known_values` of the model's layers, by names like preprocessing/0."""
    found = {name: known_values(layer) for name, layer in _layers_by_name(model).items()}
    return {name: np.array(values) for name, values in found.items() if values}


def assign_preprocessing(model: Any, arrays: Mapping[str, np.ndarray]) -> None:
    """The inverse of `preprocessing_arrays`, for the layers that the model has so far."""
    for name, layer in _layers_by_name(model).items():
        values = arrays[name].tolist() if name in arrays else known_values(layer)
        if values != known_values(layer) and isinstance(layer, LOOKUPS):
            layer.set_vocabulary(values)
        elif values != known_values(layer):
            layer.bin_boundaries = values


def take_weights_in(model: Any) -> None:
    """For after the weights are set. Some layers compute with what they derive from those."""
    for layer in stored_layers(model):
        if isinstance(layer, SCALERS + BINS) and layer.weights:
            layer.finalize_state()


def _layers_by_name(model: Any) -> dict[str, Any]:
    layers = (layer for layer in stored_layers(model) if isinstance(layer, LOOKUPS + BINS))
    return {f"preprocessing/{number}": layer for number, layer in enumerate(layers)}
