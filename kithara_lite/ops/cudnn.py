"""cuDNN's fused attention, as a `BlockKernel` of ops/gpu_attention.py.

`jax.nn.dot_product_attention` can't serve: it rounds the logsumexp to 16 bits, and its backward pass can't be
given the output and logsumexp of a whole row. So this calls two private primitives of JAX, and patches
nothing. If they change, the start-up check reports the error.

Examples are kept apart by a mask. cuDNN's packed layout needs a Hopper GPU and a fixed limit on a row's
examples, and keeps a whole row of statistics for each of them.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.custom_batching import sequential_vmap
from jax.extend.core import Primitive
from jax.interpreters import mlir

from kithara_lite.ops.gpu_attention import Blocks

# JAX refuses its cuDNN primitives in a program with two meshes, and replicas that accumulate apart have one
# of their own. The refusal serves JAX's partitioning, which a call inside `shard_map` has no use for. This
# primitive holds one of those until it is lowered.
_on_one_device = Primitive("cudnn_on_one_device")
_on_one_device.multiple_results = True
_on_one_device.def_abstract_eval(lambda *types, kernel, **options: kernel.abstract_eval(*types, **options)[0])
mlir.register_lowering(
    _on_one_device, mlir.lower_fun(lambda *arrays, kernel, **options: kernel.bind(*arrays, **options))
)


def compute_capability(device: Any) -> float:
    """Of an NVIDIA GPU, such as 8.6; 0 for any other device. AMD's have a name there, such as gfx942."""
    found = str(getattr(device, "compute_capability", ""))
    return float(found) if found[:1].isdigit() else 0.0


def largest_head(device: Any) -> int:
    """The largest head size that cuDNN takes: none before Ampere, and 128 before Hopper."""
    capability = compute_capability(device)
    return 256 if capability >= 9 else 128 if capability >= 8 else 0


@dataclass(frozen=True)
class CudnnBlocks:
    def forward(self, is_causal: bool, blocks: Blocks) -> tuple[Array, Array]:
        return _call("fwd", is_causal, blocks, is_training=True)

    def backward(self, is_causal: bool, blocks: Blocks, out: Array, logsumexp: Array, d_out: Array) -> tuple:
        return _call("bwd", is_causal, blocks, logsumexp, out, d_out)


def _call(direction: str, is_causal: bool, blocks: Blocks, *results: Array, **options: Any) -> tuple:
    kernel = getattr(cudnn, f"_dot_product_attention_{direction}_p")
    options |= {
        "scale": 1.0,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (True, False),  # there is a bias, and it needs no gradient
        "mask_type": cudnn.MaskType.CAUSAL if is_causal else cudnn.MaskType.NO_MASK,
        "layout": cudnn.AttentionLayout.BNTH.value,
        "sliding_window_length": None,
    }
    if "score_mod" in inspect.signature(cudnn.dot_product_attention).parameters:  # in JAX 0.12
        options |= {"score_mod_name": None, "score_mod_jaxpr": None}

    @sequential_vmap  # the only vmap is over the mesh's replicas, and a device has one of them
    def call(blocks: Blocks, results: tuple[Array, ...]) -> tuple:
        q, k, v, visible = blocks
        # Far below any score, yet small enough that a query that sees no key gets a finite softmax.
        bias = jnp.where(visible, 0, -(2**15 if q.dtype == jnp.float16 else 2**22)).astype(q.dtype)
        unused = [jnp.zeros(0, q.dtype)] * 6  # lengths, offsets and page tables
        return tuple(_on_one_device.bind(q, k, v, bias, *unused, *results, kernel=kernel, **options))

    return call(blocks, results)
