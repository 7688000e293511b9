"""Rotary position embedding."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np


def rope_table(positions: jax.Array, frequencies: Sequence[float], amplitude: float) -> jax.Array:
    """Integer positions [rows, seq] -> float32 cosines and sines [2, rows, seq, head_size / 2]."""
    angles = positions[..., None].astype(jnp.float32) * np.asarray(frequencies, np.float32)
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)]) * amplitude


def rotate(x: jax.Array, table: jax.Array, scale: float = 1.0) -> jax.Array:
    """Turn and scale x [rows, heads, seq, head_size]. Channel i pairs with channel i + head_size / 2."""
    cos, sin = table[:, :, None] * scale
    first, second = (half.astype(jnp.float32) for half in jnp.split(x, 2, axis=-1))
    turned = (first * cos - second * sin, second * cos + first * sin)
    return jnp.concatenate([half.astype(x.dtype) for half in turned], axis=-1)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def rotate_by_product(x: jax.Array, table: jax.Array, scale: float = 1.0) -> jax.Array:
    """The same numbers, for a TPU. There, half a head fills half of a register, and cutting the head in two
    and joining it again takes two more passes over memory. A product swaps the halves exactly, in passing."""
    cos, sin = table[:, :, None] * scale
    swap = np.roll(np.eye(x.shape[-1], dtype=x.dtype), x.shape[-1] // 2, axis=0)
    swapped = jnp.matmul(x, swap, preferred_element_type=jnp.float32)
    turned = x * jnp.concatenate([cos, cos], axis=-1) + swapped * jnp.concatenate([-sin, sin], axis=-1)
    return turned.astype(x.dtype)


def _turn_back(scale: float, table: jax.Array, gradient: jax.Array) -> tuple[jax.Array, None]:
    return rotate_by_product(gradient, jnp.stack([table[0], -table[1]]), scale), None


rotate_by_product.defvjp(lambda x, table, scale: (rotate_by_product(x, table, scale), table), _turn_back)
