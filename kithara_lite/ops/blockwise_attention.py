"""Attention in plain XLA, a block at a time, so that memory grows with the length and not its square.

Each block of queries visits only the key blocks that it can see, so short packed examples are cheap. That
takes loops whose length depends on the data, which suit a CPU or a TPU. GPUs use ops/gpu_attention.py.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

MASKED = -1e30  # finite, so that a block with nothing to see makes no NaN

_einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Spans:
    """Bidirectional attention: runs of positions that see each other both ways, such as an image's tokens.

    A span ends with its example. A window still limits how far back its positions see.
    """

    ids: Array  # [rows, seq]: a span is a run of one id. Positions with 0 are causal
    longest: int = field(metadata={"static": True})  # it bounds how many blocks ahead a kernel may visit

    def latest_visible(self, segments: Array) -> Array:
        """[rows, seq]: the last position that each position sees. It never falls along a row."""
        ids, index = self.ids, jnp.arange(segments.shape[1])
        goes_on = (
            (ids != 0) & (ids == jnp.roll(ids, -1, axis=1)) & (segments == jnp.roll(segments, -1, axis=1))
        )
        ends = lax.cummin(jnp.where(goes_on, len(index) - 1, index), axis=1, reverse=True)
        return jnp.minimum(ends, index + self.longest - 1)


class Sight(NamedTuple):
    """The first key that each query sees, and the last, which without spans is the query's own position."""

    earliest: Array
    latest: Array | None

    @classmethod
    def of(cls, segments: Array, window: Array | int | None, spans: Spans | None) -> "Sight":
        return cls(earliest_visible(segments, window), spans.latest_visible(segments) if spans else None)


def earliest_visible(segments: Array, window: Array | int | None) -> Array:
    """[rows, seq]: the first position that each position sees, in its own example and window."""
    index = jnp.arange(segments.shape[1])
    starts = lax.cummax(jnp.where(segments != jnp.roll(segments, 1, axis=1), index, 0), axis=1)
    return starts if window is None else jnp.maximum(starts, index - window + 1)


def blockwise_attention(
    q: Array,
    k: Array,
    v: Array,
    segments: Array,
    window: int | None,
    cap: float | None,
    block: int,
    sinks: Array | None = None,
    spans: Spans | None = None,
) -> Array:
    """Shapes are as in ops/attention.py, in whole blocks."""
    rows, heads, length, size = q.shape
    kv_heads, blocks = k.shape[1], length // block
    group = heads // kv_heads
    # Blocks lead, and the query heads that share a key head make one tall matrix.
    q = q.reshape(rows, kv_heads, group, blocks, block, size).transpose(3, 0, 1, 2, 4, 5)
    q = q.reshape(blocks, rows, kv_heads, group * block, size)
    k, v = (jnp.moveaxis(x.reshape(rows, kv_heads, blocks, block, size), 2, 0) for x in (k, v))
    sight = Sight.of(segments, window, spans)
    sight = jax.tree.map(lambda x: x.reshape(rows, blocks, block).swapaxes(0, 1), sight)
    sinks = None if sinks is None else jnp.repeat(sinks, block).reshape(kv_heads, group * block)
    out = _attend(q, k, v, jax.tree.map(lambda x: jnp.tile(x, group), sight), sinks, cap)
    out = out.reshape(blocks, rows, kv_heads, group, block, size).transpose(1, 2, 3, 0, 4, 5)
    return out.reshape(rows, heads, length, size)


def head_by_head(
    q: Array,
    k: Array,
    v: Array,
    segments: Array,
    window: int | None,
    cap: float | None,
    block: int,
    sinks: Array | None = None,
    spans: Spans | None = None,
) -> Array:
    """`blockwise_attention` for large blocks on a CPU. One key head's products are large enough to be split
    among the cores, and its scores still fit in their cache."""

    def attend(head: tuple) -> Array:
        q, k, v, sinks = head
        return blockwise_attention(q, k, v, segments, window, cap, block, sinks, spans)

    kv_heads = k.shape[1]
    heads = (x.reshape(len(x), kv_heads, -1, *x.shape[2:]).swapaxes(0, 1) for x in (q, k, v))
    out = lax.map(attend, (*heads, None if sinks is None else sinks.reshape(kv_heads, -1)))
    return out.swapaxes(0, 1).reshape(q.shape)


