"""Phi-3 and Phi-4: fused projections, RoPE on part of each head, and LongRoPE."""

import math
from typing import Any

import numpy as np

from kithara_lite.models.families import common
from kithara_lite.models.rope_config import FULL, Rope, base_powers, rope_parameters
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import ModelSpec

SHORT_LENGTH = "original_max_position_embeddings"
DEFAULTS = common.DEFAULTS | {
    "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "max_position_embeddings": 4096,
    SHORT_LENGTH: 4096, "rms_norm_eps": 1e-5,
}  # fmt: skip
LEFTOVERS = ("auto_map", "full_attn_mod", "interpolate_factor")  # for the code that came before transformers'


def read(settings: Settings) -> ModelSpec:
    attention, windows = common.attention(settings, None, fused=True), common.same_windows(settings)
    layer = common.layer(attention, common.mlp(settings, fused=True), common.norm(settings))
    return common.model(settings, layer, layer_windows=windows, layer_ropes=[_rope(settings)] * len(windows))


def _rope(settings: Settings) -> Rope:
    given = Settings(rope_parameters(settings)[FULL], {}, "RoPE's ")
    short = settings.count(SHORT_LENGTH, least=2)
    powers = base_powers(given, common.rotated_channels(settings, given))

    def slowed(key: str) -> tuple[float, ...]:
        if not isinstance(factors := given.get(key), list) or len(factors) != len(powers):
            given.refuse(key, f"must list {len(powers)} numbers")
        numbers = [Settings({key: factor}, {}, "A number of RoPE's ").number(key) for factor in factors]
        return tuple((1 / (np.array(numbers, np.float32) * powers)).tolist())

    if given.choice("rope_type", ("default", "longrope", "su")) == "default":
        rope = Rope(tuple((1 / powers).tolist()))
    else:
        if given.count(SHORT_LENGTH, short) != short:
            given.refuse(SHORT_LENGTH, f"transformers takes the one outside, {short}. Make them agree")
        stretch = max(given.number("factor", settings.count("max_position_embeddings") / short), 1)
        amplitude = given.number("attention_factor", math.sqrt(1 + math.log(stretch, short)))
        rope = Rope(slowed("short_factor"), amplitude, short, slowed("long_factor"))
    given.refuse_unread(f"RoPE of type {given.get('rope_type')} would ignore it", harmless=("type",))
    return rope


def exported(settings: Settings) -> dict[str, Any]:
    """transformers 4 takes LongRoPE only as `type` and the two lists, with the rest outside."""
    given = rope_parameters(settings)[FULL]
    outside = {key: given[key] for key in ("rope_theta", "partial_rotary_factor") if key in given}
    inside = {key: value for key, value in given.items() if key not in (*outside, "rope_type", SHORT_LENGTH)}
    scaling = None if given["rope_type"] == "default" else inside | {"type": "longrope"}
    return outside | {"rope_scaling": scaling}


FAMILY = common.Family("Phi3ForCausalLM", DEFAULTS, read, LEFTOVERS, exported)
