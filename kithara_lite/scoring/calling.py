"""Call scorers on a batch of answers as TRL calls rewards, and check what comes back."""

import asyncio
import copy
import functools
import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from kithara_lite.errors import UserError
from kithara_lite.scoring.answer import Answer
from kithara_lite.scoring.scorers import Scorer, where_it_failed

_SHOWN_CHARACTERS = 300


@dataclass
class Scores:
    values: dict[str, list[float | None]] = field(default_factory=dict)  # by scorer, one for each answer
    logged: dict[str, list[float]] = field(default_factory=dict)  # through TRL's `log_metric`
    extras: dict[str, list[Any]] = field(default_factory=dict)  # through its `log_extra`, one for each answer


class _Hung(Exception):
    pass


def score(
    scorers: Sequence[Scorer],
    answers: Sequence[Answer],
    *,
    noun: str = "metric",
    timeout: float | None = None,
    step: int = 0,
    last_step: int = 0,
) -> Scores:
    """Raises a UserError, with the row and the answer, for a function that fails or gives no finite number.

    Async functions run together. With a `timeout`, in seconds for each function, the others run in a thread.
    """
    scores, state = Scores(), SimpleNamespace(global_step=step, max_steps=last_step)
    started = [_start(scorer, answers, state, scores, timeout) for scorer in scorers]
    for scorer, call in zip(scorers, started, strict=True):
        title = f"The {noun} {scorer.name}"
        if error := _failure(call, timeout):
            problem = f"raised {where_it_failed(error)}"
            if isinstance(error, _Hung):
                problem = f"gave nothing in {timeout:g} seconds"
            culprit = _fails_alone(scorer, answers, state, timeout, type(error))
            row = f"\n  Row: {answers[0].place}" if len({one.place for one in answers}) == 1 else ""
            raise UserError(f"{title} {problem}{_about(culprit) if culprit else row}") from error
        scores.values[scorer.name] = _checked(title, call.result(), answers)
    for name, column in scores.extras.items():
        if len(column) != len(answers):
            raise UserError(f"log_extra got {len(column)} values of {name} for {len(answers)} answers.")
    return scores


def _start(
    scorer: Scorer, answers: Sequence[Answer], state: Any, scores: Scores, timeout: float | None
) -> Future[Any]:
    """Returns when a plain function has ended or hung, and at once for an async one."""
    call: Future[Any] = Future()

    def settle(function: Callable[[], Any]) -> None:
        try:
            result = function()
            if inspect.isawaitable(result):
                waiting = asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop())
                waiting.add_done_callback(lambda done: settle(done.result))
            else:
                call.set_result(list(result) if isinstance(result, Iterator) else result)
        except (Exception, SystemExit) as error:
            call.set_exception(error)

    def run() -> Any:
        if scorer.is_built_in:
            return list(map(scorer.function, answers))
        return scorer.function(**_taken_by(scorer.function, _arguments(answers, state, scores)))

    if timeout is None:
        settle(run)
    else:
        thread = threading.Thread(target=settle, args=[run], daemon=True)  # one that hangs is left behind
        thread.start()
        thread.join(timeout)
        if thread.is_alive():
            hung: Future[Any] = Future()
            hung.set_exception(_Hung())
            return hung
    return call


def _failure(call: Future[Any], timeout: float | None) -> BaseException | None:
    return call.exception() if futures.wait([call], timeout).done else _Hung()


def _fails_alone(
    scorer: Scorer, answers: Sequence[Answer], state: Any, timeout: float | None, kind: type
) -> Answer | None:
    """A function takes a whole batch, so the row at fault is found by asking about one at a time."""
    for answer in answers:
        if type(_failure(_start(scorer, [answer], state, Scores(), timeout), timeout)) is kind:
            return answer
    return None


def _arguments(answers: Sequence[Answer], state: Any, scores: Scores) -> dict[str, Any]:
    """Copies, since a function may change them."""
    names = dict.fromkeys(name for answer in answers for name in answer.row)
    lists = {
        "expected": [answer.expected for answer in answers],  # unless a column has that name
        **{str(name): [answer.row.get(name) for answer in answers] for name in names},
        "prompts": [answer.prompt for answer in answers],
        "completions": list(map(_completion, answers)),
        "completion_ids": [[int(token) for token in answer.token_ids] for answer in answers],
    }
    return copy.deepcopy(lists) | {
        "trainer_state": state,
        "log_metric": lambda name, value: scores.logged.setdefault(name, []).append(float(value)),
        "log_extra": lambda column, values: scores.extras.update({column: list(values)}),
    }


def _completion(answer: Answer) -> str | list[dict[str, str]]:
    text = answer.text if answer.plain_text is None else answer.plain_text
    return text if isinstance(answer.prompt, str) else [{"role": "assistant", "content": text}]


def _taken_by(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    if absent := [one.name for one in named if one.default is one.empty and one.name not in arguments]:
        raise TypeError(f"it takes {absent[0]}, and there is no such column. It gets {', '.join(arguments)}")
    if any(one.kind == one.VAR_KEYWORD for one in parameters):
        return arguments
    return {one.name: arguments[one.name] for one in named if one.name in arguments}


def _checked(title: str, values: Any, answers: Sequence[Answer]) -> list[float | None]:
    values = values.tolist() if hasattr(values, "tolist") else values
    rule = "It must give a list with a number or None for each answer."
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping | set):
        raise UserError(f"{title} gave {_shown(values)}. {rule}")
    if len(values := list(values)) != len(answers):
        raise UserError(f"{title} gave {len(values):,} value(s) for {len(answers):,} answers. {rule}")
    for value, answer in zip(values, answers, strict=True):
        if value is not None and not _is_finite(value):
            raise UserError(
                f"{title} gave {_shown(value)}. Give a finite number, or None where it doesn't apply."
                f"{_about(answer)}"
            )
    return [None if value is None else float(value) for value in values]


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _about(answer: Answer) -> str:
    return f"\n  Row: {answer.place}\n  Prompt: {_shown(answer.prompt)}\n  Answer: {_shown(answer.text)}"


def _shown(value: Any) -> str:
    text, half = repr(value), _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]}...{text[-half:]}"


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except SystemExit as error:  # it would end the loop
        raise RuntimeError(f"it called exit({error.code!r})") from error


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, as a client that a function keeps is bound to the loop of its first use."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="scorers", daemon=True).start()
    return loop
