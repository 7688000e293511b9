"""Values that layers are given, hand on and give out, held against a plain loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kithara_lite.config.schema import MeshConfig
from kithara_lite.models.blocks.base import Block, Context
from kithara_lite.models.blocks.basic import RMSNorm
from kithara_lite.models.blocks.layer import Branch, Layer
from kithara_lite.models.rope_config import Rope
from kithara_lite.models.spec import LayerKind, ModelSpec
from kithara_lite.models.stack import Stack
from kithara_lite.ops.attention import Attention
from kithara_lite.parallel.mesh import build_mesh

ROLES = ["plain", "giver", "taker", "quiet", "plain", "taker", "quiet", "plain"]


class Step(Block):
    role: str

    def build(self, width):
        pass

    def call(self, x, context):
        return step(self.role, x, context.shared, context.outputs)


def step(role, x, shared, outputs):
    y = jnp.sin(x * shared["input"])
    if role == "giver":
        shared["pair"] = (y, 2 * x)
    if role == "taker":
        y = y * shared["pair"][0] + jnp.cos(shared["pair"][1])
    if role != "quiet":
        outputs["total"] = y.sum((0, 1))
    return y


def stacked(roles, x, inputs, unrolled=False):
    norm, ones = RMSNorm(1e-6), jnp.ones(x.shape[:2], int)
    layers = tuple(LayerKind(Layer((Branch("step", Step(one), None),), norm), Rope((1.0,))) for one in roles)
    stack = Stack(ModelSpec("toy", 8, 3, layers, norm, 8, True), None, np.dtype("float32"), "full", unrolled)
    context = Context(Attention(build_mesh(MeshConfig(), jax.devices()[:1]), "xla"), ones, ones)
    x, _, outputs = stack.bound({}, context)(x, {}, {"input": inputs})
    return x, outputs["total"]


def looped(roles, x, inputs):
    shared, totals = {}, []
    for role, shared["input"] in zip(roles, inputs, strict=True):
        x = x + step(role, x, shared, outputs := {})
        totals += outputs.values()
    return x, jnp.stack(totals)


@pytest.mark.parametrize("unrolled", [False, True])
def test_values_and_gradients_are_those_of_a_plain_loop(unrolled):
    x, *inputs = np.random.default_rng(0).uniform(-1, 1, (9, 2, 4, 3)).astype(np.float32)

    def with_gradients(run):
        results, back = jax.vjp(run, x, np.stack(inputs))
        return *results, *back(results)

    ours = jax.jit(lambda: with_gradients(lambda *both: stacked(ROLES, *both, unrolled)))()
    plain = jax.jit(lambda: with_gradients(lambda *both: looped(ROLES, *both)))()
    for one, other in zip(ours, plain, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5 * np.abs(other).max())


def test_a_name_that_a_repeated_layer_sets_is_refused():
    with pytest.raises(AssertionError, match="More than one layer sets"):
        stacked(["giver", "giver"], jnp.ones((1, 2, 3)), jnp.ones((2, 1, 2, 3)))
