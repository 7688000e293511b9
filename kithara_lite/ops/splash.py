"""JAX's splash kernels for TPUs, told which blocks a batch needs and what a call costs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
from jax import Array

from kithara_lite.ops.block_tables import Table, block_tables, most_partners, most_visits
from kithara_lite.ops.blockwise_attention import earliest_visible

# The matrix products of each kernel in one block. Both backward kernels make the scores again.
PRODUCTS = {"fwd": 2, "dq": 3, "dkv": 4}


@dataclass(frozen=True)
class _Causal:
    """A class, since the kernels are traced again for a mask function that doesn't compare equal."""

    window: int | None
    row_length: int  # JAX keeps a trace with its cost, which depends on this too

    def __call__(self, queries: Array, keys: Array) -> Array:
        return keys <= queries if self.window is None else (keys <= queries) & (keys > queries - self.window)


def splash_attention(
    q: Array,
    k: Array,
    v: Array,
    segments: Array,
    window: int | None,
    cap: float | None,
    block: int,
    interpret: bool = False,
    sinks: Array | None = None,
) -> Array:
    """Shapes are as in ops/attention.py, in whole blocks.

    The rows go end to end, as one packed row: vmap over a kernel's tables becomes a loop of copies.
    """
    # Pallas is slow to import.
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
    from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

    rows, heads, length, size = q.shape
    positions = jnp.arange(rows * length)
    examples, earliest = (
        (earliest_visible(segments, reach) + positions[::length, None]).ravel() for reach in (None, window)
    )
    by_query, by_key = block_tables(earliest, block, most_partners(length, block, window))

    def mask_info(table: Table) -> Any:
        """Scalar memory is scarce. The kernel masks single scores itself, from positions and examples."""
        partner = table.partner.astype(jnp.int16 if len(positions) // block < 2**15 else jnp.int32)
        return MaskInfo(partner[None], None, table.visits.astype(jnp.int8)[None], None, positions)  # type: ignore[arg-type]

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
    kernel = splash.SplashAttentionKernel(
        fwd_mask_info=mask_info(by_query),
        dq_mask_info=mask_info(by_query),
        dkv_mask_info=mask_info(Table(by_key.partner.T, by_key.visits.T)),
        block_sizes=sizes,
        is_mqa=False,
        save_residuals=False,
        mask_value=splash.DEFAULT_MASK_VALUE,
        attn_logits_soft_cap=cap,
        residual_checkpoint_name="attention",
        mask_function=_Causal(window, length),
        interpret=interpret,
    )
    work = _Work(rows * heads * most_visits(length, block, window), block, size, q.dtype.itemsize, bool(cap))
    q, k, v = (x.swapaxes(0, 1).reshape(-1, rows * length, size) for x in (q, k, v))
    sinks = None if sinks is None else sinks.astype(q.dtype)  # splash gives their gradient in this type
    out = _priced(work, kernel, splash.SegmentIds(examples, examples), q, k, v, sinks)
    return out.reshape(heads, rows, length, size).swapaxes(0, 1)


@dataclass(frozen=True)
class _Work:
    """The most that a call can do: the compiler is told before any batch is known."""

    visits: int
    block: int
    head_size: int
    number_bytes: int
    is_capped: bool

    def declared(self) -> AbstractContextManager:
        """Splash takes no cost estimate, so its calls of Pallas are given one while it is being traced."""
        from jax.experimental import pallas

        plain, scores = pallas.pallas_call, self.visits * self.block**2

        def pallas_call(*arguments: Any, name: str, **options: Any) -> Any:
            cost = pallas.CostEstimate(
                flops=2 * PRODUCTS[name.split("_")[2]] * scores * self.head_size,
                transcendentals=scores * (1 + self.is_capped),
                bytes_accessed=self.visits * 2 * self.block * self.head_size * self.number_bytes,
            )
            # Splash's metadata only repeats its block sizes, and puts line breaks between a call and its cost
            # in the compiled text, which is read a line at a time.
            options.update(cost_estimate=cost, metadata=None)
            return plain(*arguments, name=name, **options)

        return patch.object(pallas, "pallas_call", pallas_call)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _priced(work: _Work, kernel: Callable, examples: Any, q: Array, k: Array, v: Array, sinks: Any) -> Array:
    """Splash's own gradient, but traced where its cost can be declared."""
    with work.declared():
        return kernel(q, k, v, examples, sinks)


def _forward(work: _Work, kernel: Callable, examples: Any, *arrays: Any) -> tuple[Array, Callable]:
    with work.declared():
        return jax.vjp(lambda q, k, v, sinks: kernel(q, k, v, examples, sinks), *arrays)


def _backward(work: _Work, backward: Callable, d_out: Array) -> tuple:
    with work.declared():
        return None, None, *backward(d_out)


_priced.defvjp(_forward, _backward)
