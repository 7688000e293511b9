"""A new adapter's first values, and the tokens whose rows it has to learn."""

import zlib
from collections.abc import Sequence
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kithara_lite.models.network import Weights
from kithara_lite.models.spec import LoraSpec, ModelSpec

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


def changes_nothing(adapter: Weights) -> bool:
    """Whether every B factor is zero, as in a new adapter."""
    factors = [weight for name, weight in adapter.items() if name.endswith("lora_B")]
    return not _any_set(factors).addressable_data(0).item()


def token_rows(spec: ModelSpec, lora: LoraSpec | None, weights: Weights, ids: Sequence[int]) -> Weights:
    """These tokens' present rows, as the weights of an adapter that trains them."""
    return {one.rows_name: one.values(weights)[np.array(ids)].astype(np.float32) for one in spec.tables(lora)}


def untrained_tokens(spec: ModelSpec, frozen: Weights, candidates: Sequence[int]) -> set[int]:
    """Those of the candidates whose rows of the embedding or the head carry no meaning yet."""
    flags = [_look_untrained(frozen[table.table_name], np.array(candidates)) for table in spec.tables()]
    return {token for one in flags for token in compress(candidates, one.addressable_data(0).tolist())}


@jax.jit
def _any_set(arrays: list[Array]) -> Array:
    return jnp.stack([array.any() for array in arrays]).any()


@jax.jit
def _look_untrained(table: Array, ids: Array) -> Array:
    norms = jnp.linalg.norm(table.astype(jnp.float32), axis=-1)
    products = jnp.einsum("cd,vd->cv", table[ids], table, preferred_element_type=jnp.float32)
    cosines = products / jnp.maximum(norms[ids, None] * norms, 1e-30)
    twin = jnp.where(ids[:, None] == jnp.arange(len(table)), 0, cosines).max(-1)
    return (norms[ids] < UNTRAINED_NORM_RATIO * norms.mean()) | (twin > UNTRAINED_TWIN_COSINE)
