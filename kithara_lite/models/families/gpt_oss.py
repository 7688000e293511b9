"""gpt-oss: attention sinks, a window on alternate layers, and experts with biases and a clamped gate."""

from dataclasses import replace
from functools import partial

from kithara_lite.models.families import common
from kithara_lite.models.rope_config import version_4_spelling
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import ModelSpec

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
    "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": True,
    "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 150000.0, "sliding_window": 128,
    "num_local_experts": 128, "num_experts_per_tok": 4, "router_aux_loss_coef": 0.001, "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}  # fmt: skip
_USUAL_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def read(settings: Settings) -> ModelSpec:
    settings.choice("hidden_act", ("silu",))
    plain = common.sparse_mlp(settings, router_name="router")
    if settings.get("experts_per_token") not in (None, plain.router.top):
        settings.refuse("experts_per_token", f"num_experts_per_tok is {plain.router.top}")
    clamp = settings.number("swiglu_alpha"), settings.number("swiglu_limit")
    experts = replace(plain.experts, has_bias=True, transposed=True, interleaved=True, clamp=clamp)
    mlp = replace(plain, router=replace(plain.router, has_bias=True), experts=experts)
    layer = common.layer(common.attention(settings, has_sinks=True), mlp, common.norm(settings))
    windows = common.windows(settings, lambda number: number % 2 == 0)
    ropes, router_loss = common.ropes(settings, windows, usual=_USUAL_ROPE), common.router_loss(settings)
    return common.model(settings, layer, layer_windows=windows, layer_ropes=ropes, router_loss=router_loss)


FAMILY = common.Family(
    "GptOssForCausalLM",
    DEFAULTS,
    read,
    leftovers=("initial_context_length",),
    exported=partial(version_4_spelling, usual=_USUAL_ROPE),
)
