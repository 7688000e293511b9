"""Looking tokens up in a table that is sharded by vocabulary."""

import math
from collections.abc import Mapping
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from kithara_lite.parallel.sharding import FSDP, GATHERED, ROWS, by_rows, padded

_MOST_SHARDS_OF_TOKENS = 8


def goes_by_columns(tokens: int, table_shape: tuple[int, ...], mesh_shape: Mapping[str, int]) -> bool:
    """Whether to reshard the embedding table by columns before the lookup.

    With the table sharded by vocabulary, XLA has each device make a whole vector for every device's tokens,
    which grows with the mesh. Once that is several times a device's part of the table, resharding is cheaper.
    """
    (vocab, hidden), sharers = table_shape, math.prod(mesh_shape[axis] for axis in GATHERED)
    shards = sharers * mesh_shape["tensor"]
    is_many = tokens // mesh_shape["data"] > _MOST_SHARDS_OF_TOKENS * vocab // shards
    return sharers > 1 and hidden % shards == 0 and is_many


def look_up(table: Array, tokens: Array, dtype: Any, mesh: Mesh) -> Array:
    """table [vocab, hidden] and tokens [rows, seq] -> [rows, seq, hidden], split by row and position."""
    if not goes_by_columns(tokens.size, table.shape, mesh.shape):
        return by_rows(table[tokens].astype(dtype), mesh)

    def on_device(columns: Array, tokens: Array) -> Array:
        vectors = lax.all_gather(columns[tokens].astype(dtype), "tensor", axis=2, tiled=True)
        vectors = lax.all_to_all(vectors, "context", split_axis=1, concat_axis=2, tiled=True)
        return lax.all_to_all(vectors, FSDP, split_axis=0, concat_axis=2, tiled=True)

    return jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(PartitionSpec(None, (*GATHERED, "tensor")), PartitionSpec("data")),
        out_specs=PartitionSpec(ROWS, "context"),
        check_vma=False,
    )(table, padded(tokens, 1, mesh.shape["context"]))[:, : tokens.shape[1]]
