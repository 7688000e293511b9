import asyncio
import functools
import re
import signal
import sqlite3
import time

import numpy as np
import pytest

from kithara_lite.errors import UserError
from kithara_lite.scoring.answer import Reply
from kithara_lite.scoring.calling import Caller
from kithara_lite.scoring.scorers import entry_for, known_as, load_scorers, scorer_names
from kithara_lite.scoring.watchdog import GivenUp, Oversight

ANSWERS = [
    Reply(f"q{n}", f"a{n}", [n, 9], f"e{n}", {"level": n}, f"rows.csv, line {n + 2}") for n in range(3)
]


def scores_of(*entries, answers=ANSWERS, **options):
    return Caller(**options).score(load_scorers(list(entries), "evaluation.metrics"), [answers])[0]


def test_a_function_gets_what_trl_gives_it():
    seen = {}

    def spy(**arguments):
        seen.update(arguments)
        arguments["log_metric"]("share", 0.5)
        arguments["log_extra"]("parsed", ["x", "y"])
        arguments["prompts"][0].clear()
        return [np.float32(0.5), None]

    asked = [{"role": "user", "content": "Hi"}]
    answers = [
        Reply(asked, "Yes", np.array([4]), None, {"tag": "a"}),
        Reply("Q", "A", [5], "B", {"other": 1}),
    ]
    scores = scores_of(spy, answers=answers, step=7)
    assert seen["completions"] == [[{"role": "assistant", "content": "Yes"}], "A"]
    assert (seen["completion_ids"], seen["expected"]) == ([[4], [5]], [None, "B"])
    assert (seen["tag"], seen["other"], seen["trainer_state"].global_step) == (["a", None], [None, 1], 7)
    assert asked
    assert (scores.values, scores.logged, scores.extras) == (
        {"spy": [0.5, None]},
        {"share": [0.5]},
        {"parsed": ["x", "y"]},
    )


def test_a_file_runs_once_and_imports_its_neighbours(tmp_path):
    (tmp_path / "scale_of_mine.py").write_text("SCALE = 10")
    file = tmp_path / "mine.py"
    file.write_text(
        "from scale_of_mine import SCALE\ncalls = []\n"
        "def first(level):\n    calls.append(1)\n    return [SCALE * one for one in level]\n"
        "def second(completions, **_):\n    return (len(calls) for _ in completions)\n"
    )
    assert scores_of(f"{file}:first", f"{file}:second").values == {"first": [0, 10, 20], "second": [1, 1, 1]}
    with pytest.raises(UserError, match=r"has no function frist\. Did you mean first"):
        scores_of(f"{file}:frist")
    file.write_text("x = 1\n1 / 0\n")
    with pytest.raises(UserError, match=r"failed as it was loaded. ZeroDivisionError.*mine.py, line 2"):
        scores_of(f"{file}:first")


@pytest.mark.parametrize("timeout", [None, 60])
def test_async_functions_run_together_on_one_loop(timeout):
    ready, loops = asyncio.Event(), set()

    async def waits(level, **_):
        await ready.wait()
        return level

    class Sets:
        async def __call__(self, level, **_):
            ready.set()
            loops.add(asyncio.get_running_loop())
            return np.array(level) > 0

    for _ in range(2):
        assert scores_of(waits, Sets(), timeout=timeout).values == {"waits": [0, 1, 2], "Sets": [0, 1, 1]}
    assert len(loops) == 1


async def fails_later(level):
    return [1 / (one - 1) for one in level]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda level: [1 / (one - 1) for one in level],
            r"raised ZeroDivisionError.*test_own_functions.py, line.*line 3.*'a1'",
        ),
        (fails_later, r"fails_later raised ZeroDivisionError.*rows.csv, line 3"),
        (lambda level: exit(0), "raised SystemExit"),
        (lambda completions: map(float, completions), "raised ValueError.*rows.csv, line 2"),
        (lambda solution: [], "takes solution, and there is no such column. It gets .*level"),
        (lambda level: level[1:], r"gave 2 value\(s\) for 3 answers"),
        (lambda level: 0.5, "gave 0.5. It must give a list"),
        (lambda level: None, "gave None. It must give a list"),
        (lambda level: {0: 1, 1: 1, 2: 1}, "It must give a list"),
        (lambda level: [1, 1, float("nan")], "gave nan.*rows.csv, line 4.*'a2'"),
        (lambda level: [1, -1e308, 1], r"gave -1e\+308, which is too large.*such as -1.*rows.csv, line 3"),
        (lambda level: [1, "1", 1], "gave '1'.*rows.csv, line 3"),
        (lambda level: [[1], [1], [1]], r"gave \[1\]"),
    ],
)
def test_a_function_that_fails_is_named_with_the_row(function, message):
    with pytest.raises(UserError) as refusal:
        scores_of(function)
    assert re.search(message, str(refusal.value), re.DOTALL)


