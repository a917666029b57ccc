"""SIGINT and SIGTERM as an exception, so that cleanup runs and no library can swallow them."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_received: list[signal.Signals] = []


class Interrupted(KeyboardInterrupt):
    def __init__(self, by: signal.Signals) -> None:
        super().__init__(by)
        self.by = by


@contextmanager
def interruptible() -> Iterator[None]:
    """After either signal the block ends in `Interrupted`, whatever became of the first one."""
    with ExitStack() as restore:
        if _is_main_thread():
            restore.callback(_received.clear)
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    restore.callback(signal.signal, number, signal.signal(number, _interrupt))
            restore.enter_context(_quiet_finalizers())
        try:
            yield
        except Exception as error:
            raise_if_interrupted(*getattr(error, "__notes__", ()))
            raise
        raise_if_interrupted()


@contextmanager
def starting_processes() -> Iterator[None]:
    """Those that the block starts ignore Ctrl-C, as the block does. SIGTERM waits for its end."""
    waiting: list[int] = []
    handlers: Any = {signal.SIGINT: signal.SIG_IGN, signal.SIGTERM: lambda n, _: waiting.append(n)}
    with ExitStack() as restore:
        restore.callback(lambda: list(map(signal.raise_signal, waiting)))
        for number, handler in handlers.items():
            if _is_main_thread() and signal.getsignal(number) is not None:
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


def raise_if_interrupted(*notes: str) -> None:
    """Raises again what C code or a finalizer has dropped."""
    if _received and _is_main_thread():
        error = Interrupted(_received[0])
        for note in notes:
            error.add_note(note)
        raise error


def _interrupt(number: int, _: object) -> None:
    _received.append(signal.Signals(number))
    raise_if_interrupted()


@contextmanager
def _quiet_finalizers() -> Iterator[None]:
    """Python prints the traceback of an exception that it drops in `__del__`."""
    usual = sys.unraisablehook

    def report(dropped: Any) -> None:
        if not isinstance(dropped.exc_value, Interrupted):
            usual(dropped)

    sys.unraisablehook = report
    try:
        yield
    finally:
        sys.unraisablehook = usual


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
