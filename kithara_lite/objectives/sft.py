"""Supervised tuning: a loss for each trained token."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kithara_lite.errors import UserError
from kithara_lite.models.decoder import Decoder
from kithara_lite.models.network import Batch, Predictions
from kithara_lite.training.objective import Forward, Objective, Sums

if TYPE_CHECKING:  # `plan` needs no optimizer, which is slow to import
    from kithara_lite.training.step import TrainStep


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
        return {}  # checkpoints record no objective for SFT


def loss_fingerprint(loss: Any, step: "TrainStep") -> str:
    """What a user's loss computes, found by tracing it alone, which takes milliseconds.

    A compiled step holds the Python values that its loss read. By this, one whose values have changed is
    compiled again, and a new function that computes the same is not.
    """
    if not callable(loss):
        raise UserError(f"loss is {loss!r}. Give a function of (predictions, batch), or None.")
    assert isinstance(step.network, Decoder)

    def traced(log_probs: Array, logits: Array, batch: Batch) -> Array:
        given = SimpleNamespace(
            log_probs=lambda: log_probs, logits=lambda: logits, cross_entropy=log_probs.sum
        )
        try:
            return loss(given, batch)
        except KeyError as error:
            raise UserError(f"The loss asks for {error}, and the batch has {', '.join(batch)}.") from error

    batch = {
        name: jax.ShapeDtypeStruct(one.shape[2:], one.dtype) for name, one in step.shape.abstract().items()
    }
    logits = jax.ShapeDtypeStruct((*batch["tokens"].shape, step.network.spec.vocab_size), jnp.float32)
    program = jax.make_jaxpr(traced)(batch["weights"], logits, batch)
    constants = b"".join(np.asarray(one).tobytes() for one in program.consts)
    return hashlib.sha256(str(program).encode() + constants).hexdigest()


OBJECTIVE = SFT
