"""The output head and its loss, in chunks, so that the full logits never exist.

The head stays sharded by vocabulary and the hidden states travel to it. Gradients are made while a chunk's
logits are at hand, so the head's product is never recomputed.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from kithara_lite.parallel.mesh import first_device
from kithara_lite.parallel.replicas import replica_count
from kithara_lite.parallel.sharding import ROWS, TOKENS, padded, partition

CHUNK_LOGITS = 2**26  # on one device: 256 MiB in float32
CHUNK_POSITIONS = 8192  # over all the devices that share a head
SPARSE_CHUNK_POSITIONS = 1024  # small enough that the last, part-filled chunk wastes little
CPU_CHUNK_POSITIONS = 128  # a device's; a CPU is at full speed on far fewer rows than a matrix unit
SAFE_EXPONENT = 60.0  # exp() of this, summed over any vocabulary, is well within float32
FLOAT16_BOOST = 1024.0  # lifts small probabilities out of float16's subnormal range

_einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)


class Sweep(NamedTuple):
    """The result of one pass over the chunks."""

    losses: Array  # [rows, seq]
    d_hidden: Array | None  # of sum(weights * losses)
    d_table: Array | None


def has_large_chunks(trained: bool, sharers: int, replicas: int) -> bool:
    """Whether the loss takes chunks four times as large, because each chunk has a high fixed cost.

    A trained head's whole gradient is read and written once a chunk, and the memory of the layers' gradients
    is still free at that point. A head that is replicated, not sharded, is read whole for each chunk, and is
    only replicated where memory is spare. `sharers` is the number of devices that the head is sharded over.
    """
    return trained or sharers == 1 < replicas


def chunk_size(positions: int, vocab_shard: int, sharers: int, sparse: bool, roomy: bool = False) -> int:
    """How many of a device's positions go in a chunk, when `sharers` devices pool theirs."""
    logits = CHUNK_LOGITS * (4 if roomy else 1)
    pooled = min(logits // vocab_shard, SPARSE_CHUNK_POSITIONS if sparse else CHUNK_POSITIONS)
    return min(positions, 2 ** int(math.log2(max(pooled // sharers, 8))))


@dataclass(frozen=True)
class Head:
    """The output projection, fused with its loss.

    Shapes: hidden [rows, seq, size]; table [vocab, size]; targets and weights, the loss mask, [rows, seq].
    """

    mesh: Mesh
    dtype: jnp.dtype
    cap: float | None
    trained: bool  # whether the table needs a gradient
    sparse: bool  # visit only the positions with a weight, at the price of sorting them to the front

    def logits(self, hidden: Array, table: Array) -> Array:
        logits = _einsum("...d,vd->...v", hidden, table.astype(self.dtype))
        return logits if self.cap is None else self.cap * jnp.tanh(logits / self.cap)

    def cross_entropy(self, hidden: Array, table: Array, targets: Array, weights: Array) -> Array:
        """The sum of each position's loss times its weight."""
        return _cross_entropy(self, hidden, table, targets, weights)

    def log_probs(self, hidden: Array, table: Array, targets: Array, weights: Array) -> Array:
        """Each target's log-probability, and 0 where the weight is 0. Its gradient costs a second sweep."""
        return _log_probs(self, hidden, table, targets, weights)

    def sweep(
        self, hidden: Array, table: Array, targets: Array, weights: Array, gradients: bool, *others: Array
    ) -> Sweep:
        """One pass over the chunks: each position's loss, and with `gradients` those of the weighted sum.

        `others` are more tables with as many rows, for a subclass's `chunk`.
        """
        vocab_axes = partition(table.shape, ("vocab", None), self.mesh.shape)[0]
        rows, vocab = PartitionSpec(ROWS, "context"), PartitionSpec(vocab_axes or None)
        table_gradient = gradients and self.trained
        length, parts = targets.shape[1], self.mesh.shape["context"]
        hidden, targets, weights = (padded(x, 1, parts) for x in (hidden, targets, weights))
        sweep = jax.shard_map(
            partial(self._sweep_on_device, vocab_axes, gradients),
            mesh=self.mesh,
            in_specs=(rows, (vocab,) * (1 + len(others)), rows, rows),
            out_specs=Sweep(rows, rows if gradients else None, vocab if table_gradient else None),  # type: ignore[arg-type]
            check_vma=False,
        )(hidden, (table.astype(self.dtype), *others), targets, weights)
        losses, d_hidden = jax.tree.map(lambda x: x[:, :length], sweep[:2])
        return Sweep(losses, d_hidden, sweep.d_table)

    def _sweep_on_device(
        self,
        vocab_axes: tuple[str, ...],
        gradients: bool,
        hidden: Array,
        tables: tuple[Array, ...],
        targets: Array,
        weights: Array,
    ) -> Sweep:
        table, shape, positions = tables[0], weights.shape, weights.size
        pool = tuple(axis for axis in vocab_axes if axis in TOKENS)
        sharers = math.prod(self.mesh.shape[axis] for axis in pool)
        roomy = gradients and has_large_chunks(self.trained, sharers, replica_count(self.mesh))
        size = chunk_size(positions, sum(map(len, tables)), sharers, self.sparse, roomy)
        size = min(size, CPU_CHUNK_POSITIONS) if first_device(self.mesh).platform == "cpu" else size
        inputs = [x.reshape(positions, *x.shape[2:]) for x in (hidden, targets, weights)]
        chunks: int | Array = math.ceil(positions / size)
        if self.sparse:
            order = jnp.argsort(inputs[2] == 0, stable=True)
            inputs = [x[order] for x in inputs]
            chunks = lax.pmax(-(-jnp.count_nonzero(weights) // size), TOKENS)  # the loop has collectives
        inputs = [jnp.pad(x, [(0, -positions % size)] + [(0, 0)] * (x.ndim - 1)) for x in inputs]

        def add_chunk(index: Array, done: Sweep) -> Sweep:
            mine = [lax.dynamic_slice_in_dim(x, index * size, size) for x in inputs]
            new = self.chunk(vocab_axes, pool, gradients, tables, *mine)
            put = partial(lax.dynamic_update_slice_in_dim, start_index=index * size, axis=0)
            return Sweep(
                put(done.losses, new.losses),
                jax.tree.map(put, done.d_hidden, new.d_hidden),
                jax.tree.map(jnp.add, done.d_table, new.d_table),
            )

        nothing = Sweep(
            jnp.zeros(len(inputs[0]), jnp.float32),
            jnp.zeros_like(inputs[0]) if gradients else None,
            jnp.zeros(table.shape, jnp.float32) if gradients and self.trained else None,
        )
        done = lax.fori_loop(0, chunks, add_chunk, nothing)
        places = jnp.argsort(order) if self.sparse else slice(positions)
        losses, d_hidden = jax.tree.map(lambda x: x[places].reshape(*shape, *x.shape[1:]), done[:2])
        d_table = lax.psum(done.d_table, tuple(axis for axis in TOKENS if axis not in pool))
        return Sweep(jnp.where(weights != 0, losses, 0), d_hidden, d_table)

    def chunk(
        self, vocab_axes: tuple[str, ...], pool: tuple[str, ...], gradients: bool, tables: tuple, *mine: Array
    ) -> Sweep:
        hidden, targets, weights = lax.all_gather(mine, pool, tiled=True) if pool else mine
        [table] = tables
        first_id = lax.axis_index(vocab_axes) * len(table) if vocab_axes else 0

        logits = self.logits(hidden, table)
        is_target = first_id + jnp.arange(len(table)) == targets[:, None]
        # Capped logits can't overflow, so their sums are taken as they are made, without a second pass.
        is_bounded = self.cap is not None and self.cap <= SAFE_EXPONENT
        max_logit = jnp.zeros(len(logits)) if is_bounded else lax.pmax(logits.max(-1), vocab_axes)
        sums = (jnp.exp(logits - max_logit[:, None]).sum(-1), jnp.where(is_target, logits, 0).sum(-1))
        sum_exp, target_logit = lax.psum(sums, vocab_axes)
        logsumexp = max_logit + jnp.log(sum_exp)
        losses = self.my_positions(logsumexp - target_logit, pool, len(mine[0]))
        if not gradients:
            return Sweep(losses, None, None)
        slopes = jnp.exp(logits - logsumexp[:, None]) - is_target
        return Sweep(losses, *self.backward(vocab_axes, pool, table, hidden, logits, slopes, weights))

    def my_positions(self, pooled: Array, pool: tuple[str, ...], count: int) -> Array:
        return lax.dynamic_slice_in_dim(pooled, lax.axis_index(pool) * count if pool else 0, count)

    def backward(
        self, vocab_axes: tuple[str, ...], pool: tuple[str, ...], table: Array, *chunk: Array
    ) -> tuple[Array, Array | None]:
        """The gradients of hidden and of the table. `slopes` [positions, this device's ids] is the derivative
        of each position's loss by its logits."""
        hidden, logits, slopes, weights = chunk
        my_part = partial(lax.psum_scatter, axis_name=pool, tiled=True) if pool else lambda x: x
        split = tuple(axis for axis in vocab_axes if axis not in pool)
        boost = FLOAT16_BOOST if self.dtype == jnp.float16 else 1.0
        d_logits = slopes * (boost * weights[:, None])
        if self.cap is not None:
            d_logits *= 1 - (logits / self.cap) ** 2
        d_logits = d_logits.astype(self.dtype)
        d_hidden = lax.psum(my_part(_einsum("pv,vd->pd", d_logits, table) / boost), split).astype(self.dtype)
        return d_hidden, _einsum("pv,pd->vd", d_logits, hidden) / boost if self.trained else None


def scaled_gradients(sweep: Sweep, factor: Array) -> tuple:
    """A sweep's gradients times `factor`, as a VJP's results for hidden, table, targets and weights."""
    d_hidden, d_table = jax.tree.map(lambda x: (x * factor).astype(x.dtype), sweep[1:])
    return d_hidden, d_table, None, None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _cross_entropy(head: Head, hidden: Array, table: Array, targets: Array, weights: Array) -> Array:
    return (head.sweep(hidden, table, targets, weights, gradients=False).losses * weights).sum()


def _cross_entropy_forward(head: Head, *arrays: Array) -> tuple[Array, Sweep]:
    hidden, table, targets, weights = arrays
    sweep = head.sweep(hidden, table, targets, weights, gradients=True)
    return (sweep.losses * weights).sum(), sweep


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _log_probs(head: Head, hidden: Array, table: Array, targets: Array, weights: Array) -> Array:
    return -head.sweep(hidden, table, targets, weights, gradients=False).losses


def _log_probs_backward(head: Head, arrays: tuple, d_log_probs: Array) -> tuple:
    hidden, table, targets, weights = arrays
    effects = jnp.where(weights != 0, -d_log_probs, 0)
    largest = jnp.maximum(jnp.abs(effects).max(), 1e-30)  # the sweep wants weights of about 1
    return scaled_gradients(head.sweep(hidden, table, targets, effects / largest, gradients=True), largest)


_cross_entropy.defvjp(_cross_entropy_forward, lambda _, sweep, d_sum: scaled_gradients(sweep, d_sum))
_log_probs.defvjp(lambda head, *arrays: (_log_probs(head, *arrays), arrays), _log_probs_backward)
