"""The first Gemma: norms that multiply by 1 + weight, and a scaled embedding."""

import math
from dataclasses import replace

from kithara_lite.models.families import common
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import ModelSpec

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 256000, "hidden_size": 3072, "intermediate_size": 24576, "num_hidden_layers": 28,
    "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 256, "max_position_embeddings": 8192,
    "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True,
}  # fmt: skip


def read(settings: Settings) -> ModelSpec:
    mlp = common.mlp(settings)
    if mlp.activation == "gelu":  # as the first configs say, though they were trained with its tanh form
        mlp = replace(mlp, activation="gelu_tanh")
    layer = common.layer(common.attention(settings), mlp, common.norm(settings, offset=1.0))
    scale = math.sqrt(settings.count("hidden_size"))
    return common.model(settings, layer, embedding_scale=scale, overflows_float16=True)


FAMILY = common.Family("GemmaForCausalLM", DEFAULTS, read, leftovers=("hidden_activation",))
