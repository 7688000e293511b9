"""A new adapter's first values, and the tokens whose rows it has to learn."""

import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kithara_lite.models.network import Weights

# A token that pretraining never saw has an embedding near zero, or the same one as every other such token.
UNTRAINED_NORM_RATIO = 0.01
UNTRAINED_TWIN_COSINE = 0.998  # SmolLM2-135M's chat tokens score 1.000, and 0.993 once tuned


def initial_factors(abstract: Weights, seed: int) -> Weights:
    """As PEFT starts them: A uniform within 1 / sqrt(inputs), and B zero, so that the model is unchanged."""

    def initial(name: str, target: jax.ShapeDtypeStruct) -> Array:
        bound = target.shape[-1] ** -0.5 if name.endswith("lora_A") else 0.0
        random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        values = random.uniform(-bound, bound, target.shape).astype(target.dtype)
        return jax.make_array_from_callback(target.shape, target.sharding, values.__getitem__)

    return {name: initial(name, target) for name, target in abstract.items()}


def untrained_tokens(table: Array, candidates: Sequence[int]) -> set[int]:
    """Those of the candidates whose rows of table [vocab, hidden] carry no meaning yet."""
    flags = _look_untrained(table, np.array(candidates)).addressable_data(0).tolist()
    return {token for token, is_untrained in zip(candidates, flags, strict=True) if is_untrained}


@jax.jit
def _look_untrained(table: Array, ids: Array) -> Array:
    norms = jnp.linalg.norm(table.astype(jnp.float32), axis=-1)
    products = jnp.einsum("cd,vd->cv", table[ids], table, preferred_element_type=jnp.float32)
    cosines = products / jnp.maximum(norms[ids, None] * norms, 1e-30)
    twin = jnp.where(ids[:, None] == jnp.arange(len(table)), 0, cosines).max(-1)
    return (norms[ids] < UNTRAINED_NORM_RATIO * norms.mean()) | (twin > UNTRAINED_TWIN_COSINE)
