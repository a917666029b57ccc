"""Opens the release of any task."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from dpads.compat.keras import keras, require_keras_2
from dpads.errors import InputError
from dpads.runs.folder import Release
from dpads.runs.released.app_model import AppModel
from dpads.runs.released.base import ReleasedModel
from dpads.runs.released.image_model import ImageModel
from dpads.runs.released.keras_model import KerasModel
from dpads.runs.released.language_model import LanguageModel
from dpads.runs.released.run import Run
from dpads.runs.released.vocabulary import DiscoveredVocabulary

_CLASSES: list[type[ReleasedModel]] = [
    Run,
    LanguageModel,
    AppModel,
    ImageModel,
    DiscoveredVocabulary,
    KerasModel,
]
_TASKS = {kind.task: kind for kind in _CLASSES}


def load(
    path: str | PathLike[str],
    model: keras.Model | None = None,
    *,
    custom_objects: Mapping[str, type] | None = None,
) -> Any:
    """Opens a run folder, or its `release/` alone. No code in it is run.

    Args:
        model: a newly made model to load the weights into.
        custom_objects: your own classes by name, from which the model is rebuilt. A release holds
            no code, so a model with layers of your own needs one of these two.

    Returns:
        A `ReleasedModel`: a `Run` for an ad model, a `LanguageModel`, an `AppModel`, an
        `ImageModel`, a `DiscoveredVocabulary`, or one with just the model of a task of your own.
    """
    if model is not None:
        require_keras_2(model)
    release = Release.open(Path(path))
    if release.task not in _TASKS:
        raise InputError(f"{path} holds a model for the task {release.task!r}. Upgrade dpads.")
    with keras.utils.custom_object_scope(dict(custom_objects or {})):
        return _TASKS[release.task].from_release(release, model)
