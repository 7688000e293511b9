"""The chunked delta rule against the token-by-token one, in float64 NumPy with its gradients written out."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from kithara_lite.config.schema import MeshConfig
from kithara_lite.ops.delta_rule import CHUNK, DeltaInputs, delta_rule, delta_step
from kithara_lite.parallel.mesh import build_mesh
from kithara_lite.parallel.sharding import ROWS
from kithara_lite.self_test import kernels, reference
from kithara_lite.self_test.trial import run_check

LENGTH = 2 * CHUNK + 22
NAMES = ("memories", "output", *DeltaInputs._fields)


def mesh_of(fsdp=1, context=1, tensor=1):
    config = MeshConfig(fsdp=fsdp, context=context, tensor=tensor)
    return build_mesh(config, jax.devices()[: fsdp * context * tensor])


def draw(seed, heads=3):
    """Two rows. Examples start anywhere, and often beside a chunk's edge."""
    random, gates = np.random.default_rng(seed), (2, LENGTH, heads, 2)
    q, k = random.normal(size=(2, *gates[:3], 8))
    v, d_out = random.normal(size=(2, *gates, 5))
    log_decay = -np.exp(random.normal(size=gates) + random.uniform(-7, 1, gates[2:]))
    starts = random.random(gates[:2]) < random.choice([0, 0.02, 0.5])
    starts[:, [CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, -1]] = random.random((2, 5)) < 0.3
    ends = np.array([[0, CHUNK - 1, random.integers(LENGTH)], [CHUNK, LENGTH - 1, random.integers(LENGTH)]])
    return DeltaInputs(q, k, v, log_decay, random.random(gates)), d_out, starts, ends


@functools.cache
def chunked(mesh):
    def run(tokens, d_out, starts, ends):
        out, backward, memories = jax.vjp(
            lambda tokens: delta_rule(tokens.afresh_at(starts), mesh, ends), tokens, has_aux=True
        )
        return memories, out, *backward(d_out)[0]

    return jax.jit(run)


def assert_agrees(mesh, tokens, d_out, starts, ends):
    rows = [reference.delta_rule(*row) for row in zip(*tokens, d_out, starts, strict=True)]
    memories, *rest = map(np.stack, zip(*rows, strict=True))
    expected = [memories[np.arange(2)[:, None], ends], *rest]
    for name, ours, right in zip(NAMES, chunked(mesh)(tokens, d_out, starts, ends), expected, strict=True):
        np.testing.assert_allclose(ours, right, rtol=0, atol=1e-5 * np.abs(right).max(), err_msg=name)


@pytest.mark.parametrize("seed", range(12))
def test_chunks_give_the_outputs_memories_and_gradients_of_single_tokens(seed):
    assert_agrees(mesh_of(), *draw(seed))


def test_keys_that_are_all_alike_and_never_fade_lose_no_precision():
    tokens, d_out, starts, ends = draw(0)
    alike = tokens._replace(k=1 + tokens.k / 20, log_decay=0 * tokens.log_decay, beta=1 - tokens.beta / 100)
    assert_agrees(mesh_of(), alike, d_out, starts & False, ends)


def test_a_slight_decay_after_a_huge_one_loses_no_precision():
    tokens, *rest = draw(1)
    tokens.log_decay[:, ::16], tokens.log_decay[:, 70] = -900, -np.inf
    assert_agrees(mesh_of(), tokens, *rest)


@pytest.mark.parametrize("seed", range(4))
def test_an_example_changes_no_bit_of_its_neighbours(seed):
    (tokens, d_out, starts, ends), other = draw(seed), draw(seed + 100)[0]
    first, last = np.sort(np.random.default_rng(seed).choice(np.arange(1, LENGTH), 2, replace=False))
    starts[:, [first, last]] = True
    before = jax.device_get(chunked(mesh_of())(tokens, d_out, starts, ends))
    for ours, others in zip(tokens, other, strict=True):
        ours[:, first:last] = others[:, first:last]
    for old, new in zip(before[1:], chunked(mesh_of())(tokens, d_out, starts, ends)[1:], strict=True):
        np.testing.assert_array_equal(*(np.delete(x, np.s_[first:last], axis=1) for x in (old, new)))
    assert not np.array_equal(old, new)


def test_a_step_goes_on_from_the_chunks_memory():
    tokens, d_out, starts, ends = draw(2)
    ends[:], starts[:, 100] = 99, (False, True)
    memories, out, *_ = chunked(mesh_of())(tokens, d_out, starts, ends)
    token = jax.tree.map(lambda x: jnp.asarray(x[:, 100:101]), tokens.afresh_at(starts))
    np.testing.assert_allclose(jax.jit(delta_step)(memories[:, 0], token)[0], out[:, 100:101], atol=1e-6)


def test_three_heads_on_four_devices_give_the_same():
    assert_agrees(mesh_of(2, 2, 2), *draw(3))


def test_the_context_axis_trades_positions_for_heads_and_gathers_no_row():
    mesh = mesh_of(2, 2, 2)
    split = NamedSharding(mesh, PartitionSpec(ROWS, "context", "tensor"))
    tokens = jax.tree.map(lambda x: np.float32(x[:, : 2 * CHUNK]), draw(0, heads=4)[0])
    rule = jax.jit(lambda tokens: delta_rule(tokens, mesh)[0], in_shardings=split, out_shardings=split)
    text = rule.lower(tokens).compile().as_text()
    assert set(re.findall(r"(all-[a-z-]+|collective-permute)\(", text)) == {"all-to-all"}


def test_the_backward_pass_keeps_a_memory_and_an_inverse_for_each_chunk():
    tokens = jax.tree.map(lambda x: np.float32(x[:, : 2 * CHUNK]), draw(0)[0])
    _, backward = jax.eval_shape(lambda x: jax.vjp(lambda x: delta_rule(x, mesh_of())[0], x), tokens)
    kept = sum(x.size for x in jax.tree.leaves(backward)) - sum(x.size for x in tokens)
    chunks = tokens.beta.size // CHUNK
    assert 0 < kept <= (chunks + 4) * CHUNK**2 + chunks * 8 * 5  # a few masks besides


def test_the_self_test_passes_and_fails_if_examples_see_each_other(monkeypatch):
    check = functools.partial(kernels.chunked_delta_rule, length=LENGTH, size=16)
    assert run_check("delta", check).status == "passed"
    monkeypatch.setattr(DeltaInputs, "afresh_at", lambda self, starts: self)
    assert "the output: off by" in run_check("delta", check).note
