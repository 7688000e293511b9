"""Gemma 4 Unified: the dense Gemma 4's text model, in a checkpoint that has no encoders."""

from dataclasses import replace

from kithara_lite.models.families import common, gemma4_text

# The published checkpoints say `vision_embedder` for a part of what transformers calls `embed_vision`.
_TOWERS = ("embed_vision", "vision_embedder", "embed_audio")

FAMILY = replace(
    gemma4_text.FAMILY,
    architecture="Gemma4UnifiedForCausalLM",
    defaults=gemma4_text.SIZES | {"max_position_embeddings": 262144, "sliding_window": 1024},
    read=gemma4_text.model,
    wrapper=common.Wrapper("gemma4_unified", "gemma4_unified_text", "language_model", _TOWERS),
)
