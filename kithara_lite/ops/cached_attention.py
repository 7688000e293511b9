"""Attention for one new token a row, against a paged KV cache, on one device.

An accelerator's cache is [pages, rows, kv_heads, slots a page, size]. XLA's CPU backend would copy a page and
then repack it before each matrix product. So a CPU stores its pages in tiles, and multiplies them where they
lie, in one fused loop. `summed_axis` then names the page's axis that its product sums over: -1 for keys and
-2 for values. It is None for a page that isn't tiled.
"""

import math
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from kithara_lite.ops.blockwise_attention import MASKED

LANES, MOST_TERMS = 8, 64  # a tile is up to this many vectors, whose sum is unrolled
CPU_ROWS = 32  # attend together, so that one long text doesn't make all rows read as far

_einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)
_slice = partial(lax.dynamic_slice, allow_negative_indices=False)


def tiled(page: Array, summed_axis: int | None) -> Array:
    """[..., slots, size] -> [..., summed / terms, other / lanes, terms, lanes], in the order it is read."""
    if summed_axis is None:
        return page
    *rest, summed, other = (page := jnp.moveaxis(page, summed_axis, -2)).shape
    terms, lanes = math.gcd(summed, other, MOST_TERMS), math.gcd(other, LANES)
    return page.reshape(*rest, summed // terms, terms, other // lanes, lanes).swapaxes(-3, -2)


def page_of_prompt(
    x: Array, end: Array, length: Array, page: Array, *, slots: int, reach: Array, summed_axis: int | None
) -> Array:
    """A packed row [kv_heads, seq, size] -> one page, as it is stored, of the prompt that ends at `end`."""
    age = (length - 1 - page * slots - jnp.arange(slots)) % reach
    return tiled(x[:, end - jnp.minimum(age, length - 1)], summed_axis)


def with_token(
    cache: Array,
    new: Array,
    positions: Array,
    *,
    first_page: Array,
    slots: int,
    reach: Array,
    summed_axis: int | None,
) -> Array:
    """Write each row's new key or value [rows, kv_heads, size] at its position [rows], unless that is -1."""
    # With every leading axis indexed, XLA transposes nothing.
    if summed_axis is not None:
        new = new.reshape(*new.shape[:2], -1, cache.shape[-2 if summed_axis == -1 else -1])
    row, head, *within = jnp.indices(new.shape if summed_axis == -1 else new.shape[:-1])
    page, slot = jnp.divmod(positions[row] % reach, slots)
    place = [slot]
    if summed_axis == -1:
        place = [within[0], slot // cache.shape[-1], within[1], slot % cache.shape[-1]]
    elif summed_axis == -2:
        place = [slot // cache.shape[-2], within[0], slot % cache.shape[-2]]
    page = jnp.where(positions[row] < 0, len(cache), first_page + page)
    return cache.at[page, row, head, *place].set(new, unique_indices=True, mode="drop")


def attend_to_pages(
    q: Array,
    keys: Array,
    values: Array,
    filled: Array,
    sinks: Array | None,
    *,
    first_page: Array,
    slots: int,
    cap: float | None,
    is_tiled: bool,
) -> Array:
    """q is [rows, kv_heads, group, size]. A row sees its first `filled` slots. No later page is read."""
    rows = CPU_ROWS if is_tiled and len(q) % CPU_ROWS == 0 else len(q)

    def attend(first_row: Array | int) -> Array:
        def product(subscripts: str, x: Array, cache: Array, page: Array) -> Array:
            if is_tiled:
                return _product_with_tiles(x, cache, first_page + page, first_row)
            return _einsum(subscripts, x, cache[first_page + page].view(x.dtype))

        def add_page(page: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, row_max, row_sum = carry
            score = partial(product, "rhgd,rhsd->rhgs", own, keys, page)
            # The condition always holds. Without it, XLA would repeat the fused loop for each use of it.
            unseen = partial(jnp.zeros, (*own.shape[:-1], slots), jnp.float32)
            scores = lax.cond(page < pages, score, unseen) if is_tiled else score()
            scores = scores if cap is None else cap * jnp.tanh(scores / cap)
            scores = jnp.where(page * slots + jnp.arange(slots) < ends[:, None, None, None], scores, MASKED)
            new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
            mixed = product("rhgs,rhsd->rhgd", weights.astype(q.dtype), values, page)
            return out * decay + mixed, new_max, row_sum * decay + weights.sum(-1, keepdims=True)

        own, ends = (lax.dynamic_slice_in_dim(one, first_row, rows) for one in (q, filled))
        zeros = jnp.zeros((*own.shape[:-1], 1), jnp.float32)
        start = (zeros + MASKED, zeros) if sinks is None else (zeros + sinks[..., None], zeros + 1)
        pages = -(-ends.max() // slots)
        out, _, row_sum = lax.fori_loop(0, pages, add_page, (jnp.zeros(own.shape, jnp.float32), *start))
        return (out / row_sum).astype(q.dtype)

    return attend(0) if rows == len(q) else lax.map(attend, jnp.arange(0, len(q), rows)).reshape(q.shape)


def _product_with_tiles(x: Array, cache: Array, page: Array, first_row: Array | int) -> Array:
    """x [rows, kv_heads, group, summed] times these rows' tiled page -> [rows, kv_heads, group, other].

    Each term takes its own slice of the cache, since XLA would copy out a slice that has several uses.
    """
    (rows, heads, group, _), (tiles, vectors, terms, lanes) = x.shape, cache.shape[3:]

    def add_tile(tile: Array, total: Array) -> Array:
        factors = _slice(x, (0, 0, 0, tile * terms), (rows, heads, group, terms)).astype(jnp.float32)
        for term in range(terms):
            part = _slice(
                cache, (page, first_row, 0, tile, 0, term, 0), (1, rows, heads, 1, vectors, 1, lanes)
            )
            part = part.reshape(rows, heads, 1, vectors, lanes).view(x.dtype).astype(jnp.float32)
            total += lax.index_in_dim(factors, term, 3)[..., None] * part
        return total

    zeros = jnp.zeros((rows, heads, group, vectors, lanes), jnp.float32)
    return lax.fori_loop(0, tiles, add_tile, zeros).reshape(rows, heads, group, -1)
