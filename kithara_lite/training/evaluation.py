"""Forward passes over a whole data set: the held-out loss, and DPO's reference log-probabilities."""

from collections import Counter
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kithara_lite.models.network import Batch, Network, Weights
from kithara_lite.models.precision import matmul_precision
from kithara_lite.parallel.sharding import replicated
from kithara_lite.training.batch_shape import BatchShape
from kithara_lite.training.feed import BatchSource, Feed, Span
from kithara_lite.training.objectives import Forward, Objective, Sums


def _one_epoch(source: BatchSource, shape: BatchShape, steps: int) -> Iterator[tuple[Span, Batch]]:
    return Feed(source, shape).prefetched(Span(step, step + 1) for step in range(steps))


def _only_pass(batches: Batch) -> Batch:
    return {name: array[0, 0] for name, array in batches.items()}


class Evaluator:
    """`shape` has one pass a step."""

    def __init__(
        self, network: Network, objective: Objective, source: BatchSource, shape: BatchShape, steps: int
    ) -> None:
        def totals(trained: Weights, frozen: Weights, batches: Batch) -> Sums:
            batch = _only_pass(batches)
            with matmul_precision(network.precision, network.mesh):
                sums = objective.sums(Forward(network, trained, frozen), batch)
            return sums | {"count": objective.count(batch), "tokens": jnp.count_nonzero(batch["weights"])}

        self._totals = jax.jit(totals, out_shardings=replicated(network.mesh))
        self._epoch = (source, shape, steps)

    def __call__(self, trained: Weights, frozen: Weights) -> dict[str, float]:
        """The objective's means over the whole set, and `tokens`, how many were scored."""
        parts = [self._totals(trained, frozen, batches) for _, batches in _one_epoch(*self._epoch)]
        sums: Counter = Counter()
        for part in jax.device_get(parts):
            sums.update({name: value.item() for name, value in part.items()})
        count, tokens = sums.pop("count"), sums.pop("tokens")
        return {name: total / count for name, total in sums.items()} | {"tokens": tokens}


def sequence_log_probs(
    network: Network, weights: Weights, source: BatchSource, shape: BatchShape, steps: int, sequences: int
) -> np.ndarray:
    """The log-probability of each sequence's trained tokens, on every host."""

    def log_probs(weights: Weights, batches: Batch) -> Array:
        batch = _only_pass(batches)
        with matmul_precision(network.precision, network.mesh):
            return network.predict(weights, batch).log_probs()

    score = jax.jit(log_probs, out_shardings=replicated(network.mesh))
    totals = np.zeros(sequences + 1)  # padding, numbered -1, adds its zeros to the spare last entry
    for span, batches in _one_epoch(source, shape, steps):
        owners = source.batch(span.start, np.arange(shape.rows))["sequences"]
        np.add.at(totals, owners, np.asarray(score(weights, batches)))
    return totals[:-1].astype(np.float32)
