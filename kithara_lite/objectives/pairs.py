"""What the methods on preference pairs share. A pair is an odd segment, chosen, and the next, rejected."""

import jax
import jax.numpy as jnp
from jax import Array

from kithara_lite.models.network import Batch
from kithara_lite.training.objective import Objective, Sums


class PairObjective(Objective):
    """Its sums are divided by the number of pairs."""

    data = "preference"
    default_rates = (1e-4, 1e-5)

    def counts(self, batch: Batch) -> Sums:
        return {"loss": (batch["segments"].max(-1) // 2).sum()}

    def answer_sums(self, values: Array, batch: Batch) -> tuple[Array, Array]:
        """values [rows, seq] -> their sums over each chosen and each rejected sequence, [rows, pairs]."""
        segments = batch["segments"]
        most = segments.shape[1] // 2 * 2
        sums = jax.vmap(lambda row, owners: jax.ops.segment_sum(row, owners, most))(values, segments - 1)
        return sums[:, 0::2], sums[:, 1::2]

    def answer_means(self, values: Array, batch: Batch) -> tuple[Array, Array]:
        """The same, as means over each answer's trained tokens."""
        sums = self.answer_sums(values * batch["weights"], batch)
        lengths = self.answer_sums(batch["weights"], batch)
        return sums[0] / jnp.maximum(lengths[0], 1), sums[1] / jnp.maximum(lengths[1], 1)

    def pair_sums(self, batch: Batch, margins: Array, **values: Array) -> Sums:
        """Arrays [rows, pairs], summed over the real pairs. `margins` are the rewards' differences."""
        is_pair = jnp.arange(margins.shape[1]) < batch["segments"].max(-1, keepdims=True) // 2
        values |= {"reward_margin": margins, "reward_accuracy": margins > 0}
        return {name: jnp.where(is_pair, value, 0.0).sum() for name, value in values.items()}
