"""Rotary position embedding."""

from collections.abc import Sequence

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
