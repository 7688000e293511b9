"""The config's optimizer and schedule, in optax."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from kithara_lite.config.schema import OptimizerConfig
from kithara_lite.models.network import Weights
from kithara_lite.models.stored import is_stacked


def build_schedule(config: OptimizerConfig, total_steps: int) -> optax.Schedule:
    """The same curves as transformers' schedules of these names."""
    peak, warmup = float(config.learning_rate), int(config.warmup_steps)
    decay_steps = max(total_steps - warmup, 1)
    after_warmup = {
        "cosine": optax.cosine_decay_schedule(peak, decay_steps),
        "linear": optax.linear_schedule(peak, 0.0, decay_steps),
        "constant": optax.constant_schedule(peak),
    }[config.schedule]
    return optax.join_schedules([optax.linear_schedule(0.0, peak, max(warmup, 1)), after_warmup], [warmup])


def build_optimizer(config: OptimizerConfig, total_steps: int) -> optax.GradientTransformation:
    momentum = jnp.dtype(config.momentum_dtype)
    direction = {
        "adamw": optax.scale_by_adam(config.b1, config.b2, config.eps, mu_dtype=momentum),
        "adafactor": optax.chain(optax.scale_by_factored_rms(), optax.stateless(_clip_each_layer)),
        "lion": optax.scale_by_lion(config.b1, config.b2, mu_dtype=momentum),
        "sgd": optax.trace(config.b1, accumulator_dtype=momentum),
    }[config.name]
    # Injected, so that the rate which an update really used is in the state, for the log.
    scale = optax.inject_hyperparams(optax.scale_by_learning_rate, static_args=("flip_sign",))
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
        direction,
        optax.add_decayed_weights(config.weight_decay, mask=_matrices),
        scale(learning_rate=build_schedule(config, total_steps)),
    )


def last_learning_rate(optimizer_state: Any) -> Array | None:
    """The rate of the update that made this state, if the optimizer keeps it."""
    found = optax.tree.get_all_with_path(optimizer_state, "learning_rate")
    return next((value for _, value in found if getattr(value, "shape", None) == ()), None)


def _clip_each_layer(changes: Any, _: Any) -> Weights:
    """Adafactor's limit of 1 on a change's RMS. optax's own would take a stack of layers as one weight."""

    def clipped(change: Array, stacked: bool) -> Array:
        rms = jnp.sqrt(jnp.square(change).mean(tuple(range(stacked, change.ndim)), keepdims=True))
        return change / jnp.maximum(rms, 1)

    return {name: clipped(change, is_stacked(name)) for name, change in changes.items()}


def _matrices(weights: Weights) -> dict[str, bool]:
    return {name: weight.ndim - is_stacked(name) >= 2 for name, weight in weights.items()}
