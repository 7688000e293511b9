"""Evaluators. Each is a callable that scores the model as it is now, and a run has a list of them."""

from collections.abc import Callable, Iterable

from kithara_lite.errors import UserError

Evaluator = Callable[[], dict[str, float]]


def evaluate(evaluators: Iterable[Evaluator]) -> dict[str, float]:
    scores: dict[str, float] = {}
    for evaluator in evaluators:
        if taken := sorted(scores.keys() & (more := evaluator()).keys()):
            raise UserError(f"The objective already logs {taken[0]}. Give the metric another name.")
        scores |= more
    return scores
