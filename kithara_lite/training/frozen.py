"""Second models, which an objective reads and never trains."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import jax.numpy as jnp

from kithara_lite.config.schema import Config
from kithara_lite.data.datasets import Dataset
from kithara_lite.models.blocks.base import LoraSpec
from kithara_lite.models.decoder import Decoder
from kithara_lite.models.network import Weights
from kithara_lite.training.trainable import Trainable

# Under an adapter, weights are held in the type that they are used in, or quantized. This one adapts nothing.
NO_ADAPTER = LoraSpec(rank=1, alpha=1, targets=())


def frozen_config(config: Config, **named: Any) -> Config:
    """A run's config for another model, given by its `name`, `revision`, `adapter` and `quantize`."""
    kept = {key: getattr(config.model, key) for key in ("precision", "attention", "attention_block")}
    model = type(config.model)(**kept | named, remat="full", unroll=False)
    return config.model_copy(update={"model": model, "lora": None, "mesh": "auto"})


class StartingModel(Trainable):
    """A model as it is before its first update. It copies the trained weights, and shares the frozen ones."""

    def __init__(self, model: Trainable) -> None:
        self._model, self.frozen = model, {}

    @property
    def _network(self) -> Any:  # type: ignore[override]
        return self._model._network

    @cached_property
    def trained(self) -> Weights:  # type: ignore[override]
        """Read it before the model trains, or is restored."""
        like = self._abstract_weights()
        return {name: jnp.array(self._model.trained[name], like[name].dtype, copy=True) for name in like}

    def _abstract_weights(self) -> Weights:
        network: Decoder = self._network
        if network.lora:
            return network.abstract_weights()[0]
        return replace(network, lora=NO_ADAPTER).abstract_weights()[1]

    def _identity(self) -> dict[str, Any]:
        return self._model._identity()

    def _identity_as_frozen(self) -> dict[str, Any]:
        return self._model._identity_as_frozen()

    def _accept(self, dataset: Dataset, for_training: bool) -> None:
        """The model itself has."""

    def _check_ids(self, smallest: int, largest: int) -> None:
        """Likewise."""
