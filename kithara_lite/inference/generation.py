"""Batched generation: one jitted loop on the mesh, compiled once for each bucket of sizes."""

import math
from collections.abc import Collection, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kithara_lite.inference.kv_cache import read_prompts, read_token
from kithara_lite.inference.sampling import Sampling, next_tokens
from kithara_lite.models.decoder import Decoder
from kithara_lite.models.network import Weights
from kithara_lite.models.precision import true_products
from kithara_lite.parallel.sharding import replicated, row_shards

SMALLEST_BUCKET = 32
CACHE_BYTES_PER_DEVICE = 2**29
MOST_ROWS_PER_DEVICE = 32


def generate_tokens(
    decoder: Decoder,
    weights: Weights,
    prompts: Sequence[Sequence[int]],
    limits: Sequence[int],
    stop_ids: Collection[int],
    sampling: Sampling | None = None,
    seed: int = 0,
) -> list[list[int]]:
    """Each prompt's new tokens: at most its limit, and up to and including a stop token."""
    is_stop = np.isin(np.arange(decoder.spec.vocab_size), list(stop_ids))
    room = _bucket(max(limits))
    rows = _rows_at_once(decoder, len(prompts), _bucket(max(map(len, prompts))) + room)
    by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    answers: list[list[int]] = [[] for _ in prompts]
    for first in range(0, len(prompts), rows):
        chosen = by_length[first : first + rows]
        width = _bucket(len(prompts[chosen[-1]]))
        tokens = np.zeros((rows, width), np.int32)
        starts, row_limits, numbers = np.zeros((3, rows), np.int32)  # spare rows keep a limit of 0
        for row, index in enumerate(chosen):
            starts[row], row_limits[row], numbers[row] = width - len(prompts[index]), limits[index], index
            tokens[row, starts[row] :] = prompts[index]
        request = (tokens, starts, row_limits, numbers, is_stop, sampling, np.uint32(seed))
        with true_products(decoder.precision, decoder.mesh):
            new, lengths = jax.device_get(_generate(decoder, room, weights, *request))
        for row, index in enumerate(chosen):
            answers[index] = new[row, : lengths[row]].tolist()
    return answers


@partial(jax.jit, static_argnums=(0, 1))
def _generate(
    decoder: Decoder,
    room: int,
    weights: Weights,
    tokens: Array,
    starts: Array,
    limits: Array,
    numbers: Array,
    is_stop: Array,
    sampling: Sampling | None,
    seed: Array,
) -> tuple[Array, Array]:
    """-> the new tokens [rows, room], and how many of each row's count."""
    rows, width = tokens.shape
    row_keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), numbers)

    def emit(index: Array, logits: Array, new: Array, lengths: Array) -> tuple[Array, Array]:
        chosen = next_tokens(logits, sampling, jax.vmap(jax.random.fold_in, (0, None))(row_keys, index))
        return new.at[:, index].set(chosen), jnp.where(
            is_stop[chosen], jnp.minimum(lengths, index + 1), lengths
        )

    def advance(carry: tuple) -> tuple:
        index, cache, new, lengths = carry
        logits, cache = read_token(decoder, weights, new[:, index - 1], starts, width + index - 1, cache)
        return index + 1, cache, *emit(index, logits, new, lengths)

    logits, cache = read_prompts(decoder, weights, tokens, starts, width + room)
    first = emit(jnp.int32(0), logits, jnp.zeros((rows, room), jnp.int32), limits)
    _, _, *result = jax.lax.while_loop(lambda carry: carry[0] < carry[3].max(), advance, (1, cache, *first))
    return jax.lax.with_sharding_constraint(tuple(result), replicated(decoder.mesh))


def _bucket(size: int, smallest: int = SMALLEST_BUCKET) -> int:
    return max(smallest, 1 << (size - 1).bit_length())


def _rows_at_once(decoder: Decoder, prompts: int, slots: int) -> int:
    spec, shards = decoder.spec, row_shards(decoder.mesh)
    row_bytes = 2 * len(spec.layers) * spec.kv_heads * spec.head_size * slots * decoder.dtype.itemsize
    fitting = max(1, min(MOST_ROWS_PER_DEVICE, CACHE_BYTES_PER_DEVICE // row_bytes))
    return shards * min(fitting, _bucket(math.ceil(prompts / shards), smallest=1))
