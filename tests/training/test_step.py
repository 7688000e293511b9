import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from kithara_lite import Callback, Checkpointer, UserError
from kithara_lite.training.state import LOSS_SCALE_PATIENCE, LossScale
from tests.support.tiny_models import tiny_model
from tests.support.training import curve, make_trainer, uneven_rows

ROWS = uneven_rows(5)
ONE_ROW_A_STEP = {"train.batch_size": 1, "train.per_device_batch_size": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "llama", num_hidden_layers=1)


def test_nothing_compiles_once_the_run_has_started(model, tmp_path):
    """Through short last batches, short dispatches, evaluations and the ends of epochs."""
    compiled, marks = [], []

    def note(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details["fun_name"])

    class Mark(Callback):
        def on_evaluation(self, record):
            marks.append(len(compiled))

    overrides = {
        "data.eval": str(tmp_path / "rows.jsonl"),
        "train": {"epochs": 3, "batch_size": 2, "per_device_batch_size": 1, "steps_per_dispatch": 3},
        "train.eval_every": 4,
    }
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        result = make_trainer(tmp_path, model, ROWS, overrides, devices=2, callbacks=[Mark()]).train()
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert [record["step"] for record in result.history if "eval_loss" in record] == [0, 4, 8, 9]
    assert len(set(marks)) == 1
    assert sum("dispatch" in name for name in compiled) == 1


def test_mixed_precision_keeps_small_updates_and_shards_all_state(model, tmp_path):
    overrides = {
        "model.precision": "mixed_bfloat16",
        "train.per_device_batch_size": 1,
        "optimizer": {"learning_rate": 1e-4, "warmup_steps": 0, "schedule": "constant", "weight_decay": 0},
        "train.steps": 1,
    }
    trainer = make_trainer(tmp_path, model, ROWS, overrides, devices=4)
    donated = trainer.model.trained["layers.mlp.up_proj.weight"]
    before = np.array(jnp.copy(trainer.model.trained["norm.weight"]))
    trainer.train()
    # Norm weights are near 1, where bfloat16's values are 0.004 apart.
    np.testing.assert_allclose(np.abs(trainer.model.trained["norm.weight"] - before), 1e-4, rtol=0.02)
    arrays = [leaf for leaf in jax.tree.leaves(trainer.run.client.state) if leaf.ndim]
    assert len(arrays) == 3 * len(trainer.model.trained)
    assert {array.dtype for array in arrays} == {np.dtype("float32")}
    assert all(array.addressable_shards[0].data.size == array.size // 4 for array in arrays)
    assert donated.is_deleted()


def poisoned_by(token):
    """The usual loss, with a gradient that isn't finite in any batch that holds the token."""

    def loss(predictions, batch):
        return -predictions.log_probs() * jnp.where((batch["tokens"] == token).any(), jnp.nan, 1.0)

    return loss


def test_an_update_that_is_not_finite_is_skipped(model, tmp_path):
    rows = [*ROWS[:2], {"prompt": "<|im_start|>", "completion": "x"}]
    overrides = ONE_ROW_A_STEP | {"optimizer.schedule": "constant", "optimizer.warmup_steps": 0}
    trainer = make_trainer(tmp_path, model, rows, overrides, loss=poisoned_by(3))
    trainer.train()
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["loss"] for line in lines if line.get("skipped")] == [None, None]
    assert len(lines) == 6
    state = trainer.run.client.state
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    assert {int(count) for _, count in optax.tree.get_all_with_path(state.optimizer, "count")} == {4}


def test_a_run_that_stays_not_finite_stops_with_its_good_weights_saved(model, tmp_path):
    overrides = ONE_ROW_A_STEP | {"train.steps": 200, "train.max_skipped_updates": 3}
    trainer = make_trainer(tmp_path, model, ROWS, overrides, loss=poisoned_by(2))
    before = jax.device_get(jax.tree.map(jnp.copy, trainer.model.trained))
    with pytest.raises(UserError, match=r"not finite.*Lower optimizer.learning_rate"):
        trainer.train()
    assert Checkpointer(trainer.run.checkpointer.checkpoint_dir, trainer.model).load() < 200
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(trainer.model.trained), before)
    cured = make_trainer(tmp_path, model, ROWS, overrides | {"optimizer.learning_rate": 1e-4}).train()
    assert (cured.steps, max(filter(None, curve(cured, "learning_rate")))) == (200, pytest.approx(1e-4))


def test_float16_backs_off_from_overflow_and_follows_float32(model, tmp_path, monkeypatch):
    overrides = {"lora": {"rank": 4}, "train.steps": 24, "optimizer.schedule": "constant"}
    wide = make_trainer(tmp_path / "wide", model, ROWS, overrides).train()
    monkeypatch.setattr("kithara_lite.training.state.FIRST_LOSS_SCALE", 2.0**24)
    trainer = make_trainer(tmp_path / "half", model, ROWS, overrides | {"model.precision": "mixed_float16"})
    half = trainer.train()
    skipped = sum(record.get("skipped", False) for record in half.history)
    assert 0 < skipped < 14
    assert curve(half, "loss_scale")[-1] == 2.0 ** (24 - skipped)
    applied = [record["loss"] for record in half.history if not record.get("skipped")]
    np.testing.assert_allclose(applied, curve(wide)[: len(applied)], atol=0.02)
    assert {weight.dtype for weight in trainer.model.frozen.values()} == {np.dtype("float16")}


def test_the_loss_scale_doubles_after_a_calm_stretch():
    scale = LossScale(jnp.float32(8), jnp.int32(LOSS_SCALE_PATIENCE - 2)).after(True)
    assert dataclasses.astuple(scale) == (8, LOSS_SCALE_PATIENCE - 1)
    assert dataclasses.astuple(scale.after(True)) == (16, 0)
    assert dataclasses.astuple(scale.after(False)) == (4, 0)
