"""The grouped matmul and the exchange of tokens, through the self-test's checks against NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

from kithara_lite.ops import dispatch, grouped_matmul
from kithara_lite.self_test import experts
from kithara_lite.self_test.trial import run_check


@pytest.mark.parametrize("kernel", ["loop", "megablox"])
def test_each_group_takes_its_own_matrix_and_unused_rows_reach_nothing(kernel):
    row = run_check(
        kernel, partial(experts.grouped_product, kernel=kernel, inputs=640, outputs=208, rows=300)
    )
    assert row.status == "passed" and row.error < 0.01, row


def test_the_check_fails_if_a_group_takes_a_row_of_the_next(monkeypatch):
    def shifted(*arguments):
        *first, sizes, factors = arguments
        return grouped_matmul.grouped_matmul(*first, sizes + jnp.array([1, 0, -1, 0]), factors)

    monkeypatch.setattr(experts, "grouped_matmul", shifted)
    check = partial(experts.grouped_product, kernel="loop", inputs=640, outputs=16, rows=300)
    assert "the product: off by" in run_check("loop", check).note


@pytest.mark.parametrize("sizes", [None, {"fsdp": 1, "expert": 2, "context": 2, "tensor": 2}])
def test_no_pick_is_dropped_however_many_go_to_one_device(sizes):
    row = run_check("exchange", partial(experts.exchange, sizes=sizes, length=13))
    assert row.status == "passed" and row.error < 0.01, row


def test_the_check_fails_without_the_further_rounds(monkeypatch):
    monkeypatch.setattr(dispatch.lax, "pmax", lambda *_: 1)
    assert "the output: off by" in run_check("exchange", partial(experts.exchange, length=13)).note


@pytest.mark.parametrize(("inputs", "outputs"), [(2048, 1536), (2880, 5760), (14336, 4096), (704, 2816)])
def test_megablox_lowers_for_a_tpu_at_the_sizes_of_real_experts(inputs, outputs):
    def loss(x, matrices, *factors):
        kernel, sizes = grouped_matmul.Kernel("megablox"), jnp.full(8, 500)
        return grouped_matmul.grouped_matmul(kernel, False, x, matrices, sizes, factors).sum()

    shapes = [(4100, inputs), (8, outputs, inputs), (8, 16, inputs), (8, 16, outputs)]
    traced = jax.jit(jax.value_and_grad(loss, range(4))).trace(
        *(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    )
    assert traced.lower(lowering_platforms=("tpu",)).as_text().count("tpu_custom_call") == 9
