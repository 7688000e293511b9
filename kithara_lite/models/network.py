"""What the training step asks of a model. The decoder is one such network; a user's own model is another."""

from typing import Any, Protocol

from jax import Array
from jax.sharding import Mesh

Weights = dict[str, Any]
Batch = dict[str, Array]  # tokens, positions, segments, targets and weights, each [rows, seq]


class Predictions(Protocol):
    """A network's output for one batch. Each method does only the work that it needs."""

    def cross_entropy(self) -> Array:
        """The loss summed over the trained positions."""

    def log_probs(self) -> Array:
        """[rows, seq]: each trained target's log-probability, and 0 elsewhere."""

    def logits(self) -> Array:
        """[rows, seq, vocab] in float32. This can take gigabytes a row."""


class Network(Protocol):
    @property
    def mesh(self) -> Mesh: ...

    @property
    def precision(self) -> str:
        """float32, mixed_bfloat16 or mixed_float16."""

    def abstract_weights(self) -> tuple[Weights, Weights]:
        """The trained and the frozen weights' shapes, types and shardings."""

    def predict(self, weights: Weights, batch: Batch, dropout_keys: Array | None = None) -> Predictions:
        """`dropout_keys` has one key a row in training, and is None in evaluation."""

    def without_adapter(self) -> "Network | None":
        """The base model, with LoRA off. It serves as the reference model. None if there is no adapter."""

    def replica(self) -> "Network | None":
        """The network on `replica_mesh(self.mesh)`, if there are several replicas and it can run on one."""

    def flops_per_token(self) -> float:
        """Forward and backward FLOPs, without recomputation."""

    def compiler_options(self, positions: int) -> dict[str, Any]:
        """XLA options for a training step with this many positions a device. The user's own go over them."""

    def describe(self) -> dict[str, str]:
        """Lines for the start-up summary."""
