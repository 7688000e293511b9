"""What training needs of a model, whether it is our decoder or a user's own, and of the frozen models
that an objective reads beside it."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from kithara_lite.checkpointing.files import describe
from kithara_lite.config.schema import Config, ModelConfig
from kithara_lite.data.datasets import Dataset
from kithara_lite.data.example import Example, Image
from kithara_lite.errors import UserError
from kithara_lite.formats.source import ModelSource
from kithara_lite.inference.engine import Engine
from kithara_lite.inference.features import ImageFeatures, inputs_name
from kithara_lite.inference.prompts import TextFormat
from kithara_lite.models.blocks.base import LoraSpec
from kithara_lite.models.decoder import Decoder
from kithara_lite.models.network import Network, Weights
from kithara_lite.models.spec import ModelSpec
from kithara_lite.parallel.sharding import row_shards

# Under an adapter, weights are held in the type that they are used in, or quantized. This one adapts nothing.
NO_ADAPTER = LoraSpec(rank=1, alpha=1, targets=())


@dataclass(frozen=True)
class ModelFacts:
    """All that a run's settings depend on of its model. The planner knows these with no device or weight."""

    spec: ModelSpec | None = None  # None for a custom model
    lora: LoraSpec | None = None
    is_as_pretrained: bool = False  # it has an adapter that changes nothing yet
    row_shards: int = 1  # how many devices, or groups of them, each take rows of their own
    precision: str = "auto"  # which the planner takes to be 16 bits, as on any accelerator

    def decoder_spec(self, purpose: str) -> ModelSpec:
        if self.spec is None:
            raise _is_custom(purpose)
        return self.spec


class LanguageModel(Protocol):
    """What a `Model` has beyond any `Trainable`: it generates, and opens other models on its mesh."""

    text: TextFormat
    source: ModelSource

    @property
    def network(self) -> Decoder: ...

    def engine(self) -> Engine: ...

    def open_beside(self, named: ModelConfig, sees: bool = True) -> "Trainable": ...

    def accept_examples(self, examples: Sequence[Example]) -> None: ...

    def check_images(self, ids: Any, images: Sequence[Image]) -> None: ...

    def learn_stop_ids(self, ids: tuple[int, ...]) -> None: ...


class Trainable(ABC):
    """A network with its weights. `trained` is what an update replaces, and `frozen` is all the rest."""

    network: Network
    trained: Weights
    frozen: Weights
    tokenizer: Any
    features: ImageFeatures | None = None  # turns a batch's images into numbers
    chooses_mesh = False  # whether a run may move it to a faster one

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What must not change when a run resumes, by the names that a user knows."""

    @abstractmethod
    def accept(self, dataset: Dataset, for_training: bool) -> None:
        """Refuse data that the model can't take. From training data, adopt what an export needs."""

    @abstractmethod
    def check_ids(self, smallest: int, largest: int) -> None:
        """Refuse ids that the model has no row for. On a device, they would silently take another's."""

    def facts(self) -> ModelFacts:
        return ModelFacts(row_shards=row_shards(self.network.mesh))

    def as_decoder(self, purpose: str) -> LanguageModel:
        raise _is_custom(purpose)

    def move_to(self, mesh: Mesh) -> None:
        """Lay the weights out anew, over the same devices. A model whose mesh was given stays there."""
        assert not self.chooses_mesh

    def notes(self) -> dict[str, Any]:
        """What a checkpoint must hold, beside weights, for the model to be used without the data."""
        return {}

    def adopt(self, notes: Mapping[str, Any]) -> Weights:
        """Become the model that `notes()` described, and return the shapes of its trained weights."""
        return self.network.abstract_weights()[0]


