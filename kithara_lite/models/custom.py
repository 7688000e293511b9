"""A user's own Keras model or Flax NNX module, as a network that the training step can call."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from kithara_lite.errors import UserError
from kithara_lite.models.keras_backend import keras
from kithara_lite.models.network import Batch, Weights
from kithara_lite.parallel.sharding import abstract_array, by_rows

# Keras numbers layers and unnamed weights as they are made, so the same code gives other names next time.
_AUTOMATIC_NUMBER = re.compile(r"_\d+(?=/)|(?<=variable)_\d+$")


class Module(ABC):
    """One interface to Keras and Flax NNX. A tied weight is one variable, and random state is left out."""

    variables: dict[str, Any]
    trained_names: set[str]
    is_random: bool
    has_own_losses = False  # known once it has been called

    @abstractmethod
    def read(self, name: str) -> Array: ...

    @abstractmethod
    def write(self, name: str, value: Array) -> None: ...

    @abstractmethod
    def __call__(self, weights: Weights, tokens: Array, mask: Array, key: Array | None) -> Array:
        """[rows, seq] -> [rows, seq, vocab], leaving the user's object as it is. No key means evaluation."""


class KerasModule(Module):
    def __init__(self, model: Any) -> None:
        if not model.built:
            raise UserError("The Keras model has no weights yet. Call it once on token ids [rows, seq].")
        self._model = model
        self._seeds = [one for one in model.variables if one.name == "seed_generator_state"]
        self.variables = {
            f"{index}/{_AUTOMATIC_NUMBER.sub('', one.path)}": one for index, one in enumerate(model.weights)
        }
        trained = {id(one) for one in model.trainable_weights}
        self.trained_names = {name for name, one in self.variables.items() if id(one) in trained}
        self.is_random = bool(self._seeds)
        if bound := [one.path for one in model.trainable_weights if one.constraint]:
            raise UserError(f"{bound[0]} has a constraint, which updates would break. Apply it in call().")

    def read(self, name: str) -> Array:
        return self.variables[name].value

    def write(self, name: str, value: Array) -> None:
        self.variables[name].assign(value)

    def __call__(self, weights: Weights, tokens: Array, mask: Array, key: Array | None) -> Array:
        values = [(one, weights[name]) for name, one in self.variables.items()]
        if key is not None:
            values += zip(self._seeds, jax.random.bits(key, (len(self._seeds), 2)), strict=True)
        is_keras_hub = isinstance(getattr(self._model, "input", None), dict)
        inputs = {"token_ids": tokens, "padding_mask": mask} if is_keras_hub else tokens
        with keras.StatelessScope(values, collect_losses=True, initialize_variables=False) as scope:
            before = {name: scope.get_current_value(one) for name, one in self.variables.items()}
            logits = self._model(inputs, training=key is not None)
        _refuse_changes(before, {name: scope.get_current_value(one) for name, one in self.variables.items()})
        self.has_own_losses = bool(scope.losses) or any(one.regularizer for one in self.variables.values())
        return logits


class NnxModule(Module):
    def __init__(self, module: nnx.Module, trainable: Any) -> None:
        self._module = module
        self.variables, keys = _nnx_variables(module)
        chosen = {id(one) for _, one in nnx.to_flat_state(nnx.state(module, trainable))}
        self.trained_names = {name for name, one in self.variables.items() if id(one) in chosen}
        self.is_random = bool(keys)

    def read(self, name: str) -> Array:
        return self.variables[name].get_value()

    def write(self, name: str, value: Array) -> None:
        self.variables[name].set_value(value.astype(self.read(name).dtype))

    def __call__(self, weights: Weights, tokens: Array, mask: Array, key: Array | None) -> Array:
        copy: Any = nnx.clone(self._module)
        variables, keys = _nnx_variables(copy)
        for name, one in variables.items():
            one.set_value(weights[name].astype(one.dtype))
        if key is None:
            copy.eval()
        else:
            for index, one in enumerate(keys):
                one.set_value(jax.random.split(jax.random.fold_in(key, index), one.shape))
        before = {name: one.get_value() for name, one in variables.items()}
        logits = copy(tokens)
        _refuse_changes(before, {name: one.get_value() for name, one in variables.items()})
        return logits


