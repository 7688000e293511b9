"""What each generation of TPU needs for a fast step. It was read from compiled steps, and never timed."""

import math
from dataclasses import dataclass
from typing import Any

from jax.sharding import Mesh

from kithara_lite.parallel.mesh import first_device
from kithara_lite.parallel.sharding import GATHERED

LONG = 8192  # positions; a wide model's hidden states are then about 64 MiB
# MaxText lists these as needed wherever collectives run on the SparseCore.
_SPARSE_CORE_OPTIONS = {
    "xla_tpu_use_tc_device_shape_on_sc": "true",
    "xla_sc_enable_instruction_fusion": "false",
    "xla_sc_disjoint_spmem": "false",
    "xla_sc_disable_megacore_partitioning": "true",
}


@dataclass(frozen=True)
class Tuning:
    # A wide model's products are cut into tiles that fit the scratch memory, and each tile reads its inputs
    # again. More scratch means fewer tiles, and twice the compile time. The compiler keeps whole arrays in
    # the rest of the 128 MiB of vector memory.
    scratch_kib: int | None = None
    long_scratch_kib: int | None = None  # for activations that are too long to be kept there anyway
    # Left alone, the compiler turns activations on their side to suit RoPE and the heads, and copies them
    # back for the attention kernel. That counts most where products are fast beside memory.
    row_major: bool = False
    # The compiler warns that fusing collectives with products can hang a v6e or give wrong results, and
    # without that it waits for every gather. The SparseCore can run them beside the products instead.
    offloads_collectives: bool = False

    def compiler_options(self, mesh: Mesh, is_wide: bool, positions: int) -> dict[str, Any]:
        """For micro-batches with this many positions a device."""
        options: dict[str, Any] = {}
        scratch_kib = (positions >= LONG and self.long_scratch_kib) or self.scratch_kib
        if scratch_kib and is_wide:
            options["xla_tpu_scoped_vmem_limit_kib"] = scratch_kib
        if self.offloads_collectives and math.prod(mesh.shape[axis] for axis in GATHERED) > 1:
            for collective in ("all_gather", "reduce_scatter", "all_reduce"):
                options[f"xla_tpu_enable_sparse_core_collective_offload_{collective}"] = "true"
            options |= _SPARSE_CORE_OPTIONS
            # No collective matmul: it hides the same traffic, but in thin products and their partial sums.
            for collective in ("all_gather", "reduce_scatter"):
                options[f"xla_tpu_{collective}_collective_matmul_mode"] = "none"
        return options


# By device kind. On the others, as on v5e, the compiler overlaps FSDP's traffic unasked.
_TUNINGS = {
    "TPU v5 lite": Tuning(scratch_kib=32768),
    "TPU v6 lite": Tuning(
        scratch_kib=65536, long_scratch_kib=98304, row_major=True, offloads_collectives=True
    ),
}


def tuning_for(mesh: Mesh) -> Tuning:
    return _TUNINGS.get(first_device(mesh).device_kind, Tuning())
