"""What every command shares: quiet libraries, warnings on stderr, errors without a traceback."""

import io
import logging
import os
import sys
import warnings
from typing import Any

import click

from dpads.errors import InputError


class BadInput(click.ClickException):
    exit_code = 2


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + record.getMessage(), err=True)


class Shell(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        for library in ("tensorflow", "absl", "jax", "matplotlib"):
            logging.getLogger(library).addFilter(_is_error)
        if not sys.warnoptions:
            warnings.simplefilter("ignore")
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        log, handler = logging.getLogger("dpads"), _Warnings()
        level, propagate = log.level, log.propagate
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
        try:
            return super().invoke(ctx)
        except InputError as error:
            raise BadInput(str(error)) from None
        except BrokenPipeError:
            raise  # click ends quietly.
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            raise BadInput(f"{place}{error.strerror or error}.") from None
        finally:
            log.removeHandler(handler)
            log.setLevel(level)
            log.propagate = propagate


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
