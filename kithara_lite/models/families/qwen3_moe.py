"""Qwen3-MoE: Qwen 3 with experts in place of some or all MLPs, and one window for all layers."""

from typing import Any

from kithara_lite.models.families import common
from kithara_lite.models.rope_config import version_4_spelling
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import ModelSpec

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
    "num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096,
    "decoder_sparse_step": 1, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
    "router_aux_loss_coef": 0.001,
}  # fmt: skip


def read(settings: Settings) -> ModelSpec:
    norm, depth, step = common.norm(settings), common.depth(settings), settings.count("decoder_sparse_step")
    attention, normalised = common.attention(settings, qk_norm=norm), settings.flag("norm_topk_prob")
    sparse = common.sparse_mlp(settings, _count_key(settings), "moe_intermediate_size", normalised)
    layers = [common.layer(attention, mlp, norm) for mlp in (common.mlp(settings), sparse)]
    dense = settings.get("mlp_only_layers") or []
    if not isinstance(dense, list) or any(type(number) is not int for number in dense):
        settings.refuse("mlp_only_layers", "must be a list of layers' numbers")
    pattern = [layers[number not in dense and (number + 1) % step == 0] for number in range(depth)]
    slides = settings.get("sliding_window") is not None and settings.flag("use_sliding_window")
    windows = [settings.count("sliding_window") if slides else None] * depth
    return common.model(settings, *pattern, layer_windows=windows, router_loss=common.router_loss(settings))


def _count_key(settings: Settings) -> str:
    """transformers 5 saves the second name, and reads both."""
    if not settings.has("num_local_experts"):
        return "num_experts"
    if settings.has("num_experts") and settings.get("num_experts") != settings.get("num_local_experts"):
        settings.refuse("num_experts", "num_local_experts is another name for it, and differs")
    return "num_local_experts"


def _exported(settings: Settings) -> dict[str, Any]:
    return version_4_spelling(settings) | {"num_experts": settings.count(_count_key(settings))}


FAMILY = common.Family(
    "Qwen3MoeForCausalLM", DEFAULTS, read, ("max_window_layers", "use_sliding_window"), _exported
)
