"""The attention that GPUs run, on host devices. cuDNN's two calls get a dense stand-in."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

from kithara_lite import UserError
from kithara_lite.config.schema import MeshConfig
from kithara_lite.ops.attention import Attention
from kithara_lite.parallel.mesh import build_mesh
from kithara_lite.parallel.replicas import on_each_replica, replica_mesh
from kithara_lite.parallel.sharding import replicated
from kithara_lite.self_test import reference
from tests.ops.test_attention import one_device, random_case

LIMITS = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}


def _scores(q, k, bias, mask_type):
    scores = q.astype("float32") @ jnp.repeat(k, q.shape[1] // k.shape[1], 1).mT + bias
    is_hidden = ~np.tri(q.shape[2], dtype=bool) & (mask_type == cudnn.MaskType.CAUSAL)
    return jnp.where(is_hidden, -jnp.inf, scores)


def _forward(q, k, v, bias, *_, mask_type, layout, scale, **options):
    assert (layout, scale, options["is_training"]) == (cudnn.AttentionLayout.BNTH.value, 1, True)
    scores = _scores(q, k, bias, mask_type)
    out = jax.nn.softmax(scores) @ jnp.repeat(v, q.shape[1] // v.shape[1], 1)
    return out.astype(q.dtype), jax.nn.logsumexp(scores, -1)


def _backward(q, k, v, bias, *rest, mask_type, layout, scale, **_):
    """As flash attention's: the weights come from the logsumexp that it is given."""
    assert (layout, scale) == (cudnn.AttentionLayout.BNTH.value, 1)
    logsumexp, out, d_out = (x.astype("float32") for x in rest[6:])
    weights = jnp.exp(_scores(q, k, bias, mask_type) - logsumexp[..., None])
    keys, values = (jnp.repeat(x, q.shape[1] // k.shape[1], 1) for x in (k, v))
    d_scores = weights * (d_out @ values.mT - (out * d_out).sum(-1, keepdims=True))
    d_k, d_v = (
        x.reshape(*k.shape[:2], -1, *k.shape[2:]).sum(2) for x in (d_scores.mT @ q, weights.mT @ d_out)
    )
    return [x.astype(q.dtype) for x in (d_scores @ keys, d_k, d_v)]


def stand_in(monkeypatch, name, function):
    kernel = jax.extend.core.Primitive(name)
    kernel.multiple_results = True
    kernel.def_effectful_abstract_eval(getattr(cudnn, name).abstract_eval)
    mlir.register_lowering(kernel, mlir.lower_fun(function))
    monkeypatch.setattr(cudnn, name, kernel)


@pytest.fixture
def dense_cudnn(monkeypatch):
    stand_in(monkeypatch, "_dot_product_attention_fwd_p", _forward)
    stand_in(monkeypatch, "_dot_product_attention_bwd_p", _backward)


def assert_as_numpy(attend, dtype, window, cap=None, sinks=None, rows=2, heads=4):
    """For `attend(q, k, v, segments, sinks)`, with its gradients."""
    *arrays, segments = random_case(3, rows, 250, heads)
    q, k, v, d_out = (x.astype(dtype) for x in (*arrays, np.cos(7 * arrays[0])))

    @jax.jit
    def run(q, k, v, sinks):
        out, backward = jax.vjp(lambda *inputs: attend(*inputs[:3], segments, inputs[3]), q, k, v, sinks)
        return jax.tree.leaves([out, backward(d_out)])

    by_row = zip(*(x.astype(np.float32) for x in (q, k, v, d_out)), segments, strict=True)
    expected = [
        np.stack(x) for x in zip(*(reference.attention(*x, window, cap, sinks) for x in by_row), strict=True)
    ]
    expected[4:] = [d_sinks.sum(0) for d_sinks in expected[4:]]
    for ours, right in zip(run(q, k, v, sinks), expected, strict=True):
        assert np.linalg.norm(np.asarray(ours, np.float32) - right) < LIMITS[dtype] * np.linalg.norm(right)


@pytest.mark.parametrize(
    ("kernel", "dtype", "window", "cap", "has_sinks"),
    [
        ("xla", "float32", 66, 2.0, True),
        ("xla", "bfloat16", None, 5.0, False),
        ("xla", "float16", 65, None, True),
        ("cudnn", "bfloat16", None, None, True),
        ("cudnn", "float16", 66, None, False),
    ],
)
def test_blocks_are_joined_into_dense_attention(kernel, dtype, window, cap, has_sinks, dense_cudnn):
    attention = Attention(one_device(), kernel, cap, block=64, fixed_loops=True)
    sinks = np.array([6, -90, 9, 3], np.float32) if has_sinks else None
    assert_as_numpy(lambda *x: attention(*x[:4], window, x[4]), dtype, window, cap, sinks)


def test_layers_with_unlike_windows_need_no_branch_on_a_mesh():
    attention = Attention(build_mesh(MeshConfig(context=2, tensor=2)), "xla", block=64, fixed_loops=True)

    def attend(choice, q, k, v, segments, sinks):
        return attention.with_one_of((None, 20), choice, q, k, v, segments=segments, sinks=sinks)

    assert_as_numpy(partial(jax.jit(attend), 1), "float32", 20, heads=6)
    program = jax.jit(attend).lower(1, *random_case(0, 2, 250), None).as_text()
    assert "stablehlo.case" not in program


def test_cudnn_runs_on_replicas_that_accumulate_apart(dense_cudnn):
    mesh = build_mesh(MeshConfig(data=2, fsdp=2), jax.devices()[:4])
    own = replica_mesh(mesh)
    on_replicas = on_each_replica(partial(Attention(own, "cudnn", block=128), window=None), own)

    def attend(q, k, v, segments, _):
        out = on_replicas(q, k, v, segments).reshape(q.shape)
        return jax.lax.with_sharding_constraint(out, replicated(mesh))

    assert_as_numpy(attend, "bfloat16", None, rows=4)


def traced_for_a_gpu(kernel, length, policy=None):
    attend = jax.checkpoint(
        partial(Attention(one_device(), kernel, fixed_loops=True), window=None), policy=policy
    )
    q, segments = (
        jax.ShapeDtypeStruct((3, 2, length, 64), "bfloat16"),
        jax.ShapeDtypeStruct((3, length), "int32"),
    )
    gradient = jax.value_and_grad(lambda *arrays: attend(*arrays).sum(), (0, 1, 2))
    return jax.jit(gradient).trace(q, q, q, segments)


def cudnn_calls(traced):
    """The forward ones and the backward ones."""

    def names(jaxpr):
        inner = (name for one in jax.extend.core.subjaxprs(jaxpr) for name in names(one))
        return [*(str(equation.params.get("kernel")) for equation in jaxpr.eqns), *inner]

    found = names(traced.jaxpr.jaxpr)
    return [found.count(f"dot_product_attention_{one}") for one in ("fwd", "bwd")]


def test_cudnns_forward_pass_is_not_repeated_where_remat_keeps_attention():
    keeps = jax.checkpoint_policies.save_only_these_names("attention")
    assert cudnn_calls(traced_for_a_gpu("cudnn", 192, keeps)) == [1, 1]
    assert cudnn_calls(traced_for_a_gpu("cudnn", 192)) == [2, 1]


def test_cudnn_is_asked_for_no_gradient_of_the_mask():
    program = traced_for_a_gpu("cudnn", 192).lower(lowering_platforms=("cuda",)).as_text()
    (backward,) = [line for line in program.splitlines() if "fmhaScaleBiasSoftmaxBackward" in line]
    operands, _, results = backward.rpartition("->")
    assert "3x1x192x192" in operands
    assert "192x192" not in results and results.count("3x2x192x64") == 3


@pytest.mark.parametrize(("kernel", "block"), [("cudnn", 2048), ("xla", 512)])
def test_a_long_row_has_no_loop_of_unknown_length_and_no_array_of_its_length_squared(kernel, block):
    program = str(traced_for_a_gpu(kernel, 32768).jaxpr)
    assert f"{block},{block}]" in program and "32768,32768" not in program and "while[" not in program


@pytest.mark.parametrize(
    ("capability", "dtype", "head_size", "cap", "kernel"),
    [
        ("7.5", "float16", 64, None, "xla"),
        ("8.6", "bfloat16", 128, None, "cudnn"),
        ("8.9", "bfloat16", 256, None, "xla"),
        ("9.0", "bfloat16", 256, None, "cudnn"),
        ("10.0", "bfloat16", 256, None, "cudnn"),
        ("9.0", "bfloat16", 512, None, "xla"),
        ("9.0", "bfloat16", 100, None, "xla"),
        ("9.0", "bfloat16", 128, 50.0, "xla"),
        ("9.0", "float32", 128, None, "xla"),
        ("gfx942", "bfloat16", 128, None, "xla"),
    ],
)
def test_the_kernel_is_chosen_by_the_card(capability, dtype, head_size, cap, kernel):
    mesh = SimpleNamespace(devices=np.array([SimpleNamespace(platform="gpu", compute_capability=capability)]))
    model = (mesh, jnp.dtype(dtype), [SimpleNamespace(head_size=head_size, cap=cap)], None)
    assert Attention.chosen("auto", *model) == Attention(mesh, kernel, fixed_loops=True)
    if kernel == "xla":
        with pytest.raises(UserError, match="cudnn needs"):
            Attention.chosen("cudnn", *model)


def test_the_start_up_check_keeps_cudnn_unless_it_ignores_the_given_logsumexp(
    dense_cudnn, monkeypatch, capsys
):
    def faulty(q, k, v, bias, *rest, mask_type, **options):
        own = jax.nn.logsumexp(_scores(q, k, bias, mask_type), -1)
        return _backward(q, k, v, bias, *rest[:6], own, *rest[7:], mask_type=mask_type, **options)

    attention = Attention(one_device(), "cudnn", block=128, fixed_loops=True)
    assert attention.checked(16, jnp.dtype("bfloat16"), has_sinks=True) == attention
    stand_in(monkeypatch, "_dot_product_attention_bwd_p", faulty)
    assert attention.checked(16, jnp.dtype("bfloat16")) == replace(attention, kernel="xla")
    assert "differs from XLA's" in capsys.readouterr().err
