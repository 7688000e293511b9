import math

import numpy as np
import pytest

from kithara_lite.errors import UserError
from kithara_lite.models.families import (
    FAMILIES,
    UnknownFamily,
    portable_config,
    spec_from_config,
    wrapper_of,
)
from kithara_lite.models.stored import flat_fields
from tests.support.tiny_models import TINY_CONFIGS

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# The published sizes, key-value heads, other keys and parameter count of one model of each family.
PUBLISHED = [
    ("gemma", (256000, 2048, 16384, 18, 8), 1, {}, 2_506_172_416),
    ("gemma2", (256000, 4608, 36864, 46, 32), 16, {"head_dim": 128}, 27_227_128_320),
    ("gemma3_text", (262144, 1152, 6912, 26, 4), 1, {}, 999_885_952),
    ("llama", (128256, 4096, 14336, 32, 32), 8, {}, 8_030_261_248),
    ("mistral", (32768, 4096, 14336, 32, 32), 8, {}, 7_248_023_552),
    ("qwen2", (151936, 896, 4864, 24, 14), 2, {"tie_word_embeddings": True}, 494_032_768),
    ("qwen3", (151936, 1024, 3072, 28, 16), 8, {"tie_word_embeddings": True}, 596_049_920),
    ("granite", (49159, 4096, 12800, 40, 32), 8, {"tie_word_embeddings": True}, 8_170_864_640),
    ("smollm3", (128256, 2048, 11008, 36, 16), 4, {"max_window_layers": 28}, 3_075_098_624),
    ("phi3", (32064, 3072, 8192, 32, 32), 32, {"auto_map": {"AutoConfig": "code.Config"}}, 3_821_079_552),
    ("phi3", (100352, 5120, 17920, 40, 40), 10, {}, 14_659_507_200),
    ("gpt_oss", (201088, 2880, 2880, 24, 64), 8, {"num_local_experts": 32}, 20_914_757_184),
    ("olmo3", (100278, 4096, 11008, 32, 32), 32, {}, 7_298_011_136),
]


def spec(family, **changes):
    return spec_from_config(TINY_CONFIGS[family] | changes)


def test_every_family_has_a_tiny_model():
    assert TINY_CONFIGS.keys() == FAMILIES.keys()


@pytest.mark.parametrize(("family", "sizes", "kv_heads", "others", "count"), PUBLISHED)
def test_published_models_have_their_published_size(family, sizes, kv_heads, others, count):
    config = dict(zip(SIZES, sizes, strict=True), model_type=family, num_key_value_heads=kv_heads, **others)
    assert sum(weight.size for weight in spec_from_config(config).weights().values()) == count


def test_constants_come_from_the_config():
    gemma2 = flat_fields(spec("gemma2"))
    assert (gemma2["norm_eps"], gemma2["attention_cap"], gemma2["logit_cap"]) == (3e-3, 2.5, 3.5)
    assert (gemma2["query_scale"], gemma2["embedding_scale"]) == (10**-0.5, math.sqrt(48))
    assert flat_fields(spec("gemma2", attn_logit_softcapping=None))["attention_cap"] is None
    assert flat_fields(spec("gemma"))["activation"] == "gelu_tanh"
    assert flat_fields(spec("llama", hidden_act="gelu"))["activation"] == "gelu"


@pytest.mark.parametrize(
    ("family", "changes", "windows"),
    [
        ("llama", {}, [None, None, None]),
        ("mistral", {}, [7, 7, 7]),
        ("mistral", {"sliding_window": None}, [None, None, None]),
        ("qwen2", {}, [None, 9, 9]),
        ("qwen2", {"use_sliding_window": False}, [None, None, None]),
        ("gemma2", {}, [6, None, 6]),
        ("gemma2", {"layer_types": ["full_attention"] * 2 + ["sliding_attention"]}, [None, None, 6]),
        ("gemma3_text", {}, [5, 5, None]),
    ],
)
def test_the_window_is_on_the_right_layers(family, changes, windows):
    assert [layer.window for layer in spec(family, **changes).layers] == windows


def test_gemma3_scales_only_its_global_rope():
    local, _, whole = spec("gemma3_text").layers
    np.testing.assert_allclose(local.rope.frequencies, 90 ** -(np.arange(8) / 8), rtol=1e-6)
    np.testing.assert_allclose(whole.rope.frequencies, 700 ** -(np.arange(8) / 8) / 3, rtol=1e-6)


