"""A user's tools and environments, with TRL's interface: loading them, and calling them safely.

Each episode has a `Session`, whose plain functions run in a thread of its own, so that an environment may
hold something bound to a thread. Async functions all run on one event loop. A `ToolRunner`'s pool of threads
waits for those calls and times them out, which leaves the caller's thread free to generate.
"""

import asyncio
import copy
import ctypes
import faulthandler
import functools
import inspect
import queue
import re
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from kithara_lite.console import warn
from kithara_lite.errors import UserError
from kithara_lite.scoring.answer import without_surrogates
from kithara_lite.scoring.calling import background_loop, taken_by
from kithara_lite.scoring.scorers import Scorer, own_function, own_name, where_it_failed
from kithara_lite.scoring.watchdog import Interruption, Overdue, Oversight, call_watched, last_resort_seconds

_QUIET_SECONDS, _LONGEST_WAIT_SECONDS = 0.05, 0.25
_CALLS_TOGETHER = 16  # of one turn
_NEEDS_MAIN_THREAD = re.compile(
    r"signal only works in main thread|support threaded environment|SQLite objects created in a thread"
    r"|no current event loop in thread"
)


@dataclass(frozen=True)
class Toolbox:
    """What an episode may call, and its limits. The fields are keys of `grpo`."""

    tools: tuple[str, ...]
    environment: str | None
    max_turns: int
    max_new_tokens: int
    reset_tokens: int
    tool_timeout: float | None
    tool_concurrency: int

    @functools.cached_property
    def functions(self) -> list[Callable[..., Any]]:
        return [own_function(entry, "grpo.tools") for entry in self.tools]  # type: ignore[misc]

    @functools.cached_property
    def factory(self) -> Callable[..., Any] | None:
        return own_function(self.environment, "grpo.environment") if self.environment else None

    @functools.cached_property
    def environment_class(self) -> type | None:
        """A factory that is no class has to make one environment to tell it."""
        kind = getattr(self.factory, "func", self.factory)  # of a `partial`
        if kind is not None and not isinstance(kind, type):
            with ToolRunner(self) as runner:
                made = runner.start(runner.session().create)
                runner.wait_for_all([made])
                kind = type(made.result())
        if kind and not callable(getattr(kind, "reset", None)):
            raise UserError(f"grpo.environment: {kind.__name__} has no reset. Add reset(self, **row).")
        return kind

    @functools.cached_property
    def methods(self) -> dict[str, Callable[..., Any]]:
        """The environment's tools: its public methods, bound to a stand-in so that `self` is no argument."""
        kind = self.environment_class
        names = (name for name, _ in inspect.getmembers(kind, inspect.isfunction) if kind)
        bound = {name: inspect.getattr_static(kind, name).__get__(object(), kind) for name in names}
        return {
            name: method
            for name, method in bound.items()
            if not (name.startswith("_") or name in ("reset", "get_reward") or _is_closer(name, method))
        }

    @functools.cached_property
    def schemas(self) -> list[dict[str, Any]]:
        """As the chat template shows the tools to the model."""
        from transformers.utils.chat_template_utils import get_json_schema

        schemas: dict[str, Any] = {}
        for tool in (*self.functions, *self.methods.values()):
            name = getattr(tool, "__name__", None)
            if name is None or name in schemas:
                raise UserError(f"Each tool needs a name of its own, and {name or tool} hasn't. Rename it.")
            try:
                schemas[name] = get_json_schema(tool)
            except Exception as error:
                raise UserError(
                    f"Can't describe the tool {name}: {str(error).rstrip('.!')}. A tool needs type hints, "
                    "and a docstring with an Args section. A method whose name begins with _ is no tool."
                ) from None
        return list(schemas.values())

    @property
    def has_reward(self) -> bool:
        return hasattr(self.environment_class, "get_reward")

    def with_own_reward(self, scorers: list[Scorer]) -> list[Scorer]:
        """The rewards, and then the environment's `get_reward` under its class's name."""
        name = getattr(self.environment_class, "__name__", "")
        if not self.has_reward and not scorers:
            raise UserError(f"grpo.rewards is empty, and {name} has no get_reward. Add one or the other.")
        if self.has_reward and any(one.name == name for one in scorers):
            raise UserError(f"grpo.rewards has {name}, which is the environment's name too. Rename one.")
        return scorers + [Scorer(name, lambda one: one.environment_reward, True)] * self.has_reward

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share. Code goes by name, so that it can be fixed."""
        names = {"tools": list(map(own_name, self.tools)), "environment": own_name(self.environment or "")}
        return names | {"max_turns": self.max_turns, "reset_tokens": self.reset_tokens}


def _is_closer(name: str, method: Any) -> bool:
    """A `close` that needs arguments, such as which door, is a tool."""
    if name != "close" or not callable(method):
        return False
    with suppress(TypeError):
        return bool(inspect.signature(method).bind())
    return False


class ToolRunner:
    """Runs sessions' work in the background. Leaving its `with` block closes their environments."""

    def __init__(self, toolbox: Toolbox) -> None:
        self.toolbox = toolbox
        self._sessions: list[Session] = []
        self._pool = futures.ThreadPoolExecutor(toolbox.tool_concurrency, "tools")
        self._inbox = queue.SimpleQueue[Callable[[], None]]()  # work for the thread that waits
        self._closing: Future = Future()
        self._lock, self._calls = threading.Lock(), 0
        background_loop()  # now, or several threads could each make one

    def __enter__(self) -> "ToolRunner":
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set_result(None)  # gives up on the calls that are under way
        self._pool.shutdown(cancel_futures=True)
        self._closing = Future()
        with futures.ThreadPoolExecutor(self.toolbox.tool_concurrency, "tools") as self._pool:
            try:
                self.wait_for_all(closed := [self.start(one.close) for one in self._sessions])
            finally:
                self._closing.set_result(None)
        if errors := [error for one in closed if (error := one.exception())]:
            warn(f"{len(errors):,} environment(s) failed to close. {errors[0]}")

    def session(self) -> "Session":
        self._sessions.append(Session(self))
        return self._sessions[-1]

    def start(self, work: Callable[..., Any], *arguments: Any) -> Future:
        """Begin a method of a session."""
        future = self._pool.submit(work, *arguments)
        future.add_done_callback(lambda _: self._inbox.put(lambda: None))
        return future

    def wait(self, started: Collection[Future], is_patient: bool = True) -> bool:
        """Whether all have ended. It waits a moment, and on while results keep coming, so that quick tools
        are answered together. Calls that need this thread are made here."""
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        with suppress(queue.Empty):
            while not all(one.done() for one in started) and time.monotonic() < deadline:
                self._inbox.get(is_patient, _QUIET_SECONDS)()
        return all(one.done() for one in started)

    def wait_for_all(self, started: Collection[Future]) -> None:
        while not self.wait(started):
            pass

    def in_waiting_thread(self, function: Callable[[], Any]) -> Any:
        future, late = Future[Any](), UserError("A tool can't be interrupted.")
        watched = functools.partial(call_watched, function, self.toolbox.tool_timeout, Oversight(), late)
        self._inbox.put(functools.partial(_settle, future, watched, (Exception, SystemExit)))
        return self.result_of(future, timeout=None)

    def result_of(self, future: Future, timeout: float | None) -> Any:
        """Raises Overdue after the timeout, or when the runner closes."""
        with self._last_resort(timeout) if timeout and timeout < 1e6 else nullcontext():
            futures.wait([future, self._closing], timeout, futures.FIRST_COMPLETED)
        if not future.done():
            future.cancel()
        if future.cancelled() or not future.done() or isinstance(future.exception(), Overdue):
            raise Overdue(f"no result in {self.toolbox.tool_timeout or 0:g} seconds")
        return future.result()

    @contextmanager
    def _last_resort(self, timeout: float) -> Iterator[None]:
        """A call that holds the GIL for good would hang the run in silence, so a timer ends the process.

        It runs only while a timed call does. One that waits for the main thread may wait out a compilation.
        """
        with self._lock:
            self._calls += 1
            faulthandler.dump_traceback_later(last_resort_seconds(timeout), exit=True, file=2)
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                if not self._calls:
                    faulthandler.cancel_dump_traceback_later()

    @property
    def is_closing(self) -> bool:
        return self._closing.done()


