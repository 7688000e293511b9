"""Splash visits the blocks that a batch needs, and no others."""

import re

import jax
import numpy as np
import pytest
from jax.experimental import pallas

from kithara_lite.ops import block_tables as tables_module
from kithara_lite.ops.attention import Attention
from kithara_lite.ops.block_tables import block_size, block_tables, most_partners, most_visits
from kithara_lite.ops.blockwise_attention import earliest_visible
from kithara_lite.ops.splash import splash_attention
from tests.ops.test_attention import assert_same, dense_attention, one_device, random_case, with_gradients
from tests.support.kernel_memory import SMEM_LIMIT, VMEM_LIMIT, kernel_memory


def packed(*lengths):
    return np.repeat(np.arange(1, len(lengths) + 1, dtype=np.int32), lengths)


def test_the_tables_hold_each_needed_block_once_and_no_other():
    random, length, block = np.random.default_rng(0), 48, 4
    distance, own = np.subtract.outer(np.arange(length), np.arange(length)), np.arange(length // block)
    for window in (None, 1, 4, 5, 6, 19, 100):
        steps = most_partners(length, block, window)
        tables = jax.jit(lambda ids: block_tables(earliest_visible(ids, window)[0], block, steps))  # noqa: B023
        for rate in (0, *random.random(40) ** 3):
            segments = np.cumsum(random.random(length) < rate)
            visible = np.equal.outer(segments, segments) & (distance >= 0) & (distance < (window or length))
            needed = visible.reshape(len(own), block, len(own), block).any((1, 3))
            for table, expected in zip(
                jax.device_get(tables(segments[None])), (needed, needed.T), strict=True
            ):
                visits = np.zeros(needed.shape, int)
                np.add.at(visits, (own[:, None], table.partner), table.visits)
                np.testing.assert_array_equal(visits, expected)
                assert expected[own[:, None], table.partner].all()  # nor is another block fetched
            most = most_visits(length, block, window)
            assert needed.sum() <= most if rate else needed.sum() == most


def test_each_batch_gets_its_own_blocks_from_one_program(monkeypatch):
    plain, visits = pallas.pallas_call, {}

    def counting(*arguments, name, **options):
        def call(partners, is_visited, *rest):
            jax.debug.callback(lambda count: visits.update({name.split("_")[2]: count}), is_visited.sum())
            return plain(*arguments, name=name, **options)(partners, is_visited, *rest)

        return call

    monkeypatch.setattr(pallas, "pallas_call", counting)
    q, k, v, _ = random_case(0, 2, 512, heads=2, kv_heads=1)
    attend = Attention(one_device(), "splash", block=128)
    run = jax.jit(lambda ids: with_gradients(lambda *qkv: attend(*qkv, ids, None), q, k, v))
    program = run.lower(jax.ShapeDtypeStruct((2, 512), np.int32)).compile()
    for rows, blocks in [([packed(512), packed(512)], 20), ([packed(128, 250, 134), packed(*[64] * 8)], 10)]:
        segments = np.stack(rows)
        expected = with_gradients(lambda *qkv: dense_attention(*qkv, segments, None, None), q, k, v)  # noqa: B023
        assert_same(program(segments), expected)
        jax.effects_barrier()
        assert visits == dict.fromkeys(("fwd", "dq", "dkv"), blocks)


@pytest.mark.parametrize(("window", "visits"), [(None, 10), (100, 7)])
def test_the_kernels_declare_the_flops_of_a_row_that_is_one_example(window, visits):
    q, k, v, segments = random_case(0, 3, 512)
    attend = Attention(one_device(), "splash", block=128)
    program = jax.make_jaxpr(jax.grad(lambda *qkv: attend(*qkv, segments, window).sum(), (0, 1, 2)))(q, k, v)
    product = 3 * 4 * visits * 2 * 128 * 128 * 16
    declared = sorted(map(int, re.findall(r"flops=(\d+)", str(program))))
    assert declared == [2 * product, 3 * product, 4 * product]


def test_rows_of_any_length_get_large_blocks_and_little_padding():
    assert [block_size(length, 128, 2, length) for length in (6000, 10000, 20000, 80000)] == [1024] * 4
    assert [block_size(2048, size, 2, 2048) for size in (128, 256, 512)] == [1024, 512, 256]
    for length in range(513, 30000, 37):
        block = block_size(length, 128, 2, length)
        assert block in (384, 512, 1024) and -length % block <= min(length / 2, 1023)


@pytest.mark.parametrize(("window", "entries"), [(None, 256), (200, 384)])
def test_queries_that_are_split_over_calls_give_dense_attention(window, entries, monkeypatch):
    monkeypatch.setattr(tables_module, "_TABLE_ENTRIES", entries)
    q, k, v, _ = random_case(0, 2, 384, heads=2, kv_heads=1)
    segments = np.stack([packed(384), packed(128, 10, 246)])
    found = with_gradients(lambda *qkv: splash_attention(*qkv, segments, window, None, 128, True), q, k, v)
    assert_same(found, with_gradients(lambda *qkv: dense_attention(*qkv, segments, window, None), q, k, v))


def memory_needed(rows, length, size, dtype, cap, block=None):
    block = block or block_size(length, size, np.dtype(dtype).itemsize, length)
    shapes = [((rows, 2, length + -length % block, size), dtype), ((rows, length + -length % block), "int32")]
    q, segments = (jax.ShapeDtypeStruct(*one) for one in shapes)
    gradient = jax.grad(lambda *arrays: splash_attention(*arrays, None, cap, block).sum(), (0, 1, 2))
    traced = jax.jit(gradient).trace(q, q, q, segments)
    return kernel_memory(traced.lower(lowering_platforms=("tpu",)).as_text())


@pytest.mark.parametrize(
    "case",
    [
        (1, 80000, 128, "bfloat16", 50.0),
        (1, 640000, 128, "bfloat16", None),
        (1, 4096, 64, "float32", 50.0),
        (4, 131072, 256, "float32", 50.0),
        (1, 150000, 512, "bfloat16", None),
    ],
)
def test_every_kernel_fits_in_vector_and_scalar_memory(case):
    kernels = memory_needed(*case)
    assert {one.name.split("_")[2] for one in kernels} == {"fwd", "dq", "dkv"}
    assert all(one.fits for one in kernels), kernels


def test_the_count_sees_blocks_and_tables_that_are_too_large(monkeypatch):
    assert max(one.vmem for one in memory_needed(1, 2048, 64, "float32", None, block=2048)) > VMEM_LIMIT
    monkeypatch.setattr(tables_module, "_TABLE_ENTRIES", 2**30)
    assert max(one.smem for one in memory_needed(1, 80000, 64, "bfloat16", None, block=128)) > SMEM_LIMIT
