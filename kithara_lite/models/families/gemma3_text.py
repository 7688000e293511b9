"""Gemma 3: Gemma 2 with norms on queries and keys, and a second RoPE. From 4B up it has a vision tower."""

from typing import Any

from kithara_lite.models.families import common, gemma2
from kithara_lite.models.rope_config import SLIDING, rope_parameters, version_4_spelling
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import ModelSpec

LOCAL_BASE = "rope_local_base_freq"
DEFAULTS = gemma2.SIZES | {
    "vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6, LOCAL_BASE: 1e4,
    "sliding_window_pattern": 6,
}  # fmt: skip
_TOWERS = ("vision_tower", "multi_modal_projector")
WRAPPER = common.Wrapper("gemma3", "gemma3_text", "language_model", _TOWERS)


def read(settings: Settings) -> ModelSpec:
    period = settings.count("sliding_window_pattern")
    return gemma2.model(settings, period, LOCAL_BASE, qk_norm=common.norm(settings, offset=1.0))


def exported(settings: Settings) -> dict[str, Any]:
    keys = {LOCAL_BASE: rope_parameters(settings, LOCAL_BASE)[SLIDING]["rope_theta"]}
    pattern = "sliding_window_pattern"  # transformers 5 hides it behind an underscore
    if settings.has(f"_{pattern}") and settings.has("layer_types") and not settings.has(pattern):
        keys[pattern] = settings.get(f"_{pattern}")
    return version_4_spelling(settings, LOCAL_BASE) | keys


FAMILY = common.Family("Gemma3ForCausalLM", DEFAULTS, read, ("hidden_act",), exported, WRAPPER)
