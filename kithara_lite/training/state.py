"""Everything that an update changes, in one pytree that is sharded from the moment it exists."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.sharding import Mesh

from kithara_lite.models.network import Weights
from kithara_lite.parallel.sharding import abstract_array, replicated

FIRST_LOSS_SCALE = 2.0**15
LOSS_SCALE_PATIENCE = 1000


@struct.dataclass
class LossScale:
    """Lifts float16 gradients out of underflow. It halves on overflow, and doubles after a calm stretch."""

    value: Array
    calm_steps: Array

    def after(self, finite: Array) -> "LossScale":
        calm_steps = jnp.where(finite, self.calm_steps + 1, 0)
        factor = jnp.where(finite, jnp.where(calm_steps == LOSS_SCALE_PATIENCE, 2.0, 1.0), 0.5)
        return LossScale(jnp.maximum(self.value * factor, 1.0), calm_steps % LOSS_SCALE_PATIENCE)


@struct.dataclass
class TrainState:
    """Checkpoints store the arrays under these fields' names, so they can't be renamed."""

    step: Array  # updates so far, skipped ones included
    weights: Weights  # the trained ones, in float32
    optimizer: Any
    loss_scale: LossScale  # used in float16 alone, but always there, so that a run can change hardware
    skipped_in_a_row: Array  # not counting float16's search for its loss scale


def first_state(optimizer: optax.GradientTransformation, weights: Weights) -> TrainState:
    zero = jnp.zeros((), jnp.int32)
    return TrainState(
        zero, weights, optimizer.init(weights), LossScale(jnp.float32(FIRST_LOSS_SCALE), zero), zero
    )


def abstract_state(
    optimizer: optax.GradientTransformation, weights: Weights, mesh: Mesh, offload: bool = False
) -> TrainState:
    """Shapes and shardings. A moment is sharded like the weight that it belongs to."""

    def place(path: tuple, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        weight = weights.get(getattr(path[-1], "key", ""))
        if weight is not None and weight.shape == leaf.shape:
            sharding = weight.sharding
        elif leaf.ndim:
            sharding = abstract_array(leaf.shape, (None,) * leaf.ndim, leaf.dtype, mesh).sharding
        else:
            sharding = replicated(mesh)
        if offload and path[0].name == "optimizer" and leaf.ndim >= 2:
            sharding = sharding.with_memory_kind("pinned_host")
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map_with_path(place, jax.eval_shape(partial(first_state, optimizer), weights))
