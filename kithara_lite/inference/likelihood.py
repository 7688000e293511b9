"""How likely the model finds given endings of texts, and whether it would have written them itself."""

from collections.abc import Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kithara_lite.data.batches.collator import TextRow, stacked
from kithara_lite.inference.engine import Engine
from kithara_lite.models.decoder import Decoder
from kithara_lite.models.network import Batch, Weights
from kithara_lite.models.precision import matmul_precision, not_finite
from kithara_lite.parallel.sharding import replicated, row_shards

_CHUNK = 128  # positions of a row whose logits exist at once
_NARROWEST = 512


def continuation_scores(
    engine: Engine, texts: Sequence[Sequence[int]], endings: Sequence[int]
) -> list[tuple[float, bool]]:
    """For each text's last `endings` tokens: their summed log-probability, and whether all are greedy."""
    asked = list(zip(map(tuple, texts), endings, strict=True))
    # Equal texts are scored once: rounding differs by the place in a row, and would break their tie.
    places = {one: place for place, one in enumerate(dict.fromkeys(asked))}
    totals, misses = np.zeros((2, len(places) + 1))  # the last is for padding
    for batch, owners in _packed(list(places), row_shards(engine.network.mesh)):
        log_probs, is_greedy = jax.device_get(_token_scores(engine.network, engine.weights, batch))
        if not np.isfinite(log_probs[owners >= 0]).all():
            raise not_finite("logits", engine.network, engine.weights)
        np.add.at(totals, owners, log_probs)
        np.add.at(misses, owners, ~is_greedy)
    return [(float(totals[places[one]]), not misses[places[one]]) for one in asked]


def _packed(
    asked: Sequence[tuple[Sequence[int], int]], rows: int
) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray]]:
    """Batches, the longest texts first, each with [rows, seq]: the text that a position scores, or -1."""
    texts, endings = [text for text, _ in asked], [ending for _, ending in asked]
    waiting = sorted((one for one in range(len(texts)) if endings[one]), key=lambda one: len(texts[one]))
    while waiting:
        width = max(_NARROWEST, 1 << (len(texts[waiting[-1]]) - 2).bit_length())
        packed = [TextRow(width, None) for _ in range(rows)]
        targets, owners = np.zeros((rows, width), np.int32), np.full((rows, width), -1, np.int32)
        for place, row in enumerate(packed):
            while waiting and row.has_room((text := texts[waiting[-1]])[:-1]):
                number, start = waiting.pop(), row.end
                row.add(text[:-1])
                targets[place, start : row.end] = text[1:]
                owners[place, row.end - endings[number] : row.end] = number
        yield stacked(packed) | {"targets": targets, "weights": (owners >= 0).astype(np.float32)}, owners


@partial(jax.jit, static_argnums=0)
def _token_scores(decoder: Decoder, weights: Weights, batch: Batch) -> tuple[Array, Array]:
    """Each [rows, seq]: the target's log-probability, and whether it is the likeliest token."""
    rows, width = batch["tokens"].shape

    def of_chunk(start: Array) -> tuple[Array, Array]:
        hidden, targets = (
            jax.lax.dynamic_slice_in_dim(one, start, _CHUNK, 1)
            for one in (predicted.hidden, batch["targets"])
        )
        logits = predicted.head.logits(hidden, predicted.table)
        chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)[..., 0]
        return chosen, logits.argmax(-1) == targets

    with matmul_precision(decoder.precision, decoder.mesh):
        predicted = decoder.predict(weights, batch)
        chunks = jax.lax.map(of_chunk, jnp.arange(0, width, _CHUNK))
    scores = tuple(one.swapaxes(0, 1).reshape(rows, width) for one in chunks)
    return jax.lax.with_sharding_constraint(scores, replicated(decoder.mesh))
