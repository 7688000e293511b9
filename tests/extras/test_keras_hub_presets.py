"""Presets that KerasHub saves load as the same model, and KerasHub loads our exports as the same model."""

import io
import json
import shutil

import jax
import numpy as np
import pytest

from kithara_lite import Model
from kithara_lite.errors import UserError
from kithara_lite.formats.source import ModelSource
from kithara_lite.models.blocks.base import LoraSpec
from tests.support.exports import full_export, lora_export
from tests.support.tiny_models import tiny_model

keras_hub = pytest.importorskip("keras_hub")
sentencepiece = pytest.importorskip("sentencepiece")

TOKENS = np.random.default_rng(0).integers(0, 400, (8, 20))
TEXTS = ["The lyre has 7 strings, and it's tuned by ear.", "  indented\n\nlines ", "Señor 東京"]
CORPUS = [
    f"The {one} has {count} strings, and it's tuned by ear."
    for one in ("lyre", "harp")
    for count in range(30)
]

SIZES = {
    "vocabulary_size": 400,
    "hidden_dim": 48,
    "intermediate_dim": 80,
    "num_layers": 2,
    "num_query_heads": 4,
    "num_key_value_heads": 2,
}
CONSTANTS = {"layer_norm_epsilon": 3e-3, "rope_max_wavelength": 700}
LATER_GEMMA = {
    "head_dim": 16,
    "use_post_attention_norm": True,
    "use_post_ffw_norm": True,
    "use_sliding_window_attention": True,
    "sliding_window_size": 6,
    "final_logit_soft_cap": 3.5,
}
LLAMA3_ROPE = {
    "rope_frequency_adjustment_factor": 5.0,
    "rope_low_freq_factor": 1.5,
    "rope_high_freq_factor": 6.0,
    "rope_pretraining_sequence_length": 64,
}
PRESETS = {
    "llama2": ("Llama", CONSTANTS),
    "llama3": ("Llama3", CONSTANTS | LLAMA3_ROPE),
    "mistral": ("Mistral", CONSTANTS | {"sliding_window": 7, "head_dim": 16, "rope_scaling_factor": 2.0}),
    "qwen2": ("Qwen", CONSTANTS | {"rope_scaling_factor": 3.0}),
    "qwen3": ("Qwen3", CONSTANTS | {"head_dim": 16, "tie_word_embeddings": False}),
    "gemma": ("Gemma", {"head_dim": 16}),
    "gemma2": ("Gemma", LATER_GEMMA | {"attention_logit_soft_cap": 2.5}),
    "gemma3": (
        "Gemma3",
        LATER_GEMMA | {"num_layers": 6, "image_size": None, "global_rope_scaling_factor": 3.0},
    ),
}


def sentencepiece_model(**options):
    written = io.BytesIO()
    usual = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=written,
        vocab_size=340,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
        **usual | options,
    )
    return written.getvalue()


