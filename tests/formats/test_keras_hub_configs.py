"""What can be said of presets without KerasHub. tests/extras holds them against KerasHub itself."""

import json
import sys

import pytest

from kithara_lite.errors import UserError
from kithara_lite.formats.keras_hub.configs import backbone_arguments
from kithara_lite.formats.source import ModelSource
from tests.support.tiny_models import TINY_CONFIGS

PLAIN_GEMMA = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0}


def preset(folder, class_name="GemmaBackbone", **changes):
    _, arguments = backbone_arguments(TINY_CONFIGS["gemma"] | PLAIN_GEMMA)
    config = {"class_name": class_name, "registered_name": class_name, "config": arguments | changes}
    (folder / "config.json").write_text(json.dumps(config))
    return ModelSource(folder)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {}, "head_dim"),
        ("llama", {"head_dim": 12}, "attention_bias, mlp_bias"),
        ("mistral", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("mistral", {"hidden_act": "gelu"}, "activation"),
        ("qwen2", {"head_dim": 12}, "sliding_window"),
        ("qwen3", {"use_sliding_window": False}, "RoPE"),
        ("gemma", {}, "rms_norm_eps, RoPE"),
        ("gemma2", PLAIN_GEMMA, "query_pre_attn_scalar"),
        ("gemma3_text", {}, "sliding_window"),
    ],
)
def test_a_constant_that_keras_hub_cannot_express_is_refused_by_name(family, changes, named):
    with pytest.raises(UserError, match=f"can't express this model's .*{named}"):
        backbone_arguments(TINY_CONFIGS[family] | changes)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"class_name": "GPT2Backbone"}, "GPT2Backbone"),
        ({"layer_norm_epsilon": 1e-3}, "layer_norm_epsilon"),
        ({"use_post_ffw_norm": True}, "use_post_attention_norm"),
        ({"final_logit_soft_cap": 30}, "final_logit_soft_cap"),
        ({"dropout": 0.1}, "dropout"),
        ({"dtype": {"class_name": "QuantizedDTypePolicy"}}, "quantized"),
    ],
)
def test_a_preset_that_is_none_of_our_families_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(UserError, match=f"config.json: .*{named}"):
        preset(tmp_path, **changes).fingerprint()


def test_without_the_extra_a_preset_can_be_planned_and_loading_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    assert preset(tmp_path).spec.weights()["layers.mlp.up_proj.weight"].shape[1] == 80
    for source in (preset(tmp_path), ModelSource("gemma2_2b_en"), ModelSource("kaggle://keras/a/keras/b")):
        with pytest.raises(UserError, match=r"kithara-lite\[keras-hub\]"):
            source.fingerprint()
