"""The published sizes of gated models, so that they can be planned before their licence is accepted.

Only what bears on memory and work is here. Training always reads the model's own config.json.
"""

import os
from typing import TYPE_CHECKING

from kithara_lite.config.schema import Config, ModelConfig

if TYPE_CHECKING:  # `launch` reads the table before it needs JAX
    from kithara_lite.models.spec import ModelSpec

_KEYS = (
    "model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads",
    "num_key_value_heads", "head_dim", "vocab_size", "max_position_embeddings", "tie_word_embeddings",
    "sliding_window",  # where it isn't the family's default
)  # fmt: skip
SIZES = {
    "google/gemma-2b": ("gemma", 18, 2048, 16384, 8, 1, 256, 256000, 8192, True),
    "google/gemma-2-2b": ("gemma2", 26, 2304, 9216, 8, 4, 256, 256000, 8192, True),
    "google/gemma-2-9b": ("gemma2", 42, 3584, 14336, 16, 8, 256, 256000, 8192, True),
    "google/gemma-2-27b": ("gemma2", 46, 4608, 36864, 32, 16, 128, 256000, 8192, True),
    "google/gemma-3-1b": ("gemma3_text", 26, 1152, 6912, 4, 1, 256, 262144, 32768, True, 512),
    "meta-llama/Llama-3.2-1B": ("llama", 16, 2048, 8192, 32, 8, 64, 128256, 131072, True),
    "meta-llama/Llama-3.1-8B": ("llama", 32, 4096, 14336, 32, 8, 128, 128256, 131072, False),
    "meta-llama/Llama-3.1-70B": ("llama", 80, 8192, 28672, 64, 8, 128, 128256, 131072, False),
    "meta-llama/Llama-3.1-405B": ("llama", 126, 16384, 53248, 128, 8, 128, 128256, 131072, False),
}


def spec_for_planning(config: Config) -> tuple[Config, "ModelSpec"]:
    """From the table for these hub models and their instruction-tuned twins, else from config.json.

    The config comes back with any adapter that the model's folder holds.
    """
    from kithara_lite.formats.peft import open_model
    from kithara_lite.models.families import spec_from_config

    model = config.model
    if (name := listed_name(model.name)) and model.revision is None:
        return config, spec_from_config(dict(zip(_KEYS, SIZES[name], strict=False)))
    config, source = open_model(config)
    return config, source.spec


def is_out_of_reach(model: ModelConfig) -> bool:
    """One of these gated models, with no login and no copy here. Asking the hub would only take time."""
    import huggingface_hub as hub

    from kithara_lite.formats.source import CONFIG

    if not listed_name(model.name) or hub.get_token():
        return False
    return not hub.try_to_load_from_cache(model.name.removeprefix("hf://"), CONFIG, revision=model.revision)


def listed_name(model: str) -> str | None:
    name = model.removeprefix("hf://").removesuffix("-it").removesuffix("-Instruct")
    return name if name in SIZES and not os.path.isdir(model) else None
