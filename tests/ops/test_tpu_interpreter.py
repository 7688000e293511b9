"""Our TPU kernels on Pallas's model of a TPU, which finds races between two cores and reads out of bounds,
and fills fresh memory with NaN. Each of the three is shown a planted fault."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas
from jax.experimental.pallas import tpu

from kithara_lite.ops import block_tables, splash
from kithara_lite.ops.grouped_matmul import Kernel, grouped_matmul
from kithara_lite.self_test import reference
from tests.ops.test_attention import assert_same, dense_attention, random_case, with_gradients

STRICT = tpu.InterpretParams(
    detect_races=True, num_cores_or_threads=2, out_of_bounds_reads="raise", uninitialized_memory="nan"
)
SCRATCH = r"\[\(slice\([\d, ]*\), slice\([\d, ]*\)\)\]"


def races(printed):
    """Those that JAX 0.10 printed. Its splash declares its scratch as outputs that nothing reads, and
    both cores write those. Only they have two axes."""
    return [one for one in printed.split("RACE DETECTED")[1:] if not re.search(SCRATCH, one)]


@pytest.fixture(autouse=True)
def fresh_interpreter():
    yield
    tpu.reset_tpu_interpret_mode_state()


def attend(q, k, v, segments, window=150):
    return splash.splash_attention(q, k, v, segments, window, 5.0, 128, STRICT)


def forward_pass(window):
    """Each fault has a window of its own, so that no test is given another's trace."""
    return np.asarray(attend(*random_case(0, 1, 256, heads=2, kv_heads=1), window))


def test_splash_is_sound_with_its_queries_split_over_calls(monkeypatch, capsys):
    monkeypatch.setattr(block_tables, "_TABLE_ENTRIES", 256)
    q, k, v, segments = random_case(0, 1, 384, heads=2, kv_heads=1)
    found = with_gradients(lambda *qkv: attend(*qkv, segments), q, k, v)
    assert_same(found, with_gradients(lambda *qkv: dense_attention(*qkv, segments, 150, 5.0), q, k, v))
    assert not races(capsys.readouterr().out)


def test_megablox_is_sound_with_an_empty_group_and_unused_rows(capsys):
    random, sizes = np.random.default_rng(0), np.array([100, 0, 70], np.int32)
    x, matrices, d_out = (
        random.normal(size=one).astype("f") for one in [(200, 128), (3, 1152, 128), (200, 1152)]
    )
    out, backward = jax.vjp(
        lambda *both: grouped_matmul(Kernel("megablox", STRICT), False, *both, sizes), x, matrices
    )
    d_x, d_matrices = backward(d_out)
    expected = reference.grouped(x[:170], matrices, d_out[:170], np.repeat(range(3), sizes))
    assert_same((out[:170], d_x[:170], d_matrices), expected)
    assert "RACE DETECTED" not in capsys.readouterr().out


def test_a_table_that_names_a_block_past_the_end_is_found(monkeypatch):
    def shifted(*arguments):
        return [one._replace(partner=one.partner + 1) for one in block_tables.block_tables(*arguments)]

    monkeypatch.setattr(splash, "block_tables", shifted)
    with pytest.raises(Exception, match="Out-of-bounds"):
        forward_pass(151)


def test_two_cores_that_write_one_block_are_found(monkeypatch, capsys):
    plain = pallas.BlockSpec

    def with_one_head(shape, index_map, **options):
        is_output = index_map.__name__ == "out_index_map"
        return plain(shape, (lambda head, i, *_: (0, i, 0)) if is_output else index_map, **options)

    monkeypatch.setattr(pallas, "BlockSpec", with_one_head)
    try:
        forward_pass(152)
    except jax.errors.JaxRuntimeError as error:  # JAX 0.12 raises what 0.10 prints
        print(error)
    assert races(capsys.readouterr().out)


def test_a_kernel_that_does_not_clear_its_sums_is_found(monkeypatch):
    when = pallas.when

    def never_at_the_start(condition):
        return lambda step: None if step.__name__ == "init" else when(condition)(step)

    monkeypatch.setattr(pallas, "when", never_at_the_start)
    assert jnp.isnan(forward_pass(153)).any()