class Session:
    """One episode's environment, and its calls. The methods block, so give them to `ToolRunner.start`."""

    def __init__(self, runner: ToolRunner) -> None:
        self._runner, self._toolbox = runner, runner.toolbox
        self._worker: _Worker | None = None
        self.environment: Any = None
        self.reward: Any = None

    def create(self) -> Any:
        assert self._toolbox.factory
        self.environment = self._lifecycle("making it", self._toolbox.factory)
        return self.environment

    def reset(self, row: Mapping[str, Any], place: str) -> str:
        """Make the environment, and return what it adds to the prompt."""
        method, columns = self.create().reset, copy.deepcopy(dict(row))
        said = self._lifecycle("reset", lambda: method(**taken_by(method, columns)), place)
        try:
            return "" if said is None else _as_text(said)
        except TypeError as error:
            raise UserError(f"grpo.environment: reset's result can't be used: {error}.") from None

    def answer(self, calls: Sequence[Any], most_characters: int) -> list[tuple[str, bool]]:
        """Each call's output, and whether it failed. The calls are made in order, except that async
        functions run together, as in TRL. An environment's methods don't, since they share its state."""
        functions = {tool.__name__: tool for tool in self._toolbox.functions}
        # The model knows a method by its schema's name, which an alias or a decorator may have changed.
        methods = self._toolbox.methods.items()
        tools = functions | {one.__name__: getattr(self.environment, key) for key, one in methods}

        def make(call: Any) -> tuple[str, bool]:
            try:
                if call.error or call.name not in tools:
                    raise ValueError(call.error or f"Tool {call.name} not found.")
                function = functools.partial(tools[call.name], **copy.deepcopy(call.arguments))
                return _as_text(self._call(call.name, function), most_characters), False
            except Exception as error:
                return _as_text({"error": str(error)}, most_characters), True

        with futures.ThreadPoolExecutor(min(_CALLS_TOGETHER, self._toolbox.tool_concurrency)) as pool:
            begun = [
                pool.submit(make, call)
                if inspect.iscoroutinefunction(functions.get(call.name))
                else make(call)
                for call in calls
            ]
        results = [one.result() if isinstance(one, Future) else one for one in begun]
        if self.environment is None:
            self._end_worker()
        return results

    def score(self, place: str) -> None:
        self.reward = self._lifecycle("get_reward", self.environment.get_reward, place)

    def close(self) -> None:
        try:
            if _is_closer("close", method := getattr(self.environment, "close", None)):
                self._lifecycle("close", method)
        finally:
            self._end_worker()

    def _lifecycle(self, name: str, function: Any, place: str | None = None) -> Any:
        """A call that the model didn't make, so its failure is the user's to hear of."""
        try:
            return self._call(name, function)
        except Exception as error:
            problem = f"gave {error}" if isinstance(error, Overdue) else f"raised {where_it_failed(error)}"
            raise UserError(
                f"grpo.environment: {name} {problem}" + f"\n  Row: {place}" * bool(place)
            ) from error

    def _call(self, name: str, function: Callable[[], Any]) -> Any:
        runner, timeout = self._runner, self._toolbox.tool_timeout
        if runner.is_closing:
            raise Overdue("the run is ending")
        if inspect.iscoroutinefunction(function):
            result = function()
        elif self._toolbox.tool_concurrency == 1 or (self._toolbox, name) in _main_thread_only:
            result = runner.in_waiting_thread(function)
        else:
            result = self._in_own_thread(name, function)
        if not inspect.isawaitable(result):
            return result
        loop = background_loop()
        try:
            return runner.result_of(asyncio.run_coroutine_threadsafe(_awaited(result), loop), timeout)
        except Overdue:
            if not futures.wait([asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop)], 1).done:
                background_loop.cache_clear()  # the call blocks its loop, so later ones get another
            raise

    def _in_own_thread(self, name: str, function: Callable[[], Any]) -> Any:
        """A function that turns out to need the main thread, where TRL calls it, is called again there."""
        self._worker = self._worker or _Worker()
        try:
            result = self._runner.result_of(self._worker.submit(function), self._toolbox.tool_timeout)
            # Tools often catch their own errors, and return them.
            if not (isinstance(result, str | dict) and _NEEDS_MAIN_THREAD.search(str(result)[:500])):
                return result
        except Overdue:
            self._worker.interrupt()
            self._end_worker()
            raise
        except Exception as error:
            if not _NEEDS_MAIN_THREAD.search(str(error)):
                raise
        if _main_thread_only.setdefault((self._toolbox, name), self) is self:
            warn(f"{name} works only in the main thread, so its calls are made there, one at a time.")
        return self._runner.in_waiting_thread(function)

    def _end_worker(self) -> None:
        if self._worker:
            self._worker.end()
        self._worker = None


