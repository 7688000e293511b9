"""Rows that are sorted into groups, each group times its own matrix.

Off the TPU, `jax.lax.ragged_dot` multiplies every row by every matrix, so there is a kernel for each device:

- On a TPU, megablox. It takes the matrices in either orientation, and tiles that suit small groups.
- On a CPU, a loop over the tiles that hold rows.
- On a GPU, batched products over a fixed number of tiles, since XLA would wait for the host at each turn of
  that loop.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import sequential_vmap

from kithara_lite.parallel.sharding import padded

LANES = 128
_BLOCK_BYTES = (
    2 * 2**20
)  # of a matrix. With the rows, the result and second buffers, within 16 MiB of scratch
_LARGE_MATRIX = 2**17
_COPY_ROWS = 600  # on a GPU, copying a matrix takes about as long as multiplying this many rows by it
_COPIED_NUMBERS = 2**26  # of the matrices that a GPU copies at once
_einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)

Factors = tuple[Array, ...]  # two, or none
Terms = list[tuple[Array, Array]]  # rows and matrices, whose products are added


@dataclass(frozen=True)
class Kernel:
    name: str  # megablox | batched | loop
    interpret: bool = False

    @classmethod
    def for_device(cls, device: Any, dtype: Any) -> "Kernel":
        if device.platform == "gpu":
            return cls("batched")
        return cls("megablox" if device.platform == "tpu" and dtype != jnp.float16 else "loop")


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def grouped_matmul(
    kernel: Kernel, transposed: bool, x: Array, matrices: Array, sizes: Array, factors: Factors = ()
) -> Array:
    """x [rows, inputs] and matrices [groups, outputs, inputs], or [groups, inputs, outputs] if `transposed`
    -> [rows, outputs]. The first `sizes[0]` rows take the first matrix, and so on. LoRA's `factors`,
    [groups, rank, inputs] and [groups, rank, outputs], add their product in the same pass.

    The results and gradients of rows past the last group are undefined, and may be NaN.
    """
    return _products(kernel, transposed, x, matrices, sizes, factors)[0]


def _products(
    kernel: Kernel, transposed: bool, x: Array, matrices: Array, sizes: Array, factors: Factors
) -> tuple[Array, Array | None]:
    """The result, and with factors x times the first of them."""
    if not factors:
        return _summed(kernel, (transposed,), [(x, matrices)], sizes), None
    narrow = checkpoint_name(_summed(kernel, (False,), [(x, factors[0])], sizes), "lora")
    return _summed(kernel, (transposed, True), [(x, matrices), (narrow, factors[1])], sizes), narrow


def _forward(kernel: Kernel, transposed: bool, *arrays: Any) -> tuple[Array, tuple]:
    out, narrow = _products(kernel, transposed, *arrays)
    return out, (*arrays, narrow)


def _backward(kernel: Kernel, transposed: bool, kept: tuple, d_out: Array) -> tuple:
    x, matrices, sizes, factors, narrow = kept
    d_x, d_narrow = _products(kernel, not transposed, d_out, matrices, sizes, factors[::-1])
    outer = partial(_outer, kernel, sizes)
    d_factors = (outer(d_narrow, x), outer(narrow, d_out)) if factors else ()
    return d_x, outer(x, d_out) if transposed else outer(d_out, x), None, d_factors


grouped_matmul.defvjp(_forward, _backward)


# These two are jitted to be traced once. Under a plain vmap, a loop would copy its result at every turn.
@partial(jax.jit, static_argnums=(0, 1))
def _summed(kernel: Kernel, transposed: tuple[bool, ...], terms: Terms, sizes: Array) -> Array:
    products: dict[str, Callable[..., Array]] = {
        "megablox": partial(_megablox, kernel.interpret),
        "batched": _batched,
        "loop": _looped,
    }
    return sequential_vmap(partial(products[kernel.name], transposed))(terms, sizes)


@partial(jax.jit, static_argnums=0)
def _outer(kernel: Kernel, sizes: Array, left: Array, right: Array) -> Array:
    """[rows, m] and [rows, n] -> [groups, m, n], each summed over its group's rows."""
    products: dict[str, Callable[..., Array]] = {
        "megablox": partial(_megablox_outer, kernel.interpret),
        "batched": _batched_outer,
        "loop": _looped_outer,
    }
    return sequential_vmap(products[kernel.name])(left, right, sizes)


