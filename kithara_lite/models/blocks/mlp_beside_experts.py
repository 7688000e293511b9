"""Gemma 4's mixture: every token takes the dense MLP, and a few experts beside it."""

from collections import Counter

import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from kithara_lite.models.blocks.base import Block, Context
from kithara_lite.models.blocks.basic import RMSNorm, unit_rms
from kithara_lite.models.blocks.experts import Experts, Router
from kithara_lite.models.blocks.mlp import GatedMlp


class MlpBesideExperts(Block):
    """It takes the stream as it is: the MLP, the router and the experts each have a norm of their own."""

    mlp: GatedMlp
    experts: Experts
    norm: RMSNorm
    shares_prefixes = True

    def build(self, width: int) -> None:
        count, self.width = self.experts.count, width
        self.dense = self.add_part("mlp", self.mlp, width)
        self.route = self.add_part("router.proj", Router(count, self.experts.top), width)
        self.scale = self.declare("router.scale", (width,), ("hidden",), "float32")
        self.gains = self.declare("router.per_expert_scale", (count,), (None,), "float32")
        self.mix = self.add_part("experts", self.experts, width)
        self.before, self.after = (
            [self.add_part(f"{place}_feedforward_layernorm{end}", self.norm, width) for end in ends]
            for place, ends in (("pre", ("", "_2")), ("post", ("_1", "_2")))
        )

    def call(self, x: Array, context: Context) -> Array:
        routed = unit_rms(x, self.norm.eps) * self.scale.value * self.width**-0.5
        routing = self.route(routed, context=context)
        picked = routing.chosen[..., None] == jnp.arange(self.experts.count)  # a TPU gathers slowly
        routing = routing._replace(weights=routing.weights * jnp.where(picked, self.gains.value, 0).sum(-1))
        dense = self.dense(self.before[0](x), context=context)
        sparse = self.mix(self.before[1](x), context=context, routing=routing)
        dense, sparse = checkpoint_name((dense, sparse), "residual")  # their norms' gradients need them
        return self.after[0](dense) + self.after[1](sparse)

    def kept(self, tensor: int, lanes: int) -> Counter[str]:
        return super().kept(tensor, lanes) + Counter(residual=2 * self.width, working=4 * self.width)