def test_a_failure_that_passes_is_named_with_the_row_of_its_group():
    failures = [ConnectionError("the judge is away")]

    def judge(completions):
        if failures:
            raise failures.pop()
        return [1] * len(completions)

    with pytest.raises(UserError, match=r"the judge is away.*\n  Row: rows.csv, line 9"):
        scores_of(judge, answers=[Reply("", text, place="rows.csv, line 9") for text in "ab"])


@pytest.mark.parametrize("timeout", [None, 60])
def test_a_function_runs_in_the_main_thread_with_its_state(timeout):
    connection, seen = sqlite3.connect(":memory:"), []

    def queries(level):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        seen.extend(level)
        return [connection.execute("select ? * 2", [one]).fetchone()[0] for one in level]

    async def queries_later(level):
        return queries(level)

    assert list(scores_of(queries, queries_later, timeout=timeout).values.values()) == [[0, 2, 4]] * 2
    assert seen == [0, 1, 2] * 2
    connection.close()


def sleeps(level):
    return [one == 1 and time.sleep(3600) for one in level]


def holds_the_gil(level):
    signal.alarm(0)  # as math-verify leaves it
    return [one == 1 and 7**7**11 > 0 for one in level]


def catches_everything(level):
    try:
        return holds_the_gil(level)
    except BaseException:
        return [0] * len(level)


async def waits(level):
    return [await asyncio.sleep(3600 * (one == 1), 0) for one in level]


async def blocks_the_loop(level):
    return holds_the_gil(level)


@pytest.mark.parametrize("function", [sleeps, holds_the_gil, catches_everything, waits, blocks_the_loop])
def test_a_function_that_hangs_is_named_with_the_row_or_called_off(function):
    with pytest.raises(
        UserError, match=r"The reward \w+ gave nothing in 0.5 seconds\n  Row: rows.csv, line 3"
    ):
        scores_of(function, timeout=0.5, noun="reward")
    with pytest.raises(GivenUp):
        scores_of(function, oversight=Oversight(gives_up=lambda: True))
    assert scores_of(waits, answers=ANSWERS[:1]).values == {"waits": [0]}


def test_a_pattern_that_backtracks_is_timed_out():
    answer = Reply("", "a" * 80 + "!", place="rows.csv, line 7")
    with pytest.raises(UserError, match=r"format gave nothing in 0.2 seconds\n  Row: rows.csv, line 7"):
        scores_of("format:(a+)+", answers=[answer], timeout=0.2)


def test_async_functions_run_where_a_loop_is_running_as_in_a_notebook():
    async def cell():
        with pytest.raises(UserError, match="waits gave nothing"):
            scores_of(waits, timeout=0.5)
        return scores_of(waits, answers=ANSWERS[:1]).values

    assert asyncio.run(cell()) == {"waits": [0]}


def test_async_functions_take_several_batches_at_once():
    barrier = asyncio.Barrier(3)

    async def meets(level):
        await barrier.wait()
        return level

    scores = Caller(timeout=60).score(load_scorers([meets], "key"), [[one] for one in ANSWERS])
    assert [one.values["meets"] for one in scores] == [[0], [1], [2]]


def test_names():
    entries = ["format:a", "format:b", "x/y.py:f", functools.partial(fails_later), entry_for(lambda: 0)]
    assert scorer_names(entries, "key") == ["format", "format_2", "f", "fails_later", "lambda"]
    assert known_as(entries, "key") == ["format:a", "format:b", "f", "fails_later", "lambda"]
    assert load_scorers([entry_for(fails_later)], "key")[0].function is fails_later
    for entries, message in [
        (["acuracy"], "Did you mean accuracy"),
        (["accuracy", "accuracy"], "accuracy twice"),
        (["format:("], "isn't a regular expression"),
        (["mine.py"], "file.py:function"),
        (["absent.py:f"], "there is no file absent.py"),
        (["python#999:f"], "was a callable of the script"),
        ("accuracy", "takes a list"),
    ]:
        with pytest.raises(UserError, match=message):
            load_scorers(entries, "key")
