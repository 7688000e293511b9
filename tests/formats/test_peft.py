import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from kithara_lite.errors import UserError
from kithara_lite.formats.loading import load_adapter
from kithara_lite.formats.peft import read_adapter_spec
from kithara_lite.formats.source import ModelSource
from kithara_lite.models.spec import LoraSpec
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
        {"use_dora": True},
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


def test_a_pickled_adapter_is_never_read(export, tmp_path):
    export.write_adapter(tmp_path)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(UserError, match="pickle"):
        read_adapter_spec(str(tmp_path))
