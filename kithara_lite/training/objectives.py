"""What is minimised. The step knows only this interface, so a new objective changes nothing in the loop."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from kithara_lite.errors import UserError
from kithara_lite.models.network import Batch, Network, Predictions, Weights

Sums = dict[str, Array]


@dataclass(frozen=True)
class Forward:
    """The model, as an objective sees it."""

    network: Network
    trained: Weights
    frozen: Weights
    dropout_keys: Array | None = None

    def __call__(self, batch: Batch) -> Predictions:
        return self.network.predict(self.frozen | self.trained, batch, self.dropout_keys)

    def reference(self, batch: Batch) -> Predictions:
        """The predictions of the model without its adapter."""
        network = self.network.without_adapter()
        assert network is not None
        return network.predict(self.frozen, batch)


class Objective:
    """Next-token cross-entropy, and the base of the others.

    An objective returns sums, and the step divides them once by the whole update's count. That is what
    makes the result the same however the rows are spread over micro-batches, devices and hosts.
    """

    def count(self, batch: Batch) -> Array:
        """What the sums are divided by. The batch may have leading axes."""
        return batch["weights"].sum()

    def sums(self, model: Forward, batch: Batch) -> Sums:
        """`loss`, and anything else to log."""
        return {"loss": model(batch).cross_entropy()}


@dataclass(frozen=True)
class CustomLoss(Objective):
    """A user's function from (predictions, batch) to each position's loss [rows, seq]."""

    per_token: Callable[[Predictions, Batch], Array]

    def sums(self, model: Forward, batch: Batch) -> Sums:
        losses, weights = self.per_token(model(batch), batch), batch["weights"]
        if jnp.shape(losses) != weights.shape:
            raise UserError(
                f"The loss function returned shape {jnp.shape(losses)}. Return a loss for each position, "
                f"{weights.shape}: the trainer takes the mean over the update's trained tokens."
            )
        return {"loss": jnp.where(weights != 0, losses * weights, 0).sum()}


@dataclass(frozen=True)
class DPO(Objective):
    """Direct preference optimisation. A pair is an odd segment, chosen, and the next, rejected.

    A batch with `reference`, each position's share of its sequence's reference log-probability, spares the
    reference pass.
    """

    beta: float

    def count(self, batch: Batch) -> Array:
        return (batch["segments"].max(-1) // 2).sum()

    def sums(self, model: Forward, batch: Batch) -> Sums:
        reference = batch["reference"] if "reference" in batch else model.reference(batch).log_probs()
        gains = model(batch).log_probs() - reference
        segments = batch["segments"]
        most_pairs = segments.shape[1] // 2
        by_pair = jax.vmap(lambda x, pairs: jax.ops.segment_sum(x, pairs, most_pairs))
        margins = self.beta * by_pair(jnp.where(segments % 2 == 1, gains, -gains), (segments - 1) // 2)
        is_pair = jnp.arange(most_pairs) < segments.max(-1, keepdims=True) // 2
        values = {
            "loss": -jax.nn.log_sigmoid(margins),
            "reward_margin": margins,
            "reward_accuracy": margins > 0,
        }
        return {name: jnp.where(is_pair, value, 0.0).sum() for name, value in values.items()}
