"""cuDNN's fused attention, for GPUs. Shapes are as in ops/attention.py."""

from typing import Literal
from unittest.mock import patch

import jax
import jax.numpy as jnp
from jax import Array
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.ad_checkpoint import checkpoint_name

from kithara_lite.ops.blockwise_attention import earliest_visible


def cudnn_attention(
    q: Array,
    k: Array,
    v: Array,
    segments: Array,
    window: int | None,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> Array:
    """Examples are kept apart by a mask, since cuDNN's own packed layout needs a Hopper GPU."""
    visible = jnp.arange(q.shape[2]) >= earliest_visible(segments, window)[:, None, :, None]
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    # JAX 0.10 turns the mask into a bias, and has cuDNN make that bias's [rows, 1, seq, seq] gradient. No
    # argument declines it. JAX 0.12 leaves it out for a boolean mask, and has no such function.
    with patch.object(cudnn, "should_export_dbias", lambda *_: False, create=True):
        out = jax.nn.dot_product_attention(
            q, k, v, mask=visible, scale=1.0, is_causal=True, implementation=implementation
        )
    return checkpoint_name(out.swapaxes(1, 2), "attention")
