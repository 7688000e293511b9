"""The fused attention kernels: splash on TPUs and cuDNN on GPUs. Shapes are as in ops/attention.py."""

from typing import Literal
from unittest.mock import patch

import jax
import jax.numpy as jnp
from jax import Array
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.ad_checkpoint import checkpoint_name

from kithara_lite.ops.blockwise_attention import earliest_visible


def splash_attention(
    q: Array,
    k: Array,
    v: Array,
    segments: Array,
    window: int | None,
    cap: float | None,
    block: int,
    interpret: bool = False,
) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    heads, length = q.shape[1:3]
    shape = (length, length)
    mask = splash.CausalMask(shape) if window is None else splash.LocalMask(shape, (window - 1, 0), offset=0)
    inner = min(block, 512) if block % 512 == 0 else block
    # The fused backward kernel keeps a copy of dq for every key block, so it is left off.
    sizes = splash.BlockSizes(
        block_q=block,
        block_kv=block,
        block_kv_compute=inner,
        block_q_dkv=block,
        block_kv_dkv=block,
        block_kv_dkv_compute=inner,
        block_q_dq=block,
        block_kv_dq=block,
    )
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=sizes,
        attn_logits_soft_cap=cap,
        residual_checkpoint_name="attention",
        interpret=interpret,
    )
    return jax.vmap(kernel)(q, k, v, splash.SegmentIds(segments, segments))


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
