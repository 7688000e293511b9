"""How likely the model finds given endings of texts, and whether it would have written them itself."""

from collections.abc import Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kithara_lite.data.batches.collator import collate
from kithara_lite.data.example import Example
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
    waiting = [
        Example(text, np.arange(len(text)) >= len(text) - ending, {"number": number})
        for number, (text, ending) in enumerate(asked)
        if ending
    ]
    waiting.sort(key=len)
    while waiting:
        # A last token is only a target, so a text may be one longer than its row, or the model's context.
        width = max(_NARROWEST, 1 << (len(waiting[-1]) - 2).bit_length())
        packed: list[list[Example]] = [[] for _ in range(rows)]
        for row in packed:
            room = width
            while waiting and (room := room - (len(waiting[-1]) - 1)) >= 0:
                row.append(waiting.pop())
        batch = collate(packed, width, drop_last_tokens=True)
        yield batch, np.where(batch["weights"] > 0, batch.pop("number"), -1).astype(np.int32)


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
