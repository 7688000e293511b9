"""Why a model's output has NaN or infinity in it. This is asked only once that has happened."""

import jax
import jax.numpy as jnp
from jax import Array

from kithara_lite.errors import UserError
from kithara_lite.models.network import Network, Weights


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
