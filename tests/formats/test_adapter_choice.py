import pytest

from kithara_lite import Model, SFTDataset, UserError
from kithara_lite.config.loading import load_config
from kithara_lite.formats.peft import lora_from_config
from kithara_lite.formats.source import ModelSource
from tests.support.tiny_models import tiny_model


def test_an_existing_adapter_keeps_its_shape_and_says_so(tmp_path, capsys):
    Model.from_preset("builtin:tiny", lora_rank=4).save_in_hf_format(tmp_path, only_save_adapters=True)
    config = {"model": {"name": "builtin:tiny", "adapter": str(tmp_path)}, "lora": {"dropout": 0.1}}
    spec = ModelSource("builtin:tiny").spec
    lora = lora_from_config(load_config(config), spec)
    assert (lora.rank, lora.alpha, lora.targets, lora.dropout) == (4, 4, ("q_proj", "v_proj"), 0.1)
    assert "lora.rank is the adapter's own, 4" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"lora\.rank is 8, but the adapter .* has 4"):
        lora_from_config(load_config(config, {"lora.rank": 8}), spec)


@pytest.mark.parametrize(
    ("family", "targets", "is_said"),
    [
        ("qwen3_moe", ["q_proj", "up_proj"], True),
        ("qwen3_moe", "all-linear", False),
        ("qwen3", ["q_proj"], False),
    ],
)
def test_experts_that_stay_frozen_are_named(family, targets, is_said, tmp_path, capsys):
    model = Model.from_preset(tiny_model(tmp_path, family), lora={"targets": targets, "train_tokens": []})
    model.accept(SFTDataset([{"prompt": "Q", "completion": "A"}], model.tokenizer), for_training=True)
    assert ("add experts.gate_up_proj and experts.down_proj" in capsys.readouterr().out) == is_said