def _nnx_variables(module: nnx.Module) -> tuple[dict[str, Any], list[Any]]:
    """Its variables by name, and apart from them its random keys."""
    found = {
        "/".join(map(str, path)): one for path, one in nnx.to_flat_state(nnx.state(module, nnx.Variable))
    }
    arrays = {name: one for name, one in found.items() if hasattr(one.get_value(), "shape")}
    keys = [one for one in arrays.values() if isinstance(one, nnx.RngKey)]
    return {name: one for name, one in arrays.items() if not isinstance(one, nnx.RngState)}, keys


def _refuse_changes(before: Weights, after: Weights) -> None:
    if changed := [name for name in before if after[name] is not before[name]]:
        raise UserError(
            f"The model changes {changed[0]} when it is called, and only gradients change weights here. "
            "Freeze that layer, or use one without state, such as layer normalisation."
        )


@dataclass(frozen=True)
class WholeLogits:
    """Predictions from a model that gives full logits, where the decoder has a chunked loss."""

    values: Array  # [rows, seq, vocab] in float32
    batch: Batch

    def cross_entropy(self) -> Array:
        return -(self.log_probs() * self.batch["weights"]).sum()

    def log_probs(self) -> Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(self.values, self.batch["targets"])
        return jnp.where(self.batch["weights"] != 0, -losses, 0)

    def logits(self) -> Array:
        return self.values


@dataclass(frozen=True)
class CustomNetwork:
    module: Module
    mesh: Mesh
    precision: str = "float32"
    pairs: bool = False  # each row is a chosen and then a rejected sequence

    def abstract_weights(self) -> tuple[Weights, Weights]:
        trained: Weights = {}
        frozen: Weights = {}
        for name, one in self.module.variables.items():
            group, dtype = (
                (trained, jnp.float32) if name in self.module.trained_names else (frozen, one.dtype)
            )
            group[name] = abstract_array(one.shape, (None,) * len(one.shape), jnp.dtype(dtype), self.mesh)
        return trained, frozen

    def predict(self, weights: Weights, batch: Batch, dropout_keys: Array | None = None) -> WholeLogits:
        tokens, segments = batch["tokens"], batch["segments"]
        if not self.pairs:
            return WholeLogits(self._logits(weights, tokens, segments > 0, dropout_keys), batch)
        # The model can't keep the two apart in one row, so each gets a row, and the logits are put back.
        rows, half = len(tokens), tokens.shape[1] // 2
        lengths = jnp.stack([(segments == 1).sum(1), (segments == 2).sum(1)], 1)
        places = (lengths[:, :1] * jnp.arange(2))[..., None] + jnp.arange(half)  # [rows, 2, half]
        apart = jnp.take_along_axis(tokens[:, None], places, 2).reshape(2 * rows, half)
        keys = None if dropout_keys is None else jax.vmap(jax.random.split)(dropout_keys).reshape(-1)
        logits = self._logits(weights, apart, jnp.arange(half) < lengths.reshape(-1, 1), keys)
        back = batch["positions"] + half * (segments == 2)
        return WholeLogits(jnp.take_along_axis(logits.reshape(rows, 2 * half, -1), back[..., None], 1), batch)

    def _logits(self, weights: Weights, tokens: Array, mask: Array, keys: Array | None) -> Array:
        if keys is not None and self.module.is_random:
            # Each row has its own key, so that dropout is the same on any mesh.
            by_row = jax.vmap(self.module, (None, 0, 0, 0))
            logits = by_row(weights, tokens[:, None], mask[:, None], keys)[:, 0]
        else:
            logits = self.module(weights, tokens, mask, None if keys is None else keys[0])
        return by_rows(logits, self.mesh).astype(jnp.float32)

    def without_adapter(self) -> None:
        return None

    def replica(self) -> None:
        """None: a user's model may name the mesh itself, so it can't be moved to a replica's."""

    def flops_per_token(self) -> float:
        """An estimate, which takes each weight to be used in one matrix product."""
        trained, frozen = (sum(one.size for one in group.values()) for group in self.abstract_weights())
        return 6 * trained + 4 * frozen

    def compiler_options(self, positions: int) -> dict[str, Any]:
        return {}

    def describe(self) -> dict[str, str]:
        return {
            "Precision": f"{self.precision}, as the model computes",
            "Custom model": "no packing, fused attention, layer scan, recomputation or chunked loss",
        }