@pytest.mark.parametrize("family", [name for name, config in TINY_CONFIGS.items() if config["rope_theta"]])
def test_both_spellings_of_rope_are_read_and_the_older_is_written(family):
    old = TINY_CONFIGS[family]
    new = {key: value for key, value in old.items() if not key.startswith("rope_")}
    new["rope_parameters"] = {"rope_type": "default", "rope_theta": 700.0} | old.get("rope_scaling", {})
    if family in ("gemma3_text", "olmo3"):
        local = {"rope_type": "default", "rope_theta": old.get("rope_local_base_freq", 5e5)}
        new["rope_parameters"] = {"full_attention": new["rope_parameters"], "sliding_attention": local}
    written = portable_config(new)
    assert spec_from_config(new) == spec_from_config(old) == spec_from_config(written)
    del written["rope_parameters"]  # which transformers 4 doesn't look at
    assert spec_from_config(written) == spec_from_config(old)


def test_a_gemma2_config_goes_out_with_both_names_of_its_activation():
    assert "hidden_act" not in TINY_CONFIGS["gemma2"]
    written = portable_config(TINY_CONFIGS["gemma2"])
    assert written["hidden_act"] == "gelu_pytorch_tanh"
    assert spec_from_config(written) == spec("gemma2")


def test_the_text_model_of_a_gemma3_with_vision_is_read():
    whole = {"model_type": "gemma3", "text_config": TINY_CONFIGS["gemma3_text"], "vision_config": {"a": 1}}
    assert spec_from_config(whole) == spec_from_config(portable_config(whole)) == spec("gemma3_text")


def test_an_unknown_architecture_is_named_with_the_known_ones():
    with pytest.raises(UnknownFamily, match=r"jamba.*JambaForCausalLM.*llama, .*mistral"):
        spec_from_config({"model_type": "jamba", "architectures": ["JambaForCausalLM"]})


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClassification"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("mistral", {"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ("mistral", {"rope_parameters": {"rope_theta": 5.0}}, "rope_theta"),
        ("mistral", {"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ("mistral", {"rope_scaling": {"factor": 2}}, "factor"),
        ("qwen2", {"rope_scaling": {"mrope_section": [2, 3, 3]}}, "mrope_section"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 700.0}}, "rope_parameters.rope_theta"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"attention_dropout": 0.1}, "attention_dropout"),
        ("llama", {"hidden_act": "relu2"}, "relu2"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("llama", {"head_dim": 7}, "head_dim"),
        ("mistral", {"attention_bias": True}, "attention_bias"),
        ("gemma2", {"layer_types": ["full_attention"]}, "layer_types"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("phi3", {"resid_pdrop": 0.1}, "resid_pdrop"),
        ("phi3", {"partial_rotary_factor": 0.5}, "short_factor"),
        ("phi3", {"partial_rotary_factor": 0.2}, "partial_rotary_factor"),
        ("phi3", {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "linear"),
        ("gpt_oss", {"hidden_act": "gelu"}, "hidden_act"),
        ("gpt_oss", {"experts_per_token": 2}, "experts_per_token"),
        ("ministral3", {"rope_scaling": {"original_max_position_embeddings": 8}}, "llama_4_scaling_beta"),
        ("olmo3", {"clip_qkv": 8.0}, "clip_qkv"),
    ],
)
def test_what_the_decoder_would_ignore_is_refused_by_name(family, changes, named):
    with pytest.raises(UserError, match=named):
        spec(family, **changes)


def test_granite_s_attention_dropout_is_left_out_with_a_warning(capsys):
    assert spec("granite", attention_dropout=0.1) == spec("granite")
    assert capsys.readouterr().err.count("attention_dropout of 0.1 is not applied") == 1


def test_bookkeeping_and_options_that_are_off_change_nothing():
    extras = {"transformers_version": "4.1", "use_cache": True, "attention_dropout": 0.0, "use_mrope": False}
    assert spec("qwen2", **extras) == spec("qwen2")


@pytest.mark.parametrize("family", TINY_CONFIGS)
def test_any_odd_value_is_accepted_or_refused_but_never_crashes(family):
    refusals = []
    for key in [*TINY_CONFIGS[family], "rope_parameters", "rope_scaling", "layer_types", "architectures"]:
        for value in (None, True, -1, 0, 1.5, math.nan, 10**400, "text", [], [[]], {"rope_type": []}):
            try:
                spec(family, **{key: value})
            except UserError as error:
                refusals.append(str(error))
    assert any("hidden_size is 'text'" in message for message in refusals)


def test_a_shared_wrapper_goes_by_its_text_config_and_has_a_default():
    named = {"model_type": "mistral3", "text_config": {"model_type": "ministral3"}}
    assert wrapper_of(named).text_type == "ministral3"
    assert wrapper_of({"model_type": "mistral3"}).text_type == "mistral"
