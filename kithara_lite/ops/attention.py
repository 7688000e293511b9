"""Causal attention over packed rows, on the mesh, with the best kernel that the hardware has."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from kithara_lite.console import warn
from kithara_lite.ops.block_tables import block_size
from kithara_lite.ops.blockwise_attention import blockwise_attention
from kithara_lite.ops.cudnn import cudnn_attention
from kithara_lite.ops.splash import splash_attention
from kithara_lite.parallel.mesh import first_device
from kithara_lite.parallel.sharding import ROWS, padded

# bfloat16 rounding gives about 0.005; a lost mask, window or cap gives more than 0.2.
SELF_CHECK_TOLERANCE = 0.03


@dataclass(frozen=True)
class Attention:
    mesh: Mesh
    kernel: str  # splash | cudnn | xla
    cap: float | None = None
    block: int | None = None
    long_examples: bool = False  # whether the data's typical example has LONG_EXAMPLE tokens or more

    def __call__(
        self, q: Array, k: Array, v: Array, segments: Array, window: int | None, sinks: Array | None = None
    ) -> Array:
        """q [rows, heads, seq, size], already scaled; k, v [rows, kv_heads, seq, size]; segments [rows, seq].

        A position sees the last `window` positions of its own segment. `sinks` [heads], in float32, are
        one more score in each softmax, which takes a share of the weight and adds no value.
        """
        length, parts = q.shape[2], self.mesh.shape["context"]
        k, v = (_with_whole_heads(x, self.mesh.shape["tensor"]) for x in (k, v))
        heads = PartitionSpec(ROWS, "tensor", "context")
        attend: Callable[..., Array] = self.on_one_device if parts == 1 else self._on_whole_rows
        if sinks is not None:  # each device gets those of the heads that it attends with
            sinks = padded(sinks.reshape(self.mesh.shape["tensor"], -1), 1, parts).ravel()
        return jax.shard_map(
            lambda sinks, *arrays: attend(*arrays, window, sinks),
            mesh=self.mesh,
            in_specs=(PartitionSpec(("tensor", "context")), heads, heads, heads, PartitionSpec(ROWS)),
            out_specs=heads,
            check_vma=False,
        )(sinks, *(padded(x, 2, parts) for x in (q, k, v)), padded(segments, 1, parts))[:, :, :length]

    def _on_whole_rows(
        self, q: Array, k: Array, v: Array, segments: Array, window: int | None, sinks: Array | None
    ) -> Array:
        """The context axis trades positions for heads, and back (as in DeepSpeed-Ulysses). Each device then
        has whole rows for a few heads, so the work is even under any mask."""
        heads, parts = q.shape[1], self.mesh.shape["context"]
        # If the heads don't divide, each gets its own key head, and heads of zeros fill the last devices.
        k, v = (_with_whole_heads(x, heads if heads % parts else parts) for x in (k, v))
        q, k, v = (lax.all_to_all(padded(x, 1, parts), "context", 1, 2, tiled=True) for x in (q, k, v))
        out = self.on_one_device(q, k, v, segments, window, sinks)
        return lax.all_to_all(out, "context", 2, 1, tiled=True)[:, :heads]

    def on_one_device(
        self, q: Array, k: Array, v: Array, segments: Array, window: int | None, sinks: Array | None = None
    ) -> Array:
        length = q.shape[2]
        block = self._block_size(q, window)
        q, k, v = (padded(x, 2, block) for x in (q, k, v))
        segments = padded(segments, 1, block)
        if self.kernel == "splash":
            interpret = first_device(self.mesh).platform != "tpu"
            out = splash_attention(q, k, v, segments, window, self.cap, block, interpret, sinks)
        elif self.kernel == "cudnn":
            if sinks is not None:
                raise ValueError("cuDNN has no sinks")
            out = cudnn_attention(q, k, v, segments, window)
        else:
            out = blockwise_attention(q, k, v, segments, window, self.cap, block, sinks)
        return out[:, :, :length]

    def _block_size(self, q: Array, window: int | None) -> int:
        length, size = q.shape[2:]
        device = first_device(self.mesh)
        if self.kernel == "xla":
            return min(length, 64 if device.platform == "cpu" else 512)
        if self.kernel == "cudnn":
            return 2  # it takes a mask only at even lengths
        reach = (window or length) if self.long_examples else 0
        return self.block or block_size(length, size, q.dtype.itemsize, reach, device.device_kind)

    def checked(self, head_size: int, dtype: np.dtype, has_sinks: bool = False) -> "Attention":
        """This, if it agrees with the XLA path on a small input, gradients too. Else the XLA path."""
        fallback = replace(self, kernel="xla")
        if self.kernel == "xla":
            return self
        try:
            results = zip(*(one._probe(head_size, dtype, has_sinks) for one in (self, fallback)), strict=True)
            error = np.max([np.linalg.norm(ours - right) / np.linalg.norm(right) for ours, right in results])
            problem = None if error <= SELF_CHECK_TOLERANCE else f"it differs from XLA's by {error:.2g}"
        except Exception as failure:  # kernels refuse hardware, shapes and types with errors of every kind
            problem = (str(failure) or repr(failure)).splitlines()[0]
        if problem is None:
            return self
        warn(f"{self.kernel} attention failed its start-up check: {problem}. Using the slower XLA path.")
        return fallback

    def _probe(self, head_size: int, dtype: np.dtype, has_sinks: bool) -> list[np.ndarray]:
        random = np.random.default_rng(0)
        q, k, v, d_out = (random.normal(size=(1, heads, 256, head_size)) for heads in (4, 2, 2, 4))
        q *= (self.cap or 4) / 2 / math.sqrt(head_size)  # scores that reach the cap
        segments: Any = np.repeat([[1, 2, 3, 0]], [150, 7, 90, 9], axis=1).astype(np.int32)

        @jax.jit
        def run(q: Array, k: Array, v: Array, d_out: Array) -> tuple[Array, ...]:
            sinks = [jnp.arange(2.0, 6.0)] if has_sinks else []
            out, backward = jax.vjp(
                lambda q, k, v, *sinks: self.on_one_device(q, k, v, segments, 40, *sinks), q, k, v, *sinks
            )
            return out, *backward(d_out)

        return [np.asarray(x, np.float32) for x in run(*(x.astype(dtype) for x in (q, k, v, d_out)))]


def _with_whole_heads(x: Array, parts: int) -> Array:
    """Keys or values, with each head repeated until `parts` devices can each have whole ones."""
    copies = parts // math.gcd(x.shape[1], parts)
    return jnp.repeat(x, copies, axis=1) if copies > 1 else x
