"""Bidirectional attention inside an image, on every kernel, against a mask that is written out in NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kithara_lite.config.schema import MeshConfig
from kithara_lite.ops import attention as attention_module
from kithara_lite.ops import block_tables as tables_module
from kithara_lite.ops.attention import Attention
from kithara_lite.ops.block_tables import block_tables, most_ahead, most_partners, most_visits
from kithara_lite.ops.blockwise_attention import Sight, Spans, blockwise_attention
from kithara_lite.parallel.mesh import build_mesh
from kithara_lite.self_test import kernels, reference
from kithara_lite.self_test.trial import run_check
from tests.ops.test_attention import assert_same, one_device, random_case
from tests.ops.test_gpu_attention import dense_cudnn  # noqa: F401


def assert_as_numpy(attention, window):
    """The first row has an image over three blocks of 128, and the second one that an example's end cuts."""
    q, k, v, _ = random_case(0, 2, 375, heads=2, kv_heads=1)
    segments = 1 + np.stack([np.arange(375) >= 300, np.arange(375) >= 130]).astype(np.int32)
    images = np.zeros_like(segments)
    images[0, 120:270], images[0, 270:280], images[1, :3], images[1, 100:140] = 1, 2, 1, 2
    d_out = np.cos(7 * q)

    @jax.jit
    def run(q, k, v, spans):
        out, backward = jax.vjp(lambda *qkv: attention(*qkv, segments, window, spans=spans), q, k, v)
        return out, *backward(d_out)

    rows = zip(q, k, v, d_out, segments, images, strict=True)
    expected = [reference.attention(*row[:5], window, None, images=row[5]) for row in rows]
    assert_same(run(q, k, v, Spans(images, 150)), map(np.stack, zip(*expected, strict=True)))


def test_the_xla_path_attends_both_ways_with_context_parallelism():
    assert_as_numpy(Attention(build_mesh(MeshConfig(context=2), jax.devices()[:4]), "xla"), 40)


@pytest.mark.parametrize(("window", "cap"), [(None, None), (300, 3.0)])
def test_a_cpu_attends_to_a_long_span_one_key_head_at_a_time(window, cap):
    """The span crosses the edge between two blocks. Each pair of heads shares its keys, and has sinks."""
    q, k, v, _ = random_case(0, 2, 1100, size=8)
    segments = 1 + np.stack([np.arange(1100) >= 900, np.arange(1100) >= 50]).astype(np.int32)
    images, sinks, d_out = np.zeros_like(segments), np.arange(4, dtype=np.float32), np.cos(7 * q)
    images[0, 100:700], images[1, 500:1100] = 1, 1
    attention = Attention(one_device(), "xla", cap)
    assert attention.block_size(1100, 8, q.dtype, window, 600) == 552

    @jax.jit
    def run(*given):
        out, backward = jax.vjp(
            lambda q, k, v, sinks: attention(q, k, v, segments, window, sinks, spans=Spans(images, 600)),
            *given,
        )
        return out, *backward(d_out)

    rows = zip(q, k, v, d_out, segments, images, strict=True)
    *expected, d_sinks = zip(
        *(reference.attention(*row[:5], window, cap, sinks, row[5]) for row in rows), strict=True
    )
    assert_same(run(q, k, v, sinks), [*map(np.stack, expected), sum(d_sinks)])


@pytest.mark.parametrize(("kernel", "window"), [("xla", 40), ("cudnn", None)])
@pytest.mark.usefixtures("dense_cudnn")
def test_a_gpus_blocks_attend_both_ways(kernel, window):
    assert_as_numpy(Attention(one_device(), kernel, block=128, fixed_loops=True), window)


@pytest.mark.slow
@pytest.mark.parametrize(("window", "entries"), [(None, 2**17), (40, 256)])
def test_splash_attends_both_ways_in_one_call_or_several(window, entries, monkeypatch):
    monkeypatch.setattr(tables_module, "_TABLE_ENTRIES", entries)
    assert_as_numpy(Attention(one_device(), "splash", block=128), window)


@pytest.mark.parametrize(("window", "span"), [(None, 48), (3, 10)])
def test_the_tables_hold_each_needed_block_once_and_no_other(window, span):
    random, length, block = np.random.default_rng(0), 48, 4
    distance, own = np.subtract.outer(np.arange(length), np.arange(length)), np.arange(length // block)
    steps = min(most_partners(length, block, window) + most_ahead(length, block, span), len(own))

    @jax.jit
    def tables(segments, images):
        earliest, latest = Sight.of(segments[None], window, Spans(images[None], span))
        return block_tables(earliest[0], block, steps, 0, latest[0])

    for rate in random.random(40) ** 4:
        segments = np.cumsum(random.random(length) < rate)
        images = np.repeat(np.arange(length), random.integers(1, span + 1, length))[:length]
        is_known = (distance >= 0) | np.equal.outer(images, images) & (images > 0)
        visible = np.equal.outer(segments, segments) & is_known & (distance < (window or length))
        needed = visible.reshape(len(own), block, len(own), block).any((1, 3))
        for table, expected in zip(jax.device_get(tables(segments, images)), (needed, needed.T), strict=True):
            visits = np.zeros(needed.shape, int)
            np.add.at(visits, (own[:, None], table.partner), table.visits)
            np.testing.assert_array_equal(visits, expected)
        assert needed.sum() <= most_visits(length, block, window, span)


@pytest.mark.slow
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_kernel_that_stays_causal_fails_the_self_test_and_is_replaced(is_causal, monkeypatch):
    def kernel(*arguments):
        return blockwise_attention(*arguments[:6], 128, None, None if is_causal else arguments[9])

    monkeypatch.setattr(attention_module, "splash_attention", kernel)
    row = run_check("images", partial(kernels.attention, kernel="splash", size=16, length=256, image=70))
    assert row.status == ("failed" if is_causal else "passed")
    checked = Attention(one_device(), "splash").checked(16, jnp.dtype("float32"), has_spans=True)
    assert checked.kernel == ("xla" if is_causal else "splash")
