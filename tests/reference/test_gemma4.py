"""Gemma 4, beyond the tests of every family: its experts, and its whole checkpoints."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kithara_lite import Model
from kithara_lite.formats.source import ModelSource
from kithara_lite.models.blocks.base import LoraSpec
from kithara_lite.models.families import spec_from_config
from tests.support.exports import lora_export
from tests.support.packed import examples, packed_batch
from tests.support.tiny_models import GEMMA4_EXPERTS, TINY_CONFIGS, tiny_model
from tests.support.training import on_devices

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

TOKENS = np.random.default_rng(0).integers(5, 280, (4, 32), dtype=np.int32)
MEDIA_IDS = {"image_token_id": 285, "video_token_id": 286, "audio_token_id": 287}
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = SMALL | {
    "intermediate_size": 8,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "position_embedding_size": 4,
}
TOWERS = {
    "gemma4": {"vision_config": VISION, "audio_config": SMALL | {"output_proj_dims": 8}},
    "gemma4_unified": {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8},
        "audio_config": {"audio_embed_dim": 8},
    },
}


def reference(folder, loader=transformers.AutoModelForCausalLM):
    model, notes = loader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(notes.values()), notes
    return model.eval()


def their_logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(input_ids=torch.tensor(tokens).long()).logits.numpy()


def our_logits(folder, **settings):
    with on_devices(1):
        return Model.from_preset(folder, precision="float32", **settings).logits(TOKENS)


def stored(folder):
    return {name: one for file in folder.glob("*.safetensors") for name, one in load_file(file).items()}


def test_packed_logits_and_gradients_match_with_experts_on_a_mesh(tmp_path):
    folder = tiny_model(tmp_path, "gemma4_text", **GEMMA4_EXPERTS)
    batch = packed_batch(TOKENS, [[32], [9, 23], [14, 3, 11], [20, 1]])
    mesh = {"fsdp": 2, "expert": 2, "tensor": 2}
    model = Model.from_preset(folder, precision="float32", remat="full", sharding_strategy=mesh)
    count = batch["weights"].sum()

    def loss(weights):
        predictions = model.network.predict(weights, batch)
        return predictions.cross_entropy() / count, predictions.logits()

    gradients, logits = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(model.trained))
    theirs = reference(folder)
    for own in examples(batch):
        tokens, targets = (torch.tensor(batch[name][own]).long() for name in ("tokens", "targets"))
        expected = theirs(input_ids=tokens[None]).logits[0]
        np.testing.assert_allclose(logits[own], expected.detach(), rtol=0, atol=1e-4)
        (torch.nn.functional.cross_entropy(expected, targets, reduction="sum") / count).backward()
    parameters = dict(theirs.named_parameters())
    for name, info in model.network.spec.weights().items():
        for tensor, ours in zip(
            info.tensors, gradients[name] if info.is_stacked else [gradients[name]], strict=True
        ):
            if tensor.endswith("layer_scalar"):  # transformers doesn't train it either
                assert tensor not in parameters
                assert not ours.any()
            else:
                expected = parameters.pop(tensor).grad.numpy()
                np.testing.assert_allclose(
                    ours, expected, rtol=0, atol=1e-4 * np.abs(expected).max(), err_msg=tensor
                )
    assert not parameters


def test_the_default_rope_matches_at_full_size():
    theirs = transformers.models.gemma4.modeling_gemma4.Gemma4TextRotaryEmbedding(
        transformers.Gemma4TextConfig()
    )
    *_, sliding, full = spec_from_config({"model_type": "gemma4_text"}).layers
    np.testing.assert_allclose(sliding.rope.frequencies, theirs.sliding_attention_inv_freq, rtol=1e-6)
    np.testing.assert_allclose(full.rope.frequencies, theirs.full_attention_inv_freq, rtol=1e-6)


def whole_checkpoint(folder, kind, changes):
    """As published: the text model beside the towers, with weights for keys that layers don't make."""
    text = stored(tiny_model(folder, f"{kind}_text", **changes))
    config = {"text_config": TINY_CONFIGS[f"{kind}_text"] | changes} | TOWERS[kind] | MEDIA_IDS
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    torch.manual_seed(0)
    whole = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(kind, **config)
    )
    whole.save_pretrained(folder)
    tensors = stored(folder) | {
        name.replace("model.", "model.language_model.", 1): one for name, one in text.items()
    }
    if config["text_config"].get("num_kv_shared_layers"):
        tensors["model.language_model.layers.4.self_attn.k_norm.weight"] = np.arange(24, dtype=np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("gemma4", {}), ("gemma4", GEMMA4_EXPERTS), ("gemma4_unified", {})],
    ids=["edge", "experts", "unified"],
)
def test_a_whole_checkpoint_goes_in_and_out(kind, changes, tmp_path):
    source = ModelSource(base := whole_checkpoint(tmp_path / "base", kind, changes))
    targets = source.spec.lora_targets("all-linear")
    export = lora_export(source, LoraSpec(4, 6, targets, token_ids=tuple(TOKENS[0, :2].tolist())))
    export.write_adapter(tmp_path / "adapter")
    export.write_model(tmp_path / "merged", "float32")

    before, after = stored(base), stored(tmp_path / "merged")
    assert before.keys() == after.keys()
    carried = [name for name in before if "language_model" not in name or "layers.4.self_attn.k_" in name]
    assert any("vision" in name for name in carried)
    assert all(np.array_equal(before[name], after[name]) for name in carried)
    classes = [
        json.loads((one / "config.json").read_text())["architectures"] for one in (base, tmp_path / "merged")
    ]
    assert classes[0] == classes[1]

    ours, loader = (
        our_logits(base, adapter=str(tmp_path / "adapter")),
        transformers.AutoModelForImageTextToText,
    )
    untuned = reference(base, loader)
    assert np.abs(ours - their_logits(untuned)).max() > 0.5
    adapted = peft.PeftModel.from_pretrained(untuned, tmp_path / "adapter")
    assert all("language_model" in name for name, _ in adapted.named_parameters() if "lora_" in name)
    for theirs in (adapted, reference(tmp_path / "merged", loader)):
        np.testing.assert_allclose(ours, their_logits(theirs), rtol=0, atol=1e-4)


def test_all_linear_is_what_peft_takes_it_for(tmp_path):
    base = tiny_model(tmp_path / "base", "gemma4_text")
    options = peft.LoraConfig(r=4, target_modules="all-linear")
    peft.get_peft_model(reference(base), options).save_pretrained(tmp_path / "theirs")
    source = ModelSource(base)
    lora_export(source, LoraSpec(4, 8, source.spec.lora_targets("all-linear"))).write_adapter(
        tmp_path / "ours"
    )
    ours, theirs = (
        {name: one.shape for name, one in stored(tmp_path / side).items()} for side in ("ours", "theirs")
    )
    assert ours == theirs


def test_greedy_generation_with_experts_gives_the_same_tokens(tmp_path):
    folder = tiny_model(tmp_path, "gemma4_text", **GEMMA4_EXPERTS, tie_word_embeddings=False)
    prompts, theirs = [TOKENS[0, :20].tolist(), TOKENS[1, :3].tolist()], reference(folder)
    settings = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 287}
    expected = [theirs.generate(torch.tensor([prompt]), **settings)[0].tolist() for prompt in prompts]
    assert len(set(expected[0][20:] + expected[1][3:])) > 6
    with on_devices(1):
        model = Model.from_preset(folder, precision="float32")
    assert model.generate(prompts, max_new_tokens=12, return_decoded=False) == expected
