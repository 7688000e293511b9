"""The config's optimizer and schedule, in optax."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from kithara_lite.config.schema import OptimizerConfig
from kithara_lite.models.blocks.base import LoraSpec
from kithara_lite.models.network import Weights
from kithara_lite.models.stored import is_stacked

SMALL_WIDTH, LARGE_WIDTH = 576, 4096  # the hidden sizes of SmolLM2-135M and Llama 3.1 8B


def default_rate(rates: tuple[float, float], width: int, lora: LoraSpec | None) -> float:
    """The peak rate for a model of this hidden size: a power law through a method's two `default_rates`.

    Those are for LoRA at an alpha of 32, with any rank. The product of the two factors grows with alpha times
    the square of the rate, so the rate makes up for another alpha by its square root.
    """
    (small, large), width = rates, min(max(width, SMALL_WIDTH), 2 * LARGE_WIDTH)
    rate = small * (large / small) ** math.log(width / SMALL_WIDTH, LARGE_WIDTH / SMALL_WIDTH)
    return float(f"{rate * math.sqrt(32 / (lora.scale * lora.rank)) if lora else rate / 10:.2g}")


def resolve_optimizer(
    config: OptimizerConfig, total_steps: int, rate: float, stored: Mapping[str, Any]
) -> OptimizerConfig:
    """The same, with numbers in place of `auto`. A resumed run takes them from its `stored` identity."""
    numbers = {"learning_rate": rate, "warmup_steps": min(100, total_steps * 3 // 100)}
    unset = (key for key in numbers if getattr(config, key) == "auto")
    return config.model_copy(update={key: stored.get(f"optimizer.{key}", numbers[key]) for key in unset})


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
