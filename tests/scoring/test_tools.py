"""Calling a user's tools and environments, with no model."""

import asyncio
import functools
import signal
import sqlite3
import sys
import threading
import time
from concurrent import futures
from unittest import mock

import pytest

from kithara_lite.config.loading import load_section
from kithara_lite.config.objectives import GrpoConfig
from kithara_lite.data.chat.tool_calls import ToolCall
from kithara_lite.errors import UserError
from kithara_lite.scoring.tools import ToolRunner


def toolbox(*tools, **keys):
    return load_section(GrpoConfig, {"tools": list(tools)} | keys, "grpo").toolbox


def finish(runner, work, *arguments):
    runner.wait_for_all([future := runner.start(work, *arguments)])
    return future.result()


def answer(runner, *names, session=None, most=200):
    return finish(runner, (session or runner.session()).answer, [ToolCall(one, {}) for one in names], most)


def fine():
    return {"a": 1}


def test_whatever_a_tool_does_the_model_gets_text_and_the_next_call_works():
    released, spun = threading.Event(), threading.Event()

    def raises():
        raise KeyError("k")

    def exits():
        sys.exit(3)

    async def exits_async():
        sys.exit(3)

    def waits():
        released.wait()

    def spins():
        try:
            while True:
                pass
        finally:
            spun.set()

    async def sleeps():
        await asyncio.sleep(1000)

    async def blocks_its_loop():
        released.wait()

    async def huge():
        return "\ud800" + "x" * 5_000_000

    def parts():
        return [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]

    late, left = "{'error': 'no result in 0.5 seconds'}", "{'error': 'SystemExit(3)'}"
    cases = {raises: """{'error': "'k'"}""", exits: left, exits_async: left}
    cases |= dict.fromkeys([waits, sleeps, spins], late)
    with ToolRunner(toolbox(*cases, blocks_its_loop, fine, huge, parts, tool_timeout=0.5)) as runner:
        calls = ([ToolCall(one.__name__, {}), ToolCall("fine", {})] for one in cases)
        runner.wait_for_all(started := [runner.start(runner.session().answer, one, 200) for one in calls])
        assert [one.result() for one in started] == [
            [(one, True), ("{'a': 1}", False)] for one in cases.values()
        ]
        assert spun.wait(30)
        assert answer(runner, "blocks_its_loop") == [(late, True)]
        assert answer(runner, "huge", "parts", "absent") == [
            ("?" + "x" * 199, False),
            ("ab", False),
            ("{'error': 'Tool absent not found.'}", True),
        ]
    released.set()


@pytest.mark.parametrize("is_async", [False, True])
def test_64_episodes_calls_run_at_once(is_async):
    barrier = (asyncio if is_async else threading).Barrier(64)

    def meet():
        return barrier.wait()

    with ToolRunner(toolbox(meet, tool_timeout=30)) as runner:
        started = [runner.start(runner.session().answer, [ToolCall("meet", {})], 9) for _ in range(64)]
        runner.wait_for_all(started)
    assert sorted(int(one.result()[0][0]) for one in started) == list(range(64))


def test_a_turns_async_calls_run_together_and_are_answered_in_order():
    second_began = asyncio.Event()

    async def first():
        await second_began.wait()
        return 1

    async def second():
        second_began.set()
        return 2

    with ToolRunner(toolbox(first, second, tool_timeout=30)) as runner:
        assert answer(runner, "first", "second") == [("1", False), ("2", False)]


def test_tools_that_need_the_main_thread_get_it(capsys):
    database = sqlite3.connect(":memory:")

    def query():
        return database.execute("select 7").fetchone()[0]

    def alarmed():
        try:
            signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        except Exception as error:
            return {"error": str(error)}
        return "set"

    with ToolRunner(toolbox(query, alarmed)) as runner:
        assert answer(runner, "query", "alarmed", "query") == [("7", False), ("set", False), ("7", False)]
    assert "".join(capsys.readouterr()).count("works only in the main thread") == 2
    database.close()


def test_a_tool_that_stays_blocked_hangs_no_profiler():
    released = threading.Event()

    def blocked():
        released.wait()

    def profiled():
        sys.setprofile(lambda *_: None)
        fine()

    with ToolRunner(toolbox(blocked, tool_timeout=0.1)) as runner:
        assert answer(runner, "blocked")[0][1]
    (thread := threading.Thread(target=profiled, daemon=True)).start()
    thread.join(30)
    is_stuck = thread.is_alive()
    released.set()
    assert not is_stuck


