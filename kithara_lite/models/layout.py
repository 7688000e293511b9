"""The decoder's weights: their names, shapes and logical axes.

Names and orientation are Hugging Face's, so loading and export transpose nothing. Weights under `layers.`
are stacked: `layers.mlp.up_proj.weight[3]` is `model.layers.3.mlp.up_proj.weight`.
"""

import math
from dataclasses import dataclass

from kithara_lite.models.spec import LoraSpec, ModelSpec

LAYERS = "layers."
EMBEDDING = "embed_tokens"
HEAD = "lm_head"


@dataclass(frozen=True)
class WeightInfo:
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]  # logical names, which parallel/sharding.py maps to the mesh

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_layer_matrix(self) -> bool:
        return self.axes[:1] == ("layer",) and len(self.shape) == 3


def projections(spec: ModelSpec) -> dict[str, WeightInfo]:
    """One layer's matrices, each [outputs, inputs]."""
    hidden, mlp = spec.hidden_size, spec.mlp_size
    queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    return {
        "self_attn.q_proj": WeightInfo((queries, hidden), ("heads", "hidden")),
        "self_attn.k_proj": WeightInfo((keys, hidden), ("heads", "hidden")),
        "self_attn.v_proj": WeightInfo((keys, hidden), ("heads", "hidden")),
        "self_attn.o_proj": WeightInfo((hidden, queries), ("hidden", "heads")),
        "mlp.gate_proj": WeightInfo((mlp, hidden), ("mlp", "hidden")),
        "mlp.up_proj": WeightInfo((mlp, hidden), ("mlp", "hidden")),
        "mlp.down_proj": WeightInfo((hidden, mlp), ("hidden", "mlp")),
    }


def base_weights(spec: ModelSpec) -> dict[str, WeightInfo]:
    """The pretrained model's weights. A tied head is the embedding, so it has no entry."""
    norm = WeightInfo((spec.hidden_size,), ("hidden",))
    layer = {"input_layernorm.weight": norm, "post_attention_layernorm.weight": norm}
    if spec.post_norms:
        layer |= {"pre_feedforward_layernorm.weight": norm, "post_feedforward_layernorm.weight": norm}
    if spec.qk_norm:
        head_norm = WeightInfo((spec.head_size,), (None,))
        layer |= {"self_attn.q_norm.weight": head_norm, "self_attn.k_norm.weight": head_norm}
    for name, matrix in projections(spec).items():
        layer[f"{name}.weight"] = matrix
        if _has_bias(spec, name):
            layer[f"{name}.bias"] = WeightInfo(matrix.shape[:1], matrix.axes[:1])
    table = WeightInfo((spec.vocab_size, spec.hidden_size), ("vocab", "hidden"))
    return (
        {f"{name}.weight": table for name in token_tables(spec)}
        | _stacked(spec, layer)
        | {"norm.weight": norm}
    )


def adapter_weights(spec: ModelSpec, lora: LoraSpec) -> dict[str, WeightInfo]:
    """PEFT's factors, A [rank, inputs] and B [outputs, rank], and the rows that replace trained tokens'."""
    layer = {}
    for name, matrix in projections(spec).items():
        if name.split(".")[1] in lora.targets:
            layer[f"{name}.lora_A"] = WeightInfo((lora.rank, matrix.shape[1]), ("rank", matrix.axes[1]))
            layer[f"{name}.lora_B"] = WeightInfo((matrix.shape[0], lora.rank), (matrix.axes[0], "rank"))
    rows = WeightInfo((len(lora.token_ids), spec.hidden_size), (None, "hidden"))
    return _stacked(spec, layer) | {f"{name}.rows": rows for name in token_tables(spec) if lora.token_ids}


def token_tables(spec: ModelSpec) -> tuple[str, ...]:
    """The arrays with a row for each token. The first embeds and the last predicts."""
    return (EMBEDDING,) if spec.tied else (EMBEDDING, HEAD)


def _has_bias(spec: ModelSpec, projection: str) -> bool:
    if projection.startswith("mlp."):
        return spec.mlp_bias
    return spec.output_bias if projection.endswith("o_proj") else spec.qkv_bias


def _stacked(spec: ModelSpec, layer: dict[str, WeightInfo]) -> dict[str, WeightInfo]:
    depth = len(spec.layers)
    return {
        LAYERS + name: WeightInfo((depth, *one.shape), ("layer", *one.axes)) for name, one in layer.items()
    }
