"""Qwen 2 and 2.5: biases on the queries, keys and values, and maybe a window on the later layers."""

from kithara_lite.models.families import common
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import ModelSpec

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
    "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28,
}  # fmt: skip


def windows(settings: Settings) -> list[int | None]:
    first, enabled = settings.count("max_window_layers", least=0), settings.flag("use_sliding_window")
    slides = enabled and settings.get("sliding_window") is not None
    found = common.windows(settings, lambda number: slides and number >= first)
    if any(found) and not enabled:
        settings.refuse("use_sliding_window", "layer_types has sliding layers")
    return found


def read(settings: Settings) -> ModelSpec:
    attention = common.attention(settings, None, qkv_bias=True)
    layer = common.layer(attention, common.mlp(settings), common.norm(settings))
    return common.model(settings, layer, layer_windows=windows(settings), overflows_float16=True)


FAMILY = common.Family("Qwen2ForCausalLM", DEFAULTS, read)