def test_one_at_a_time_even_a_tool_that_holds_the_gil_is_timed_out():
    def power():
        return 7 ** (7**11)

    with ToolRunner(toolbox(power, fine, tool_concurrency=1, tool_timeout=0.2)) as runner:
        assert answer(runner, "power", "fine") == [
            ("{'error': 'no result in 0.2 seconds'}", True),
            ("{'a': 1}", False),
        ]


class Shop:
    closed: list

    def __init__(self, closed=None):
        self.database, self.closed = sqlite3.connect(":memory:"), [] if closed is None else closed

    async def reset(self, item):
        if item == "bad":
            raise ValueError("no such item")
        return f" Buy {item}."

    def count(self):
        """Count the stock."""
        return self.database.execute("select 2").fetchone()[0]

    def wait(self):
        """Wait."""
        self.database.close()
        self.is_waiting = True
        time.sleep(1000)

    @staticmethod
    def price(item: str):
        """Give a price.

        Args:
            item: Its name.
        """

    @property
    def stock(self):
        raise AssertionError("a property is no tool")

    def close(self):
        self.closed.append(self)
        if not hasattr(self, "is_waiting"):
            self.database.close()


@pytest.mark.parametrize("factory", [Shop, functools.partial(Shop), lambda: Shop()])
def test_an_environments_public_methods_are_its_tools(factory):
    functions = [one["function"] for one in toolbox(environment=factory).schemas]
    found = {one["name"]: list(one["parameters"]["properties"]) for one in functions}
    assert found == {"count": [], "price": ["item"], "wait": []}


def test_environments_keep_their_thread_and_are_closed_even_in_a_call(capsys):
    closed = []
    with ToolRunner(toolbox(environment=functools.partial(Shop, closed), tool_timeout=None)) as runner:
        sessions = good, bad, stuck = [runner.session() for _ in range(3)]
        for one in (good, stuck):
            assert finish(runner, one.reset, {"item": "tea", "unused": 1}, "line 1") == " Buy tea."
        assert answer(runner, "count", session=good) == [("2", False)]
        with pytest.raises(UserError, match=r"(?s)reset raised ValueError: no such item \(.*Row: line 2"):
            finish(runner, bad.reset, {"item": "bad"}, "line 2")
        waiting = runner.start(stuck.answer, [ToolCall("wait", {})], 9)
        while not hasattr(stuck.environment, "is_waiting"):
            runner.wait([waiting])
    assert sorted(map(id, closed)) == sorted(id(one.environment) for one in sessions)
    assert "".join(capsys.readouterr()) == ""


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tools": ["search"]}, "file.py:name"),
        ({"tools": [fine]}, "Can't describe the tool fine.*no docstring"),
        ({"tools": [Shop.price], "environment": Shop}, "a name of its own, and price"),
        ({"environment": dict}, "dict has no reset"),
        ({"environment": "bundled:house.py:Horse"}, "Did you mean House"),
    ],
)
def test_tools_that_cant_work_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        assert toolbox(**keys).schemas


def test_a_wait_for_the_main_thread_does_not_keep_the_last_resort_armed(monkeypatch):
    timer = mock.Mock()
    monkeypatch.setattr("kithara_lite.scoring.tools.faulthandler", timer)
    entered, real_wait = threading.Event(), futures.wait
    with ToolRunner(toolbox(fine)) as runner:
        with mock.patch.object(futures, "wait", lambda *given: entered.set() or real_wait(*given)):
            waiting = runner.start(runner.in_waiting_thread, fine)
            assert entered.wait(30)
        runner.start(runner.session().answer, [ToolCall("fine", {})], 9).result()
        assert not waiting.done() and timer.method_calls[-1] == mock.call.cancel_dump_traceback_later()


def test_a_method_is_called_by_the_name_that_the_model_is_shown():
    class Aliased:
        alias = staticmethod(fine)

        def reset(self):
            pass

    with ToolRunner(toolbox(environment=Aliased)) as runner:
        finish(runner, (session := runner.session()).create)
        assert answer(runner, "fine", session=session) == [("{'a': 1}", False)]
