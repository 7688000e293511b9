"""Qwen 3.5's configs and costs. tests/reference holds its numbers against transformers."""

import pytest

from kithara_lite.errors import UserError
from kithara_lite.models.blocks.delta_net import GatedDeltaNet
from kithara_lite.models.families import spec_from_config, whole_config
from tests.support.tiny_models import TINY_CONFIGS

_SHARED = {
    "attn_output_gate": True, "output_gate_type": "swish", "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1, "max_position_embeddings": 262144, "mlp_only_layers": [],
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 10**7, "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10], "mrope_interleaved": True,
    },
}  # fmt: skip
_27B = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64, "num_attention_heads": 24}
DENSE = {"model_type": "qwen3_5", "text_config": _SHARED | _27B | {"linear_num_value_heads": 48}}
SPARSE = {"model_type": "qwen3_5_moe", "text_config": _SHARED}


@pytest.mark.parametrize(("config", "count"), [(DENSE, 26_895_998_464), (SPARSE, 34_660_610_688)])
def test_published_text_models_have_their_size_and_are_one_repeating_group(config, count):
    spec = spec_from_config(config)
    assert sum(weight.size for weight in spec.weights().values()) == count
    assert [len(group) for group in spec.groups] == [4]
    assert [kind.blocks.branches[0].name for kind in spec.layers[2:5]] == [
        "linear_attn",
        "self_attn",
        "linear_attn",
    ]
    assert len(spec.layers[3].rope.frequencies) == 32
    written = whole_config(config)
    assert spec_from_config(written) == spec
    assert written["text_config"]["rope_parameters"] == _SHARED["rope_parameters"]


def test_delta_net_costs_the_same_at_any_length_and_its_gates_are_never_quantized():
    block = spec_from_config(DENSE).blocks(GatedDeltaNet)[0]
    projected = 2 * 16 * 128 + 2 * 48 * 128 + 2 * 48
    assert block.flops(1) == block.flops(10**5) == 6 * (5120 * (projected + 48 * 128) + 3 * 48 * 128 * 128)
    assert block.kept(2, 128)["qkv"] == projected // 2
    weights = spec_from_config(DENSE).weights()
    quantized = {
        name.split(".")[3] for name, info in weights.items() if "linear_" in name and info.is_layer_matrix
    }
    assert quantized == {"in_proj_qkv", "in_proj_z", "out_proj"}


@pytest.mark.parametrize(
    "changes",
    [
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
        {"mlp_only_layers": [0]},
        {"layer_types": ["sliding_attention"] * 4},
        {"layer_types": ["linear_attention"]},
        {"linear_num_key_heads": 4},
        {"linear_conv_kernel_dim": 10**6},
        {"partial_rotary_factor": 0.2},
        {"partial_rotary_factor": 2},
        {"sliding_window": 8},
        {"attention_dropout": 0.1},
    ],
)
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_what_is_not_implemented_is_refused_by_name(family, changes):
    with pytest.raises(UserError, match=f"{next(iter(changes))} is"):
        spec_from_config(TINY_CONFIGS[family] | changes)
