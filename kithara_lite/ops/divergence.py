"""The divergence between two models' next tokens, in chunks, so that neither's full logits exist."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from kithara_lite.ops.loss import Head, Sweep, scaled_gradients


@dataclass(frozen=True)
class DivergenceHead(Head):
    """The student's head, whose targets are the teacher's hidden states [rows, seq, teacher's size]."""

    teacher: Head
    kind: str  # forward_kl, which is KL(teacher || student), reverse_kl or jsd

    def divergence(self, hidden: Array, table: Array, targets: Array, weights: Array, other: Array) -> Array:
        """The sum of each position's divergence times its weight. `other` is the teacher's table.

        The larger table's last rows are padding that the other model has no opinion on, and are left out.
        """
        vocab = min(len(table), len(other))
        return _divergence(self, hidden, table[:vocab], targets, weights, other[:vocab])

    def _chunk(
        self, vocab_axes: tuple[str, ...], pool: tuple[str, ...], gradients: bool, tables: tuple, *mine: Array
    ) -> Sweep:
        hidden, targets, weights = lax.all_gather(mine, pool, tiled=True) if pool else mine

        def total(terms: Array) -> Array:
            return lax.psum(terms.sum(-1, keepdims=True), vocab_axes)

        def log_softmax(logits: Array) -> Array:
            shifted = logits - lax.pmax(logits.max(-1, keepdims=True), vocab_axes)
            return shifted - jnp.log(total(jnp.exp(shifted)))

        logits = self.logits(hidden, tables[0])
        student, teacher = log_softmax(logits), log_softmax(self.teacher.logits(targets, tables[1]))
        if self.kind == "forward_kl":
            losses = total(jnp.exp(teacher) * (teacher - student))
            slopes = jnp.exp(student) - jnp.exp(teacher)
        else:
            other = teacher if self.kind == "reverse_kl" else jnp.logaddexp(student, teacher) - jnp.log(2.0)
            losses = total(jnp.exp(student) * (student - other))
            slopes = jnp.exp(student) * (student - other - losses)
            if self.kind == "jsd":  # what flows through the mixture cancels between the two halves
                losses, slopes = (losses + total(jnp.exp(teacher) * (teacher - other))) / 2, slopes / 2
        losses = self._my_positions(losses[:, 0], pool, len(mine[0]))
        if not gradients:
            return Sweep(losses, None, None)
        return Sweep(losses, *self._backward(vocab_axes, pool, tables[0], hidden, logits, slopes, weights))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _divergence(head: DivergenceHead, *arrays: Array) -> Array:
    return _forward(head, *arrays, gradients=False)[0]


def _forward(head: DivergenceHead, *arrays: Array, gradients: bool = True) -> tuple[Array, Sweep]:
    hidden, table, targets, weights, other = arrays
    sweep = head._sweep(hidden, table, targets, weights, gradients, other.astype(head.teacher.dtype))
    return (sweep.losses * weights).sum(), sweep


_divergence.defvjp(_forward, lambda _, sweep, d_sum: (*scaled_gradients(sweep, d_sum), None))
