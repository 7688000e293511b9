"""Granite 3 (dense): Llama with multipliers on the embedding, the queries, each block and the logits."""

from typing import Any

from kithara_lite.console import warn
from kithara_lite.models.blocks.base import Block
from kithara_lite.models.families import common
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import ModelSpec

DEFAULTS = common.DEFAULTS | {
    "embedding_multiplier": 1.0, "attention_multiplier": 1.0, "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}  # fmt: skip


def read(settings: Settings) -> ModelSpec:
    return around(settings, common.mlp(settings, has_bias=settings.flag("mlp_bias")))


def around(settings: Settings, mlp: Block, mlp_name: str = "mlp", **switches: Any) -> ModelSpec:
    if rate := settings.get("attention_dropout"):  # early releases have it, and the fused kernels can't
        warn(f"This Granite's attention_dropout of {rate!r:.20} is not applied. lora.dropout can stand in.")
    attention = common.attention(settings, query_scale=settings.number("attention_multiplier"))
    residual = settings.number("residual_multiplier")
    layer = common.layer(attention, mlp, common.norm(settings), mlp_name, residual_scale=residual)
    embedding, logits = settings.number("embedding_multiplier"), 1 / settings.number("logits_scaling")
    return common.model(settings, layer, embedding_scale=embedding, logit_scale=logits, **switches)


FAMILY = common.Family("GraniteForCausalLM", DEFAULTS, read)
