"""Frozen matrices in 8 or 4 bits, with one scale for each block of 64 rows of a column.

Blocks run down the columns, so that expanding a matrix never reshapes its last axis, which a TPU would
have to shuffle across lanes.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

BLOCK_ROWS = 64

# The NormalFloat levels of QLoRA (Dettmers et al., 2023): quantiles of a normal distribution, and an exact 0.
NF4_LEVELS = (
    -1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0,
)  # fmt: skip


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """A matrix [..., rows, columns]."""

    values: Any  # int8 [..., rows, columns], or uint8 [..., rows / 2, columns] with two nf4 codes a byte
    scales: Any  # bfloat16 [..., rows / block, columns]
    scheme: str = field(metadata={"static": True})


def quantize(matrix: jax.Array, scheme: str) -> Quantized:
    *stack, rows, columns = matrix.shape
    blocks = matrix.astype(jnp.float32).reshape(*stack, -1, math.gcd(rows, BLOCK_ROWS), columns)
    largest = jnp.abs(blocks).max(axis=-2, keepdims=True)
    # Divide by the scale as it is stored, so that its rounding adds no error.
    scales = jax.lax.reduce_precision(largest / (127 if scheme == "int8" else 1), 8, 7)
    units = blocks / jnp.where(scales == 0, 1, scales)
    if scheme == "int8":
        values = jnp.clip(jnp.round(units), -127, 127).astype(jnp.int8)
    else:
        boundaries = np.convolve(NF4_LEVELS, [0.5, 0.5], mode="valid").tolist()
        codes = sum(((units > edge).astype(jnp.uint8) for edge in boundaries), start=jnp.uint8(0))
        low, high = jnp.split(codes, 2, axis=-2)
        values = low | (high << 4)
    return Quantized(values.reshape(*stack, -1, columns), scales[..., 0, :].astype(jnp.bfloat16), scheme)


def dequantize(matrix: Quantized, dtype: Any) -> jax.Array:
    *stack, block_count, columns = matrix.scales.shape
    blocks = matrix.values.reshape(*stack, block_count, -1, columns)
    if matrix.scheme == "nf4":
        blocks = _look_up(jnp.concatenate([blocks & 15, blocks >> 4], axis=-2), NF4_LEVELS)
    expanded = blocks.astype(jnp.float32) * matrix.scales[..., None, :].astype(jnp.float32)
    return expanded.astype(dtype).reshape(*stack, -1, columns)


def _look_up(codes: jax.Array, levels: tuple[float, ...]) -> jax.Array:
    """`levels[codes]` as a tree of selects, since a TPU gathers single elements very slowly."""
    if len(levels) == 1:
        # Made from the codes, or JAX would move each level out of the scan over layers as a whole matrix in
        # float32, which a GPU then keeps. XLA folds this back into a constant.
        return (codes & 0).astype(jnp.float32) + levels[0]
    half = len(levels) // 2
    return jnp.where(codes & half, _look_up(codes, levels[half:]), _look_up(codes, levels[:half]))
