"""Number formats: which type a run computes in, and why an output came out as NaN or infinite."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from kithara_lite.errors import UserError
from kithara_lite.models.network import Network, Weights
from kithara_lite.parallel.mesh import first_device


def compute_dtype(precision: str) -> np.dtype:
    return jnp.dtype(precision.removeprefix("mixed_"))


def matmul_precision(precision: str, mesh: Mesh) -> AbstractContextManager:
    """Trace inside this for true float32. By default, TPUs multiply it in bfloat16, and GPUs in TF32."""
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


def not_finite(what: str, network: Network, weights: Weights) -> UserError:
    """The error to raise, which tells a damaged weight from an overflow. Every host must call this."""
    is_finite = jax.device_get(_are_finite(weights))
    if damaged := [name for name in weights if not is_finite[name]]:
        others = f" and {len(damaged) - 1} more" if len(damaged) > 1 else ""
        cause = (
            f"there is NaN or infinity among the weights, in {damaged[0]}{others}. Download or copy the "
            "model or adapter again, or take an earlier checkpoint of the run that made it"
        )
        if network.precision == "mixed_float16":
            cause += (
                ". A weight above 65,504 is infinite in float16: for that, set model.precision to float32"
            )
    elif network.precision == "mixed_float16":
        cause = "its activations overflow float16. Set model.precision to mixed_bfloat16 or float32"
    else:
        cause = (
            "its weights are finite, but its activations overflow. If training made it so, train again with "
            "a lower optimizer.learning_rate"
        )
    return UserError(f"The model gives NaN or infinite {what}: {cause}.")


@jax.jit
def _are_finite(weights: Weights) -> dict[str, Array]:
    """A quantized weight is several arrays, of which the scales can be NaN."""
    return {
        name: jnp.stack([jnp.isfinite(part).all() for part in jax.tree.leaves(weight)]).all()
        for name, weight in weights.items()
    }
