"""Turns signals and a time limit into a decision that all hosts share.

A signal is usually heeded between two updates. Answering and scoring can outlast a pre-emption's notice, so
they are abandoned midway, and the resumed run does them again.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn, Self

import psutil

from kithara_lite.console import printable
from kithara_lite.errors import UserError
from kithara_lite.parallel.hosts import failing_together, gather_from_hosts
from kithara_lite.scoring.watchdog import GivenUp, Oversight
from kithara_lite.training.feed import SourceFailure

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_SECONDS_BETWEEN_NOTES = 0.2
_RUN_AGAIN, _USER_ERROR = 75, 2  # the command line's exit statuses


class Abandoned(BaseException):
    """Raised on every host, when a signal to any of them ends slow work."""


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

    @contextmanager
    def abandoning(self, save: Callable[[], str] | None) -> Iterator[None]:
        """In this block, a signal raises Abandoned in slow work.

        `save` is for when a user's function can't be interrupted. It says what it saved.
        Without one, the process isn't ended for that, as the weights would be lost with it.
        """
        token = _abandoning.set((self, save))
        try:
            yield
        finally:
            _abandoning.reset(token)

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


_abandoning: ContextVar[tuple[StopRequests, Callable[[], str] | None] | None] = ContextVar(
    "abandoning", default=None
)


def _restore_handlers() -> None:
    """A reward may fork to run an answer's code, and `terminate` must then end that process."""
    if run := _abandoning.get():
        run[0].__exit__()


os.register_at_fork(after_in_child=_restore_handlers)


def abandon_if_signalled() -> None:
    """Every host calls this at the same points of work that they do in step."""
    if (run := _abandoning.get()) and any(gather_from_hosts(run[0].signal_number)):
        raise Abandoned


def on_each_host(score: Callable[[Oversight], Any]) -> list[Any]:
    """Every host's JSON result of calling users' functions, which may take each host another time.

    If one fails, all raise SourceFailure. Meanwhile a thread compares notes with the other hosts, so that a
    signal to one interrupts the functions of all.
    """
    stop, save = _abandoning.get() or (None, None)
    done, heard = threading.Event(), threading.Event()

    def gives_up() -> bool:
        return heard.is_set() or bool(stop and stop.signal_number)

    def compare_notes() -> None:
        while not heard.is_set():
            done.wait(_SECONDS_BETWEEN_NOTES)
            ended, signalled = zip(*gather_from_hosts([done.is_set(), gives_up()]), strict=True)
            if any(signalled):
                heard.set()
            if all(ended):
                return

    def agree(failure: UserError | None) -> None:
        done.set()
        notes.join()
        try:
            with failing_together():
                if failure:
                    raise failure
        except UserError as error:  # the weights are sound, so a run saves them
            raise SourceFailure(str(error)) from error
        if heard.is_set():
            raise Abandoned

    def rescue(failure: UserError | None) -> NoReturn:
        """Do here what the stuck thread would have done, in step with the other hosts."""
        status, message = _RUN_AGAIN, "Stopped by a signal."
        try:
            try:
                agree(failure)
            except SourceFailure as error:
                status, message = _USER_ERROR, f"Error: {error}"
            except Abandoned:
                pass
            message += f"\nA function can't be interrupted, so the process ends. {save() if save else ''}"
        except UserError as error:
            message += f"\n{error}"
        finally:
            print(printable(message), file=sys.stderr, flush=True)
            os._exit(status)

    notes = threading.Thread(target=compare_notes, name="hosts", daemon=True)
    notes.start()
    result = failure = None
    try:
        result = score(Oversight(gives_up, rescue if save else None))
    except UserError as error:
        failure = error
    except GivenUp:
        pass
    finally:
        done.set()
    agree(failure)
    return gather_from_hosts(result)
