"""Ctrl-C ends work that has nothing to save, such as compiling, and waits where weights are at stake."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

INTERRUPTED = 130
_UNWINDING_SECONDS = 2.0


@contextmanager
def never_losing_ctrl_c() -> Iterator[None]:
    """Raise at the block's end a KeyboardInterrupt that Python dropped.

    It drops one that lands in a finalizer or a garbage collector's callback, and after a long call into XLA,
    those are often the first Python code to run.
    """
    earlier_hook, dropped = sys.unraisablehook, []

    def hook(unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            dropped.append(True)
        else:
            earlier_hook(unraisable)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = earlier_hook
    if dropped:
        raise KeyboardInterrupt


@contextmanager
def holding_ctrl_c() -> Iterator[None]:
    """Put Ctrl-C off until the end of a short block that must not be left midway."""
    if threading.current_thread() is not threading.main_thread():  # no other is interrupted
        yield
        return
    pressed: list[int] = []
    earlier = signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier or signal.SIG_DFL)
        if pressed:
            signal.raise_signal(signal.SIGINT)


def exit_soon_after_ctrl_c() -> None:
    """Make Ctrl-C end this process within seconds, unless a handler of ours has it, as in training.

    Python's handlers wait for the main thread, which can be minutes deep in the compiler or a download. The
    wake-up descriptor is written at once.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))

    def watch() -> None:
        while not (
            os.read(reader, 1)[0] == signal.SIGINT
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            pass
        time.sleep(_UNWINDING_SECONDS)
        with suppress(OSError):
            os.write(2, b"\nInterrupted.\n")
        os._exit(INTERRUPTED)

    threading.Thread(target=watch, name="ctrl-c", daemon=True).start()
