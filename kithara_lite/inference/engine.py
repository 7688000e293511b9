"""The one engine for generating and scoring, on the live sharded weights."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from kithara_lite.inference.batcher import Batcher
from kithara_lite.inference.layout import Shape, choose_shape, for_decoding, laid_out
from kithara_lite.inference.requests import Answer, Decoding, Load, Request
from kithara_lite.models.decoder import Decoder
from kithara_lite.models.network import Batch, Network, Weights
from kithara_lite.models.precision import matmul_precision
from kithara_lite.parallel.sharding import replicated, row_shards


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

    def stream(
        self,
        requests: Iterable[Request],
        decoding: Decoding,
        shape: Shape | None = None,
        watch: Callable[[list[int]], None] | None = None,
    ) -> Iterator[Answer]:
        """Every sample of every request, in order. Streams of one `shape` share their compiled programs.

        Without a shape, all the requests are read first, to choose one. `watch` is shown an answer's tokens
        each time that it gains one. The cache, and any copy of the weights, last as long as the stream.
        """
        if shape is None and not (requests := list(requests)):
            return
        decoder, chosen = self._decoder(), shape or self.shape_for(Load.of(requests))
        batcher = Batcher(decoder, laid_out(decoder, self.weights), chosen, decoding, watch)
        yield from batcher.answers(requests)
        if shape:
            batcher.compile_the_rest()

    def shape_for(self, load: Load) -> Shape:
        """With as many rows as the load can use and the memory that is free now can hold."""
        return choose_shape(self._decoder(), self.weights, load)

    def _decoder(self) -> Decoder:
        assert isinstance(self.network, Decoder)
        return for_decoding(self.network)


@partial(jax.jit, static_argnums=(0, 1))
def _score(network: Network, what: str, weights: Weights, batch: Any) -> Array:
    with matmul_precision(network.precision, network.mesh):
        scores = getattr(network.predict(weights, batch), what)()
    return jax.lax.with_sharding_constraint(scores, replicated(network.mesh))
