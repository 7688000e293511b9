"""Qwen 3.5 as it is published, with a vision tower and a drafting layer, and heads that forget slowly."""

import jax
import numpy as np
import pytest

from kithara_lite import Model
from kithara_lite.formats.source import ModelSource
from kithara_lite.models.spec import LoraSpec
from tests.support.compiler import hasty_compiler  # noqa: F401
from tests.support.exports import lora_export
from tests.support.packed import examples, packed_batch
from tests.support.tiny_models import TINY_CONFIGS, tiny_model
from tests.support.training import on_devices

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
files = pytest.importorskip("safetensors.torch")

VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 48}
TOKENS = np.random.default_rng(0).integers(1, 288, (2, 150))


def reference(folder):
    model, notes = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(notes.values()), notes
    return model.eval()


def tensors(folder):
    return {name: one for file in folder.glob("*.safetensors") for name, one in files.load_file(file).items()}


def whole_checkpoint(folder, family):
    text = tensors(tiny_model(folder, f"{family}_text"))
    (folder / "model.safetensors.index.json").unlink()
    config = transformers.AutoConfig.for_model(
        family, text_config=TINY_CONFIGS[f"{family}_text"], vision_config=VISION | {"patch_size": 2}
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    whole = {name: one for name, one in tensors(folder).items() if ".visual." in name}
    for name, one in text.items():
        rates = torch.linspace(-6, 2, len(one))
        whole[name.replace("model.", "model.language_model.")] = rates if name.endswith("A_log") else one
    whole["mtp.layers.0.self_attn.q_proj.weight"] = torch.arange(6.0).bfloat16()
    files.save_file(whole, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(("family", "mesh"), [("qwen3_5", {"context": 2}), ("qwen3_5_moe", {"expert": 2})])
def test_a_whole_checkpoint_and_its_exports_agree_over_several_chunks(family, mesh, tmp_path):
    source = ModelSource(base := whole_checkpoint(tmp_path / "base", family))
    export = lora_export(source, LoraSpec(4, 3, source.spec.lora_targets("all-linear"), token_ids=(270, 4)))
    export.write_adapter(tmp_path / "adapter")
    export.write_model(tmp_path / "merged", "float32")

    before, after = tensors(base), tensors(tmp_path / "merged")
    assert before.keys() == after.keys()
    assert all(after[name].equal(before[name]) for name in before if "visual" in name or "mtp" in name)

    with on_devices(2):
        adapter = str(tmp_path / "adapter")
        model = Model.from_preset(base, precision="float32", adapter=adapter, sharding_strategy=mesh)
    batch = packed_batch(TOKENS, [[150], [64, 10, 2, 70]])  # the context axis cuts the rows at 75
    logits = jax.jit(lambda weights: model._network.predict(weights, batch).logits())
    ours = np.asarray(logits(model.frozen | model.trained))
    for theirs in (peft.PeftModel.from_pretrained(reference(base), adapter), reference(tmp_path / "merged")):
        for example in examples(batch):
            expected = theirs(input_ids=torch.tensor(batch["tokens"][example])[None]).logits[0]
            np.testing.assert_allclose(ours[example], expected.detach(), rtol=0, atol=1e-4)

    if family == "qwen3_5":
        prompts = [TOKENS[0, :length].tolist() for length in (70, 1, 40)]
        options = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0, "eos_token_id": 1}
        expected = [theirs.generate(torch.tensor([one]), **options)[0].tolist() for one in prompts]
        assert model.generate(prompts, max_new_tokens=12, return_decoded=False) == expected