class FrozenModels:
    """The models that an objective reads and never trains, such as a teacher or a reference model.

    An objective names each as a model, as the config of one to open, or as "start": the reference model,
    which is the trained model as it is before its first update. No weight is read until `load`.
    """

    def __init__(self, model: Trainable, named: "Mapping[str, FrozenModel]") -> None:
        self._model, self._references = model, [name for name, one in named.items() if one == "start"]
        self.models: dict[str, Trainable] = {}
        for name, one in named.items():
            if isinstance(one, ModelConfig):
                self.models[name] = model.as_decoder(f"The {name}").open_beside(one)
            elif isinstance(one, Trainable) and one is not model:
                self.models[name] = one
            elif one != "start":
                raise UserError(f"The frozen model {name} must be another Model, on the same mesh.")

    def accept(self, dataset: Dataset) -> None:
        """Bring them to the trained model's mesh, and refuse data that one of them can't take."""
        for name, other in self.models.items():
            other.move_to(self._model.network.mesh)
            if other.network.mesh != self._model.network.mesh:
                raise UserError(f"The frozen model {name} must be another Model, on the same mesh.")
            other.accept(dataset, for_training=False)

    def networks(self) -> dict[str, Network | None]:
        """None stands for the reference model, which runs on the trained model's own network."""
        return dict.fromkeys(self._references) | {name: one.network for name, one in self.models.items()}

    def features(self) -> dict[str, ImageFeatures | None]:
        """What makes each model's image features, the trained one's included, by their name in a batch."""
        others = {inputs_name(name): one.features for name, one in self.models.items()}
        return {"image_inputs": self._model.features} | others

    def load(self) -> None:
        """Call it before the model is trained or restored, and before free memory is measured."""
        jax.block_until_ready(self.weights())

    def weights(self) -> Weights:
        """All that a step reads and never changes, the trained model's own frozen weights included."""
        others = {name: one.frozen | one.trained for name, one in self.models.items()}
        if self._references:
            others |= dict.fromkeys(self._references, self._start)
        return {"own": self._model.frozen, "others": others}

    def identity(self) -> dict[str, Any]:
        """They are not in the checkpoint, so their adapters, or what they were tuned to, count too."""

        def identity(one: Trainable) -> dict[str, Any]:
            checksums = sorted(array["checksum"] for array in describe(one.trained).values())
            return one.identity() | {"weights": hashlib.sha256(str(checksums).encode()).hexdigest()[:16]}

        models = dict.fromkeys(self._references, self._model) | self.models
        return {f"the frozen model {name}": identity(one) for name, one in models.items()}

    @cached_property
    def _start(self) -> Weights:
        like = _abstract_reference(self._model.network)
        return {name: jnp.array(self._model.trained[name], like[name].dtype, copy=True) for name in like}


FrozenModel = Trainable | ModelConfig | Literal["start"]


def abstract_frozen_weights(network: Network, others: Mapping[str, Network | None]) -> Weights:
    """The shapes of `FrozenModels.weights`."""

    def whole(other: Network) -> Weights:
        trained, frozen = other.abstract_weights()
        return frozen | trained

    shapes = {name: whole(one) if one else _abstract_reference(network) for name, one in others.items()}
    return {"own": network.abstract_weights()[1], "others": shapes}


def frozen_config(config: Config, named: ModelConfig, precision: str, sees: bool = True) -> Config:
    """A run's config for another model, which computes as the run's own does. One that `sees` is given the
    same pixels."""
    keys = ["attention", "attention_block"] + ["processor"] * sees
    kept = {key: getattr(config.model, key) for key in keys}
    model = named.model_copy(update=kept | {"precision": precision, "remat": "full", "unroll": False})
    return config.model_copy(update={"model": model, "lora": None, "mesh": "auto"})


def _abstract_reference(network: Network) -> Weights:
    """A copy of the adapter. Without one, it is of all the weights, in the type that they are used in."""
    assert isinstance(network, Decoder)
    if network.lora:
        return network.abstract_weights()[0]
    frozen = replace(network, lora=NO_ADAPTER).abstract_weights()[1]
    return {name: frozen[name] for name in network.abstract_weights()[0]}  # buffers are the model's own


def _is_custom(purpose: str) -> UserError:
    return UserError(f"{purpose} needs a model from Model.from_preset, and this is a custom one.")
