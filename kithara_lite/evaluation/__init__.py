"""Evaluators. Each is a callable that scores the model as it is now, and a run has a list of them."""

from collections.abc import Callable, Iterable

Evaluator = Callable[[], dict[str, float]]


def evaluate(evaluators: Iterable[Evaluator]) -> dict[str, float]:
    return {name: score for evaluator in evaluators for name, score in evaluator().items()}
