"""MXFP4, FP8 and vision-language checkpoints, against transformers and PEFT."""

import json

import numpy as np
import pytest

from kithara_lite.formats import tensors
from kithara_lite.formats.source import ModelSource
from kithara_lite.models.blocks.base import LoraSpec
from tests.reference.test_families import our_logits, peft, reference, their_logits, torch, transformers
from tests.support.exports import full_export, lora_export
from tests.support.packed_checkpoints import as_fp8, as_mxfp4
from tests.support.tiny_models import TINY_CONFIGS, tiny_model

PIXELS = torch.tensor(np.random.default_rng(0).normal(size=(1, 3, 16, 8)), dtype=torch.float32)


def load(folder, kind=transformers.AutoModelForImageTextToText, **options):
    model, notes = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **options
    )
    assert not any(notes.values()), notes
    return model.float().eval()


def with_vision(folder, family):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Mistral3Config(
        text_config=TINY_CONFIGS[family] | {"initializer_range": 0.15},
        vision_config=vision | {"model_type": "pixtral", "image_size": 16, "patch_size": 4},
        tie_word_embeddings=family == "ministral3",
    )
    tiny_model(folder, family)  # for its tokenizer
    (folder / "model.safetensors.index.json").unlink()
    torch.manual_seed(0)
    transformers.Mistral3ForConditionalGeneration(config).save_pretrained(folder)
    return folder


def seen(model):
    """The embeddings that it makes of a picture."""
    return model.model.get_image_features(PIXELS, image_sizes=torch.tensor([[16, 8]])).pooler_output[0]


@pytest.mark.parametrize("family", ["ministral3", "mistral"])
def test_a_fine_tune_of_a_model_with_vision_loads_under_the_original_class(family, tmp_path):
    base = with_vision(tmp_path / "base", family)
    export = lora_export(ModelSource(base), LoraSpec(4, 12, ("q_proj", "up_proj"), token_ids=(270, 4)))
    export.write_adapter(tmp_path / "adapter")
    export.write_model(tmp_path / "merged", "float32")
    ours, before = our_logits(base, adapter=str(tmp_path / "adapter")), load(base)
    assert np.abs(ours - their_logits(before)).max() > 0.1

    adapted, merged = (
        peft.PeftModel.from_pretrained(load(base), tmp_path / "adapter"),
        load(tmp_path / "merged"),
    )
    assert all("vision" not in name for name, _ in adapted.named_parameters() if "lora_" in name)
    assert type(merged) is transformers.Mistral3ForConditionalGeneration
    assert torch.equal(seen(merged), seen(before))
    lora_export(ModelSource(base), export.lora, export_towers=False).write_model(tmp_path / "text", "float32")
    for theirs in (adapted, merged, reference(tmp_path / "text")):
        np.testing.assert_allclose(ours, their_logits(theirs), rtol=0, atol=1e-4)


def test_an_mxfp4_checkpoint_its_adapter_and_its_merge_are_what_transformers_reads(tmp_path):
    base = as_mxfp4(tiny_model(tmp_path / "base", "gpt_oss"))
    source = ModelSource(base)
    export = lora_export(source, LoraSpec(4, 12, source.spec.lora_targets("all-linear")))
    export.write_adapter(tmp_path / "adapter")
    export.write_model(tmp_path / "merged", "float32")
    plain = transformers.Mxfp4Config(dequantize=True)
    theirs = load(base, transformers.AutoModelForCausalLM, quantization_config=plain)
    for name, weight in theirs.named_parameters():
        np.testing.assert_array_equal(source.tensors[name].read(), weight.detach(), name)
    ours = our_logits(base, adapter=str(tmp_path / "adapter"))
    for model in (
        peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter"),
        reference(tmp_path / "merged"),
    ):
        np.testing.assert_allclose(ours, their_logits(model), rtol=0, atol=1e-4)


@pytest.mark.parametrize("block", [None, [16, 8]])
def test_an_fp8_checkpoint_is_what_transformers_reads(block, tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_WINDOW_BYTES", 1000)  # so that windows start inside blocks
    base = as_fp8(with_vision(tmp_path / "base", "ministral3"), block)
    full_export(ModelSource(base)).write_model(tmp_path / "out", "float32")
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()
    settings = json.loads((base / "config.json").read_text())["quantization_config"]
    theirs = load(base, quantization_config=transformers.FineGrainedFP8Config(**settings, dequantize=True))
    torch.testing.assert_close(load(tmp_path / "out").state_dict(), theirs.state_dict(), rtol=0, atol=0)
