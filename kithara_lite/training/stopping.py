"""Turns signals and a time limit into a decision that all hosts share."""

import os
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any, Self

import psutil

from kithara_lite.parallel.hosts import gather_from_hosts

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@dataclass(frozen=True)
class Decision:
    stop_reason: str | None
    """`signal`, `time_limit`, the reason that was requested, or None to go on."""
    save: bool
    """A save is due on some host, or the run is stopping."""


def process_start() -> float:
    """What `time.monotonic()` read when this process began, which is when a scheduler's clock starts."""
    return time.monotonic() - max(0.0, time.time() - psutil.Process().create_time())


class StopRequests:
    """While this is entered, SIGTERM, SIGUSR1, SIGHUP and Ctrl-C ask for a stop instead of killing.

    The time limit counts from `started`, a reading of `time.monotonic()`, and by default from now.
    """

    def __init__(self, time_limit_minutes: float | None = None, started: float | None = None) -> None:
        self.signal_number: int | None = None
        started = time.monotonic() if started is None else started
        self._deadline = started + 60 * (time_limit_minutes or float("inf"))
        self._reason: str | None = None
        self._last_poll: float | None = None
        self._longest_dispatch = 0.0
        self._earlier_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Python lets no other set a handler
            under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
            numbers = _SIGNALS if under_nohup else (*_SIGNALS, signal.SIGHUP)
            self._earlier_handlers = {number: signal.signal(number, self._on_signal) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def request(self, reason: str) -> None:
        """Stop all hosts at the next poll. One host's request is enough."""
        self._reason = self._reason or reason

    def poll(self, save_due: bool, save_seconds: float = 0.0) -> Decision:
        """Every host calls this once a dispatch. `save_seconds` is the longest that a save has taken."""
        now = time.monotonic()
        if self._last_poll is not None:
            self._longest_dispatch = max(self._longest_dispatch, now - self._last_poll)
        self._last_poll = now
        # Going on costs the dispatch in flight, the next, and the trial of the weights. Then a save may be
        # in flight before the last.
        if now + 3 * self._longest_dispatch + 2 * save_seconds >= self._deadline:
            self.request("time_limit")
        answers = gather_from_hosts([self._reason, bool(save_due)])
        reason = next((reason for reason, _ in answers if reason), None)
        return Decision(reason, save=reason is not None or any(due for _, due in answers))

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self.signal_number == signal.SIGINT:
                raise KeyboardInterrupt
            with suppress(OSError):  # not through the console: a handler can run in the middle of a print
                os.write(2, b"\nSaving, then stopping. Press Ctrl-C again to leave without saving.\n")
        self.signal_number = number
        self.request("signal")
