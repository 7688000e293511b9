"""Attention's decoding state. Position p is in slot `p % reach`, so a layer keeps only its window."""

from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from kithara_lite.models.blocks.base import Block, Context
from kithara_lite.ops.cached_attention import attend_to_pages, page_of_prompt, with_token
from kithara_lite.parallel.mesh import first_device
from kithara_lite.parallel.sharding import ROWS, TOKENS


class KvCache(Block):
    kv_heads: int
    head_size: int
    borrowed: bool = False  # it reads the cache of the last layer before it with these sizes and its window

    def build(self, width: int) -> None:
        shape, axes = (self.kv_heads, 1, self.head_size), ("heads", "slots", None)
        self.keys = self.declare_state("keys", shape, axes, borrowed=self.borrowed, summed_axis=-1)
        self.values = self.declare_state("values", shape, axes, borrowed=self.borrowed, summed_axis=-2)

    def write(self, k: Array, v: Array, context: Context) -> None:
        """Each is [rows, kv_heads, seq, head_size]. Nothing is kept in training, or by a borrower."""
        if (state := context.state) is None or self.borrowed:
            return
        assert context.paging
        heads, page = state.split(self.keys)[0], context.paging.page
        for key, value in ((self.keys, k), (self.values, v)):
            axis = state.infos[key].tiled_along(first_device(state.mesh).platform)
            new, layout = (
                state.as_stored(key, value),
                {"slots": page, "reach": state.reach, "summed_axis": axis},
            )
            if context.is_decode:
                put = partial(with_token, first_page=state.first_pages[key], **layout)
                specs = (state.spec(key), PartitionSpec(TOKENS, heads), PartitionSpec(TOKENS))
                state.arrays[key] = state.on_devices(put, specs, specs[0])(
                    state.arrays[key], new[:, :, 0], context.positions[:, 0]
                )
            else:
                state.write_pages(
                    key,
                    new,
                    PartitionSpec(ROWS, heads),
                    count=lambda length: -(-jnp.minimum(length, state.reach) // page),
                    make=lambda row, _, *at, layout=layout: page_of_prompt(row, *at, **layout),
                )

    def attend(self, q: Array, context: Context, cap: float | None, sinks: Array | None = None) -> Array:
        """In decode, after `write`. q [rows, heads, 1, head_size] is already scaled; sinks are [heads]."""
        state = context.state
        assert state and context.paging
        heads, cache = state.split(self.keys)[0], state.spec(self.keys)
        by_row, platform = PartitionSpec(TOKENS, heads), first_device(state.mesh).platform
        layout = {
            "slots": context.paging.page,
            "is_tiled": bool(state.infos[self.keys].tiled_along(platform)),
        }
        attend = partial(attend_to_pages, first_page=state.first_pages[self.keys], cap=cap, **layout)
        specs = (by_row, cache, cache, PartitionSpec(TOKENS), PartitionSpec(heads))
        return state.on_devices(attend, specs, by_row)(
            q.reshape(len(q), self.kv_heads, -1, self.head_size),
            state.arrays[self.keys],
            state.arrays[self.values],
            jnp.minimum(context.positions[:, 0] + 1, state.reach),
            None if sinks is None else sinks.reshape(self.kv_heads, -1),
        ).reshape(q.shape)
