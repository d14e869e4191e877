"""Holding a request to stop until the run has been saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def deferring_signals() -> Iterator[Callable[[], bool]]:
    """Yields a test for SIGTERM or Ctrl-C, which take their usual effect when the block ends."""
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    earlier = {
        number: handler
        for number, handler in handlers.items()
        if in_main_thread and handler not in (None, signal.SIG_IGN)
    }

    def hold(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    for number in earlier:
        signal.signal(number, hold)
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
