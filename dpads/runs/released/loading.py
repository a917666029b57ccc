"""Opens the release of any task."""

from collections.abc import Mapping
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from dpads.errors import InputError, needing_tensorflow
from dpads.linear.model import LinearModel
from dpads.runs.folder import Release

# By task. A class is imported only when it is needed, since most of them load TensorFlow.
_CLASSES = {
    "ads": "ad_model:Run",
    "gboard": "language_model:LanguageModel",
    "apps": "app_model:AppModel",
    "personalized": "keras_models:ImageModel",
    "vocabulary": "vocabulary:DiscoveredVocabulary",
    "custom": "keras_models:KerasModel",
}


@needing_tensorflow()
def load(
    path: str | PathLike[str],
    model: Any = None,
    *,
    custom_objects: Mapping[str, type] | None = None,
) -> Any:
    """Opens a run folder, or its `release/` alone. No code in it is run.

    Args:
        model: a newly made model to load the weights into. A Keras model takes a linear release
            as its linear part, and its towers then count for nothing.
        custom_objects: your own classes by name, from which the model is rebuilt. A release holds
            no code, so a model with layers of your own needs one of these two.

    Returns:
        A `ReleasedModel`: a `Run` for an ad model, a `LanguageModel`, an `AppModel`, an
        `ImageModel`, a `DiscoveredVocabulary`, or one with just the model of a task of your own.
    """
    with ExitStack() as stack:
        if custom_objects or not isinstance(model, LinearModel | None):
            from dpads.compat.keras import VERSIONS, require_model

            if model is not None:
                require_model(model)
            for keras in VERSIONS:
                stack.enter_context(keras.utils.custom_object_scope(dict(custom_objects or {})))
        release = Release.open(Path(path))
        if release.task not in _CLASSES:
            raise InputError(f"{path} holds a model for the task {release.task!r}. Upgrade dpads.")
        kind = resolve_name(f"{__package__}.{_CLASSES[release.task]}")
        return kind.from_release(release, model)
