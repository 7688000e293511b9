"""Keras optimizers make the updates that they make under plain Keras, with sharded state."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from keras import optimizers
from keras.optimizers import schedules

from kithara_lite.checkpointing.files import flatten
from kithara_lite.config.schema import MeshConfig
from kithara_lite.errors import UserError
from kithara_lite.parallel.mesh import build_mesh
from kithara_lite.parallel.sharding import abstract_array
from kithara_lite.training.optimizers import as_optax, last_learning_rate
from kithara_lite.training.state import abstract_state

SHAPES = {"embed_tokens.weight": (8, 4), "layers.norm.weight": (2, 4), "layers.q_proj.weight": (2, 8, 4)}


class Halving(schedules.LearningRateSchedule):
    """Like most users' own schedules, it has no get_config."""

    def __call__(self, step):
        return 0.1 * 0.5 ** keras.ops.cast(step, "float32")


def sparing_norms():
    optimizer = optimizers.AdamW(0.01, weight_decay=2.0, global_clipnorm=3.0)
    optimizer.exclude_from_weight_decay(var_names=["norm"])
    return optimizer


OPTIMIZERS = {
    "adamw": sparing_norms,
    "amsgrad": lambda: optimizers.Adam(
        schedules.CosineDecay(0.0, 3, warmup_target=0.1, warmup_steps=1), amsgrad=True
    ),
    "sgd": lambda: optimizers.SGD(Halving(), momentum=0.8, nesterov=True, clipnorm=1.5),
    "no state": lambda: optimizers.SGD(0.1, clipvalue=0.3),
    "adafactor": lambda: optimizers.Adafactor(0.05),
    "lion": lambda: optimizers.Lion(0.01, weight_decay=0.5),
    "lamb": lambda: optimizers.Lamb(0.01),
    "nadam": lambda: optimizers.Nadam(0.01),
    "muon": lambda: optimizers.Muon(0.01),
}


def draw(seed):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


def by_layer(weights):
    """As a KerasHub model holds them: a variable for each layer."""
    parts = {"token_embedding": weights["embed_tokens.weight"]}
    for name in list(SHAPES)[1:]:
        parts |= {f"{name}_{index}": part for index, part in enumerate(weights[name])}
    return parts


def under_keras(optimizer, steps):
    variables = [keras.Variable(value, name=name) for name, value in by_layer(draw(0)).items()]
    rates = []
    for step in range(1, steps + 1):
        rates.append(float(keras.ops.convert_to_tensor(optimizer.learning_rate)))
        optimizer.apply([jnp.asarray(one) for one in by_layer(draw(step)).values()], variables)
    return [one.numpy() for one in variables], rates


def under_optax(optimizer, steps, jit=jax.jit):
    wrapped, weights, rates = as_optax(optimizer), draw(0), []
    state, update = jit(wrapped.init)(weights), jit(wrapped.update)
    for step in range(1, steps + 1):
        changes, state = update(draw(step), state, weights)
        weights = optax.apply_updates(weights, changes)
        rates.append(float(last_learning_rate(state)))
    return list(by_layer(jax.device_get(weights)).values()), rates


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates_and_logged_rates_are_those_of_plain_keras(name):
    optimizer = OPTIMIZERS[name]()
    found, rates = under_optax(optimizer, 4)
    assert not optimizer.built
    expected, expected_rates = under_keras(optimizer, 4)
    np.testing.assert_allclose(rates, expected_rates, rtol=1e-6)
    for ours, theirs, first in zip(found, expected, by_layer(draw(0)).values(), strict=True):
        assert np.abs(theirs - first).max() > 1e-3
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6)


def test_updates_near_the_rounding_error_lose_nothing_on_the_way():
    found, _ = under_optax(optimizers.SGD(3e-7), 3, jit=lambda function: function)
    expected, _ = under_keras(optimizers.SGD(3e-7), 3)
    for ours, theirs, first in zip(found, expected, by_layer(draw(0)).values(), strict=True):
        assert (theirs != first).any()
        np.testing.assert_array_equal(ours, theirs)


def test_state_is_sharded_like_its_weight_and_has_fixed_names():
    mesh = build_mesh(MeshConfig(fsdp=4, tensor=2))
    weight = abstract_array((2, 16, 8), ("layer", "mlp", "hidden"), jnp.float32, mesh)
    for _ in range(2):  # Keras names the second optimizer adamw_1 or so
        state = flatten(abstract_state(as_optax(optimizers.AdamW()), {"layers.w": weight}, mesh).optimizer)
        assert list(state) == ["AdamW_00.layers.w", "AdamW_01.layers.w", "count", "learning_rate"]
        assert state["AdamW_00.layers.w"].sharding == state["AdamW_01.layers.w"].sharding == weight.sharding


def test_an_exclusion_that_matches_nothing_is_reported_once(capsys):
    optimizer = optimizers.AdamW()
    optimizer.exclude_from_weight_decay(var_names=["gamma"])
    for _ in range(2):
        jax.eval_shape(as_optax(optimizer).init, draw(0))
    assert capsys.readouterr().err.count("matches no trained weight") == 1


def test_what_would_have_no_effect_is_refused():
    variable, by_list, used = keras.Variable(np.ones(2, np.float32)), optimizers.AdamW(), optimizers.SGD()
    by_list.exclude_from_weight_decay(var_list=[variable])
    used.apply([jnp.ones(2)], [variable])
    for optimizer, reason in [
        (optimizers.Adam(use_ema=True), "use_ema"),
        (optimizers.Adam(gradient_accumulation_steps=2), "batch_size"),
        (optimizers.Adam(loss_scale_factor=8.0), "scales the loss"),
        (optimizers.LossScaleOptimizer(optimizers.Adam()), "inner_optimizer"),
        (by_list, "var_names"),
        (used, "a new one"),
        ("adamw", "optax or Keras"),
    ]:
        with pytest.raises(UserError, match=reason):
            as_optax(optimizer)
