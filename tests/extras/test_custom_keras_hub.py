"""KerasHub's GPT-2, which the fast decoder lacks, trains as a custom model."""

import json

import jax
import numpy as np
import optax
import pytest
from tokenizers.pre_tokenizers import ByteLevel

from kithara_lite import Dataloader, Model, SFTDataset, Trainer, UserError
from tests.support.examples import run_example

keras_hub = pytest.importorskip("keras_hub")

ROWS = [{"prompt": f"{number}+{number}=", "answer": str(2 * number)} for number in range(0, 400, 50)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A small GPT-2 preset, and its vocabulary as transformers reads it."""
    preset, for_transformers = tmp_path_factory.mktemp("gpt2"), tmp_path_factory.mktemp("tokenizer")
    tokens = [*sorted(ByteLevel.alphabet()), "he", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    (for_transformers / "vocab.json").write_text(json.dumps(vocabulary))
    (for_transformers / "merges.txt").write_text("#version: 0.2\nh e\n")
    (for_transformers / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    models = keras_hub.models
    backbone = models.GPT2Backbone(264, 1, 2, 16, 32, dropout=0.1, max_sequence_length=96)
    preprocessor = models.GPT2CausalLMPreprocessor(models.GPT2Tokenizer(vocabulary, ["h e"]), 96)
    models.GPT2CausalLM(backbone, preprocessor).save_to_preset(str(preset))
    return str(preset), str(for_transformers)


def loss_under_keras_hub(model, data):
    batch = Dataloader(data, shuffle=False).plan(8).batch(0, np.arange(8))
    logits = jax.jit(model)({"token_ids": batch["tokens"], "padding_mask": batch["segments"] > 0})
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    return float(np.average(losses, weights=batch["weights"]))


def test_the_example_trains_generates_and_saves_a_preset(folders, tmp_path, capsys):
    preset, tokenizer = folders
    script = run_example("gpt2_keras_hub.py", model=preset, tokenizer=tokenizer, steps=10, output=tmp_path)
    assert "Lock the garage door.\nCommand:" in capsys.readouterr().out
    before, saved = (keras_hub.models.CausalLM.from_preset(str(folder)) for folder in (preset, tmp_path))
    for found, trained in zip(saved.get_weights(), script["gpt2"].get_weights(), strict=True):
        np.testing.assert_array_equal(found, trained)
    assert loss_under_keras_hub(saved, script["data"]) < loss_under_keras_hub(before, script["data"]) - 0.01


def test_keras_hubs_own_lora_trains_its_factors_alone_to_the_loss_that_it_computes(folders):
    model = keras_hub.models.CausalLM.from_preset(folders[0])
    model.backbone.enable_lora(2)
    frozen = [one.numpy() for one in model.non_trainable_weights]
    data = SFTDataset(ROWS, tokenizer_handle=folders[1], max_seq_len=16)
    result = Trainer(model, optax.adam(0.05), Dataloader(data), Dataloader(data), steps=3).train()
    assert result.eval_loss < result.history[0]["eval_loss"]
    assert result.eval_loss == pytest.approx(loss_under_keras_hub(model, data), abs=1e-5)
    for variable, before in zip(model.non_trainable_weights, frozen, strict=True):
        np.testing.assert_array_equal(variable.numpy(), before)


def test_mistakes_point_to_the_right_way(folders):
    preset, tokenizer = folders
    model = keras_hub.models.CausalLM.from_preset(preset)
    with pytest.raises(UserError, match=r"(?s)GPT2Backbone.*CustomModel"):
        Model.from_preset(preset)
    data = SFTDataset(ROWS, tokenizer_handle=tokenizer, max_seq_len=97)
    with pytest.raises(UserError, match="lower max_seq_len"):
        Trainer(model, optax.sgd(0.1), Dataloader(data)).train()
    with pytest.raises(UserError, match="tokenizer_handle"):
        SFTDataset(ROWS, tokenizer=model.preprocessor.tokenizer)
