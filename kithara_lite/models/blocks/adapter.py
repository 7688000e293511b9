"""A new adapter's first values, and the tokens whose rows it has to learn."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kithara_lite.models.network import Weights


def initial_factors(abstract: Weights, seed: int) -> Weights:
    """As PEFT starts them: A uniform within 1 / sqrt(inputs), and B zero, so that the model is unchanged."""

    def initial(name: str, target: jax.ShapeDtypeStruct) -> Array:
        bound = target.shape[-1] ** -0.5 if name.endswith("lora_A") else 0.0
        random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        values = random.uniform(-bound, bound, target.shape).astype(target.dtype)
        return jax.make_array_from_callback(target.shape, target.sharding, values.__getitem__)

    return {name: initial(name, target) for name, target in abstract.items()}


def changes_nothing(adapter: Weights) -> bool:
    """Whether every B factor is zero, as in a new adapter."""
    factors = [weight for name, weight in adapter.items() if name.endswith("lora_B")]
    return not _any_set(factors).addressable_data(0).item()


@jax.jit
def _any_set(arrays: list[Array]) -> Array:
    return jnp.stack([array.any() for array in arrays]).any()
