"""Tells when training has gone wrong, so that ruined weights are never saved or exported.

An update's loss speaks of the weights before it. So the weights that are about to be saved are first tried on
a batch that earlier weights coped with, by the step's own program: no second copy, and nothing to compile.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax

from kithara_lite.models.network import Batch, Weights
from kithara_lite.reporting.records import Record

# A loss or a weight is absurd at this many times what the run began with, or 1 if that is more. Weights are
# watched too, since norm layers keep the loss of a ruined model finite, and often small.
ABSURD_GROWTH = 100
ABSURD_WEIGHT = 1e8  # whatever it began with


class DivergenceWatch:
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
        """Before training, or training on, given the records so far. Ruined weights stay a failure."""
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

    def approves(self, weights: Weights, step: int, loss_on: Callable[[Batch, int], float]) -> bool:
        """Whether these weights are worth saving. `loss_on` gives their loss on a batch of a dispatch."""
        if self._is_ruined:
            return False
        if not (largest := float(_largest(weights))) <= self._weight_bound:
            self.give_up(f"by step {step}, a weight has grown to {largest:.3g}")
        elif self._known_good and not -math.inf < (loss := loss_on(*self._known_good)) < self._loss_bound:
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
