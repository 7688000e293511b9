"""The grouped matmul and the exchange of tokens, through the self-test's checks against NumPy."""

import re
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kithara_lite.ops import dispatch, grouped_matmul
from kithara_lite.self_test import kernels, reference
from kithara_lite.self_test.trial import run_check
from tests.support.kernel_memory import kernel_memory


@pytest.mark.parametrize("kernel", ["loop", "batched", "megablox"])
def test_each_group_takes_its_own_matrix_and_unused_rows_reach_nothing(kernel):
    row = run_check(
        kernel, partial(kernels.grouped_product, kernel=kernel, inputs=640, outputs=208, rows=300)
    )
    assert row.status == "passed" and row.error < 0.01, row


@pytest.mark.parametrize(("rows", "groups", "copied"), [(5, 32, 2), (7, 4, 1), (150, 3, 2), (200, 11, 5)])
def test_a_gpus_fixed_tiles_hold_any_split_of_the_rows(rows, groups, copied, monkeypatch):
    monkeypatch.setattr(grouped_matmul, "_COPIED_NUMBERS", copied * 6 * 8)
    random = np.random.default_rng(rows)
    x, matrices, d_out = (random.normal(size=one) for one in [(rows, 8), (groups, 8, 6), (rows, 6)])

    @jax.jit
    def run(sizes):
        product = partial(grouped_matmul.grouped_matmul, grouped_matmul.Kernel("batched"), True, sizes=sizes)
        out, backward = jax.vjp(product, x, matrices)
        return out, *backward(d_out.astype(out.dtype))

    splits = [random.multinomial(n, random.dirichlet([0.3] * groups)) for n in [rows, rows // 2, 1] * 10]
    for sizes in (*splits, *(rows * np.eye(groups, dtype=int))):
        used, (out, d_x, d_matrices) = sizes.sum(), jax.device_get(run(sizes))
        expected = reference.grouped(x[:used], matrices.mT, d_out[:used], np.repeat(range(groups), sizes))
        for ours, right in zip((out[:used], d_x[:used], d_matrices.mT), expected, strict=True):
            np.testing.assert_allclose(ours, right, atol=1e-4)


@pytest.mark.parametrize(("rows", "groups"), [(16384, 128), (8192, 32), (4096, 8), (131072, 128), (8, 128)])
def test_a_gpu_multiplies_at_most_twice_the_rows_in_loops_of_known_length(rows, groups):
    kernel = grouped_matmul.Kernel.for_device(SimpleNamespace(platform="gpu"), jnp.bfloat16)
    shapes = [((rows, 64), "bfloat16"), ((groups, 256, 64), "bfloat16"), ((groups,), "int32")]
    product = jax.jit(partial(grouped_matmul.grouped_matmul, kernel, False))
    traced = product.trace(*(jax.ShapeDtypeStruct(*one) for one in shapes))
    tiles = re.findall(r"f32\[(\d+),(\d+),256\] = dot_general", str(traced.jaxpr))
    assert rows <= sum(int(count) * int(tile) for count, tile in tiles) <= 2 * rows
    assert "while[" not in str(traced.jaxpr)


def test_the_check_fails_if_a_group_takes_a_row_of_the_next(monkeypatch):
    def shifted(*arguments):
        *first, sizes, factors = arguments
        return grouped_matmul.grouped_matmul(*first, sizes + jnp.array([1, 0, -1, 0]), factors)

    monkeypatch.setattr(kernels, "grouped_matmul", shifted)
    check = partial(kernels.grouped_product, kernel="loop", inputs=640, outputs=16, rows=300)
    assert "the product: off by" in run_check("loop", check).note


@pytest.mark.parametrize("sizes", [None, {"fsdp": 1, "expert": 2, "context": 2, "tensor": 2}])
def test_no_pick_is_dropped_however_many_go_to_one_device(sizes):
    row = run_check("exchange", partial(kernels.exchange, sizes=sizes, length=13))
    assert row.status == "passed" and row.error < 0.01, row


def test_the_check_fails_without_the_further_rounds(monkeypatch):
    monkeypatch.setattr(dispatch.lax, "pmax", lambda *_: 1)
    assert "the output: off by" in run_check("exchange", partial(kernels.exchange, length=13)).note


@pytest.mark.parametrize(("inputs", "outputs"), [(2048, 1536), (2880, 5760), (14336, 4096), (704, 2816)])
def test_megablox_lowers_for_a_tpu_at_the_sizes_of_real_experts(inputs, outputs):
    def loss(x, matrices, *factors):
        kernel, sizes = grouped_matmul.Kernel("megablox"), jnp.full(8, 500)
        return grouped_matmul.grouped_matmul(kernel, False, x, matrices, sizes, factors).sum()

    shapes = [(4100, inputs), (8, outputs, inputs), (8, 16, inputs), (8, 16, outputs)]
    traced = jax.jit(jax.value_and_grad(loss, range(4))).trace(
        *(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    )
    program = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert program.count("tpu_custom_call") == 9
    assert (kernels := kernel_memory(program)) and all(one.fits for one in kernels), kernels
