"""What the trainer needs of a model, whether it is the fast decoder or a user's own."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from jax.sharding import Mesh

from kithara_lite.checkpointing.files import describe
from kithara_lite.data.batches.dataloader import BatchPlan
from kithara_lite.data.datasets import Dataset
from kithara_lite.errors import UserError
from kithara_lite.models.network import Network, Weights


class Trainable(ABC):
    trained: Weights
    frozen: Weights
    tokenizer: Any
    _network: Network
    _chooses_mesh = False  # whether a run may move it to a faster one

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """What must not change when a run resumes, by the names that a user knows."""

    @abstractmethod
    def _accept(self, dataset: Dataset, for_training: bool) -> None:
        """Refuse data that the model can't take, and adopt what an export needs from it."""

    @abstractmethod
    def _check_ids(self, smallest: int, largest: int) -> None:
        """Refuse ids that the model has no row for. On a device, they would silently take another's."""

    def _identity_as_frozen(self) -> dict[str, Any]:
        """A second model is not in the checkpoint, so its adapter, or what it was tuned to, counts too."""
        checksums = sorted(one["checksum"] for one in describe(self.trained).values())
        return self._identity() | {"weights": hashlib.sha256(str(checksums).encode()).hexdigest()[:16]}

    def _network_for(self, plan: BatchPlan) -> Network:
        """The network, set up for rows like these."""
        return self._network

    def _move_to(self, mesh: Mesh) -> None:
        """Lay the weights out anew, over the same devices. A model whose mesh was given stays there."""
        assert not self._chooses_mesh

    def _abstract_weights(self) -> Weights:
        """Of `frozen` and `trained` together."""
        trained, frozen = self._network.abstract_weights()
        return frozen | trained

    def _as_decoder(self, method: str) -> Any:
        """The Model that this is, for a method that generates, reads the head or opens a second model."""
        raise UserError(f"{method} needs a model from Model.from_preset, and this is a custom one.")

    def _is_as_pretrained(self) -> bool:
        """Whether it has an adapter that changes nothing yet."""
        return False

    def _notes(self) -> dict[str, Any]:
        """What a checkpoint must hold, beside weights, for the model to be used without the data."""
        return {}

    def _adopt(self, notes: Mapping[str, Any]) -> Weights:
        """Become the model that `_notes` described, and return the shapes of its trained weights."""
        return self._network.abstract_weights()[0]
