"""One decoder layer, as Keras layers. They hold no values: `DecoderLayer.apply` lends them theirs."""

import functools
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from kithara_lite.models.keras_backend import keras
from kithara_lite.models.layout import LAYERS, adapter_weights, base_weights
from kithara_lite.models.spec import LoraSpec, ModelSpec
from kithara_lite.ops.rope import rotate

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


@dataclass(frozen=True)
class LayerContext:
    """What a layer needs besides its input and its weights."""

    rope: Array  # from ops.rope.rope_table
    attend: Callable[[Array, Array, Array], Array]  # q, k, v -> out, each [rows, heads, seq, head_size]
    dropout_keys: Array | None = None  # one a row, so that a row's noise doesn't depend on the mesh
    on_cpu: bool = False
    # For matrices that are lent still sharded, by layer name: how to gather each.
    late_gathers: Mapping[str, Callable[[Array], Array]] = field(default_factory=dict)


def rms_norm(x: Array, weight: Array, spec: ModelSpec) -> Array:
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + spec.norm_eps)
    return (wide * scale * (spec.norm_offset + weight.astype(jnp.float32))).astype(x.dtype)


def _product(x: Array, matrix: Array) -> Array:
    return jnp.einsum("...i,oi->...o", x, matrix)


def _flat_product(x: Array, matrix: Array) -> Array:
    """For a matrix's gradient over two leading axes, XLA's CPU backend transposes x, which is very slow."""
    return _product(x.reshape(-1, x.shape[-1]), matrix).reshape(*x.shape[:-1], -1)


class RMSNorm(keras.layers.Layer):
    def __init__(self, spec: ModelSpec, weight: keras.Variable) -> None:
        super().__init__(autocast=False)
        self.spec, self.weight = spec, weight

    def call(self, x: Array) -> Array:
        return rms_norm(x, self.weight.value, self.spec)


class Linear(keras.layers.Layer):
    """`x @ W.T + b`, and with LoRA `+ scale * (x @ A.T) @ B.T`, which never forms the product BA."""

    def __init__(self, name: str, variables: dict[str, keras.Variable], lora: LoraSpec | None) -> None:
        super().__init__(name=name, autocast=False)
        self.lora = lora
        self.weight, self.bias = variables[f"{name}.weight"], variables.get(f"{name}.bias")
        self.lora_a, self.lora_b = variables.get(f"{name}.lora_A"), variables.get(f"{name}.lora_B")

    def call(self, x: Array, context: LayerContext) -> Array:
        product = _flat_product if context.on_cpu else _product
        if gather := context.late_gathers.get(self.name):  # once for the product, and again for its gradient
            y = jax.checkpoint(lambda x, shard: product(x, gather(shard)))(x, self.weight.value)
        else:
            y = product(x, self.weight.value)
        if self.bias is not None:
            y += self.bias.value
        if self.lora and self.lora_a is not None and self.lora_b is not None:
            if self.lora.dropout and context.dropout_keys is not None:
                x = self._dropout(x, self.lora.dropout, context.dropout_keys)
            narrow = product(x, self.lora_a.value) * self.lora.scale
            y += product(checkpoint_name(narrow, "lora"), self.lora_b.value)
        return y

    def _dropout(self, x: Array, rate: float, keys: Array) -> Array:
        def keep(key: Array) -> Array:
            return jax.random.bernoulli(
                jax.random.fold_in(key, zlib.crc32(self.name.encode())), 1 - rate, x.shape[1:]
            )

        return jnp.where(jax.vmap(keep)(keys), x / (1 - rate), 0)


class DecoderLayer(keras.layers.Layer):
    """Attention, then a gated MLP. The names given to results are what models/remat.py may keep."""

    def __init__(self, spec: ModelSpec, lora: LoraSpec | None, dtype: str) -> None:
        super().__init__(autocast=False)
        self.spec = spec
        layout = base_weights(spec) | (adapter_weights(spec, lora) if lora else {})
        self.slots = slots = {
            name.removeprefix(LAYERS): self.add_weight(
                shape=info.shape[1:],
                initializer="zeros",
                dtype="float32" if "norm" in name else dtype,
                autocast=False,
            )
            for name, info in layout.items()
            if name.startswith(LAYERS)
        }

        def norm(name: str) -> Callable[[Array], Array]:
            return RMSNorm(spec, slots[f"{name}.weight"]) if f"{name}.weight" in slots else lambda x: x

        self.q, self.k, self.v, self.o = (Linear(f"self_attn.{name}_proj", slots, lora) for name in "qkvo")
        self.gate, self.up, self.down = (Linear(f"mlp.{n}_proj", slots, lora) for n in ("gate", "up", "down"))
        self.q_norm, self.k_norm = norm("self_attn.q_norm"), norm("self_attn.k_norm")
        self.before_attention = norm("input_layernorm")
        # Hugging Face's `post_attention_layernorm` comes before the MLP, unless the family has four norms.
        self.after_attention = norm("post_attention_layernorm") if spec.post_norms else lambda x: x
        self.before_mlp = norm("pre_feedforward_layernorm" if spec.post_norms else "post_attention_layernorm")
        self.after_mlp = norm("post_feedforward_layernorm")

    def call(self, x: Array, context: LayerContext) -> Array:
        """[rows, seq, hidden] -> the same."""
        x = x + self.after_attention(self._attention(self.before_attention(x), context))
        return x + self.after_mlp(self._mlp(self.before_mlp(x), context))

    def _attention(self, x: Array, context: LayerContext) -> Array:
        rows, length, _ = x.shape
        q, k, v = (
            linear(x, context=context).reshape(rows, length, -1, self.spec.head_size).swapaxes(1, 2)
            for linear in (self.q, self.k, self.v)
        )
        if self.spec.qk_norm:  # the norm's gradient needs its input, so that is the thing to keep
            q, k, v = checkpoint_name((q, k, v), "qkv")
        q = rotate(self.q_norm(q), context.rope, self.spec.query_scale)
        k = rotate(self.k_norm(k), context.rope)
        if not self.spec.qk_norm:
            q, k, v = checkpoint_name((q, k, v), "qkv")
        mixed = context.attend(q, k, v).swapaxes(1, 2).reshape(rows, length, -1)
        return checkpoint_name(self.o(mixed, context=context), "residual")

    def _mlp(self, x: Array, context: LayerContext) -> Array:
        gate = checkpoint_name(self.gate(x, context=context), "gate")
        up = checkpoint_name(self.up(x, context=context), "up")
        gated = ACTIVATIONS[self.spec.activation](gate.astype(jnp.float32)) * up
        return checkpoint_name(self.down(gated.astype(x.dtype), context=context), "residual")

    def apply(self, weights: dict[str, Any], x: Array, context: LayerContext) -> Array:
        """Call the layer with one layer's weights, named as in models/layout.py."""
        values = [(variable, weights[LAYERS + name]) for name, variable in self.slots.items()]
        with keras.StatelessScope(values, initialize_variables=False):
            return self(x, context=context)


@functools.cache
def abstract_layer(spec: ModelSpec, lora: LoraSpec | None, dtype: str) -> DecoderLayer:
    """A layer built under `eval_shape`, where its variables allocate nothing."""
    built = []
    jax.eval_shape(lambda: built.append(DecoderLayer(spec, lora, dtype)))
    return built[0]
