"""Ministral 3: Mistral with YaRN, and queries that are scaled up at positions past the original context."""

from dataclasses import replace
from functools import partial

from kithara_lite.models.families import common, mistral
from kithara_lite.models.rope_config import FULL, build_rope, rope_parameters, version_4_spelling
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import ModelSpec

DEFAULTS = mistral.DEFAULTS | {
    "vocab_size": 131072, "num_hidden_layers": 34, "head_dim": 128, "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5, "sliding_window": None,
}  # fmt: skip
_GAIN, _SPAN = "llama_4_scaling_beta", "original_max_position_embeddings"
_USUAL_ROPE = {
    "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0,
    _SPAN: 16384, _GAIN: 0.1,
}  # fmt: skip


def read(settings: Settings) -> ModelSpec:
    parameters = rope_parameters(settings, usual=_USUAL_ROPE)[FULL]
    own = Settings(parameters, {}, "RoPE's ")
    span = own.count(_SPAN)
    growth = None if own.get(_GAIN) == 0 else (own.number(_GAIN), span)
    taken = (_GAIN, "max_position_embeddings", *[_SPAN] * (own.get("rope_type") in ("default", "linear")))
    rest = {key: value for key, value in parameters.items() if key not in taken}
    rope = build_rope(rest, common.head_size(settings), settings.count("max_position_embeddings"))
    attention = common.attention(settings, None, query_growth=growth)
    layer = common.layer(attention, common.mlp(settings), common.norm(settings))
    windows = common.same_windows(settings)
    return common.model(settings, layer, layer_windows=windows, layer_ropes=[rope] * len(windows))


FAMILY = common.Family(
    "Ministral3ForCausalLM",
    DEFAULTS,
    read,
    exported=partial(version_4_spelling, usual=_USUAL_ROPE),
    wrapper=replace(mistral.WRAPPER, text_type="ministral3", is_default=False),
)
