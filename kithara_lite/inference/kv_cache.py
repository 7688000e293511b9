"""The decoder run a token at a time, over the keys and values that it has already made."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kithara_lite.models.decoder import Decoder
from kithara_lite.models.layers import LayerContext
from kithara_lite.models.network import Weights
from kithara_lite.ops.blockwise_attention import MASKED


class Cache(NamedTuple):
    """Each is [layers, rows, kv_heads, slots, head_size]. Prompts are padded on the left, to end together."""

    keys: Array
    values: Array


def read_prompts(
    decoder: Decoder, weights: Weights, tokens: Array, starts: Array, slots: int
) -> tuple[Array, Cache]:
    """tokens [rows, seq], whose prompts begin at `starts` -> the next token's logits [rows, vocab]."""
    positions = jnp.arange(tokens.shape[1]) - starts[:, None]
    ropes, rope_choices = decoder.rope_tables(jnp.maximum(positions, 0))
    attend_with, window_choices = decoder.attention_by_window((positions >= 0).astype(jnp.int32))

    def layer(x: Array, one: tuple) -> tuple[Array, Cache]:
        layer_weights, rope, window = one
        made = []

        def attend(q: Array, k: Array, v: Array) -> Array:
            made.append(Cache(k, v))
            return attend_with(window, q, k, v)

        return decoder.layer(layer_weights, x, LayerContext(ropes[rope], attend)), made[0]

    per_layer = (decoder.stacked(weights), rope_choices, window_choices)
    x, cache = jax.lax.scan(layer, decoder.embed(weights, tokens), per_layer)
    room = ((0, 0), (0, 0), (0, 0), (0, slots - tokens.shape[1]), (0, 0))
    return _last_logits(decoder, weights, x), Cache(*(jnp.pad(part, room) for part in cache))


def read_token(
    decoder: Decoder, weights: Weights, tokens: Array, starts: Array, slot: Array, cache: Cache
) -> tuple[Array, Cache]:
    """tokens [rows], which go in `slot` -> the next token's logits [rows, vocab]."""
    slots = jnp.arange(cache.keys.shape[3])
    ropes, rope_choices = decoder.rope_tables((slot - starts)[:, None])
    windows = np.array([kind.window or len(slots) for kind in decoder.spec.layers])

    def layer(carry: tuple[Array, Cache], one: tuple) -> tuple[tuple[Array, Cache], None]:
        (x, cache), (layer_weights, index, rope, window) = carry, one

        def attend(q: Array, k: Array, v: Array) -> Array:
            nonlocal cache
            place = (index, 0, 0, slot, 0)
            cache = jax.tree.map(
                lambda old, new: jax.lax.dynamic_update_slice(old, new[None], place), cache, Cache(k, v)
            )
            visible = (slots >= starts[:, None]) & (slots <= slot) & (slots > slot - window)
            return _attend_once(
                q, cache.keys[index], cache.values[index], visible, decoder.spec.attention_cap
            )

        # One token is far smaller than the weights, so they stay where they are.
        x = decoder.layer(layer_weights, x, LayerContext(ropes[rope], attend), gather=False)
        return (x, cache), None

    per_layer = (decoder.stacked(weights), np.arange(len(windows)), rope_choices, windows)
    (x, cache), _ = jax.lax.scan(layer, (decoder.embed(weights, tokens[:, None]), cache), per_layer)
    return _last_logits(decoder, weights, x), cache


def _attend_once(q: Array, k: Array, v: Array, visible: Array, cap: float | None) -> Array:
    """q [rows, heads, 1, size]; k and v [rows, kv_heads, slots, size]; visible [rows, slots]."""
    grouped = q.reshape(*k.shape[:2], -1, q.shape[-1])
    scores = jnp.einsum("rhgd,rhsd->rhgs", grouped, k, preferred_element_type=jnp.float32)
    scores = scores if cap is None else cap * jnp.tanh(scores / cap)
    shares = jax.nn.softmax(jnp.where(visible[:, None, None], scores, MASKED))
    return jnp.einsum("rhgs,rhsd->rhgd", shares.astype(v.dtype), v).reshape(q.shape)


def _last_logits(decoder: Decoder, weights: Weights, x: Array) -> Array:
    return decoder.finish(weights, x[:, -1:], {}).logits()[:, 0]
