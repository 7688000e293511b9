"""Attention over packed rows, on the mesh, with the best kernel that the hardware has."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from kithara_lite.console import warn
from kithara_lite.errors import UserError
from kithara_lite.ops.block_tables import LONG_EXAMPLE, block_size, even_block, most_ahead, most_partners
from kithara_lite.ops.blockwise_attention import Sight, Spans, blockwise_attention, head_by_head
from kithara_lite.ops.cudnn import CudnnBlocks, largest_head
from kithara_lite.ops.gpu_attention import Schedule, XlaBlocks, gpu_attention
from kithara_lite.ops.heads import row_major
from kithara_lite.ops.splash import splash_attention
from kithara_lite.parallel.mesh import first_device
from kithara_lite.parallel.sharding import ROWS, padded

# bfloat16 rounding gives about 0.005; a lost mask, window or cap gives more than 0.2.
SELF_CHECK_TOLERANCE = 0.03
# The largest blocks on a GPU. XLA writes a block's scores to memory, and cuDNN only reads its mask.
GPU_BLOCKS = {"xla": 512, "cudnn": 2048}
# Up to this length, a GPU's layers all visit the blocks of the widest window, and so need no branch.
UNBRANCHED_LENGTH = 4096
# A CPU's blocks are small so as to skip much, and smaller still among short examples. Inside a long span
# there is little to skip.
SHORT_WINDOW, LONG_SPAN = 256, 512


@dataclass(frozen=True)
class Attention:
    """Attention's kernel and its settings, for one mesh. Calling it runs the kernel under `shard_map`."""

    mesh: Mesh
    kernel: str  # splash | cudnn | xla
    cap: float | None = None  # the scores' soft cap
    block: int | None = None  # `model.attention_block`
    long_examples: bool = False  # whether the data's typical example has LONG_EXAMPLE tokens or more
    fixed_loops: bool = False  # whether the XLA path takes the GPU's form, in ops/gpu_attention.py

    @classmethod
    def chosen(
        cls, asked: str, mesh: Mesh, dtype: Any, layers: Sequence[Any], block: int | None
    ) -> "Attention":
        """For `model.attention`, and attention layers that each have a `head_size` and a `cap`."""
        device = first_device(mesh)
        suit = not any(one.cap or one.head_size % 8 or one.head_size > largest_head(device) for one in layers)
        has_cudnn = suit and largest_head(device) > 0 and dtype != jnp.float32
        if asked == "cudnn" and not has_cudnn:
            raise UserError(
                "model.attention: cudnn needs an NVIDIA GPU from Ampere on, mixed precision, no soft cap, "
                "and heads in multiples of 8 up to 128, or up to 256 from Hopper on. Use auto."
            )
        best = "splash" if device.platform == "tpu" else "cudnn" if has_cudnn else "xla"
        return cls(
            mesh, best if asked == "auto" else asked, block=block, fixed_loops=device.platform == "gpu"
        )

    def with_one_of(
        self, windows: Sequence[int | None], choice: Array, q: Array, k: Array, v: Array, **others: Any
    ) -> Array:
        """For a scan over layers, in which `choice` says which of the `windows` this layer has."""
        length = q.shape[2]
        if len(windows) > 1 and self.fixed_loops and self.kernel != "splash" and length <= UNBRANCHED_LENGTH:
            reaches = [window or length for window in windows]  # a GPU waits for the host at a branch
            return self(q, k, v, window=max(reaches), narrower=jnp.asarray(reaches)[choice], **others)
        return lax.switch(choice, [partial(self, window=window, **others) for window in windows], q, k, v)

    def __call__(
        self,
        q: Array,
        k: Array,
        v: Array,
        segments: Array,
        window: int | None,
        sinks: Array | None = None,
        narrower: Array | None = None,
        spans: Spans | None = None,
    ) -> Array:
        """q [rows, heads, seq, size], already scaled; k, v [rows, kv_heads, seq, size]; segments [rows, seq].

        A position sees the last `window` positions of its own segment, and the rest of its span if it is in
        one. `sinks` [heads], in float32, are one more score in each softmax, which takes a share of the
        weight and adds no value. `narrower` is a window within `window` that is a value and not a constant,
        for the kernels of a GPU alone.
        """
        length, parts = q.shape[2], self.mesh.shape["context"]
        k, v = (with_whole_heads(x, self.mesh.shape["tensor"]) for x in (k, v))
        heads = PartitionSpec(ROWS, "tensor", "context")
        attend: Callable[..., Array] = self.on_one_device if parts == 1 else self._on_whole_rows
        if sinks is not None:  # each device gets those of the heads that it attends with
            sinks = padded(sinks.reshape(self.mesh.shape["tensor"], -1), 1, parts).ravel()
        q, k, v = (padded(x, 2, parts) for x in (q, k, v))
        return jax.shard_map(
            lambda sinks, q, k, v, ids: attend(q, k, v, ids[0], window, sinks, narrower, ids[1]),
            mesh=self.mesh,
            in_specs=(PartitionSpec(("tensor", "context")), heads, heads, heads, PartitionSpec(ROWS)),
            out_specs=heads,
            check_vma=False,
        )(sinks, q, k, v, _padded_rows((segments, spans), parts))[:, :, :length]

    def _on_whole_rows(self, q: Array, k: Array, v: Array, *others: Any) -> Array:
        """Context parallelism, as in DeepSpeed-Ulysses: an all-to-all trades positions for heads, and another
        trades them back. Each device has whole rows for a few heads, so the work is even under any mask."""
        heads, parts = q.shape[1], self.mesh.shape["context"]
        # If the heads don't divide, each gets its own key head, and heads of zeros fill the last devices.
        k, v = (with_whole_heads(x, heads if heads % parts else parts) for x in (k, v))
        # XLA's CPU backend would lay those zeros out unlike the other heads, and then refuse to trade them.
        pinned = row_major if heads % parts and first_device(self.mesh).platform == "cpu" else lambda x: x
        q, k, v = (
            lax.all_to_all(pinned(padded(x, 1, parts)), "context", 1, 2, tiled=True) for x in (q, k, v)
        )
        out = self.on_one_device(q, k, v, *others)
        return pinned(lax.all_to_all(out, "context", 2, 1, tiled=True))[:, :heads]

    def on_one_device(
        self,
        q: Array,
        k: Array,
        v: Array,
        segments: Array,
        window: int | None,
        sinks: Array | None = None,
        narrower: Array | None = None,
        spans: Spans | None = None,
    ) -> Array:
        length, span = q.shape[2], spans.longest if spans else 1
        block = self.block_size(length, q.shape[3], q.dtype, window, span)
        q, k, v = (padded(x, 2, block) for x in (q, k, v))
        segments, spans = _padded_rows((segments, spans), block)
        if self.kernel == "splash":
            interpret = first_device(self.mesh).platform != "tpu"
            out = splash_attention(q, k, v, segments, window, self.cap, block, interpret, sinks, spans)
        elif self.kernel == "cudnn" or self.fixed_loops:
            kernel = CudnnBlocks() if self.kernel == "cudnn" else XlaBlocks(self.cap)
            schedule = Schedule(
                kernel, block, most_partners(length, block, window), most_ahead(length, block, span)
            )
            sight = Sight.of(segments, window if narrower is None else narrower, spans)
            out = gpu_attention(schedule, q, k, v, sight, sinks)
        elif self._is_long_on_cpu(span):
            out = head_by_head(q, k, v, segments, window, self.cap, block, sinks, spans)
        else:
            out = blockwise_attention(q, k, v, segments, window, self.cap, block, sinks, spans)
        return out[:, :, :length]

    def block_size(
        self, length: int, head_size: int, dtype: np.dtype, window: int | None, span: int = 1
    ) -> int:
        """The positions in a block of queries or of keys. Rows are padded to whole blocks."""
        device = first_device(self.mesh)
        if self.kernel == "splash":
            reach = (window or length) if self.long_examples else 0
            return self.block or block_size(length, head_size, dtype.itemsize, reach, device.device_kind)
        if self.kernel == "cudnn" or self.fixed_loops:
            return even_block(length, self.block or GPU_BLOCKS[self.kernel], 64)
        if self._is_long_on_cpu(span):
            return even_block(length, 1024, 8)
        if device.platform == "cpu":
            return min(length, 32 if window and window <= SHORT_WINDOW else 64)
        return min(length, self.block or 512)

    def _is_long_on_cpu(self, span: int) -> bool:
        return span >= LONG_SPAN and first_device(self.mesh).platform == "cpu"

    def checked(
        self, head_size: int, dtype: np.dtype, has_sinks: bool = False, has_spans: bool = False
    ) -> "Attention":
        """The start-up check. Returns this kernel if its output and gradients agree with the XLA path's on a
        random row, and otherwise warns and returns the XLA path."""
        fallback = replace(self, kernel="xla")
        if self.kernel == "xla":
            return self
        # Two of the largest blocks that any data could ask for: a smaller one may fit where those don't.
        block = replace(self, long_examples=True).block_size(4 * LONG_EXAMPLE, head_size, dtype, None)
        try:
            both = (replace(self, block=block), fallback)
            case = (2 * block, head_size, dtype, has_sinks, has_spans)
            results = zip(*(_probe(one, *case) for one in both), strict=True)
            error = np.max([np.linalg.norm(ours - right) / np.linalg.norm(right) for ours, right in results])
            problem = None if error <= SELF_CHECK_TOLERANCE else f"it differs from XLA's by {error:.2g}"
        except Exception as failure:  # kernels refuse hardware, shapes and types with errors of every kind
            problem = (str(failure) or repr(failure)).splitlines()[0]
        if problem is None:
            return self
        warn(f"{self.kernel} attention failed its start-up check: {problem}. Using the slower XLA path.")
        return fallback


