"""Checks of ops/, in the 16-bit type that training uses here, against the float32 reference."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh

from kithara_lite.config.schema import MeshConfig
from kithara_lite.ops.attention import Attention
from kithara_lite.ops.loss import Head
from kithara_lite.ops.quantization import dequantize, quantize
from kithara_lite.parallel.mesh import AXES, build_mesh
from kithara_lite.parallel.sharding import replicated
from kithara_lite.self_test import reference
from kithara_lite.self_test.trial import Comparison, Skipped, Trial

# Rounding to bfloat16 gives about 0.005.
TOLERANCE = 0.02


def attention(
    trial: Trial, kernel: str, size: int, length: int, window: int | None = None, cap: float | None = None
) -> Comparison:
    """On each host's first device: grouped heads, and a packed row whose examples cross the blocks' edges."""
    platform = jax.default_backend()
    if kernel == "cudnn" and platform != "gpu":
        raise Skipped("needs a GPU")
    if kernel == "cudnn" and _compute_capability() < 8:
        raise Skipped("needs an NVIDIA GPU of compute capability 8 or more")
    if kernel == "splash" and platform == "gpu":
        raise Skipped("needs a TPU")
    if kernel == "splash" and platform != "tpu":
        trial.note = "interpret mode"
    q, k, v, d_out = _normal(*((heads, length, size) for heads in (4, 2, 2, 4)))
    q *= 2.0 ** round(math.log2((cap or 4) / 2 / math.sqrt(size)))  # scores that reach the cap
    segments = np.searchsorted(length * np.array([0.55, 0.56, 0.97]), np.arange(length)).astype(np.int32)
    segments = (segments + 1) % 4  # the last part is padding
    attend = Attention(_one_device(), kernel, cap)

    def fused(q: Array, k: Array, v: Array, d_out: Array, segments: Array) -> list[Array]:
        out, backward = jax.vjp(lambda *qkv: attend(*qkv, segments, window), q, k, v)  # type: ignore[call-arg]
        return [x[0] for x in (out, *backward(d_out))]

    found = trial.run(fused, *(x[None].astype(_dtype()) for x in (q, k, v, d_out)), segments[None])
    expected = reference.attention(q, k, v, d_out, segments, window, cap)
    return Comparison(("the output", "d_q", "d_k", "d_v"), found, expected, TOLERANCE)


def chunked_loss(trial: Trial, positions: int, sparse: bool = False, cap: float | None = None) -> Comparison:
    """On all the devices, which share the vocabulary: the summed loss, and the one for each position."""
    rows, mesh, random = jax.device_count(), build_mesh(MeshConfig()), np.random.default_rng(1)
    shape = (rows, math.ceil(positions / rows))
    hidden, table = _normal((*shape, 128), (2048, 128))
    table /= 4
    targets = random.integers(len(table), size=shape, dtype=np.int32)
    weights = (random.random(shape) < 0.6).astype(np.float32)
    head = Head(mesh, _dtype(), cap, trained=True, sparse=sparse)

    def fused(hidden: Array, table: Array, targets: Array, weights: Array) -> list[Array]:
        total, gradients = jax.value_and_grad(head.cross_entropy, (0, 1))(hidden, table, targets, weights)
        log_probs, backward = jax.vjp(lambda *both: head.log_probs(*both, targets, weights), hidden, table)  # type: ignore[call-arg]
        return [total, *gradients, -log_probs, *backward(-weights)]

    found = trial.run(fused, hidden.astype(_dtype()), table, targets, weights, out_shardings=replicated(mesh))
    flat = (hidden.reshape(-1, 128), table, targets.ravel(), weights.ravel())
    losses, d_hidden, d_table = reference.cross_entropy(*flat, cap)
    gradients = (d_hidden.reshape(hidden.shape), d_table)
    names = ("the loss", "d_hidden", "d_table", "log_probs", "log_probs' d_hidden", "log_probs' d_table")
    return Comparison(names, found, (losses.sum(), *gradients, losses.reshape(shape), *gradients), TOLERANCE)


def quantized_product(trial: Trial, scheme: str) -> Comparison:
    """On each host's first device: quantizing a matrix, its product, and the gradient that passes through."""
    x, matrix, d_out = _normal((256, 1024), (1024, 512), (256, 512))
    matrix *= 2.0 ** (np.arange(1024) // 64 % 3)[:, None]  # neighbouring blocks need scales of their own

    def fused(x: Array, stored: Any, d_out: Array) -> tuple[Array, ...]:
        out, backward = jax.vjp(lambda x: x @ dequantize(stored, x.dtype), x)
        return out, *backward(d_out)

    stored = jax.jit(quantize, static_argnums=1)(matrix, scheme)
    found = trial.run(fused, x.astype(_dtype()), stored, d_out.astype(_dtype()))
    plain = reference.rounded(matrix, scheme)
    return Comparison(("the product", "d_x"), found, (x @ plain, d_out @ plain.T), TOLERANCE)


def _normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    """Float32 numbers that 16 bits hold exactly, so that both sides get the same input."""
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype(_dtype()).astype(np.float32) for shape in shapes]


def _dtype() -> Any:
    return jnp.dtype("float16" if 0 < _compute_capability() < 8 else "bfloat16")


def _compute_capability() -> int:
    """An NVIDIA GPU's major version, and 0 for any other device."""
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else 0


def _one_device() -> Mesh:
    grid = np.array(jax.local_devices()[:1]).reshape((1,) * len(AXES))
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))
