"""Gemma 4's per-layer embeddings: a short vector for each token and layer, and the block that takes it in."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from kithara_lite.models.blocks.base import Block, Context
from kithara_lite.models.blocks.basic import Linear, RMSNorm, scaled
from kithara_lite.models.blocks.mlp import ACTIVATIONS
from kithara_lite.ops.embedding import look_up
from kithara_lite.parallel.sharding import gathered

_INPUT, _TABLE = "per_layer_input", "embed_tokens_per_layer.weight"


class PerLayerEmbedding(Block):
    """A token's row of a second table, mixed with a projection of its embedding. It is outside the stack."""

    vocab_size: int
    layers: int
    size: int
    norm: RMSNorm

    def build(self, width: int) -> None:
        self.table_shape = (self.vocab_size, self.layers * self.size)
        self.declare(_TABLE, self.table_shape, ("vocab", "hidden"))
        projection, norm = Linear(self.table_shape[1], (None, "hidden")), replace(self.norm, axis=None)
        self.projection = self.add_part("per_layer_model_projection", projection, width)
        self.projection_norm = self.add_part("per_layer_projection_norm", norm, self.size)

    def inputs(self, weights: Mapping[str, Array], tokens: Array, x: Array, context: Context) -> dict:
        """Tokens [rows, seq] and their embeddings x -> the stack's input, [layers, rows, seq, size]."""
        mesh, own = context.attention.mesh, {name: weights[name] for name in self.site.weights}
        rows = look_up(own[_TABLE], tokens, x.dtype, mesh)  # the table is most of the model, and stays split
        if not context.is_decode:
            others = ((name, info) for name, info in self.site.weights.items() if name != _TABLE)
            own |= {name: gathered(own[name], info.axes, mesh) for name, info in others}
        return {_INPUT: self.apply(own, x, replace(context, shared={_TABLE: rows}))}

    def call(self, x: Array, context: Context) -> Array:
        @jax.checkpoint  # or its float32 steps would be kept through all the layers
        def mixed(projected: Array, rows: Array) -> Array:
            projected, rows = (one.reshape(*x.shape[:2], self.layers, -1) for one in (projected, rows))
            normed = self.projection_norm(scaled(projected, x.shape[-1] ** -0.5))
            return scaled(normed + rows * jnp.asarray(self.size**0.5, x.dtype), 0.5**0.5)

        return jnp.moveaxis(mixed(self.projection(x, context=context), context.shared[_TABLE]), 2, 0)

    def kept(self, tensor: int, lanes: int) -> Counter[str]:
        """The projection, the layers' inputs and their gradients, whatever `remat` is."""
        return Counter(input=3 * self.table_shape[1])


class PerLayerGate(Block):
    """Gates this layer's part of the per-layer embedding by the stream."""

    size: int
    activation: str
    shares_prefixes = True

    def build(self, width: int) -> None:
        self.gate = self.add_part("per_layer_input_gate", Linear(self.size, (None, "hidden")), width)
        self.out = self.add_part("per_layer_projection", Linear(width, ("hidden", None)), self.size)

    def call(self, x: Array, context: Context) -> Array:
        gate = ACTIVATIONS[self.activation](self.gate(x, context=context).astype(jnp.float32))
        return self.out((gate * context.shared[_INPUT]).astype(x.dtype), context=context)

    def kept(self, tensor: int, lanes: int) -> Counter[str]:
        return super().kept(tensor, lanes) + Counter(working=3 * self.size)
