"""Turns the device's stacked metrics into records, and tells the callbacks."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax

from kithara_lite.config.evaluation_schema import ranking
from kithara_lite.reporting.events import Callback, TrainResult
from kithara_lite.reporting.records import Record, finite_or_null, in_step_order
from kithara_lite.training.feed import Span
from kithara_lite.training.step import Metrics


@dataclass
class Tally:
    """What the host knows of a run so far. Checkpoints store it under these fields' names."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    evaluated_step: int | None = None
    best_eval_loss: float | None = None  # or the rank, by the metric that the run goes by
    evaluations_since_best: int = 0
    answers_before: list[str] | None = None


def evaluation_record(step: int, means: dict[str, float]) -> Record:
    values = {f"eval_{name}": value for name, value in means.items() if name != "tokens"}
    return {"step": step, **finite_or_null(values)}


@dataclass
class History:
    tally: Tally = field(default_factory=Tally)
    records: list[Record] = field(default_factory=list)
    callbacks: Sequence[Callback] = ()
    best_by: str = "eval_loss"
    stop_asked: bool = False
    skipped_in_a_row: int = 0
    _clock_zero: float = 0.0

    def start_clock(self) -> None:
        self._clock_zero = time.perf_counter() - self.tally.seconds

    def mark_time(self) -> None:
        self.tally.seconds = time.perf_counter() - self._clock_zero

    def add_steps(self, span: Span, stacked: Metrics) -> list[Record]:
        """Waits for that dispatch, and returns its records. Its updates share its time equally."""
        metrics, began, known = jax.device_get(stacked), self.tally.seconds, len(self.records)
        self.mark_time()
        for offset, step in enumerate(range(span.start + 1, span.stop + 1)):
            values: Record = {
                name: None if stack is None else stack[offset].item() for name, stack in metrics.items()
            }
            if not values.pop("made"):
                break
            self.skipped_in_a_row, skipped = values.pop("skipped_in_a_row"), values.pop("skipped")
            self.tally.step, self.tally.tokens = step, self.tally.tokens + values.pop("tokens")
            seconds = began + (self.tally.seconds - began) * (offset + 1) / (span.stop - span.start)
            record = {
                "step": step,
                "loss": None,
                **finite_or_null(values),
                "tokens": self.tally.tokens,
                "seconds": seconds,
            }
            self._publish("on_step", record | ({"skipped": True} if skipped else {}))
        return self.records[known:]

    def add_evaluation(self, means: dict[str, float]) -> None:
        tally, rank = self.tally, ranking(means, self.best_by)
        tally.evaluated_step = tally.step
        tally.evaluations_since_best += 1
        if rank is not None and rank < (math.inf if tally.best_eval_loss is None else tally.best_eval_loss):
            tally.best_eval_loss, tally.evaluations_since_best = rank, 0
        self._publish("on_evaluation", evaluation_record(tally.step, means))

    def revise_evaluation(self, step: int, means: dict[str, float]) -> None:
        """An earlier step's, which was taken again. The tally stays as it is."""
        self._publish("on_evaluation", evaluation_record(step, means))
        self.records = in_step_order(self.records)

    def current_scores(self) -> Record:
        """The held-out figures, if they were taken at this very step."""
        return TrainResult(self.tally.step, "", self.records[-1:]).scores

    def _publish(self, event: str, record: Record) -> None:
        self.records.append(record)
        for callback in self.callbacks:
            self.stop_asked |= getattr(callback, event)(record) is True
