"""Gemma 4's full layers have heads of 512, and as few as one key head."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

from kithara_lite.ops.block_tables import block_size
from kithara_lite.ops.splash import splash_attention
from kithara_lite.self_test import kernels
from kithara_lite.self_test.trial import run_check


@pytest.mark.parametrize("kernel", ["splash", "xla"])
def test_the_output_and_gradients_are_those_of_dense_attention(kernel):
    row = run_check(kernel, partial(kernels.attention, kernel=kernel, size=512, length=512))
    assert row.status == "passed", row.note


def test_splash_takes_smaller_blocks_and_lowers_for_a_tpu():
    assert [block_size(2048, size, 2, reach=2048) for size in (128, 256, 512)] == [1024, 512, 256]
    q, k = (jax.ShapeDtypeStruct((1, heads, 2048, 512), jnp.bfloat16) for heads in (8, 1))

    def total(q, k, v):
        return splash_attention(q, k, v, jnp.ones((1, 2048), int), None, None, 256).sum()

    lowered = jax.jit(jax.grad(total, (0, 1, 2))).trace(q, k, k).lower(lowering_platforms=("tpu",))
    assert lowered.as_text().count("tpu_custom_call") == 3
