"""The gated MLP."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from kithara_lite.models.blocks.base import Block, Context
from kithara_lite.models.blocks.basic import Linear

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


class GatedMlp(Block):
    size: int
    activation: str
    has_bias: bool = False
    fused: bool = False  # one matrix, the gate's rows first
    shares_prefixes = True

    def build(self, width: int) -> None:
        widening = partial(Linear, axes=("mlp", "hidden"), has_bias=self.has_bias)
        if self.fused:
            self.both = self.add_part("gate_up_proj", widening(2 * self.size), width)
        else:  # a LoRA run peaks in this block's gradient, with all of its matrices gathered, so one waits
            self.gate = self.add_part("gate_proj", widening(self.size, gathers_late=True), width)
            self.up = self.add_part("up_proj", widening(self.size), width)
        self.down = self.add_part("down_proj", Linear(width, ("hidden", "mlp"), self.has_bias), self.size)

    def call(self, x: Array, context: Context) -> Array:
        if self.fused:
            gate, up = jnp.split(self.both(x, context=context), 2, axis=-1)
        else:
            gate, up = self.gate(x, context=context), self.up(x, context=context)
        gate, up = checkpoint_name(gate, "gate"), checkpoint_name(up, "up")
        gated = ACTIVATIONS[self.activation](gate.astype(jnp.float32)) * up
        return self.down(gated.astype(x.dtype), context=context)

    def kept(self, tensor: int, lanes: int) -> Counter[str]:
        size = self.size // tensor
        return super().kept(tensor, lanes) + Counter(gate=size, up=size, working=3 * size)
