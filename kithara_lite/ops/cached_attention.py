"""One new token a row against a cache of [pages, rows, kv_heads, slots a page, size], on one device.

Keys that are `turned` are [..., size, slots a page]. A CPU would transpose any other page first.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from kithara_lite.ops.blockwise_attention import MASKED

# A CPU copies a page before it multiplies. For a few rows of like length, that copy stays in its cache, and
# short rows don't read as far as the longest.
CPU_ROWS = 16

_einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)


def page_of_prompt(
    x: Array, end: Array, length: Array, page: Array, *, slots: int, reach: Array, turned: bool
) -> Array:
    """A packed row [kv_heads, seq, size] -> a page [kv_heads, slots, size] of the prompt ending at `end`."""
    age = (length - 1 - page * slots - jnp.arange(slots)) % reach
    taken = x[:, end - jnp.minimum(age, length - 1)]
    return taken.mT if turned else taken


def with_token(
    cache: Array, new: Array, positions: Array, first_page: Array, reach: Array, turned: bool
) -> Array:
    """new is [rows, kv_heads, size], and positions [rows]."""
    # With every leading axis indexed, XLA transposes nothing.
    within = jnp.indices(new.shape if turned else new.shape[:2])
    page, slot = jnp.divmod(positions[within[0]] % reach, cache.shape[4 if turned else 3])
    return cache.at[first_page + page, *within, slot].set(new, unique_indices=True, mode="promise_in_bounds")


def attend_to_pages(
    q: Array,
    keys: Array,
    values: Array,
    filled: Array,
    sinks: Array | None,
    first_page: Array,
    cap: float | None,
    turned: bool,
    on_cpu: bool,
) -> Array:
    """q is [rows, kv_heads, group, size]. A row sees its first `filled` slots. No later page is read."""
    slots, by_keys = values.shape[3], "rhgd,rhds->rhgs" if turned else "rhgd,rhsd->rhgs"

    def attend(rows: Array | slice) -> Array:
        def add_page(page: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, row_max, row_sum = carry
            scores = _einsum(by_keys, own, keys[first_page + page, rows].view(q.dtype))
            scores = scores if cap is None else cap * jnp.tanh(scores / cap)
            scores = jnp.where(page * slots + jnp.arange(slots) < ends[:, None, None, None], scores, MASKED)
            new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
            seen = values[first_page + page, rows].view(q.dtype)
            mixed = _einsum("rhgs,rhsd->rhgd", weights.astype(q.dtype), seen)
            return out * decay + mixed, new_max, row_sum * decay + weights.sum(-1, keepdims=True)

        own, ends = q[rows], filled[rows]
        zeros = jnp.zeros((*own.shape[:-1], 1), jnp.float32)
        start = (zeros + MASKED, zeros) if sinks is None else (zeros + sinks[..., None], zeros + 1)
        pages = -(-ends.max() // slots)
        out, _, row_sum = lax.fori_loop(0, pages, add_page, (jnp.zeros(own.shape, jnp.float32), *start))
        return (out / row_sum).astype(q.dtype)

    if not on_cpu or len(q) % CPU_ROWS or len(q) == CPU_ROWS:
        return attend(slice(None))
    order = jnp.argsort(filled)
    return lax.map(attend, order.reshape(-1, CPU_ROWS)).reshape(q.shape)[jnp.argsort(order)]
