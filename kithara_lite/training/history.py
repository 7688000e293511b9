"""What the host knows of a run's updates: their records, and whether training has diverged."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import optax

from kithara_lite.config.evaluation_schema import ranking
from kithara_lite.errors import UserError
from kithara_lite.models.network import Batch, Weights
from kithara_lite.reporting.events import Callback, TrainResult
from kithara_lite.reporting.records import Record, finite_or_null, in_step_order
from kithara_lite.training.feed import Span
from kithara_lite.training.step import Metrics

# A loss or a weight is absurd at this many times what the run began with, or 1 if that is more. Weights are
# watched too, since norm layers keep the loss of a ruined model finite, and often small.
ABSURD_GROWTH = 100
ABSURD_WEIGHT = 1e8  # whatever it began with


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
    """Turns the device's stacked metrics into records, and tells the callbacks."""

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
            self.records.append(record | ({"skipped": True} if skipped else {}))
        for record in self.records[known:]:  # only now, since the updates are made even if a callback raises
            self._tell("on_step", record)
        return self.records[known:]

    def add_evaluation(self, means: dict[str, float]) -> None:
        tally, rank = self.tally, ranking(means, self.best_by)
        tally.evaluated_step = tally.step
        tally.evaluations_since_best += 1
        if rank is not None and rank < (math.inf if tally.best_eval_loss is None else tally.best_eval_loss):
            tally.best_eval_loss, tally.evaluations_since_best = rank, 0
        self._publish("on_evaluation", evaluation_record(tally.step, means))

    def revise_evaluation(self, step: int, means: dict[str, float]) -> None:
        """Replace the evaluation of an earlier step with a new one. The tally stays as it is."""
        self._publish("on_evaluation", evaluation_record(step, means))
        self.records = in_step_order(self.records)

    def current_scores(self) -> Record:
        """The held-out figures, if they were taken at this very step."""
        return TrainResult(self.tally.step, "", self.records[-1:]).scores

    def _publish(self, event: str, record: Record) -> None:
        self.records.append(record)
        self._tell(event, record)

    def _tell(self, event: str, record: Record) -> None:
        for callback in self.callbacks:
            self.stop_asked |= getattr(callback, event)(record) is True


class Diverged(UserError):
    """Training ruined the weights, which a lower rate may cure."""

    def __init__(self, message: str, failure: str = "") -> None:
        super().__init__(message)
        self.failure = failure  # what went wrong, without the advice


class DivergenceWatch:
    """Tells when training has gone wrong, so that ruined weights are never saved or exported.

    An update's loss is that of the weights before it. So weights that are about to be saved are first tried
    on a batch that earlier weights coped with. The step's own program does that, and nothing is compiled.
    """

    def __init__(self, first_weights: Weights, limit: int) -> None:
        """`limit` is how many bad updates in a row end the run."""
        self.failure: str | None = None  # what went wrong
        self._limit = limit
        self._weight_bound = min(ABSURD_GROWTH * max(1.0, float(_largest(first_weights))), ABSURD_WEIGHT)
        self._loss_bound = math.inf
        self._absurd_in_a_row = 0
        self._known_good: tuple[Batch, int] | None = None  # a dispatch's batches, and the place of one
        self._is_ruined = False

    def begin(self, earlier: Sequence[Record]) -> None:
        """Call this whenever training starts or resumes. Ruined weights stay a failure."""
        self.failure = self.failure if self._is_ruined else None
        self._set_loss_bound(earlier)

    def see(self, updates: Sequence[Record], batches: Batch, skipped_in_a_row: int) -> None:
        """Take in the records of one dispatch."""
        self._set_loss_bound(updates)
        for index, update in enumerate(updates):
            if update.get("skipped"):
                continue
            is_absurd = update["loss"] > self._loss_bound
            self._absurd_in_a_row = self._absurd_in_a_row + 1 if is_absurd else 0
            if not is_absurd or self._known_good is None:
                self._known_good = (batches, index)
            if self._absurd_in_a_row >= self._limit:
                self.give_up(
                    f"the {self._limit} losses up to step {update['step']} were over {self._loss_bound:.3g}"
                )
        if skipped_in_a_row >= self._limit and not self.failure:
            self.failure = (
                f"the {self._limit} updates up to step {updates[-1]['step']} were skipped, as their loss or "
                "gradient was not finite"
            )

    def approves(self, weights: Weights, step: int, loss_on: Callable[[Batch, int], float] | None) -> bool:
        """Whether these weights are worth saving. `loss_on` gives their loss on a batch of a dispatch."""
        if self._is_ruined:
            return False
        if not (largest := float(_largest(weights))) <= self._weight_bound:
            self.give_up(f"by step {step}, a weight has grown to {largest:.3g}")
        elif (
            loss_on
            and self._known_good
            and not -math.inf < (loss := loss_on(*self._known_good)) < self._loss_bound
        ):
            shown = f"{loss:.3g}" if math.isfinite(loss) else "not finite"
            self.give_up(f"the loss of the weights of step {step} is {shown}")
        return not self._is_ruined

    def give_up(self, failure: str) -> None:
        if not self._is_ruined:
            self.failure, self._is_ruined = failure, True

    def _set_loss_bound(self, records: Sequence[Record]) -> None:
        if self._loss_bound == math.inf:
            first = next((record["loss"] for record in records if record.get("loss") is not None), math.inf)
            self._loss_bound = ABSURD_GROWTH * max(1.0, abs(first))


def are_finite(weights: Weights) -> bool:
    return math.isfinite(_largest(weights))


@jax.jit
def _largest(weights: Weights) -> jax.Array:
    """The largest magnitude, with infinity for a NaN, which not every platform's maximum passes on."""
    return optax.tree.max(jax.tree.map(lambda x: jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)), weights))
