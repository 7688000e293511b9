"""A decoder's weights on the mesh, read from the model's files when they are first needed."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
from jax.sharding import Mesh

from kithara_lite.console import say
from kithara_lite.formats.loading import load_adapter, load_weights
from kithara_lite.formats.source import ModelSource
from kithara_lite.models.blocks.adapter import changes_nothing, initial_factors
from kithara_lite.models.decoder import Decoder
from kithara_lite.models.network import Weights
from kithara_lite.models.spec import token_rows, untrained_tokens
from kithara_lite.parallel.sharding import shardings_of


class DecoderWeights:
    """With LoRA, `trained` is the adapter and `frozen` the base model. Without, all is `trained`.

    `network` always describes them: a move to another mesh, or more trained token rows, changes both.
    """

    def __init__(self, source: ModelSource, network: Decoder, adapter: str | None, seed: int) -> None:
        self.network = network
        self._source, self._adapter, self._seed = source, adapter, seed
        self._first_lora = network.lora  # before data or a checkpoint adds token rows

    @cached_property
    def frozen(self) -> Weights:
        return load_weights(self._source, self.network.abstract_weights()[1]) if self.network.lora else {}

    @cached_property
    def trained(self) -> Weights:
        first = replace(self.network, lora=self._first_lora)
        abstract, _ = first.abstract_weights()
        if not first.lora:
            return load_weights(self._source, abstract)
        if self._adapter:
            return self._with_token_rows(first, load_adapter(self._adapter, abstract, self._source))
        return self._with_token_rows(first, initial_factors(abstract, self._seed))

    def is_as_pretrained(self) -> bool:
        """Whether there is an adapter that changes nothing yet."""
        is_new = bool(self.network.lora) and not self._adapter
        return is_new and ("trained" not in vars(self) or changes_nothing(self.trained))

    def move_to(self, mesh: Mesh) -> None:
        if mesh == self.network.mesh:
            return
        self.network = self.network.on(mesh)
        for kind, like in zip(("trained", "frozen"), self.network.abstract_weights(), strict=True):
            loaded = vars(self).get(kind, {})
            for name in loaded:  # one at a time and in place, as both layouts may not fit at once
                loaded[name] = jax.block_until_ready(jax.device_put(loaded[name], shardings_of(like[name])))

    def never_learned(self, ids: Collection[int]) -> set[int]:
        """Those of the tokens whose rows of the base model carry no meaning yet."""
        return untrained_tokens(self.network.spec, self.frozen, sorted(ids)) if ids else set()

    def train_rows(self, ids: set[int], tokenizer: Any) -> None:
        """Add these tokens' rows of the embedding and the head to the adapter."""
        earlier, lora = self.network, self.network.lora
        if lora is None or ids <= set(lora.token_ids):
            return
        weights, chosen = self.trained, sorted(ids | set(lora.token_ids))
        say(f"Also training the embedding rows of {', '.join(tokenizer.convert_ids_to_tokens(chosen))}.")
        self.expect_rows(chosen)
        self.trained = self._with_token_rows(earlier, weights)

    def expect_rows(self, ids: Sequence[int]) -> None:
        """Give the adapter the shape of one that trains these tokens' rows, before such a one is assigned."""
        if lora := self.network.lora:
            self.network = replace(self.network, lora=replace(lora, token_ids=tuple(ids)))

    def _with_token_rows(self, earlier: Decoder, trained: Weights) -> Weights:
        """`earlier`'s trained weights, with the rows that are trained now, as it has them."""
        if (lora := self.network.lora) is None or lora == earlier.lora:
            return trained
        places = shardings_of(self.network.abstract_weights()[0])
        rows = token_rows(earlier.spec, earlier.lora, self.frozen | trained, lora.token_ids)
        return trained | {name: jax.device_put(rows[name], places[name]) for name in rows}
