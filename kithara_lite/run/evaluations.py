"""A run's evaluations on held-out data: the loss, the task metrics, and the answers that its report shows."""

import math
from collections.abc import Callable
from functools import partial

from kithara_lite.checkpointing.checkpointer import Checkpointer
from kithara_lite.config.evaluation_schema import ranking
from kithara_lite.console import say, warn
from kithara_lite.evaluation.held_out_loss import HeldOutLoss, evaluate
from kithara_lite.evaluation.task_metrics import Samples, TaskMetrics
from kithara_lite.reporting.events import TrainResult
from kithara_lite.reporting.records import STDERR, Record, finite_or_null
from kithara_lite.run.outputs import RunOutputs
from kithara_lite.training.history import History, Tally


class Evaluations:
    """Each scores the model's weights as they are at the time. Runs from the same first weights may use it
    in turn, and step 0 is then evaluated once for all."""

    def __init__(self, loss: HeldOutLoss, metrics: TaskMetrics | None, samples: Samples | None) -> None:
        self.loss, self.metrics, self._samples = loss, metrics, samples
        self._first: tuple[dict[str, float], list[Record], list[str] | None] | None = None
        self.begin(None)

    def begin(self, outputs: RunOutputs | None) -> None:
        """Before each run."""
        self._outputs = outputs
        self._predictions: dict[int, list[Record]] = {}  # of step 0, the best step and the latest
        self._latest: tuple[int, dict[str, float]] | None = None

    def scores(self, step: int, last_step: int) -> dict[str, float]:
        scores = evaluate([self.loss, *([partial(self.metrics, step, last_step)] if self.metrics else [])])
        self._latest = (step, scores)
        return scores

    def scores_with_error(self, step: int, last_step: int) -> Record:
        """The same, with the loss's standard error. A step that has just been scored isn't scored again."""
        scores = self._latest[1] if self._latest and self._latest[0] == step else self.scores(step, last_step)
        return finite_or_null(_as_stored(scores) | {f"loss{STDERR}": self.loss.standard_error()})

    def take(self, tally: Tally, step: int, last_step: int) -> dict[str, float]:
        """The same, and the answers are kept while this step may be the run's result."""
        scores = self.scores(step, last_step)
        if self.metrics:
            if tally.evaluations_since_best:
                self._predictions.pop(tally.evaluated_step or -1, None)
            else:
                wanted = (0, tally.evaluated_step)
                self._predictions = {one: kept for one, kept in self._predictions.items() if one in wanted}
            self._predictions[step] = self.metrics.predictions
        return scores

    def take_first(self, tally: Tally, last_step: int) -> dict[str, float]:
        """Of step 0, whose answers are kept for the report to compare with."""
        if not self._first or 0 in self._predictions:  # a run that asks twice may have other weights now
            scores, predictions = self.scores(0, last_step), self.metrics.predictions if self.metrics else []
            self._first = (scores, predictions, self._samples.answers() if self._samples else None)
        scores, self._predictions[0], tally.answers_before = self._first
        if self._outputs:
            self._outputs.keep_answers("before", self._predictions[0])
        return scores

    def add_answers(self, result: TrainResult, tally: Tally, last_step: int) -> None:
        """To the result of a run that is over, whose model has the weights that were saved."""
        if self.metrics:
            if result.saved_step not in self._predictions:  # an earlier process made them
                self.take(tally, result.saved_step, last_step)
            result.predictions = self._predictions[result.saved_step]
            result.predictions_before = self._predictions.get(0) or (
                self._outputs.answers("before") if self._outputs else []
            )
            for line in self.metrics.remarks(result.predictions):
                say(line)
        if self._samples:
            result.samples = self._samples.compared_with(tally.answers_before or [])


def rescore(checkpointer: Checkpointer, history: History, scores_of: Callable[[int], Record | None]) -> None:
    """Keep a resumed run's best on one scale, when the functions that score it have changed.

    A user's function may change through its own code, a module that it imports, a file or a judge, so no hash
    can tell. Instead the best checkpoint is scored again, and its figure is compared with the stored one.
    `scores_of` evaluates a checkpoint now, and gives None if it is damaged.
    """
    stored, best_by, tally = checkpointer.evaluations(), history.best_by, history.tally
    best = next(iter(stored), None)
    if best is None or (best_by == "eval_loss" and "reward" not in stored[best]):
        return  # a loss, which no user's function has a part in

    def rank(scores: Record | None) -> float:
        found = ranking(finite_or_null(scores or {}), best_by)
        return math.inf if found is None else found

    fresh = {best: scores_of(best)}
    if math.isclose(rank(fresh[best]), rank(stored[best]), rel_tol=1e-6, abs_tol=1e-9):
        return
    name = "reward" if best_by == "eval_loss" else best_by.removeprefix("-")
    if scores := fresh[best]:
        now = "nothing" if scores.get(name) is None else f"{scores[name]:.4g}"
        warn(
            f"The held-out {name} of step {best}, the best so far, was {stored[best][name]:.4g} and is now "
            f"{now}: decoding, its function or the hardware has changed. Kept checkpoints are scored again."
        )
    fresh |= {step: scores_of(step) for step in stored if step != best}
    known = {step: finite_or_null(scores) for step, scores in sorted(fresh.items()) if scores}
    for step, scores in known.items():
        history.revise_evaluation(step, scores)
    checkpointer.amend_scores({step: _as_stored(scores) for step, scores in known.items()})
    lowest, step = min(((rank(scores), step) for step, scores in known.items()), default=(math.inf, best))
    tally.best_eval_loss = None if lowest == math.inf else lowest
    tally.evaluations_since_best = min(tally.evaluations_since_best, sum(one > step for one in known))


def _as_stored(scores: Record) -> Record:
    return {name: value for name, value in scores.items() if name != "tokens"}