def make_tokenizer(prefix):
    kind = getattr(keras_hub.tokenizers, f"{prefix}Tokenizer")
    if prefix in ("Llama", "Mistral"):
        return kind(sentencepiece_model())
    if prefix.startswith("Gemma"):
        symbols = [
            "<start_of_turn>",
            "<end_of_turn>",
            "<img>",
            "<start_of_image>",
            "<end_of_image>",
            "\n",
            "▁▁",
        ]
        pieces = {"bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 3, "user_defined_symbols": symbols}
        return kind(sentencepiece_model(add_dummy_prefix=False, **pieces))
    from tokenizers import ByteLevelBPETokenizer

    names = ("begin_of_text", "end_of_text", "start_header_id", "end_header_id", "eot_id")
    special = [f"<|{name}|>" for name in (names if prefix == "Llama3" else ("endoftext", "im_end"))]
    learner = ByteLevelBPETokenizer()
    learner.train_from_iterator(CORPUS, vocab_size=290, special_tokens=special, show_progress=False)
    learned = json.loads(learner.to_str())["model"]
    return kind(learned["vocab"], [" ".join(pair) for pair in learned["merges"]])


def save_preset(folder, name, max_shard_size=10, **changes):
    prefix, arguments = PRESETS[name]
    backbone = getattr(keras_hub.models, f"{prefix}Backbone")(**SIZES | arguments | changes)
    random = np.random.default_rng(0)
    for variable in backbone.weights:
        neutral = 1 if variable.name == "scale" and not prefix.startswith("Gemma") else 0
        variable.assign(random.normal(neutral, 0.2, variable.shape))
    backbone.save_to_preset(str(folder), max_shard_size=max_shard_size)
    tokenizer = make_tokenizer(prefix)
    tokenizer.save_to_preset(str(folder))
    return backbone, tokenizer


def their_logits(backbone):
    def logits(tokens):
        hidden = backbone({"token_ids": tokens, "padding_mask": tokens >= 0})
        return backbone.token_embedding(hidden, reverse=True)

    return np.asarray(jax.jit(logits)(TOKENS))


def our_logits(folder):
    return Model.from_preset(folder, precision="float32").logits(TOKENS)


def ids(keras_tokenizer, text):
    return np.asarray(keras_tokenizer(text)).tolist()


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_comes_in_and_goes_out_as_the_same_model(name, tmp_path, capsys):
    backbone, tokenizer = save_preset(tmp_path / "in", name)
    np.testing.assert_allclose(our_logits(tmp_path / "in"), their_logits(backbone), atol=1e-4)
    source = ModelSource(tmp_path / "in")
    opening = [] if name.startswith("qwen") else [tokenizer.start_token_id]
    for text in TEXTS:
        assert source.tokenizer().encode(text) == opening + ids(tokenizer, text)
        assert source.tokenizer().decode(ids(tokenizer, text)) == text
    assert source.stop_token_ids()[0] == source.tokenizer().eos_token_id == tokenizer.end_token_id

    export = lora_export(source, LoraSpec(4, 12, ("q_proj", "o_proj", "down_proj")), chat_template="{{ 1 }}")
    export.write_model(tmp_path / "merged", "float32")
    export.write_keras_hub(tmp_path / "out", "float32")
    task = keras_hub.models.CausalLM.from_preset(str(tmp_path / "out"))
    np.testing.assert_allclose(our_logits(tmp_path / "merged"), their_logits(task.backbone), atol=1e-4)
    assert type(task.preprocessor.tokenizer) is type(tokenizer)
    assert [ids(task.preprocessor.tokenizer, text) for text in TEXTS] == [
        ids(tokenizer, text) for text in TEXTS
    ]
    assert ModelSource(tmp_path / "out").tokenizer().chat_template == "{{ 1 }}"
    assert "Warning" not in capsys.readouterr().err


def test_a_tied_llama_without_a_keras_hub_tokenizer_exports_and_says_so(tmp_path, capsys):
    plain = {"head_dim": 12, "attention_bias": False, "mlp_bias": False, "vocab_size": 400}
    source = ModelSource(tiny_model(tmp_path / "base", tie_word_embeddings=True, **plain))
    for dtype in ("bfloat16", "float32"):
        full_export(source).write_keras_hub(tmp_path / "out", dtype)
    assert "no KerasHub tokenizer" in capsys.readouterr().err
    task = keras_hub.models.CausalLM.from_preset(str(tmp_path / "out"), preprocessor=None)
    np.testing.assert_allclose(our_logits(tmp_path / "base"), their_logits(task.backbone), atol=1e-4)
    back = ModelSource(tmp_path / "out")
    assert back.spec.tied
    assert back.tokenizer().encode(TEXTS[0]) == source.tokenizer().encode(TEXTS[0])


@pytest.mark.parametrize(
    ("name", "changes"),
    [("gemma2", {"query_head_dim_normalize": False}), ("qwen3", {"sliding_window_size": 5})],
)
def test_an_argument_that_keras_hub_ignores_is_ignored_aloud(name, changes, tmp_path, capsys):
    backbone, _ = save_preset(tmp_path, name, **changes)
    np.testing.assert_allclose(our_logits(tmp_path), their_logits(backbone), atol=1e-4)
    assert next(iter(changes)) in capsys.readouterr().err


def test_sharded_weights_load_and_a_changed_preset_is_converted_again(tmp_path):
    save_preset(tmp_path / "preset", "gemma")
    before = ModelSource(tmp_path / "preset").fingerprint()
    backbone = keras_hub.models.Backbone.from_preset(str(tmp_path / "preset"))
    backbone.layer_norm.scale.assign(np.full(48, 0.5))
    (tmp_path / "preset" / "model.weights.h5").unlink()
    backbone.save_to_preset(str(tmp_path / "preset"), max_shard_size=1e-4)
    assert len(list((tmp_path / "preset").glob("*.h5"))) > 1
    assert ModelSource(tmp_path / "preset").fingerprint() != before
    np.testing.assert_allclose(our_logits(tmp_path / "preset"), their_logits(backbone), atol=1e-4)


def test_the_text_model_of_a_gemma3_with_vision_loads(tmp_path):
    encoder = keras_hub.models.Gemma3VisionEncoder(
        image_size=8, patch_size=4, pool_size=2, num_layers=1, num_heads=2, hidden_dim=8, intermediate_dim=16,
        output_dim=48,
    )  # fmt: skip
    backbone, _ = save_preset(tmp_path, "gemma3", num_layers=1, image_size=8, vision_encoder=encoder)
    stored = ModelSource(tmp_path).tensors
    np.testing.assert_array_equal(stored["model.norm.weight"].read(), backbone.layer_norm.scale)
    kernel = backbone.transformer_layers[0].ffw_linear.kernel
    np.testing.assert_array_equal(stored["model.layers.0.mlp.down_proj.weight"].read().T, kernel)


def test_a_unigram_tokenizer_with_normalisation_converts(tmp_path):
    save_preset(tmp_path, "llama2", num_layers=1)
    options = {
        "model_type": "unigram",
        "normalization_rule_name": "nmt_nfkc",
        "remove_extra_whitespaces": True,
    }
    theirs = keras_hub.tokenizers.LlamaTokenizer(sentencepiece_model(**options))
    theirs.save_to_preset(str(tmp_path))
    ours = ModelSource(tmp_path).tokenizer()
    assert [ours.encode(text)[1:] for text in TEXTS] == [ids(theirs, text) for text in TEXTS]


def test_a_damaged_preset_is_named(tmp_path):
    save_preset(tmp_path, "gemma", num_layers=1)
    (tmp_path / "model.weights.h5").write_bytes((tmp_path / "model.weights.h5").read_bytes()[:5000])
    shutil.rmtree(tmp_path / "assets")
    with pytest.raises(UserError, match=r"model\.weights\.h5 is damaged"):
        ModelSource(tmp_path).fingerprint()
    with pytest.raises(UserError, match="has no tokenizer"):
        ModelSource(tmp_path).tokenizer()


def test_a_built_in_name_downloads_its_config_first_and_the_rest_on_demand(tmp_path, monkeypatch):
    save_preset(tmp_path, "gemma2", num_layers=1)
    asked = []

    def download(handle, file):
        asked.append(file)
        if not handle.startswith("keras/gemma2/keras/gemma2_2b_en"):
            raise OSError("403 Client Error")
        return str(tmp_path / (file or ""))

    monkeypatch.setattr("kagglehub.model_download", download)
    source = ModelSource("gemma2_2b_en")
    assert (source.spec.family, asked) == ("gemma2", ["config.json"])
    assert source.fingerprint() == ModelSource(tmp_path).fingerprint()
    with pytest.raises(UserError, match=r"403(.|\n)*licence"):
        ModelSource("kaggle://keras/gemma/keras/gemma_2b_en").fingerprint()
    with pytest.raises(UserError, match="Did you mean gemma2_2b_en"):
        ModelSource("gemma2_2b_enn").fingerprint()
