"""Sharding rules: how the logical axes of weights and activations map to the mesh's axes."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

FSDP = ("fsdp", "expert")  # the expert parallel axis acts as FSDP for all but the experts' weights
ROWS = ("data", *FSDP)
TOKENS = (*ROWS, "context")  # devices that take different tokens: context parallel splits a row's positions
GATHERED = (*FSDP, "context")  # these split a weight only while it is stored

Axes = tuple[str | None, ...]
Partition = tuple[tuple[str, ...], ...]

RULES: dict[str | None, tuple[str, ...]] = {
    "vocab": (*GATHERED, "tensor"),
    "hidden": GATHERED,
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "experts": ("expert", "tensor", "fsdp", "context"),
}
# And "rows" is ROWS.
ACTIVATION_RULES: dict[str | None, str] = {"positions": "context", "heads": "tensor", "mlp": "tensor"}


def partition(shape: Sequence[int], axes: Sequence[str | None], mesh_shape: Mapping[str, int]) -> Partition:
    """The mesh axes that split each dimension of a stored weight.

    A mesh axis is used once, and only where it divides. When no rule places `fsdp` or `context`, it takes the
    largest dimension that it can, which is also how weights without logical axes are sharded.
    """
    placed: list[tuple[str, ...]] = [() for _ in shape]

    def place(mesh_axis: str, dimension: int) -> None:
        parts = math.prod(mesh_shape[axis] for axis in (*placed[dimension], mesh_axis))
        is_free = not any(mesh_axis in taken for taken in placed)
        if is_free and mesh_shape[mesh_axis] > 1 and shape[dimension] % parts == 0:
            placed[dimension] += (mesh_axis,)

    for dimension, logical in enumerate(axes):
        for mesh_axis in RULES.get(logical, ()):
            place(mesh_axis, dimension)
    for dimension in sorted(range(len(shape)), key=lambda dimension: -shape[dimension]):
        for mesh_axis in GATHERED if axes[dimension] != "layer" else ():
            place(mesh_axis, dimension)
    return tuple(placed)


def weight_sharding(shape: Sequence[int], axes: Sequence[str | None], mesh: Mesh) -> NamedSharding:
    return _sharding(partition(shape, axes, mesh.shape), mesh)


def _sharding(split: Partition, mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*(names or None for names in split)))


def abstract_array(
    shape: Sequence[int], axes: Sequence[str | None], dtype: Any, mesh: Mesh
) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(shape), dtype, sharding=weight_sharding(shape, axes, mesh))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def row_shards(mesh: Mesh) -> int:
    """How many devices take different rows of the global batch."""
    return math.prod(mesh.shape[axis] for axis in ROWS)


def by_rows(x: jax.Array, mesh: Mesh) -> jax.Array:
    """Shard an activation [rows, seq, ...] by row, and by position under context parallelism."""
    positions = "context" if 1 < mesh.shape["context"] <= x.shape[1] else None
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(ROWS, positions)))


def whole_tokens(x: jax.Array, mesh: Mesh) -> jax.Array:
    """Keep all of a replica's tokens [rows, seq, ...] on each of its devices, around a product with a matrix
    that must stay sharded. If the context axis split the tokens there, XLA would gather the matrix. The
    features' split is left open, and so follows the matrix's."""
    spec = PartitionSpec(ROWS, None, *[PartitionSpec.UNCONSTRAINED] * (x.ndim - 2))
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def padded(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    """Pad the end of one axis with zeros, so that it splits into equal parts."""
    widths = [(0, -size % multiple if number == axis else 0) for number, size in enumerate(x.shape)]
    return jnp.pad(x, widths) if x.shape[axis] % multiple else x


def constrained(x: jax.Array, axes: Axes, mesh: Mesh, always: bool = False) -> jax.Array:
    """Split an activation by its logical axes. If only its rows are split, that is left to follow from the
    layer's input, unless `always` is set."""

    def place(size: int, axis: str | None) -> Any:
        parts = mesh.shape.get(ACTIVATION_RULES.get(axis), 1)
        splits = parts > 1 and (size >= parts if axis == "positions" else size % parts == 0)
        return ROWS if axis == "rows" else ACTIVATION_RULES[axis] if splits else None

    places = list(map(place, x.shape, axes))
    if set(places) <= {ROWS, None} and not always:
        return x
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*places)))


def in_use(shape: Sequence[int], axes: Sequence[str | None], mesh_shape: Mapping[str, int]) -> Partition:
    """The mesh axes that still split a weight after FSDP has gathered it: tensor and expert parallelism."""
    whole = {axis: 1 for axis in GATHERED if axis != "expert" or "experts" not in axes}
    return partition(shape, axes, {**mesh_shape, **whole})


def expert_owners(count: int, mesh_shape: Mapping[str, int], as_stored: bool = False) -> tuple[str, ...]:
    """The mesh axes over which devices hold different experts."""
    return (partition if as_stored else in_use)((count,), ("experts",), mesh_shape)[0]


def gathered(weight: jax.Array, axes: Sequence[str | None], mesh: Mesh) -> jax.Array:
    """FSDP: all-gather a weight for use, and reduce-scatter its gradient straight back to the shards."""
    stored = weight_sharding(weight.shape, axes, mesh)
    used = _sharding(in_use(weight.shape, axes, mesh.shape), mesh)

    @jax.custom_vjp
    def gather(x: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(jax.lax.with_sharding_constraint(x, stored), used)

    gather.defvjp(lambda x: (gather(x), None), lambda _, g: (jax.lax.with_sharding_constraint(g, stored),))
    return gather(weight)


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, tree)


def bytes_per_device(tree: Any) -> int:
    """What a tree of arrays, or of abstract arrays, takes on one device."""
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.tree.leaves(tree)
    )


def moved_like(weight: Array, like: ShapeDtypeStruct) -> Array:
    """Reshard a weight to the type and sharding of `like`, with little memory beside the two copies.

    It waits for the result, since a model has more weights than may be queued. See pacing.py.
    """
    return mover(weight.sharding.shard_shape(weight.shape), like)(weight).block_until_ready()


@functools.lru_cache(256)
def mover(shard_shape: tuple[int, ...], like: ShapeDtypeStruct) -> Callable[[Array], Array]:
    """The program for `moved_like`. Left to itself, XLA would gather a whole stack of layers on every device.

    So it goes a layer at a time: first to the splits that gathering alone reaches, and then to the others.
    """
    mesh, spec, is_stack = like.sharding.mesh, like.sharding.spec, like.ndim > 2
    sizes = zip(spec, shard_shape, like.sharding.shard_shape(like.shape), strict=False)
    gathered = [axes if later % now == 0 else None for axes, now, later in sizes]

    def move(x: Array) -> Array:
        x = x.astype(like.dtype)
        for splits in (gathered, list(spec)):
            x = lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*splits[is_stack:])))
        return x

    return jax.jit(lambda x: lax.map(move, x) if is_stack else move(x), out_shardings=like.sharding)
