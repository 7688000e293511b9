"""Llama 2 and 3, and the many models of the same shape."""

from kithara_lite.models.families import common
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import ModelSpec


def read(settings: Settings) -> ModelSpec:
    mlp = common.mlp(settings, has_bias=settings.flag("mlp_bias"))
    return common.model(settings, common.layer(common.attention(settings), mlp, common.norm(settings)))


FAMILY = common.Family("LlamaForCausalLM", common.DEFAULTS, read)
