"""Mistral: Llama without biases, and with one window for all layers. Mistral Small 3.1 has a vision tower."""

from kithara_lite.models.families import common
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import ModelSpec

DEFAULTS = common.DEFAULTS | {
    "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
    "sliding_window": 4096,
}  # fmt: skip
WRAPPER = common.Wrapper("mistral3", "mistral", "language_model", ("vision_tower", "multi_modal_projector"))


def read(settings: Settings) -> ModelSpec:
    layer = common.layer(common.attention(settings, None), common.mlp(settings), common.norm(settings))
    return common.model(settings, layer, layer_windows=common.same_windows(settings))


FAMILY = common.Family("MistralForCausalLM", DEFAULTS, read, wrapper=WRAPPER)
