"""Prefix sharing: a prefix that several texts of a packed row have in common is computed once.

Most of a layer sees only the row's distinct tokens. Attention and recurrences need whole texts, so this
copies arrays from the one form to the other.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array


@dataclass(frozen=True)
class SharedPrefixes:
    sources: Array  # [rows, seq]: which distinct token each position is. See data/batches/collator.py
    positions: Array  # [rows, seq], of the whole texts
    segments: Array  # likewise
    firsts: Array  # [rows, distinct]: where each first stands
    copies: Array  # [rows, distinct]: in how many texts it does; 0 for padding

    @classmethod
    def of(cls, sources: Array, positions: Array, segments: Array, distinct: int) -> Self:
        def by_token(reduce: partial, values: Array) -> Array:
            return jax.vmap(reduce)(values, jnp.where(segments > 0, sources, distinct))

        columns = jnp.broadcast_to(jnp.arange(sources.shape[1]), sources.shape)
        copies = by_token(partial(jax.ops.segment_sum, num_segments=distinct), jnp.ones_like(sources))
        firsts = by_token(partial(jax.ops.segment_min, num_segments=distinct), columns)
        return cls(sources, positions, segments, jnp.where(copies > 0, firsts, 0), copies)

    def whole(self, x: Array, axis: int = 1) -> Array:
        """[rows, ..., distinct, ...] -> [rows, ..., seq, ...]."""
        return _taken(x, self.sources, axis)

    def distinct(self, x: Array, axis: int = 1) -> Array:
        """[rows, ..., seq, ...] -> [rows, ..., distinct, ...], from where each token first stands."""
        return _taken(x, self.firsts, axis)


def _taken(x: Array, places: Array, axis: int) -> Array:
    return jax.vmap(partial(jnp.take, axis=axis - 1, mode="clip"))(x, places)
