"""Gradient accumulation under data parallelism: each replica adds up its own micro-batches' gradients, so
that they cross the data axis once an update."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from kithara_lite.parallel.sharding import ROWS

REPLICA = "replica"


def replica_count(mesh: Mesh) -> int:
    return mesh.shape["data"] * mesh.shape.get(REPLICA, 1)


def replica_mesh(mesh: Mesh) -> Mesh:
    """The same devices, as one replica sees them: the data axis has size 1, and a new one takes its place."""
    names = (REPLICA, *mesh.axis_names)
    return Mesh(mesh.devices[:, None], names, axis_types=(AxisType.Auto,) * len(names))


def on_each_replica(function: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """Run a function of arrays [rows, ...] on each replica's own rows, on a `replica_mesh`. Its results
    become [replicas, ...]."""

    def dealt(x: jax.Array) -> jax.Array:
        x = x.reshape(mesh.shape[REPLICA], -1, *x.shape[1:])
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(REPLICA, ROWS)))

    return lambda *arrays: jax.vmap(function, spmd_axis_name=REPLICA)(*jax.tree.map(dealt, arrays))
