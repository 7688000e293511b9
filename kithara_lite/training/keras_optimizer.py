"""A Keras optimizer behind optax's interface, so that its state is made sharded like any other."""

from typing import Any

import jax.numpy as jnp
import optax

from kithara_lite.errors import UserError
from kithara_lite.models.keras_backend import keras
from kithara_lite.models.network import Weights


def as_optax(optimizer: Any) -> optax.GradientTransformation:
    if isinstance(optimizer, optax.GradientTransformation):
        return optimizer
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise UserError(
            f"optimizer is a {type(optimizer).__name__}. Pass one from optax or Keras, such as "
            "optax.adamw(2e-4) or keras.optimizers.AdamW(2e-4)."
        )
    for setting, reason in {
        "gradient_accumulation_steps": "give the Dataloader a batch_size, which accumulates by token",
        "loss_scale_factor": "the trainer scales the loss itself in float16",
        "use_ema": "the average would never reach the model",
    }.items():
        if getattr(optimizer, setting, None):
            raise UserError(f"The Keras optimizer's {setting} can't be used here: {reason}.")
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        raise UserError("Pass the inner optimizer: the trainer scales the loss itself in float16.")

    def init(weights: Weights) -> dict[str, Any]:
        built, slots = _build(optimizer, weights)
        state: dict[str, Any] = {"learning_rate": jnp.zeros((), jnp.float32)}
        for (group, name), variable in zip(slots, built.variables, strict=True):
            state.setdefault(group, {})[name] = variable.value
        return state

    def update(gradients: Any, state: Any, weights: Any = None) -> tuple[Weights, dict[str, Any]]:
        built, slots = _build(optimizer, weights)
        names, before = sorted(weights), [state[group][name] for group, name in slots]
        with keras.StatelessScope(
            list(zip(built.variables, before, strict=True)), initialize_variables=False
        ):
            new_state: dict[str, Any] = {"learning_rate": jnp.asarray(built.learning_rate, jnp.float32)}
        updated, after = built.stateless_apply(
            before, [gradients[n] for n in names], [weights[n] for n in names]
        )
        for (group, name), value in zip(slots, after, strict=True):
            new_state.setdefault(group, {})[name] = value
        return {name: value - weights[name] for name, value in zip(names, updated, strict=True)}, new_state

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]


def _build(optimizer: Any, weights: Weights) -> tuple[Any, list[tuple[str, str]]]:
    """A copy of the optimizer, built while tracing, and for each of its variables a kind and an owner."""
    built = type(optimizer).from_config(optimizer.get_config())
    for exclusion in (
        "_exclude_from_weight_decay_pattern",
        "_exclude_from_weight_decay",
        "_exclude_from_weight_decay_cache",
    ):
        if hasattr(optimizer, exclusion):  # not part of its config
            setattr(built, exclusion, getattr(optimizer, exclusion))
    names = sorted(weights)
    built.build([keras.Variable("zeros", weights[name].shape, "float32", name=name) for name in names])
    slots = []
    for index, variable in enumerate(built.variables):
        owner = max((name for name in names if variable.name.startswith(name)), key=len, default=None)
        slots.append(
            (variable.name.removeprefix(owner), owner) if owner else ("shared", f"{index}_{variable.name}")
        )
    return built, slots
