"""Checks of the grouped matmul, and of the way that tokens take to their experts."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from kithara_lite.config.schema import MeshConfig
from kithara_lite.ops.dispatch import Routing, through_experts
from kithara_lite.ops.grouped_matmul import Kernel, grouped_matmul
from kithara_lite.parallel.mesh import build_mesh
from kithara_lite.parallel.sharding import expert_owners, replicated
from kithara_lite.self_test import reference
from kithara_lite.self_test.kernels import TOLERANCE, _dtype, _normal
from kithara_lite.self_test.trial import Comparison, Skipped, Trial

RANK = 16


def grouped_product(trial: Trial, kernel: str, inputs: int, outputs: int, rows: int = 600) -> Comparison:
    """On each host's first device, with LoRA: groups that cross the tiles' edges, an empty one, and rows in
    none, which hold NaN. The gradient of x is the product in the other orientation."""
    if kernel == "megablox" and jax.default_backend() == "gpu":
        raise Skipped("needs a TPU")
    if interpret := kernel == "megablox" and jax.default_backend() != "tpu":
        trial.note = "interpret mode"
    sizes = (rows * np.array([0.3, 0, 0.01, 0.55])).astype(np.int32)
    shapes = [(len(sizes), *shape) for shape in ((outputs, inputs), (RANK, inputs), (RANK, outputs))]
    x, d_out, matrices, a, b = _normal((rows, inputs), (rows, outputs), *shapes)
    a, used, groups = a / 4, sizes.sum(), np.repeat(np.arange(len(sizes)), sizes)
    out, d_x, d_sum = reference.grouped(x[:used], matrices + b.swapaxes(1, 2) @ a, d_out[:used], groups)
    x[used:], d_out[used:] = np.nan, np.nan

    def fused(sizes: Array, d_out: Array, *inputs: Array) -> tuple[Array, ...]:
        product = partial(grouped_matmul, Kernel(kernel, interpret), False)
        out, backward = jax.vjp(lambda x, matrices, *factors: product(x, matrices, sizes, factors), *inputs)
        d_x, *d_weights = backward(d_out)
        return out[:used], d_x[:used], *d_weights

    found = trial.run(fused, sizes, *(one.astype(_dtype()) for one in (d_out, x, matrices, a, b)))
    expected = (out, d_x, d_sum, b @ d_sum, a @ d_sum.swapaxes(1, 2))
    return Comparison(("the product", "d_x", "d_matrices", "d_A", "d_B"), found, expected, TOLERANCE)


def exchange(trial: Trial, sizes: dict[str, int] | None = None, length: int = 100) -> Comparison:
    """On all the devices. Most picks are for the first device's experts, so they take several rounds."""
    if jax.device_count() == 1:
        raise Skipped("needs two devices or more")
    mesh = build_mesh(MeshConfig(**sizes or {"fsdp": 1, "expert": -1}))
    count, tokens, random = 2 * mesh.size, (mesh.size, length), np.random.default_rng(1)
    x, matrices, d_out, shares = _normal((*tokens, 128), (count, 128, 128), (*tokens, 128), (*tokens, 2))
    chosen = np.argsort(random.random((*tokens, count)))[..., :2]
    chosen[random.random(tokens) < 0.7] = (1, 0)
    chosen[:, -3:] = count  # padding
    kernel, owners = Kernel.for_device(jax.devices()[0], _dtype()), expert_owners(count, mesh.shape)

    def experts(matrices: Array, x: Array, shares: Array, sizes: Array) -> Array:
        return grouped_matmul(kernel, False, (x * shares).astype(x.dtype), matrices, sizes)

    def fused(x: Array, matrices: Array, d_out: Array, shares: Array, chosen: Array) -> tuple[Array, ...]:
        def mix(x: Array, matrices: Array, shares: Array) -> Array:
            return through_experts(experts, matrices, x, Routing(chosen, shares), mesh, owners)

        out, backward = jax.vjp(mix, x, matrices, shares)
        return out, *backward(d_out)

    narrow: list[Any] = [one.astype(_dtype()) for one in (x, matrices, d_out)]
    found = trial.run(fused, *narrow, shares, chosen.astype(np.int32), out_shardings=replicated(mesh))
    expected = reference.mixture(x, matrices, d_out, shares, chosen)
    return Comparison(("the output", "d_x", "d_matrices", "d_weights"), found, expected, TOLERANCE)
