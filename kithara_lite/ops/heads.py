"""Between a projection's [rows, seq, heads * size] and attention's [rows, heads, seq, size].

A TPU keeps arrays in tiles of 8 positions by 128 numbers, so whole tiles only have to change places. With
`by_tiles` the compiler is shown that, and lets the products on either side do it, in place of a copy.
"""

from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint

TILE_POSITIONS, TILE_NUMBERS = 8, 128
_TILED = Layout((0, 1, 3, 2, 4))  # [rows, seq / 8, 8, heads, size], as a row-major projection lies in memory


def row_major(x: Array) -> Array:
    """The same numbers. Their gradient is laid out this way too."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def fills_tiles(positions: float, size: int) -> bool:
    return positions % TILE_POSITIONS == 0 and size % TILE_NUMBERS == 0


def split_heads(x: Array, size: int, by_tiles: bool) -> Array:
    rows, length, _ = x.shape
    if not by_tiles:
        return x.reshape(rows, length, -1, size).swapaxes(1, 2)
    tiles = with_layout_constraint(
        x.reshape(rows, length // TILE_POSITIONS, TILE_POSITIONS, -1, size), _TILED
    )
    return row_major(tiles.transpose(0, 3, 1, 2, 4).reshape(rows, -1, length, size))


def join_heads(x: Array, by_tiles: bool) -> Array:
    rows, heads, length, size = x.shape
    if not by_tiles:
        return x.swapaxes(1, 2).reshape(rows, length, -1)
    tiles = row_major(x).reshape(rows, heads, -1, TILE_POSITIONS, size).transpose(0, 2, 3, 1, 4)
    return with_layout_constraint(tiles, _TILED).reshape(rows, length, -1)
