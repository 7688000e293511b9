"""Evaluators, which score the model as it is now, and the first of them: the objective's held-out means."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kithara_lite.errors import UserError
from kithara_lite.models.network import Batch, Weights
from kithara_lite.models.precision import matmul_precision
from kithara_lite.parallel.pacing import add_pending
from kithara_lite.parallel.sharding import replicated
from kithara_lite.training.feed import Feed
from kithara_lite.training.model import FrozenModels
from kithara_lite.training.objective import Forward, Objective, Sums, checked_sums, means
from kithara_lite.training.rows import Rows

Evaluator = Callable[[], dict[str, float]]
# A standard error is taken over this many parts of the held-out data where it has the rows, and never
# over fewer than the least.
_ENOUGH_PARTS, _LEAST_PARTS = 12, 4


def evaluate(evaluators: Iterable[Evaluator]) -> dict[str, float]:
    scores: dict[str, float] = {}
    for evaluator in evaluators:
        if taken := sorted(scores.keys() & (more := evaluator()).keys()):
            raise UserError(f"The objective already logs {taken[0]}. Give the metric another name.")
        scores |= more
    return scores


class HeldOutLoss:
    """Make it while the model has its first weights, which the objective may ask about the rows."""

    def __init__(self, rows: Rows, objective: Objective, others: FrozenModels) -> None:
        rows.model.accept(rows.loader.dataset, for_training=False)
        rows = replace(rows, loader=objective.loader(rows.loader, held_out=True))
        if rows.plan.steps_per_epoch is None:
            raise UserError("Held-out data can't be streamed: an evaluation has to reach its end.")
        self._own = objective.evaluator(rows)
        if self._own:
            return
        self._model, self._objective, self._steps = rows.model, objective, rows.plan.steps_per_epoch
        shape = replace(rows.shape, extra_fields=rows.shape.extra_fields + objective.batch_fields)
        shape = shape.seen_by(rows.network, others.networks())
        self._others, self._feed = others, Feed(objective.batches(rows), shape, others.features())

        def totals(trained: Weights, frozen: Weights, batch: Batch) -> tuple[Sums, Sums, jax.Array]:
            with matmul_precision(rows.network.precision, rows.network.mesh):
                model = Forward(rows.network, trained, frozen, others.networks())
                sums = checked_sums(objective, model, batch)
            return sums, objective.counts(batch), jnp.count_nonzero(batch["weights"])

        def first_pass(trained: Weights, frozen: Weights, batches: Batch) -> Batch:
            with matmul_precision(rows.network.precision, rows.network.mesh):
                model = Forward(rows.network, trained, frozen, others.networks())
                update = objective.first_pass(model, {name: one[0] for name, one in batches.items()})
            return {name: one[None] for name, one in update.items()}

        self._totals = jax.jit(totals, out_shardings=replicated(rows.network.mesh))
        self._first_pass = None
        if type(objective).first_pass is not Objective.first_pass:
            self._first_pass = jax.jit(first_pass, out_shardings=shape.abstract()["tokens"].sharding)

    def __call__(self) -> dict[str, float]:
        """The means, and `tokens`, how many were scored."""
        if self._own:
            return self._own()
        self._parts = parts = self._measure(self._micro_batches())
        sums, counts, tokens = jax.tree.map(lambda *values: sum(value.item() for value in values), *parts)
        counts = {name: count or 1 for name, count in counts.items()}
        return {name: float(mean) for name, mean in means(self._objective, sums, counts).items()} | {
            "tokens": tokens
        }

    def standard_error(self) -> float | None:
        """Of the latest call's loss, with the weights unchanged since. None if it can't be told.

        An example's tokens are not independent, so the samples are micro-batches, and the loss is a ratio
        estimate over them. Where they are few, as on many devices, their rows are scored in groups.
        """
        if self._own:
            return None
        parts = self._parts
        if (groups := min(-(-_ENOUGH_PARTS // len(parts)), self._feed.shape.rows_per_micro_batch)) > 1:
            batches = self._micro_batches()
            parts = self._measure(
                _some_rows(one, group, groups) for one in batches for group in range(groups)
            )
        parts = [(sums, {name: one or 1 for name, one in counts.items()}) for sums, counts, n in parts if n]
        if len(parts) < _LEAST_PARTS:
            return None
        losses = np.array([means(self._objective, sums, counts)["loss"] for sums, counts in parts], float)
        sizes = np.array([counts["loss"] for _, counts in parts], float)
        residuals = sizes / sizes.sum() * (losses - np.average(losses, weights=sizes))
        return float(np.sqrt(np.square(residuals).sum() * len(parts) / (len(parts) - 1)))

    def _micro_batches(self) -> Iterable[Batch]:
        weights = self._model.trained, self._others.weights()
        return self._feed.micro_batches(self._steps, self._first_pass and partial(self._first_pass, *weights))

    def _measure(self, batches: Iterable[Batch]) -> list[Any]:
        weights = self._model.trained, self._others.weights()
        parts: list[Any] = []
        for batch in batches:
            add_pending(parts, self._totals(*weights, batch))
        return jax.device_get(parts)


@jax.jit
def _some_rows(batch: Batch, group: int, groups: int) -> Batch:
    """Arrays [rows, seq] with every `groups`th row, and the others empty."""
    kept = jnp.arange(len(batch["tokens"])) % groups == group
    return {
        name: jnp.where(kept.reshape(-1, *[1] * (array.ndim - 1)), array, 0) for name, array in batch.items()
    }
