"""The numbers and switches that make the one decoder a particular model."""

import math
from dataclasses import dataclass
from typing import Literal

from kithara_lite.config.schema import LINEAR_LAYERS, LoraConfig
from kithara_lite.errors import UserError


@dataclass(frozen=True)
class Rope:
    """Rotary embedding, with any scaling already applied to the frequencies."""

    frequencies: tuple[float, ...]  # radians a position, one for each pair of a head's channels
    amplitude: float = 1.0  # YaRN multiplies the sines and cosines by this


@dataclass(frozen=True)
class LayerKind:
    """What may differ from one layer to the next."""

    rope: Rope
    window: int | None = None  # a token sees this many positions, its own included


@dataclass(frozen=True)
class ModelSpec:
    family: str  # `model_type` in config.json
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[LayerKind, ...]
    max_positions: int
    activation: Literal["silu", "gelu", "gelu_tanh"]
    norm_eps: float
    query_scale: float
    tied: bool
    norm_offset: float = 0.0  # Gemma's norms multiply by 1 + weight
    embedding_scale: float = 1.0
    post_norms: bool = False  # a norm after attention and after the MLP, as well as before
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    attention_cap: float | None = None
    logit_cap: float | None = None

    def check_split(self, tensor_axis: int) -> None:
        if self.heads % tensor_axis:
            raise UserError(
                f"mesh.tensor is {tensor_axis}, which doesn't divide the model's {self.heads} attention "
                "heads. Choose a size that does, or leave it at 1."
            )


@dataclass(frozen=True)
class LoraSpec:
    rank: int
    alpha: float
    targets: tuple[str, ...]
    dropout: float = 0.0
    rslora: bool = False
    token_ids: tuple[int, ...] = ()  # embedding and head rows that are trained beside the factors

    @classmethod
    def from_config(cls, config: LoraConfig) -> "LoraSpec":
        chosen = LINEAR_LAYERS if config.targets == "all-linear" else config.targets
        targets = tuple(name for name in LINEAR_LAYERS if name in chosen)
        return cls(config.rank, config.alpha, targets, config.dropout, config.rslora)

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)
