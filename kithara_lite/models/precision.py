"""Which type a run computes in."""

import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from kithara_lite.parallel.mesh import first_device


def compute_dtype(precision: str) -> np.dtype:
    return jnp.dtype(precision.removeprefix("mixed_"))


def matmul_precision(precision: str, mesh: Mesh) -> AbstractContextManager:
    """Trace inside this. Unasked, TPUs multiply float32 in bfloat16, and GPUs in TF32."""
    is_needed = precision == "float32" and first_device(mesh).platform != "cpu"
    return jax.default_matmul_precision("highest") if is_needed else nullcontext()


def resolve_precision(precision: str, device: Any, hidden_size: int) -> str:
    if precision != "auto":
        return precision
    if device.platform == "cpu":
        return "mixed_bfloat16" if _cpu_is_faster_in_bfloat16(hidden_size) else "float32"
    # NVIDIA's GPUs have bfloat16 from compute capability 8. AMD's report a name here instead.
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return "mixed_float16" if major.isdigit() and int(major) < 8 else "mixed_bfloat16"


def _cpu_is_faster_in_bfloat16(size: int) -> bool:
    """Only a clear win counts, so that noise can't flip the choice between runs or hosts."""
    cpuinfo = Path("/proc/cpuinfo")
    has_instructions = cpuinfo.exists() and "bf16" in cpuinfo.read_text()
    if not has_instructions or size < 512 or jax.process_count() > 1:
        return False

    def seconds(dtype: Any) -> float:
        matrix, times = jnp.ones((1024, 1024), dtype), []
        for _ in range(5):
            start = time.perf_counter()
            (matrix @ matrix).block_until_ready()
            times.append(time.perf_counter() - start)
        return min(times)

    return 1.5 * seconds(jnp.bfloat16) < seconds(jnp.float32)