def _probe(
    attention: Attention, length: int, head_size: int, dtype: np.dtype, has_sinks: bool, has_spans: bool
) -> list[np.ndarray]:
    """The output and the gradients for one random row of three examples and padding, with a window."""
    random = np.random.default_rng(0)
    q, k, v, d_out = (random.normal(size=(1, heads, length, head_size)) for heads in (4, 2, 2, 4))
    q *= (attention.cap or 4) / 2 / math.sqrt(head_size)  # scores that reach the cap
    segments: Any = (np.searchsorted([0.59, 0.61, 0.96], np.arange(length)[None] / length) + 1) % 4
    span = length // 5  # one of these crosses the edge between the two blocks
    spans = Spans(jnp.arange(length)[None] // span, span) if has_spans else None

    def attend(q: Array, k: Array, v: Array, sinks: Array | None) -> Array:
        return attention.on_one_device(q, k, v, segments, length // 6, sinks, spans=spans)

    @jax.jit
    def run(q: Array, k: Array, v: Array, d_out: Array) -> tuple[Array, ...]:
        sinks = jnp.arange(2.0, 6.0) + math.log(length / 256) if has_sinks else None
        out, backward = jax.vjp(attend, q, k, v, sinks)
        return out, *jax.tree.leaves(backward(d_out))

    return [np.asarray(x, np.float32) for x in run(*(x.astype(dtype) for x in (q, k, v, d_out)))]


def _padded_rows(arrays: Any, multiple: int) -> Any:
    return jax.tree.map(lambda x: padded(x, 1, multiple), arrays)


def with_whole_heads(x: Array, parts: int) -> Array:
    """Keys or values, with each head repeated until `parts` devices can each have whole ones."""
    copies = parts // math.gcd(x.shape[1], parts)
    return jnp.repeat(x, copies, axis=1) if copies > 1 else x
