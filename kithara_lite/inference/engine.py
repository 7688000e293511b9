"""The one engine for generating and scoring, on the live sharded weights."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kithara_lite.inference.sampling import Sampling, next_tokens
from kithara_lite.models.blocks.base import Context
from kithara_lite.models.decoder import Decoder
from kithara_lite.models.network import Batch, Network, Weights
from kithara_lite.models.precision import matmul_precision
from kithara_lite.models.stack import State
from kithara_lite.parallel.sharding import replicated, row_shards

SMALLEST_BUCKET = 32
STATE_BYTES_PER_DEVICE = 2**29
MOST_ROWS_PER_DEVICE = 32


@dataclass(frozen=True)
class Engine:
    """Every host makes the same calls. Programs are kept by network and shape, so an Engine costs nothing."""

    network: Network  # any network is scored; only a Decoder generates
    weights: Weights

    def log_probs(self, batch: Batch) -> np.ndarray:
        """[rows, seq]: each trained target's log-probability, and 0 elsewhere."""
        return np.asarray(_score(self.network, "log_probs", self.weights, batch))

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        """[rows, seq] -> [rows, seq, vocab], in float32."""
        filled = np.pad(tokens.astype(np.int32), ((0, -len(tokens) % row_shards(self.network.mesh)), (0, 0)))
        positions = np.broadcast_to(np.arange(filled.shape[1]), filled.shape)
        batch = {"tokens": filled, "positions": positions, "segments": np.ones_like(filled)}
        return np.asarray(_score(self.network, "logits", self.weights, batch))[: len(tokens)]

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        limits: Sequence[int],
        stop_ids: Collection[int],
        sampling: Sampling | None = None,
        seed: int = 0,
    ) -> list[list[int]]:
        """Each prompt's new tokens: at most its limit, and up to and including a stop token."""
        decoder = self.network
        assert isinstance(decoder, Decoder)
        is_stop = np.isin(np.arange(decoder.spec.vocab_size), list(stop_ids))
        texts = [list(prompt) for prompt in prompts]
        ends = {number: len(text) + limits[number] for number, text in enumerate(texts)}
        # A text that passes LongRoPE's short length changes from its start, so it is prefilled again.
        switches = sorted({kind.rope.short_length for kind in decoder.spec.layers if kind.rope.short_length})
        for longest in (*switches, max(ends.values())):
            wanted = {number: min(end, longest + 1) - len(texts[number]) for number, end in ends.items()}
            for numbers, room, rows in _batches(decoder, texts, wanted):
                width = _bucket(len(texts[numbers[-1]]))
                tokens, counts = np.zeros((rows, width), np.int32), np.zeros((4, rows), np.int32)
                for row, number in enumerate(numbers):  # spare rows keep a limit of 0
                    length = len(texts[number])
                    counts[:, row] = width - length, wanted[number], number, length - len(prompts[number])
                    tokens[row, width - length :] = texts[number]
                request = (tokens, counts, is_stop, sampling, np.uint32(seed))
                with matmul_precision(decoder.precision, decoder.mesh):
                    new, lengths = jax.device_get(_generate(decoder, room, self.weights, *request))
                for row, number in enumerate(numbers):
                    texts[number] += new[row, : lengths[row]].tolist()
                    if is_stop[texts[number][-1]]:
                        ends[number] = 0
        return [text[len(prompt) :] for prompt, text in zip(prompts, texts, strict=True)]


def prefill(
    decoder: Decoder, weights: Weights, tokens: Array, starts: Array, slots: int
) -> tuple[Array, State]:
    """tokens [rows, seq], padded on the left up to `starts` -> the next token's logits [rows, vocab]."""
    positions = jnp.arange(tokens.shape[1]) - starts[:, None]
    context = Context(decoder.attention, jnp.maximum(positions, 0), (positions >= 0).astype(jnp.int32))
    return decoder.advance(weights, tokens, context, decoder.empty_state(len(tokens), slots))


def decode(
    decoder: Decoder, weights: Weights, tokens: Array, starts: Array, slots: int, slot: Array, state: State
) -> tuple[Array, State]:
    """tokens [rows], which go in `slot` -> the next token's logits [rows, vocab]."""
    filled = (jnp.arange(slots) >= starts[:, None]) & (jnp.arange(slots) <= slot)
    context = Context(decoder.attention, (slot - starts)[:, None], filled.astype(jnp.int32), slot=slot)
    return decoder.advance(weights, tokens[:, None], context, state)


@partial(jax.jit, static_argnums=(0, 1))
def _score(network: Network, what: str, weights: Weights, batch: Any) -> Array:
    with matmul_precision(network.precision, network.mesh):
        scores = getattr(network.predict(weights, batch), what)()
    return jax.lax.with_sharding_constraint(scores, replicated(network.mesh))


@partial(jax.jit, static_argnums=(0, 1))
def _generate(
    decoder: Decoder,
    room: int,
    weights: Weights,
    tokens: Array,
    counts: Array,
    is_stop: Array,
    sampling: Sampling | None,
    seed: Array,
) -> tuple[Array, Array]:
    """-> the new tokens [rows, room], and how many of each row's count."""
    (rows, width), (starts, limits, numbers, earlier) = tokens.shape, counts
    row_keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), numbers)

    def emit(index: Array, logits: Array, new: Array, lengths: Array) -> tuple[Array, Array]:
        chosen = next_tokens(logits, sampling, jax.vmap(jax.random.fold_in)(row_keys, earlier + index))
        lengths = jnp.where(is_stop[chosen], jnp.minimum(lengths, index + 1), lengths)
        return new.at[:, index].set(chosen), lengths

    def advance(carry: tuple) -> tuple:
        index, state, new, lengths = carry
        last, slot = new[:, index - 1], width + index - 1
        logits, state = decode(decoder, weights, last, starts, width + room, slot, state)
        return index + 1, state, *emit(index, logits, new, lengths)

    logits, state = prefill(decoder, weights, tokens, starts, width + room)
    first = emit(jnp.int32(0), logits, jnp.zeros((rows, room), jnp.int32), limits)
    _, _, *result = jax.lax.while_loop(lambda carry: carry[0] < carry[3].max(), advance, (1, state, *first))
    return jax.lax.with_sharding_constraint(tuple(result), replicated(decoder.mesh))


def _bucket(size: int, smallest: int = SMALLEST_BUCKET) -> int:
    """Sizes are rounded up, so that few programs are compiled."""
    return max(smallest, 1 << (size - 1).bit_length())


def _batches(
    decoder: Decoder, texts: list[list[int]], wanted: dict[int, int]
) -> list[tuple[list[int], int, int]]:
    """The texts that want tokens, the shortest first: a batch's numbers, its room for tokens and its rows."""
    numbers = sorted((number for number in wanted if wanted[number] > 0), key=lambda one: len(texts[one]))
    if not numbers:
        return []
    room, shards = _bucket(max(wanted.values())), row_shards(decoder.mesh)
    state = jax.eval_shape(lambda: decoder.empty_state(1, _bucket(len(texts[numbers[-1]])) + room))
    row_bytes = sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(state))
    fitting = max(1, min(MOST_ROWS_PER_DEVICE, STATE_BYTES_PER_DEVICE // max(row_bytes, 1)))
    rows = shards * min(fitting, _bucket(math.ceil(len(numbers) / shards), smallest=1))
    return [(numbers[first : first + rows], room, rows) for first in range(0, len(numbers), rows)]
