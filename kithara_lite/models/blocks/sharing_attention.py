"""Gemma 4's attention: values are normalised too, may be the keys, and may both be an earlier layer's."""

import math
from collections import Counter
from dataclasses import replace

from jax import Array
from jax.ad_checkpoint import checkpoint_name

from kithara_lite.models.blocks.attention import SelfAttention, rotated
from kithara_lite.models.blocks.base import Context
from kithara_lite.models.blocks.basic import Linear, unit_rms
from kithara_lite.models.blocks.kv_cache import KvCache
from kithara_lite.ops.heads import fills_tiles, join_heads, split_heads


class SharingAttention(SelfAttention):
    projects: str = "qkv"  # or "qk", whose keys are its values before their norm and RoPE, or "q"
    shared_as: str | None = None  # the name under which it hands keys and values on, or with "q" takes them
    shares_prefixes = True

    def build(self, width: int) -> None:
        assert self.qk_norm
        sizes = {name: self.head_size * (self.heads if name == "q" else self.kv_heads) for name in "qkv"}
        self.projections = [
            self.add_part(f"{name}_proj", Linear(sizes[name], ("heads", "hidden"), self.qkv_bias), width)
            for name in self.projects
        ]
        norm = replace(self.qk_norm, axis=None)
        self.norms = [self.add_part(f"{name}_norm", norm, self.head_size) for name in self.projects[:2]]
        self.o = self.add_part("o_proj", Linear(width, ("hidden", "heads"), self.output_bias), sizes["q"])
        self.sinks = None
        cache = KvCache(self.kv_heads, self.head_size, borrowed=self.projects == "q")
        self.cache = self.add_part("cache", cache, width)

    def call(self, x: Array, context: Context) -> Array:
        positions = x.shape[1] / context.attention.mesh.shape["context"]
        by_tiles = context.row_major and fills_tiles(positions, self.head_size)
        flat = [projection(x, context=context) for projection in self.projections]
        q, *own = checkpoint_name([split_heads(one, self.head_size, by_tiles) for one in flat], "qkv")
        q = rotated(self.norms[0](q), context, self.query_scale)
        if own:
            keys = rotated(self.norms[1](own[0]), context)
            pair = (keys, unit_rms(own[-1], self.norms[1].eps).astype(x.dtype))
            if self.shared_as:
                context.shared[self.shared_as] = pair
        else:
            pair = context.shared[str(self.shared_as)]
        mixed = context.on_whole_texts(self._attend, q, *pair, axis=2)
        return self.o(join_heads(mixed, by_tiles), context=context)

    def kept(self, tensor: int, lanes: int) -> Counter[str]:
        one = self.kv_heads // math.gcd(self.kv_heads, tensor) * math.ceil(self.head_size / lanes) * lanes
        handed_on = 4 * one if self.shared_as and self.projects != "q" else 0  # with their gradients
        unmade = Counter(qkv=(3 - len(self.projects)) * one)
        return super().kept(tensor, lanes) - unmade + Counter(input=handed_on)
