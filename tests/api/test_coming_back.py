"""A second Trainer, or a second call, on what a first one left."""

import numpy as np
import optax
import pytest

from kithara_lite import (
    Callback,
    Checkpointer,
    Dataloader,
    Model,
    PreferenceDataset,
    SFTDataset,
    Trainer,
    UserError,
)
from tests.support.data import write_jsonl
from tests.support.tiny_models import tiny_model
from tests.support.training import curve, make_trainer, on_devices, preference_rows, uneven_rows

ROWS = uneven_rows(4)


@pytest.fixture(autouse=True)
def one_device():
    with on_devices(1):
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def test_a_finished_run_still_hands_over_its_trained_model(folder, tmp_path):
    overrides = {"data.eval": str(tmp_path / "rows.jsonl"), "lora": {"rank": 2, "train_tokens": ["<eos>"]}}
    first = make_trainer(tmp_path, folder, ROWS, overrides).train()
    again = make_trainer(tmp_path, folder, ROWS, overrides)
    assert again.train().history == first.history
    assert again.evaluate() == first.eval_loss < curve(first, "eval_loss")[0]

    fresh = Model.from_preset(folder, lora={"rank": 2})
    assert Checkpointer(tmp_path / "run/checkpoints", fresh).load() == 6
    np.testing.assert_array_equal(fresh.trained["lm_head.rows"], again.model.trained["lm_head.rows"])


def test_a_run_that_only_got_worse_keeps_its_start_and_can_be_given_more_steps(folder, tmp_path, capsys):
    overrides = {
        "data.eval": str(tmp_path / "rows.jsonl"),
        "train": {"eval_every": 1, "early_stopping": 2},
        "checkpoint.keep_best": True,
        "optimizer": {"learning_rate": 3.0, "warmup_steps": 0, "schedule": "constant"},
    }
    trainer = make_trainer(tmp_path, folder, ROWS, overrides)
    result = trainer.train()
    assert (result.steps, result.stop_reason) == (2, "early_stopping")
    first, *_, last = curve(result, "eval_loss")
    assert trainer.evaluate() == first == result.eval_loss < last
    printed = capsys.readouterr()
    assert "never lowered the held-out loss" in printed.err
    assert f"{first:.4f}; later {last:.4f} at step 2" in printed.out
    recalled = make_trainer(tmp_path, folder, ROWS, overrides).train()
    assert (recalled.steps, recalled.saved_step, recalled.eval_loss) == (2, 0, first)

    longer = overrides | {"train.steps": 9}
    other_data = {"data.eval": write_jsonl(tmp_path / "other.jsonl", ROWS[:2])}
    with pytest.raises(UserError, match=r"data\.eval: was"):
        make_trainer(tmp_path, folder, ROWS, longer | other_data).train()
    assert make_trainer(tmp_path, folder, ROWS, longer).train().steps == 4


class StopOnce(Callback):
    def on_step(self, record):
        return record["step"] == 1


def test_dpo_resumes_against_the_first_reference_with_the_same_model_object(folder, tmp_path):
    def train(model, checkpoints, callbacks=()):
        pairs = Dataloader(PreferenceDataset(preference_rows(2), model.tokenizer, max_seq_len=32), 2)
        checkpointer = Checkpointer(tmp_path / checkpoints)
        options = {"steps": 4, "steps_per_dispatch": 1, "checkpointer": checkpointer, "callbacks": callbacks}
        return curve(Trainer(model, optax.sgd(1e-3), pairs, **options).train())

    model = Model.from_preset(folder)
    start = train(model, "broken", [StopOnce()])
    assert len(start) < 4
    np.testing.assert_array_equal(
        [*start, *train(model, "broken")], train(Model.from_preset(folder), "whole")
    )


def test_checkpoints_saved_and_loaded_by_hand_beside_a_trainers(folder, tmp_path):
    model = Model.from_preset(folder)
    checkpointer = Checkpointer(tmp_path, model, save_interval_steps=1)
    data = Dataloader(SFTDataset(ROWS, model.tokenizer, max_seq_len=48))

    def train(steps):
        return Trainer(model, optax.sgd(0.01), data, steps=steps, checkpointer=checkpointer).train()

    checkpointer.save(0)
    assert curve(train(2), "step").tolist() == [1, 2]
    checkpointer.save(2)
    assert curve(train(3), "step").tolist() == [3]
    checkpointer.load(1)
    with pytest.raises(UserError, match="Step 1 was loaded, but training would resume from step 3"):
        train(4)