def tile_rows(rows: int, groups: int) -> int:
    """On the TPU. A tile that two groups share is computed for each, so small groups want small tiles."""
    return 2 * LANES if rows >= 8 * LANES * groups else LANES


def _megablox(interpret: bool, transposed: tuple[bool, ...], terms: Terms, sizes: Array) -> Array:
    from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm  # Pallas is slow to import

    def product(x: Array, matrices: Array, flipped: bool) -> Array:
        # With all of the inputs in one block, a group's tiles share one fetch of its matrix.
        tile, depth = tile_rows(len(x), len(sizes)), _block(x.shape[1], 8192 // x.dtype.itemsize)
        width = _block(
            matrices.shape[2 if flipped else 1], min(_BLOCK_BYTES // x.dtype.itemsize // depth, 1024)
        )
        options = {"tiling": (tile, depth, width), "transpose_rhs": not flipped, "interpret": interpret}
        return gmm(padded(x, 0, tile), matrices, sizes, x.dtype, **options)[: len(x)]

    return reduce(jnp.add, (product(*term, flipped) for term, flipped in zip(terms, transposed, strict=True)))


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


class _Tiles(NamedTuple):
    """Each group's rows, cut into full tiles and a last, partial one. The partial tiles are multiplied by the
    matrices where those lie. Each full tile needs a copy of its matrix, and they are taken a few at a time.

    An empty place holds the number of a row past the end.
    """

    partial: Array | None  # [groups, tile]: rows. None if a tile is one row
    full: Array  # [turns, tiles a turn, tile]: rows
    groups: Array  # [turns, tiles a turn]: each full tile's group
    places: Array  # [rows]: where each row is, counting through `full` and then `partial`


def batched_tile_rows(rows: int, groups: int) -> int:
    """On a GPU. Longer tiles mean fewer copies of matrices, and more padding: at most as much as the rows
    themselves, unless groups have under 16 rows. With very few rows, most matrices are better left unread."""
    even = rows / groups
    return 1 if 3 * even < 1 else min(16 * max(int(min(even, math.sqrt(_COPY_ROWS * even))) // 16, 1), rows)


def _tiles(sizes: Array, rows: int, matrix_size: int) -> _Tiles:
    tile, ends = batched_tile_rows(rows, len(sizes)), jnp.cumsum(sizes)
    turns = math.ceil(rows // tile / max(_COPIED_NUMBERS // matrix_size, 1))
    numbers = jnp.arange(math.ceil(rows // tile / turns) * turns)
    counts, left = jnp.divmod(sizes, tile)
    tile_ends, within = jnp.cumsum(counts), jnp.arange(tile)
    # A row's place among the full tiles is its number, less the rows of earlier groups' partial tiles.
    skipped = jnp.cumsum(left) - left

    groups = jnp.searchsorted(tile_ends[:-1], numbers, "right", method="compare_all")
    full = jnp.where(numbers < tile_ends[-1], numbers * tile + skipped[groups], rows)[:, None] + within
    last = jnp.where(within < left[:, None], (ends - left)[:, None] + within, rows)

    row = jnp.arange(rows)
    group = jnp.searchsorted(ends[:-1], row, "right", method="compare_all")
    past_full = row - (ends - left)[group]
    places = jnp.where(past_full < 0, row - skipped[group], full.size + group * tile + past_full)
    return _Tiles(
        last if tile > 1 else None, full.reshape(turns, -1, tile), groups.reshape(turns, -1), places
    )


def _rows_of(x: Array, rows: Array) -> Array:
    return x.at[rows].get(mode="fill", fill_value=0)


def _batched(transposed: tuple[bool, ...], terms: Terms, sizes: Array) -> Array:
    def products(rows: Array, groups: Array | slice) -> Array:
        results = (
            _einsum("tri,tio->tro" if flipped else "tri,toi->tro", _rows_of(x, rows), matrices[groups])
            for (x, matrices), flipped in zip(terms, transposed, strict=True)
        )
        return reduce(jnp.add, results).astype(terms[0][0].dtype).reshape(rows.size, -1)

    tiles = _tiles(sizes, len(terms[0][0]), math.prod(terms[0][1].shape[1:]))
    results = lax.map(lambda turn: products(*turn), (tiles.full, tiles.groups)).reshape(tiles.full.size, -1)
    if tiles.partial is not None:
        results = jnp.concatenate([results, products(tiles.partial, slice(None))])
    return results.at[tiles.places].get(mode="clip")


def _batched_outer(left: Array, right: Array, sizes: Array) -> Array:
    def products(rows: Array) -> Array:
        return _einsum("trm,trn->tmn", _rows_of(left, rows), _rows_of(right, rows))

    def add(out: Array, turn: tuple[Array, Array]) -> tuple[Array, None]:
        rows, groups = turn
        return out.at[groups].add(products(rows), indices_are_sorted=True), None

    shape = (len(sizes), left.shape[1], right.shape[1])
    tiles = _tiles(sizes, len(left), math.prod(shape[1:]))
    start = jnp.zeros(shape, jnp.float32) if tiles.partial is None else products(tiles.partial)
    return lax.scan(add, start, (tiles.full, tiles.groups))[0].astype(left.dtype)


def _looped(transposed: tuple[bool, ...], terms: Terms, sizes: Array) -> Array:
    def one(out: Array, group: Array, start: Array, is_own: Array) -> Array:
        tile = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=len(is_own))
        result = sum(
            _einsum("ri,io->ro" if flipped else "ri,oi->ro", tile(x), matrices[group])
            for (x, matrices), flipped in zip(terms, transposed, strict=True)
        )
        return lax.dynamic_update_slice_in_dim(out, jnp.where(is_own, result, tile(out)), start, 0)

    x, matrices = terms[0]
    # In float32: a CPU would convert all of a 16-bit result at every turn.
    zeros = jnp.zeros((len(x), matrices.shape[2 if transposed[0] else 1]), jnp.float32)
    return _over_tiles(one, zeros, sizes, len(x), math.prod(matrices.shape[1:])).astype(x.dtype)


def _looped_outer(left: Array, right: Array, sizes: Array) -> Array:
    def one(out: Array, group: Array, start: Array, is_own: Array) -> Array:
        tiles = (lax.dynamic_slice_in_dim(whole, start, len(is_own)) for whole in (left, right))
        result = _einsum("rm,rn->mn", *(jnp.where(is_own, tile, 0) for tile in tiles))
        return lax.dynamic_update_index_in_dim(out, out[group] + result, group, 0)

    zeros = jnp.zeros((len(sizes), left.shape[1], right.shape[1]), jnp.float32)
    return _over_tiles(one, zeros, sizes, len(left), math.prod(zeros.shape[1:])).astype(left.dtype)


def _over_tiles(step: Callable[..., Array], out: Array, sizes: Array, rows: int, matrix_size: int) -> Array:
    """`out = step(out, group, first row, is_own [tile, 1])` for the tiles that cover each group.

    Each turn fetches a matrix, so a large one takes long tiles. A group's last tile is then the shortest of a
    few lengths that will do, and each length has a loop.
    """
    even, is_large = rows // len(sizes), matrix_size >= _LARGE_MATRIX
    unit = min(max(even // 4, 16), 128, rows) if is_large else min(max(even // 2, 8), 256, rows)
    most = min(6, rows // unit, -(-2 * max(even, 1) // unit)) if is_large else 1  # units in a tile
    ends = jnp.cumsum(sizes)
    whole, left = jnp.divmod(-(-sizes // unit), most)

    def loop(out: Array, tile: int, firsts: Array, counts: Array) -> Array:
        last_turns = jnp.cumsum(counts)

        def turn(number: Array, out: Array) -> Array:
            group = (last_turns <= number).sum()
            first = firsts[group] + (number - last_turns[group] + counts[group]) * tile
            start = jnp.minimum(first, rows - tile)
            places = start + jnp.arange(tile)[:, None]
            return step(out, group, start, (first <= places) & (places < ends[group]))

        return lax.fori_loop(0, last_turns[-1], turn, out)

    for units in range(1, most):
        out = loop(out, units * unit, ends - sizes + whole * most * unit, (left == units).astype(jnp.int32))
    return loop(out, most * unit, ends - sizes, whole)
