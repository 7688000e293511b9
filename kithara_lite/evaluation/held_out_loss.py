"""Evaluators, which score the model as it is now, and the first of them: the objective's held-out means."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import jax
import jax.numpy as jnp

from kithara_lite.errors import UserError
from kithara_lite.models.network import Batch, Weights
from kithara_lite.models.precision import matmul_precision
from kithara_lite.parallel.sharding import replicated
from kithara_lite.training.feed import Feed
from kithara_lite.training.model import FrozenModels
from kithara_lite.training.objective import Forward, Objective, Sums, checked_sums, means
from kithara_lite.training.rows import Rows

Evaluator = Callable[[], dict[str, float]]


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
        self._others, self._feed = others, Feed(objective.batches(rows), shape)

        def totals(trained: Weights, frozen: Weights, batch: Batch) -> tuple[Sums, Sums, jax.Array]:
            with matmul_precision(rows.network.precision, rows.network.mesh):
                model = Forward(rows.network, trained, frozen, others.networks())
                sums = checked_sums(objective, model, batch)
            return sums, objective.counts(batch), jnp.count_nonzero(batch["weights"])

        self._totals = jax.jit(totals, out_shardings=replicated(rows.network.mesh))

    def __call__(self) -> dict[str, float]:
        """The means, and `tokens`, how many were scored."""
        if self._own:
            return self._own()
        weights = self._model.trained, self._others.weights()
        parts = jax.device_get([self._totals(*weights, one) for one in self._feed.micro_batches(self._steps)])
        sums, counts, tokens = jax.tree.map(lambda *values: sum(value.item() for value in values), *parts)
        counts = {name: count or 1 for name, count in counts.items()}
        return {name: float(mean) for name, mean in means(self._objective, sums, counts).items()} | {
            "tokens": tokens
        }
