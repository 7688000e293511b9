"""Reading Gemma 4's config.json. tests/reference holds its numbers against transformers."""

import pytest

from kithara_lite import UserError
from kithara_lite.config.loading import load_config
from kithara_lite.config.schema import MeshConfig
from kithara_lite.models.blocks.base import LoraSpec
from kithara_lite.models.families import portable_config, spec_from_config
from kithara_lite.planning.job import Job
from kithara_lite.planning.memory import estimate
from tests.support.tiny_models import GEMMA4_EXPERTS, TINY_CONFIGS

SLIDING, FULL = "sliding_attention", "full_attention"
TINY = TINY_CONFIGS["gemma4_text"]
E2B = {
    "model_type": "gemma4_text", "hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35,
    "num_key_value_heads": 1, "num_kv_shared_layers": 20, "use_double_wide_mlp": True,
    "layer_types": [*[SLIDING] * 4, FULL] * 7,
}  # fmt: skip
LISTED = {"global_head_dim": None, "per_layer_config": {"00": {"head_dim": 24}, "4": {"head_dim": 24}}}


def test_later_layers_take_the_keys_of_the_last_layer_of_their_type_that_makes_any():
    blocks = [kind.blocks.branches[0].block for kind in spec_from_config(E2B).layers]
    assert [block.projects for block in blocks] == ["qkv"] * 15 + ["q"] * 20
    assert [block.shared_as for block in blocks] == [None] * 13 + E2B["layer_types"][13:]


def test_the_planner_shards_and_counts_the_per_layer_table():
    config, lora = load_config({"model": {"name": "any"}}), LoraSpec(8, 8, ("q_proj",))

    def weights(rows, devices):
        job = Job.from_config(config, spec_from_config(E2B | {"vocab_size_per_layer_input": rows}), lora)
        return estimate(job.on(MeshConfig(), devices)).weights

    for devices in (1, 4):
        assert weights(2**19, devices) - weights(2**18, devices) == 2 * 2**18 * 35 * 256 / devices


def test_sizes_listed_by_layer_are_read_and_also_written_as_the_published_keys():
    written = portable_config(TINY | LISTED)
    assert spec_from_config(TINY | LISTED) == spec_from_config(written) == spec_from_config(TINY)
    del written["per_layer_config"]
    assert spec_from_config(written) == spec_from_config(TINY)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"rope_theta": 1e4}, "rope_theta"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters.rope_theta"),
        (
            {"rope_parameters": {FULL: {"rope_theta": 9, "partial_rotary_factor": 0.5}}},
            "partial_rotary_factor",
        ),
        ({"layer_types": [FULL, *[SLIDING] * 4]}, "layer_types.*the last"),
        ({"num_kv_shared_layers": 4}, "num_kv_shared_layers.*no sliding_attention"),
        ({"num_kv_shared_layers": 5}, "num_kv_shared_layers"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ({"global_head_dim": 7}, "full_attention, head_dim"),
        ({"num_global_key_value_heads": 1}, "num_global_key_value_heads.*attention_k_eq_v"),
        (GEMMA4_EXPERTS | {"num_global_key_value_heads": 3}, "full_attention, num_key_value_heads"),
        (GEMMA4_EXPERTS | {"top_k_experts": 7}, "top_k_experts"),
        (LISTED | {"global_head_dim": 32}, "global_head_dim.*per_layer_config says 24"),
        ({"per_layer_config": {"0": {"head_dim": 24}}}, r"per_layer_config\.4"),
        ({"per_layer_config": {"1": {"sliding_window": 3}}}, r"per_layer_config\.1"),
        ({"per_layer_config": {"9": {"head_dim": 24}}}, r"per_layer_config\.9.*no such layer"),
        ({"model_type": "gemma4_unified_text"}, "hidden_size_per_layer_input"),
        ({"model_type": "gemma4_assistant"}, "gemma4_assistant"),
    ],
)
def test_what_would_be_ignored_or_changed_is_refused_by_name(changes, named):
    with pytest.raises(UserError, match=named):
        spec_from_config(TINY | changes)
