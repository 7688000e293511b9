"""Supervised tuning: a loss for each trained token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from kithara_lite.errors import UserError
from kithara_lite.models.network import Batch, Predictions
from kithara_lite.training.objective import Forward, Objective, Sums


@dataclass(frozen=True)
class SFT(Objective):
    per_token: Callable[[Predictions, Batch], Array] | None = None  # a user's, in place of cross-entropy

    def sums(self, model: Forward, batch: Batch) -> Sums:
        if self.per_token is None:
            return {"loss": model(batch).cross_entropy()}
        losses, weights = self.per_token(model(batch), batch), batch["weights"]
        if jnp.shape(losses) != weights.shape:
            raise UserError(
                f"The loss function returned shape {jnp.shape(losses)}. Return a loss for each position, "
                f"{weights.shape}: the trainer takes the mean over the update's trained tokens."
            )
        return {"loss": jnp.where(weights != 0, losses * weights, 0).sum()}

    def identity(self) -> dict[str, Any]:
        return {}  # as format 1 has it


OBJECTIVE = SFT
