import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kithara_lite.errors import UserError
from kithara_lite.formats.loading import load_adapter
from kithara_lite.formats.peft import read_adapter_spec
from kithara_lite.formats.source import ModelSource
from kithara_lite.models.blocks.base import LoraSpec
from tests.support.exports import lora_export, targets
from tests.support.tiny_models import tiny_model

LORA = LoraSpec(4, 12, ("k_proj", "up_proj"), dropout=0.1, rslora=True, token_ids=(270, 4))


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return lora_export(ModelSource(tiny_model(tmp_path_factory.mktemp("base"))), LORA)


def test_an_adapter_comes_back_as_it_left(export, tmp_path):
    export.write_adapter(tmp_path)
    assert read_adapter_spec(str(tmp_path)) == LORA
    wanted = targets(export.source.spec.weights(LORA))
    loaded = load_adapter(str(tmp_path), wanted, export.source)
    jax.tree.map(np.testing.assert_array_equal, loaded, export.trained)
    assert all(loaded[name].sharding == wanted[name].sharding for name in wanted)
    stored = load_file(tmp_path / "adapter_model.safetensors")
    assert stored["base_model.model.model.layers.2.mlp.up_proj.lora_A.weight"].shape == (4, 48)
    assert stored["base_model.model.model.layers.2.mlp.up_proj.lora_B.weight"].shape == (80, 4)


@pytest.mark.parametrize(
    "change",
    [
        {"use_qalora": True},
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"bias": "all"},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"rank_pattern": {"k_proj": 8}},
        {"alpha_pattern": {"k_proj": 8}},
        {"layers_to_transform": [0]},
        {"init_lora_weights": "pissa"},
        {"trainable_token_indices": {"embed_tokens": [1], "lm_head": [2]}},
        {"r": "four"},
        {"some_later_invention": True},
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(export, tmp_path, change):
    export.write_adapter(tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=f"adapter_config.json: {next(iter(change))}"):
        read_adapter_spec(str(tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 96}, r"up_proj.lora_B.*\[80, 4\], not \[96, 4\]"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3"),
        ({"num_hidden_layers": 2}, "layers.2.*would go unused"),
        ({"vocab_size": 264}, "token id 270"),
    ],
)
def test_an_adapter_of_another_model_is_refused(export, tmp_path, change, message):
    export.write_adapter(tmp_path / "adapter")
    other = ModelSource(tiny_model(tmp_path / "other", **change))
    with pytest.raises(UserError, match=message):
        load_adapter(str(tmp_path / "adapter"), targets(other.spec.weights(LORA)), other)


def test_a_layer_whose_values_are_its_keys_has_their_factors_twice_for_vllm(tmp_path):
    changes = {"layer_types": ["sliding_attention", "full_attention"]}
    source = ModelSource(tiny_model(tmp_path / "base", "gemma4_unified_text", **changes))
    export = lora_export(source, lora := LoraSpec(4, 12, ("k_proj", "v_proj")))
    export.write_adapter(tmp_path / "out")
    stored = load_file(tmp_path / "out/adapter_model.safetensors")
    for layer, factor in np.ndindex(2, 2):
        name = f"base_model.model.model.layers.{layer}.self_attn.{{}}_proj.lora_{'AB'[factor]}.weight"
        assert np.array_equal(stored[name.format("k")], stored[name.format("v")]) == (layer == 1)
    loaded = load_adapter(str(tmp_path / "out"), targets(source.spec.weights(lora)), source)
    jax.tree.map(np.testing.assert_array_equal, loaded, export.trained)


def test_a_pickled_adapter_is_never_read(export, tmp_path):
    export.write_adapter(tmp_path)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(UserError, match="pickle"):
        read_adapter_spec(str(tmp_path))


def rewritten(folder, **changes):
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return str(folder)


@pytest.mark.parametrize(
    ("family", "marks", "is_old"),
    [
        ("mixtral", {"peft_version": "0.18.1"}, True),
        ("mixtral", {"fan_in_fan_out": False}, True),  # 0.17
        ("mixtral", {"peft_version": "0.19.0", "fan_in_fan_out": False}, False),
        ("mixtral", {}, False),  # ours
        ("gpt_oss", {"peft_version": "0.18.1"}, False),  # its matrices are as the old versions assumed
    ],
)
def test_experts_factors_are_read_as_their_version_of_peft_applied_them(family, marks, is_old, tmp_path):
    """gate_up_proj is square, so only the version tells the layouts apart. down_proj is not."""
    sizes = {"hidden_size": 48, "intermediate_size": 24, "num_hidden_layers": 1}
    source, folder = ModelSource(tiny_model(tmp_path / "base", family, **sizes)), tmp_path / "adapter"
    export = lora_export(source, lora := LoraSpec(2, 2, ("experts.down_proj", "experts.gate_up_proj")))
    export.write_adapter(folder)
    stored, random = load_file(folder / "adapter_model.safetensors"), np.random.default_rng(0)
    expected = {}
    for matrix, wrapper in (("gate_up_proj", "experts.base_layer"), ("down_proj", "experts")):
        experts, *sides = source.tensors[f"model.layers.0.mlp.experts.{matrix}"].shape
        swaps = not is_old and family != "gpt_oss"
        inputs, outputs = sides[::-1] if swaps else sides
        a = random.normal(size=(experts, 2, inputs)).astype(np.float32)
        b = random.normal(size=(outputs, 2, experts)).astype(np.float32)
        key = f"base_model.model.model.layers.0.mlp.{wrapper}.lora_"
        stored |= {f"{key}A.weight": a.reshape(-1, inputs), f"{key}B.weight": b.reshape(outputs, -1)}
        expected[matrix] = np.einsum("ore,eri->eoi" if swaps else "ore,eri->eio", b, a)
    save_file(stored, folder / "adapter_model.safetensors")

    loaded = load_adapter(rewritten(folder, **marks), targets(source.spec.weights(lora)), source)
    replace(export, trained=loaded).write_model(tmp_path / "merged", "float32")
    for matrix, change in expected.items():
        name = f"model.layers.0.mlp.experts.{matrix}"
        found = ModelSource(tmp_path / "merged").tensors[name].read() - source.tensors[name].read()
        np.testing.assert_allclose(found, change, atol=1e-5)


def test_a_version_of_peft_between_the_layouts_is_refused(tmp_path):
    source = ModelSource(tiny_model(tmp_path / "base", "mixtral", num_hidden_layers=1))
    lora_export(source, LoraSpec(2, 2, ("experts.down_proj",))).write_adapter(tmp_path / "adapter")
    with pytest.raises(UserError, match=r"peft_version.*changed in 0\.19"):
        read_adapter_spec(rewritten(tmp_path / "adapter", peft_version="0.18.2.dev0@UNKNOWN"))
