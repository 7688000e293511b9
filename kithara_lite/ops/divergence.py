"""The divergence between two models' next tokens, in chunks, so that neither's full logits exist."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from kithara_lite.ops.loss import Head, Sweep, scaled_gradients

# The log-probability of a token that the teacher never writes. It is finite, so that the reverse KL is too.
NEVER = -30.0


@dataclass(frozen=True)
class DivergenceHead(Head):
    """The student's head, whose targets are the teacher's hidden states [rows, seq, teacher's size]."""

    teacher: Head
    kind: str  # forward_kl, which is KL(teacher || student), reverse_kl or jsd
    student_stops: tuple[int, ...]
    foreign_stops: tuple[int, ...]  # the ids at which the teacher stops, and the student doesn't

    def divergence(self, hidden: Array, table: Array, targets: Array, weights: Array, other: Array) -> Array:
        """The sum of each position's divergence times its weight. `other` is the teacher's table.

        The larger table's last rows are padding that the other model has no opinion on, and are left out.
        """
        vocab = min(len(table), len(other))
        return _divergence(self, hidden, table[:vocab], targets, weights, other[:vocab])

    def chunk(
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
        if self.foreign_stops:
            teacher = self._with_student_stops(vocab_axes, student, teacher)
        if self.kind == "forward_kl":
            losses = total(jnp.exp(teacher) * (teacher - student))
            slopes = jnp.exp(student) - jnp.exp(teacher)
        else:
            other = teacher if self.kind == "reverse_kl" else jnp.logaddexp(student, teacher) - jnp.log(2.0)
            losses = total(jnp.exp(student) * (student - other))
            slopes = jnp.exp(student) * (student - other - losses)
            if self.kind == "jsd":  # what flows through the mixture cancels between the two halves
                losses, slopes = (losses + total(jnp.exp(teacher) * (teacher - other))) / 2, slopes / 2
        losses = self.my_positions(losses[:, 0], pool, len(mine[0]))
        if not gradients:
            return Sweep(losses, None, None)
        return Sweep(losses, *self.backward(vocab_axes, pool, tables[0], hidden, logits, slopes, weights))

    def _with_student_stops(self, vocab_axes: tuple[str, ...], student: Array, teacher: Array) -> Array:
        """The teacher's log-probabilities [positions, this device's ids], with stopping as one event.

        Its whole probability of stopping goes to the student's stop tokens, in the student's own proportions,
        so that the loss doesn't depend on which of them the student takes.
        """
        size = student.shape[1]
        ids = jnp.arange(size) + (lax.axis_index(vocab_axes) * size if vocab_axes else 0)
        is_own, is_foreign = (jnp.isin(ids, jnp.array(x)) for x in (self.student_stops, self.foreign_stops))

        def log_total(log_probs: Array, is_counted: Array) -> Array:
            counted = jnp.where(is_counted, log_probs, -jnp.inf)
            largest = lax.pmax(counted.max(-1, keepdims=True), vocab_axes)
            return largest + jnp.log(lax.psum(jnp.exp(counted - largest).sum(-1, keepdims=True), vocab_axes))

        moved = student + log_total(teacher, is_own | is_foreign) - log_total(student, is_own)
        return jnp.where(is_own, moved, jnp.where(is_foreign, NEVER, teacher))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _divergence(head: DivergenceHead, *arrays: Array) -> Array:
    return _forward(head, *arrays, gradients=False)[0]


def _forward(head: DivergenceHead, *arrays: Array, gradients: bool = True) -> tuple[Array, Sweep]:
    hidden, table, targets, weights, other = arrays
    sweep = head.sweep(hidden, table, targets, weights, gradients, other.astype(head.teacher.dtype))
    return (sweep.losses * weights).sum(), sweep


_divergence.defvjp(_forward, lambda _, sweep, d_sum: (*scaled_gradients(sweep, d_sum), None))
