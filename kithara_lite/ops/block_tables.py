"""Which blocks of the score matrix splash visits. The tables are values, so a new batch compiles nothing."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

LONG_EXAMPLE = 2048  # from here on, large blocks waste little at an example's edges


class Table(NamedTuple):
    """Each is [blocks, steps]: what the kernel does for one block, at each step of its inner loop."""

    partner: Array  # the block of the other side to fetch
    visits: Array  # whether to compute with it


def block_size(length: int, head_size: int, number_bytes: int, reach: float, device_kind: str = "") -> int:
    """For tokens that typically see back `reach` positions at most. Large blocks keep the matrix unit busy,
    but must fit in vector memory."""
    roomy = head_size * number_bytes <= 256 and device_kind != "TPU v4"
    largest = 1024 if roomy and min(reach, length) >= LONG_EXAMPLE else 512
    if head_size > 256:  # at 512 by 512, the backward kernel's arrays come to about 14 of its 16 MiB
        largest = 256
    return math.gcd(largest, math.ceil(length / 128) * 128)


def even_block(length: int, largest: int, unit: int) -> int:
    """The block, in whole units, that covers `length` in the fewest blocks with the least padding."""
    return unit * math.ceil(length / math.ceil(length / largest) / unit)


def most_partners(length: int, block: int, window: int | None) -> int:
    """How many key blocks one block of queries can need."""
    return min(math.ceil(length / block), math.ceil(((window or length) - 1) / block) + 1)


def most_visits(length: int, block: int, window: int | None) -> int:
    """The blocks that one head visits in a row that is one example. A packed row takes no more."""
    steps = most_partners(length, block, window)
    return steps * math.ceil(length / block) - steps * (steps - 1) // 2


def block_tables(earliest: Array, block: int, steps: int) -> tuple[Table, Table]:
    """earliest [positions], the first key that each query sees, which never falls -> the table of each query
    block's keys, and that of each key block's queries."""
    first_keys = earliest[::block] // block
    own = jnp.arange(len(first_keys))
    last_queries = (first_keys <= own[:, None]).sum(1) - 1
    return _table(first_keys, own, steps), _table(own, last_queries, steps)


def _table(first: Array, last: Array, steps: int) -> Table:
    """The idle steps come first and name the first block that is needed, so it is fetched once, and early."""
    partner = last[:, None] + jnp.arange(1 - steps, 1)
    return Table(jnp.maximum(partner, first[:, None]), partner >= first[:, None])
