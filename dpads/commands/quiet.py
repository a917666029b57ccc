"""Keeps the libraries' log noise out of a command's standard error."""

import logging
import os
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any


def quiet_libraries() -> None:
    """Setting TF_CPP_MIN_LOG_LEVEL below 3 shows TensorFlow's own messages again."""
    is_quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3"
    if is_quiet and "tensorflow" not in sys.modules and _QuietImport not in sys.meta_path:
        sys.meta_path.insert(0, _QuietImport)
    for library in ("tensorflow", "absl", "jax", "matplotlib"):
        logging.getLogger(library).addFilter(_is_error)
    if not sys.warnoptions:
        warnings.simplefilter("ignore")


class _QuietImport(SourceFileLoader):
    """Imports TensorFlow without standard error. Newer ones announce oneDNN at any log level.

    JAX is hidden meanwhile: TensorFlow would load it, for a converter that no command uses.
    """

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "tensorflow" else None
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        with os.fdopen(os.dup(2), "wb") as kept, Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            hides_jax = sys.modules.setdefault("jax", None) is None  # type: ignore[arg-type]
            try:
                super().exec_module(module)
            finally:
                if hides_jax:
                    del sys.modules["jax"]
                os.dup2(kept.fileno(), 2)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
