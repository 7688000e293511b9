"""Rows that are sorted into groups, each group times its own matrix.

Off the TPU, `jax.lax.ragged_dot` multiplies every row by every matrix, so a loop over tiles stands in for it.
On the TPU, megablox takes the matrices in either orientation, and tiles that suit small groups.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from kithara_lite.parallel.sharding import padded

LANES = 128
_BLOCK_BYTES = (
    2 * 2**20
)  # of a matrix. With the rows, the result and second buffers, within 16 MiB of scratch
_einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)


@dataclass(frozen=True)
class Kernel:
    name: str  # "megablox" or "loop"
    interpret: bool = False

    @classmethod
    def for_device(cls, device: Any, dtype: Any) -> "Kernel":
        return cls("megablox" if device.platform == "tpu" and dtype != jnp.float16 else "loop")


@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
@partial(jax.jit, static_argnums=(3, 4))  # traced once for each shape
def grouped_matmul(x: Array, matrices: Array, sizes: Array, transposed: bool, kernel: Kernel) -> Array:
    """x [rows, inputs] and matrices [groups, outputs, inputs], or [groups, inputs, outputs] if `transposed`
    -> [rows, outputs]. The first `sizes[0]` rows take the first matrix, and so on.

    Rows past the last group cost nothing. Their results and gradients are undefined, and may be NaN.
    """
    product = partial(_megablox, kernel.interpret) if kernel.name == "megablox" else _looped
    # Under vmap a loop of unknown length would copy its whole result at every turn.
    return sequential_vmap(partial(product, transposed))(x, matrices, sizes)


@partial(jax.jit, static_argnums=(0, 1))
def _backward(transposed: bool, kernel: Kernel, kept: tuple[Array, ...], d_out: Array) -> tuple:
    x, matrices, sizes = kept
    outer = partial(_megablox_outer, kernel.interpret) if kernel.name == "megablox" else _looped_outer
    d_matrices = sequential_vmap(outer)(*((x, d_out) if transposed else (d_out, x)), sizes)
    return grouped_matmul(d_out, matrices, sizes, not transposed, kernel), d_matrices, None


grouped_matmul.defvjp(lambda *given: (grouped_matmul(*given), given[:3]), _backward)


def tile_rows(rows: int, groups: int) -> int:
    """On the TPU. A tile that two groups share is computed for each, so small groups want small tiles."""
    return 2 * LANES if rows >= 8 * LANES * groups else LANES


def _megablox(interpret: bool, transposed: bool, x: Array, matrices: Array, sizes: Array) -> Array:
    from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm  # Pallas is slow to import

    (rows, inputs), outputs = x.shape, matrices.shape[2 if transposed else 1]
    # With all of the inputs in one block, a group's tiles share one fetch of its matrix.
    tile, depth = tile_rows(rows, len(sizes)), _block(inputs, 8192 // x.dtype.itemsize)
    tiling = (tile, depth, _block(outputs, min(_BLOCK_BYTES // x.dtype.itemsize // depth, 2048)))
    options = {"transpose_rhs": not transposed, "interpret": interpret}
    return gmm(padded(x, 0, tile), matrices, sizes, x.dtype, tiling, **options)[:rows]


def _megablox_outer(interpret: bool, left: Array, right: Array, sizes: Array) -> Array:
    from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm

    tile = tile_rows(len(left), len(sizes))
    tiling = (tile, _block(left.shape[1], 512), _block(right.shape[1], 1024))
    left, right = padded(left, 0, tile), padded(right, 0, tile)
    return tgmm(left.T, right, sizes, left.dtype, tiling, interpret=interpret)


def _block(size: int, most: int) -> int:
    """All of an axis, or else whole lanes, in as few and as even blocks as `most` allows."""
    if size <= most:
        return size
    lanes = -(-size // LANES)
    blocks = -(-lanes // max(most // LANES, 1))
    return -(-lanes // blocks) * LANES


def _looped(transposed: bool, x: Array, matrices: Array, sizes: Array) -> Array:
    def one(out: Array, group: Array, start: Array, is_own: Array) -> Array:
        rows, before = (lax.dynamic_slice_in_dim(whole, start, len(is_own)) for whole in (x, out))
        result = _einsum("ri,io->ro" if transposed else "ri,oi->ro", rows, matrices[group])
        return lax.dynamic_update_slice_in_dim(out, jnp.where(is_own, result, before), start, 0)

    # In float32: a CPU would convert all of a 16-bit result at every turn.
    zeros = jnp.zeros((len(x), matrices.shape[2 if transposed else 1]), jnp.float32)
    return _over_tiles(one, zeros, sizes, len(x)).astype(x.dtype)


def _looped_outer(left: Array, right: Array, sizes: Array) -> Array:
    """[rows, m] and [rows, n] -> [groups, m, n], each summed over its group's rows."""

    def one(out: Array, group: Array, start: Array, is_own: Array) -> Array:
        tiles = (lax.dynamic_slice_in_dim(whole, start, len(is_own)) for whole in (left, right))
        result = _einsum("rm,rn->mn", *(jnp.where(is_own, tile, 0) for tile in tiles))
        return lax.dynamic_update_index_in_dim(out, out[group] + result, group, 0)

    zeros = jnp.zeros((len(sizes), left.shape[1], right.shape[1]), jnp.float32)
    return _over_tiles(one, zeros, sizes, len(left)).astype(left.dtype)


def _over_tiles(step: Callable[..., Array], out: Array, sizes: Array, rows: int) -> Array:
    """`out = step(out, group, first row, is_own [tile, 1])` for the tiles that cover each group."""
    tile = min(max(rows // len(sizes) // 2, 8), 256, rows)
    tiles = -(-sizes // tile)
    row_ends, tile_ends = jnp.cumsum(sizes), jnp.cumsum(tiles)

    def turn(number: Array, out: Array) -> Array:
        group = (tile_ends <= number).sum()
        first = row_ends[group] - sizes[group] + (number - tile_ends[group] + tiles[group]) * tile
        start = jnp.minimum(first, rows - tile)
        places = start + jnp.arange(tile)[:, None]
        return step(out, group, start, (first <= places) & (places < row_ends[group]))

    return lax.fori_loop(0, tile_ends[-1], turn, out)
