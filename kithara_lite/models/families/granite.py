"""Granite 3 (dense): Llama with multipliers on the embedding, the queries, each block and the logits."""

from kithara_lite.console import warn
from kithara_lite.models.families import common
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import ModelSpec

DEFAULTS = common.DEFAULTS | {
    "embedding_multiplier": 1.0, "attention_multiplier": 1.0, "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}  # fmt: skip


def read(settings: Settings) -> ModelSpec:
    if rate := settings.get("attention_dropout"):  # early releases have it, and the fused kernels can't
        warn(f"This Granite's attention_dropout of {rate!r:.20} is not applied. lora.dropout can stand in.")
    attention = common.attention(settings, query_scale=settings.number("attention_multiplier"))
    mlp, norm = common.mlp(settings, has_bias=settings.flag("mlp_bias")), common.norm(settings)
    layer = common.layer(attention, mlp, norm, residual_scale=settings.number("residual_multiplier"))
    embedding, logits = settings.number("embedding_multiplier"), 1 / settings.number("logits_scaling")
    return common.model(settings, layer, embedding_scale=embedding, logit_scale=logits)


FAMILY = common.Family("GraniteForCausalLM", DEFAULTS, read)
