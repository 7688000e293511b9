"""Dropless routing for a mixture of experts, with expert parallelism: tokens go to their experts and back.

A pick is one token's choice of one expert. Each device sorts its own picks by expert, and where the experts
are split over devices, an all-to-all carries each pick to its expert's device. There is no capacity factor,
so poor load balancing costs time and changes no result.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from kithara_lite.parallel.sharding import ROWS, TOKENS, padded, row_shards

SLACK = 2  # an all-to-all has room for this many times the picks that even routing would send

# (weights, x [picks, width] sorted by expert, routing weights [picks, 1], picks for each expert) -> like x
Experts = Callable[[Any, Array, Array, Array], Array]


class Routing(NamedTuple):
    chosen: Array  # [..., top]: experts' numbers. Their count, one past the last, stands for none
    weights: Array  # [..., top]: the routing weights, in float32


def through_experts(
    experts: Experts, weights: Any, x: Array, routing: Routing, mesh: Mesh, owners: tuple[str, ...]
) -> Array:
    """x [rows, seq, width] -> each token's experts' results, summed by its routing weights.

    Every weight is [experts, ...]. They stay split over the mesh axes `owners`, and tokens travel to them.
    """
    (rows, length), count = x.shape[:2], len(jax.tree.leaves(weights)[0])
    devices = math.prod(mesh.shape[axis] for axis in owners)

    def even(array: Array) -> Array:
        return padded(padded(array, 0, row_shards(mesh)), 1, mesh.shape["context"])

    def own_part(array: Array) -> Array:
        """The devices of the tensor axis all hold the same tokens, so each routes a part of them."""
        flat = padded(array.reshape(-1, array.shape[-1]), 0, parts := mesh.shape["tensor"])
        return flat.reshape(parts, -1, array.shape[-1])[lax.axis_index("tensor")] if parts > 1 else flat

    def on_device(weights: Any, x: Array, from_none: Array, routing_weights: Array) -> Array:
        own = own_part(x), Routing(own_part(from_none) + count, own_part(routing_weights))
        local = partial(_locally, partial(experts, weights), count // devices)
        result = _exchanged(local, count, owners, *own) if devices > 1 else local(*own)
        return lax.all_gather(result, "tensor", tiled=True)[: math.prod(x.shape[:2])].reshape(x.shape)

    tokens = PartitionSpec(ROWS, "context")
    arrays = (x, routing.chosen - count, routing.weights)  # so that padding with zeros picks no expert
    return jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(PartitionSpec(owners or None), tokens, tokens, tokens),
        out_specs=tokens,
        check_vma=False,
    )(weights, *map(even, arrays))[:rows, :length]


def _locally(experts: Callable[..., Array], count: int, x: Array, routing: Routing) -> Array:
    """For x [tokens, width], through `count` experts that are all on this device."""
    order, places, sizes = _sorted(routing.chosen, count)
    places = jnp.where(routing.chosen < count, places, len(order))
    rows, weights = _sent(x, routing.weights, order, places)
    return _moved(experts(rows, weights, sizes), places, order[:, None] // places.shape[1])


def _exchanged(
    local: Callable[..., Array], count: int, owners: tuple[str, ...], x: Array, routing: Routing
) -> Array:
    """Expert parallelism, for x [tokens, width]: each pick goes to its expert's device and back.

    A buffer for the worst case would be mostly empty. So the buffer is smaller, and the picks that it has no
    room for go in further rounds, which are skipped if there are none.
    """
    devices, (tokens, top) = lax.axis_size(owners), routing.chosen.shape
    each, picks = count // devices, tokens * top
    most = tokens * min(top, each)  # for one device
    room = min(-(-SLACK * picks // devices), most)
    owner = routing.chosen // each
    order, places, sizes = _sorted(owner, devices)
    starts = jnp.cumsum(sizes) - sizes
    trade = partial(lax.all_to_all, axis_name=owners, split_axis=0, concat_axis=0, tiled=True)

    def one_round(first: Array) -> Array:
        rank, ranks = places - starts[owner] - first, first + jnp.arange(room)
        slots = jnp.where(
            (owner < devices) & (rank >= 0) & (rank < room), owner * room + rank, devices * room
        )
        held = jnp.where(ranks < sizes[:, None], order[starts[:, None] + ranks], picks).ravel()
        chosen = (routing.chosen.ravel() % each).at[held].get(mode="fill", fill_value=each)
        rows, weights = _sent(x, routing.weights, held, slots)
        results = local(trade(rows), Routing(trade(chosen[:, None]), trade(weights)))
        return _moved(trade(results), slots, held[:, None] // top)

    if room == most:
        return jax.checkpoint(one_round)(jnp.int32(0))  # half of its buffers are empty, so none is kept
    longest = lax.pmax(sizes.max(), (*TOKENS, "tensor"))  # every device takes the same branch

    @jax.checkpoint  # or the gradient would keep every round's buffers
    def if_needed(first: Array) -> Array:
        return lax.cond(first < longest, one_round, lambda _: jnp.zeros_like(x), first)

    firsts = jnp.arange(0, most, room)
    return lax.scan(lambda total, first: (total + if_needed(first), None), jnp.zeros_like(x), firsts)[0]


def _sorted(keys: Array, count: int) -> tuple[Array, Array, Array]:
    """Sort the picks by their keys [tokens, top]. Returns the picks in that order [picks], each pick's place
    in it [tokens, top], and how many picks have each key [count]."""
    order = jnp.argsort(keys.ravel())
    sizes = (keys.reshape(-1, 1) == jnp.arange(count)).sum(0, dtype=jnp.int32)
    return order, jnp.argsort(order).reshape(keys.shape), sizes


def _sent(x: Array, weights: Array, picks: Array, places: Array) -> tuple[Array, Array]:
    """A row of x and a routing weight for each of `picks`. `places` [tokens, top] is their inverse."""
    rows = _moved(x, picks[:, None] // places.shape[1], places)
    return rows, _moved(weights.reshape(-1, 1), picks[:, None], places.reshape(-1, 1))


@jax.custom_vjp
def _moved(x: Array, sources: Array, inverse: Array) -> Array:
    """Row i is the sum of x's rows `sources[i]`, where one past the end is zero. `inverse[j]` lists the rows
    that x's row j is in, so that the gradient is a gather too: TPUs scatter slowly."""
    first, *rest = (x.at[column].get(mode="fill", fill_value=0) for column in jnp.unstack(sources, axis=1))
    return sum(rest, first.astype(jnp.float32)).astype(x.dtype) if rest else first


_moved.defvjp(
    lambda x, sources, inverse: (_moved(x, sources, inverse), (inverse, sources)),
    lambda tables, d_out: (_moved(d_out, *tables), None, None),
)
