"""Which type a run computes in."""

from contextlib import AbstractContextManager, nullcontext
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


def resolve_precision(precision: str, device: Any) -> str:
    """`auto` follows from the kind of device alone, so that it is the same on every run and host."""
    if precision != "auto":
        return precision
    if device.platform == "cpu":
        return "float32"  # few CPUs have fast bfloat16 products, and without them it is far slower
    # NVIDIA's GPUs have bfloat16 from compute capability 8. AMD's report a name here instead.
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return "mixed_float16" if major.isdigit() and int(major) < 8 else "mixed_bfloat16"
