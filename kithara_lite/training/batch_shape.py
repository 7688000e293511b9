"""How an update's rows are laid over micro-batches and devices."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kithara_lite.parallel.sharding import ROWS, row_shards

FIELDS = {
    "tokens": jnp.int32,
    "positions": jnp.int32,
    "segments": jnp.int32,
    "targets": jnp.int32,
    "weights": jnp.float32,
}


@dataclass(frozen=True)
class BatchShape:
    mesh: Mesh
    rows: int  # an update's, over all devices
    rows_per_device: int  # at once
    row_length: int
    steps_per_dispatch: int = 1
    extra_fields: tuple[str, ...] = ()  # float32, from the objective
    has_sources: bool = False  # see data/batches/collator.py

    @property
    def rows_per_micro_batch(self) -> int:
        return self.rows_per_device * row_shards(self.mesh)

    @property
    def micro_batches(self) -> int:
        """Of an update. Empty rows fill the last, so any batch size works on any mesh."""
        return math.ceil(self.rows / self.rows_per_micro_batch)

    def abstract(self) -> dict[str, jax.ShapeDtypeStruct]:
        """A dispatch's batches: each field is [steps, micro_batches, rows, seq]."""
        shape = (self.steps_per_dispatch, self.micro_batches, self.rows_per_micro_batch, self.row_length)
        sharding = NamedSharding(self.mesh, PartitionSpec(None, None, ROWS))
        fields = FIELDS | dict.fromkeys(self.extra_fields, jnp.float32)
        fields |= {"sources": jnp.int32} if self.has_sources else {}
        return {name: jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for name, dtype in fields.items()}
