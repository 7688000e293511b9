"""A weight from one layout to another on the same devices, with little memory beside the two.

Asked to split an array along another axis over fewer devices, XLA first gathers all of it on every device.
For a stack of layers, that is more than a chip holds.
"""

import functools
from collections.abc import Callable

import jax
from jax import Array, ShapeDtypeStruct, lax
from jax.sharding import NamedSharding, PartitionSpec


def moved_like(weight: Array, like: ShapeDtypeStruct) -> Array:
    """A copy in that type and place."""
    return mover(weight.sharding.shard_shape(weight.shape), like)(weight)


@functools.lru_cache(256)
def mover(shard_shape: tuple[int, ...], like: ShapeDtypeStruct) -> Callable[[Array], Array]:
    """It goes a layer at a time: first to the splits that gathering alone reaches, then to the others."""
    mesh, spec, is_stack = like.sharding.mesh, like.sharding.spec, like.ndim > 2
    sizes = zip(spec, shard_shape, like.sharding.shard_shape(like.shape), strict=False)
    gathered = [axes if later % now == 0 else None for axes, now, later in sizes]

    def move(x: Array) -> Array:
        x = x.astype(like.dtype)
        for splits in (gathered, list(spec)):
            x = lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*splits[is_stack:])))
        return x

    return jax.jit(lambda x: lax.map(move, x) if is_stack else move(x), out_shardings=like.sharding)
