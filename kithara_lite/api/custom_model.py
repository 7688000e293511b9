"""A user's own model on the mesh."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from kithara_lite.checkpointing.files import describe
from kithara_lite.config.loading import mesh_config
from kithara_lite.config.schema import DistributedConfig
from kithara_lite.console import warn
from kithara_lite.data.datasets import Dataset
from kithara_lite.errors import UserError
from kithara_lite.locations import cache_folder
from kithara_lite.models.custom import CustomNetwork, KerasModule, Module, NnxModule
from kithara_lite.models.keras_backend import keras
from kithara_lite.models.network import Weights
from kithara_lite.parallel.hosts import start_runtime
from kithara_lite.parallel.mesh import build_mesh
from kithara_lite.training.compilation import keep_compiled_programs
from kithara_lite.training.model import Trainable


class CustomModel(Trainable):
    """A causal Keras model or Flax NNX module from token ids [rows, seq] to logits [rows, seq, vocab].

    `Trainer(model=...)` wraps one by itself. Wrap it yourself to choose the mesh or NNX's trained variables:

        CustomModel(module, sharding_strategy="data", trainable=nnx.LoRAParam)

    Its own variables are sharded and updated in place, so it always holds the latest weights.
    """

    network: CustomNetwork

    def __init__(
        self, model: Any, sharding_strategy: str | Mapping[str, int] | None = None, *, trainable: Any = None
    ) -> None:
        self._module = _open(model, trainable)
        if not self._module.trained_names:
            raise UserError("The model has no trainable weights. Unfreeze some.")
        start_runtime(DistributedConfig())
        keep_compiled_programs(cache_folder(None))
        mesh = build_mesh(mesh_config(sharding_strategy))
        if mesh.shape["tensor"] * mesh.shape["context"] * mesh.shape["expert"] > 1:
            raise UserError(
                "A custom model can't be split over a tensor axis or a context axis, nor by expert. "
                "Use fsdp or data."
            )
        self.network = CustomNetwork(self._module, mesh)
        self._abstract_trained, self._abstract_frozen = self.network.abstract_weights()
        # For each name, the array that the user's variable was given, and ours, which may be more precise.
        self._placed: dict[str, tuple[Any, jax.Array]] = {}

    @property
    def trained(self) -> Weights:
        return self._on_mesh(self._abstract_trained)

    @trained.setter
    def trained(self, weights: Weights) -> None:
        for name, weight in weights.items():
            self._hand_over(name, weight)

    @property
    def frozen(self) -> Weights:  # type: ignore[override]
        return self._on_mesh(self._abstract_frozen)

    def _on_mesh(self, abstract: Weights) -> Weights:
        """Whatever the user has assigned since the last look is taken up."""
        for name, like in abstract.items():
            value = self._module.read(name)
            if name not in self._placed or self._placed[name][0] is not value:
                try:
                    # A copy, because training donates it and the user may hold the original.
                    placed = jax.device_put(jnp.array(value, like.dtype, copy=True), like.sharding)
                except AssertionError as error:  # JAX compares the hosts' values
                    raise UserError(
                        f"{name} differs between hosts. Build the model from one seed."
                    ) from error
                self._hand_over(name, placed)
        return {name: self._placed[name][1] for name in abstract}

    def _hand_over(self, name: str, weight: jax.Array) -> None:
        self._module.write(name, weight)
        self._placed[name] = (self._module.read(name), weight)

    def identity(self) -> dict[str, Any]:
        """Checkpoints leave the frozen weights out, so those must be the same again."""
        checksums = sorted(describe(self.frozen).items())
        return {"the model's frozen weights": hashlib.sha256(repr(checksums).encode()).hexdigest()[:16]}

    def accept(self, dataset: Dataset, for_training: bool) -> None:
        if dataset.packed:
            raise UserError(
                "A custom model can't keep packed examples from seeing each other. Leave out "
                "to_packed_dataset(), and set max_seq_len near the longest example."
            )
        program, logits = self._trace(dataset.max_seq_len)
        if getattr(logits, "shape", ())[:-1] != (2, dataset.max_seq_len):
            raise UserError(
                f"For token ids of shape (2, {dataset.max_seq_len}) the model returns "
                f"{jax.tree.map(jnp.shape, logits)}. It must return logits [rows, seq, vocab] alone."
            )
        self._vocab_size = logits.shape[-1]
        self.check_ids(0, dataset.largest_token_id)
        if for_training and self._module.has_own_losses:
            warn("The model's regularizers and add_loss terms are left out. Only the token loss is trained.")
        types = set(re.findall(r"\b(b?f16)\[", program))  # float16 anywhere calls for loss scaling
        precision = "mixed_float16" if "f16" in types else "mixed_bfloat16" if types else "float32"
        self.network = replace(self.network, precision=precision, pairs=dataset.is_preference)
        self.tokenizer = dataset.tokenizer

    def check_ids(self, smallest: int, largest: int) -> None:
        if largest >= self._vocab_size:
            raise UserError(
                f"The data has token id {largest}, and the model has {self._vocab_size} logits. Use the "
                "model's own tokenizer, and a model with its output head."
            )

    def _trace(self, length: int) -> tuple[str, Any]:
        """The text of a forward pass in training, and the shape of its result. Nothing is computed."""
        tokens, mask = (jax.ShapeDtypeStruct((2, length), dtype) for dtype in (jnp.int32, bool))
        trace = jax.make_jaxpr(partial(self._module, key=jax.random.key(0)), return_shape=True)
        try:
            program, result = trace(self._abstract_trained | self._abstract_frozen, tokens, mask)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"The model fails on token ids of shape (2, {length}). If it has a longest input, lower "
                f"max_seq_len. It said: {error}"
            ) from error
        return str(program), result


def _open(model: Any, trainable: Any) -> Module:
    if isinstance(model, keras.Layer):
        if trainable is not None:
            raise UserError(
                "trainable is an NNX filter. To freeze Keras weights, set layer.trainable = False."
            )
        return KerasModule(model)
    if isinstance(model, nnx.Module):
        return NnxModule(model, nnx.Param if trainable is None else trainable)
    raise UserError(
        f"model is a {type(model).__name__}. Pass Model.from_preset(...), a Keras model or a Flax NNX module."
    )
