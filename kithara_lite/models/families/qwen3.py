"""Qwen 3: Qwen 2's windows, and a norm on each head's queries and keys."""

from kithara_lite.models.families import common, qwen2
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import ModelSpec


def read(settings: Settings) -> ModelSpec:
    norm = common.norm(settings)
    layer = common.layer(common.attention(settings, qk_norm=norm), common.mlp(settings), norm)
    return common.model(settings, layer, layer_windows=qwen2.windows(settings))


FAMILY = common.Family("Qwen3ForCausalLM", qwen2.DEFAULTS | {"head_dim": 128}, read)
