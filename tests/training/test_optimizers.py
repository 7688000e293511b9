import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from kithara_lite.config.schema import OptimizerConfig
from kithara_lite.training.optimizers import build_optimizer, build_schedule, last_learning_rate

WEIGHTS = {
    "layers.mlp.up_proj.weight": jnp.ones((2, 128, 256)),
    "layers.input_layernorm.weight": jnp.ones((2, 128)),
}


def optimizer(**settings):
    return build_optimizer(OptimizerConfig(**{"learning_rate": 0.1, "warmup_steps": 0} | settings), 10)


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("constant", [0, 0.5, 1, 1, 1, 1]),
        ("linear", [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0, 0.5, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_schedules(name, rates):
    schedule = build_schedule(OptimizerConfig(learning_rate=1.0, warmup_steps=2, schedule=name), 6)
    np.testing.assert_allclose(schedule(np.arange(6)), rates, atol=1e-6)


@pytest.mark.parametrize("name", ["adamw", "adafactor", "lion", "sgd"])
def test_decay_follows_the_rate_and_spares_norms(name):
    transform = optimizer(name=name, weight_decay=0.5)
    changes, state = jax.jit(transform.update)(
        optax.tree.zeros_like(WEIGHTS), transform.init(WEIGHTS), WEIGHTS
    )
    np.testing.assert_allclose(changes["layers.mlp.up_proj.weight"], -0.05, rtol=1e-6)
    np.testing.assert_array_equal(changes["layers.input_layernorm.weight"], 0)
    assert last_learning_rate(state) == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("settings", "bytes_a_weight"),
    [({}, 8), ({"momentum_dtype": "bfloat16"}, 6), ({"name": "lion"}, 4), ({"name": "adafactor"}, 0)],
)
def test_the_size_of_the_state(settings, bytes_a_weight):
    state = jax.eval_shape(optimizer(**settings).init, WEIGHTS)
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    assert size / optax.tree.size(WEIGHTS) == pytest.approx(bytes_a_weight, abs=0.1)


def test_adafactor_treats_each_layer_as_optax_treats_a_weight_of_its_own():
    def last_change(transform, weights, gradients):
        state, update = transform.init(weights), jax.jit(transform.update)
        for gradient in gradients:
            change, state = update(gradient, state, weights)
        return change

    stacks = np.random.default_rng(0).normal(size=(2, 2, 128, 256)).astype(np.float32)
    stacks[1, 0] *= 50  # so that one layer alone is clipped
    name, stack = next(iter(WEIGHTS.items()))
    ours = last_change(
        optimizer(name="adafactor", schedule="constant", clip_norm=None),
        {name: stack},
        [{name: one} for one in stacks],
    )
    apart = last_change(
        optax.adafactor(0.1, multiply_by_parameter_scale=False), list(stack), map(list, stacks)
    )
    np.testing.assert_allclose(ours[name], np.stack(apart), rtol=1e-4)