_main_thread_only: dict[tuple[Toolbox, str], Session] = {}  # each with the session that found it out


class _Worker:
    """A daemon thread, so that a call that never returns can't keep the process from ending."""

    def __init__(self) -> None:
        self._work = queue.SimpleQueue[Callable[[], None] | None]()
        self._thread = threading.Thread(target=self._run, name="tool", daemon=True)
        self._thread.start()

    def submit(self, function: Callable[[], Any]) -> Future:
        future = Future[Any]()
        self._work.put(functools.partial(_settle, future, function, (BaseException,)))
        return future

    def interrupt(self) -> None:
        """Raise in the thread at its next line of Python, or an endless loop would slow the whole run."""
        _raise_in(self._thread.ident or 0, Interruption)
        # Python 3.11 sets a flag for all threads until one of them takes such an exception, and meanwhile
        # any call hangs under a profiler. The worker may be blocked for good, so this thread takes one.
        with suppress(InterruptedError):
            _raise_in(threading.get_ident(), InterruptedError)

    def end(self) -> None:
        self._work.put(None)

    def _run(self) -> None:
        with suppress(Interruption):
            while work := self._work.get():
                work()


def _raise_in(thread: int, kind: type[BaseException]) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind))


def _settle(future: Future, function: Callable[[], Any], caught: tuple[type[BaseException], ...]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except caught as error:
            future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except (SystemExit, KeyboardInterrupt) as error:  # either would stop the loop
        raise RuntimeError(repr(error)) from error


def _as_text(result: Any, most_characters: int | None = None) -> str:
    """`str`, as in TRL, but for a list of content parts."""
    parts = result if isinstance(result, list) else []
    kinds = {one.get("type") if isinstance(one, dict) else None for one in parts}
    if "image" in kinds:
        raise TypeError("it holds an image, and only text can be added to an episode")
    text = "".join(str(one.get("text", "")) for one in parts) if kinds == {"text"} else str(result)
    return without_surrogates(text[:most_characters])
