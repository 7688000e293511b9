"""Gemma 2: four norms a layer, soft caps, and a window on every other layer."""

import math
from typing import Any

from kithara_lite.models.blocks.layer import Branch, Layer
from kithara_lite.models.families import common, gemma
from kithara_lite.models.rope_config import version_4_spelling
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import ModelSpec

SIZES = gemma.DEFAULTS | {
    "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
    "num_key_value_heads": 4, "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}  # fmt: skip
DEFAULTS = SIZES | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


def model(settings: Settings, period: int, local_base: str | None, **switches: Any) -> ModelSpec:
    """Shared with Gemma 3. Every `period`th layer has full attention; `switches` are the attention's."""
    query_scale = settings.number("query_pre_attn_scalar") ** -0.5
    attention = common.attention(settings, query_scale=query_scale, **switches)
    mlp = common.mlp(settings, "hidden_activation")
    branches = (
        Branch("self_attn", attention, "input_layernorm", "post_attention_layernorm"),
        Branch("mlp", mlp, "pre_feedforward_layernorm", "post_feedforward_layernorm"),
    )
    windows = common.windows(settings, lambda number: (number + 1) % period)
    return common.model(
        settings,
        Layer(branches, common.norm(settings, offset=1.0)),
        layer_windows=windows,
        layer_ropes=common.ropes(settings, windows, local_base=local_base),
        embedding_scale=math.sqrt(settings.count("hidden_size")),
        logit_cap=settings.optional_number("final_logit_softcapping"),
        overflows_float16=True,
    )


def read(settings: Settings) -> ModelSpec:
    return model(settings, 2, None, cap=settings.optional_number("attn_logit_softcapping"))


def exported(settings: Settings) -> dict[str, Any]:
    """vLLM 0.10 wants both names of the activation; transformers writes one."""
    return version_4_spelling(settings) | {"hidden_act": settings.get("hidden_activation")}


FAMILY = common.Family("Gemma2ForCausalLM", DEFAULTS, read, ("hidden_act", "sliding_window_size"), exported)
