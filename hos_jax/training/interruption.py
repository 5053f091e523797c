"""Converts SIGTERM and Ctrl-C into a request to save a checkpoint and stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


class Interrupted(KeyboardInterrupt):
    """Training stopped on a signal, after saving a checkpoint."""


@contextlib.contextmanager
def handle_stop_signals() -> Iterator[Callable[[], bool]]:
    """Defers SIGTERM and the first SIGINT within the block. A second SIGINT raises `KeyboardInterrupt`.

    Outside the main thread, where Python allows no signal handlers, nothing is deferred.

    Yields:
        A function that returns whether either signal has been received.
    """
    received_signals: set[int] = set()

    def record_signal(signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received_signals:
            raise KeyboardInterrupt
        received_signals.add(signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, record_signal) for number in signal_numbers}
    try:
        yield lambda: bool(received_signals)
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