def _scores(q: Array, k: Array, sight: Sight, i: Array, j: Array, cap: float | None) -> tuple[Array, Array]:
    """Query block i against key block j: the soft-capped scores, and the mask of those that are visible."""
    block = k.shape[2]
    scores = _einsum("rhqd,rhkd->rhqk", q, k)
    queries = i * block + jnp.arange(q.shape[2])[:, None] % block
    keys = j * block + jnp.arange(block)
    latest = queries if sight.latest is None else sight.latest[:, None, :, None]
    visible = (keys >= sight.earliest[:, None, :, None]) & (keys <= latest)
    return (scores if cap is None else cap * jnp.tanh(scores / cap)), visible


def _key_blocks(sight: Sight, i: Array, block: int) -> tuple[Array, Array]:
    """The range of key blocks that query block i can see, from its own part of `sight`."""
    return sight.earliest.min() // block, (i if sight.latest is None else sight.latest.max() // block) + 1


def _part(sight: Sight, i: Array) -> Sight:
    return jax.tree.map(lambda x: x[i], sight)


def _forward(
    q: Array, k: Array, v: Array, sight: Sight, sinks: Array | None, cap: float | None
) -> tuple[Array, tuple]:
    def query_block(inputs: tuple[Array, Array, Sight]) -> tuple[Array, Array]:
        i, q_i, sight_i = inputs

        def add_keys(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, row_max, row_sum = carry
            scores, visible = _scores(q_i, k[j], sight_i, i, j, cap)
            scores = jnp.where(visible, scores, MASKED)
            new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
            out = out * decay + _einsum("rhqk,rhkd->rhqd", weights.astype(v.dtype), v[j])
            return out, new_max, row_sum * decay + weights.sum(-1, keepdims=True)

        zeros = jnp.zeros((*q_i.shape[:-1], 1), jnp.float32)
        start = (jnp.zeros(q_i.shape, jnp.float32), zeros + MASKED, zeros)
        if sinks is not None:  # as if a key with a value of zero had been seen already
            start = (start[0], zeros + sinks[..., None], zeros + 1)
        out, row_max, row_sum = lax.fori_loop(*_key_blocks(sight_i, i, k.shape[3]), add_keys, start)
        return (out / row_sum).astype(q.dtype), (row_max + jnp.log(row_sum))[..., 0]

    out, logsumexp = checkpoint_name(lax.map(query_block, (jnp.arange(len(q)), q, sight)), "attention")
    return out, (q, k, v, sight, sinks, out, logsumexp)


def _backward(cap: float | None, saved: tuple, d_out: Array) -> tuple[Array | None, ...]:
    q, k, v, sight, sinks, out, logsumexp = saved
    delta = (out.astype(jnp.float32) * d_out).sum(-1, keepdims=True)

    def query_block(d_kv: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], Array]:
        q_i, d_out_i = q[i], d_out[i]

        def add_keys(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_q, d_k, d_v = carry
            scores, visible = _scores(q_i, k[j], _part(sight, i), i, j, cap)
            weights = jnp.exp(jnp.where(visible, scores, MASKED) - logsumexp[i][..., None])
            d_scores = weights * (_einsum("rhqd,rhkd->rhqk", d_out_i, v[j]) - delta[i])
            d_scores = (d_scores if cap is None else d_scores * (1 - (scores / cap) ** 2)).astype(q.dtype)
            return (
                d_q + _einsum("rhqk,rhkd->rhqd", d_scores, k[j]),
                d_k.at[j].set(d_k[j] + _einsum("rhqk,rhqd->rhkd", d_scores, q_i)),
                d_v.at[j].set(d_v[j] + _einsum("rhqk,rhqd->rhkd", weights.astype(q.dtype), d_out_i)),
            )

        start = (jnp.zeros(q_i.shape, jnp.float32), *d_kv)
        d_q, d_k, d_v = lax.fori_loop(*_key_blocks(_part(sight, i), i, k.shape[3]), add_keys, start)
        return (d_k, d_v), d_q.astype(q.dtype)

    zeros = jnp.zeros(k.shape, jnp.float32)
    (d_k, d_v), d_q = lax.scan(query_block, (zeros, zeros), jnp.arange(len(q)))
    d_sinks = None if sinks is None else -(jnp.exp(sinks - logsumexp) * delta[..., 0]).sum((0, 1))
    return d_q, d_k.astype(k.dtype), d_v.astype(v.dtype), None, d_sinks


@partial(jax.custom_vjp, nondiff_argnums=(5,))
def _attend(q: Array, k: Array, v: Array, sight: Sight, sinks: Array | None, cap: float | None) -> Array:
    return _forward(q, k, v, sight, sinks, cap)[0]


_attend.defvjp(_forward, _backward)
