"""Loss weights and numeric columns in whole runs, held against losses worked out from the logits."""

import jax
import numpy as np
import pytest

from kithara_lite import SFTDataset, UserError
from tests.support.data import chat, examples
from tests.support.tiny_models import tiny_model
from tests.support.training import curve, make_trainer, preference_rows


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def token_losses(model, ids):
    """[length]: of predicting each token, and 0 for the first."""
    every = np.asarray(jax.nn.log_softmax(model.logits([ids + [0] * (64 - len(ids))])[0]))
    return np.r_[0, -every[np.arange(len(ids) - 1), ids[1:]]]


def test_a_weight_of_a_half_halves_that_messages_share_of_the_loss(folder, tmp_path):
    row = chat("a", "XXX", "b", "YY")
    row["messages"][1]["weight"] = 0.5
    settings = {"data.chat_template": "plain", "data.eval": str(tmp_path / "rows.jsonl"), "train.steps": 1}
    trainer = make_trainer(tmp_path, folder, [row], settings | {"data.seq_len": 64})
    unweighted = SFTDataset([chat("a", "XXX", "b", "YY")], trainer.model.tokenizer, chat_template="plain")
    first_turn = SFTDataset([chat("a", "XXX")], trainer.model.tokenizer, chat_template="plain")
    [(start, end)], [_, (later, last)] = (data.store[0].trained_spans() for data in (first_turn, unweighted))
    losses = token_losses(trainer.model, examples(unweighted)[0]["token_ids"])
    expected = (losses[start:end].sum() / 2 + losses[later:last].sum()) / ((end - start) / 2 + last - later)
    assert abs(expected - np.r_[losses[start:end], losses[later:last]].mean()) > 1e-3
    result = trainer.train()
    np.testing.assert_allclose([curve(result)[0], curve(result, "eval_loss")[0]], expected, atol=1e-5)


def test_a_custom_loss_finds_the_columns_of_tokenised_rows_and_a_run_resumes_only_on_the_same(
    folder, tmp_path
):
    random = np.random.default_rng(0)
    rows = [
        {
            "input_ids": (ids := random.integers(8, 200, length).tolist()),
            "labels": [-100] * 3 + ids[3:],
            "gain": random.normal(size=length).tolist(),
            "score": length / 10,
        }
        for length in (5, 9, 20, 31)
    ]
    settings = {"data.fields": ["score", "gain"], "data.packing": True, "train.steps": 1}
    settings["data.eval"] = str(tmp_path / "rows.jsonl")

    def loss(predictions, batch):
        return -predictions.log_probs() * batch["gain"] * batch["score"]

    trainer = make_trainer(tmp_path, folder, rows, settings, devices=2, loss=loss)
    terms = [(token_losses(trainer.model, row["input_ids"]) * row["gain"])[3:] * row["score"] for row in rows]
    result, expected = trainer.train(), np.concatenate(terms).mean()
    np.testing.assert_allclose([curve(result)[0], curve(result, "eval_loss")[0]], expected, atol=1e-5)

    rows[0]["score"] += 1
    with pytest.raises(UserError, match="data"):
        make_trainer(tmp_path, folder, rows, settings, devices=2, loss=loss).train()


def test_a_loss_that_reads_a_column_that_was_not_named_is_told_how(folder, tmp_path):
    rows = [{"prompt": "a", "completion": "b", "score": 1}]
    with pytest.raises(KeyError, match="name it in `fields`"):
        make_trainer(tmp_path, folder, rows, loss=lambda _, batch: batch["score"]).train()


def test_a_column_cannot_take_the_name_of_an_objectives_field(folder, tmp_path):
    rows = [row | {"reference": 1} for row in preference_rows(2)]
    with pytest.raises(UserError, match="a field that the objective makes"):
        make_trainer(tmp_path, folder, rows, {"train.objective": "dpo", "data.fields": ["reference"]}).train()
