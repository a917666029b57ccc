"""Opens the release of any task."""

from os import PathLike
from pathlib import Path

import tensorflow as tf

from dpads.errors import InputError
from dpads.runs import run
from dpads.runs.folder import Release


def load(path: str | PathLike[str], model: tf.keras.Model | None = None) -> run.Run:
    """Opens a run folder, or its `release/` alone. No code in it is run.

    Args:
        model: a newly made model to load the weights into. Only a model with layers of your own
            needs it, because a release does not hold their code.
    """
    release = Release.open(Path(path))
    if release.task != run.TASK:
        raise InputError(f"{path} holds a model for the task {release.task!r}. Upgrade dpads.")
    return run.Run.from_release(release, model)
