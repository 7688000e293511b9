import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kithara_lite import UserError
from kithara_lite.training.history import DivergenceWatch
from tests.support.tiny_models import tiny_model
from tests.support.training import curve, make_trainer, uneven_rows

ROWS = uneven_rows(4)
STEADY = {"optimizer.schedule": "constant", "optimizer.warmup_steps": 0, "train.steps_per_dispatch": 4}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "llama", num_hidden_layers=1)


def saved_steps(folder):
    return sorted(int(path.name) for path in folder.glob("run/checkpoints/[0-9]*"))


def logged(folder):
    return [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "changes",
    [
        {"train.steps": 1},  # the last update is the one that ruins them
        {"train.steps": 12},
        {"train.steps": 40},
        {"train.steps": 3, "optimizer.learning_rate": 50.0},  # a finite loss, and weights of moderate size
        {"train.steps": 3, "optimizer.learning_rate": 1e4, "lora": {"rank": 2}},  # norms keep this loss small
    ],
    ids=str,
)
def test_ruined_weights_are_neither_saved_nor_exported(model, tmp_path, changes):
    trainer = make_trainer(tmp_path, model, ROWS, STEADY | {"optimizer.learning_rate": 1e30} | changes)
    for _ in range(2):
        with pytest.raises(UserError, match="Training diverged"):
            trainer.train()
    assert saved_steps(tmp_path) == []
    assert not [path for name in ("model", "adapter") for path in tmp_path.glob(f"run/{name}")]


def test_the_last_usable_checkpoint_outlives_rotation_and_resumes_at_a_lower_rate(model, tmp_path):
    """The first update of a warm-up has a rate of zero."""
    run = STEADY | {"optimizer.warmup_steps": 2, "checkpoint": {"every_steps": 1, "keep": 1}}
    with pytest.raises(UserError, match=r"diverged: by step 2.*resumes from step 1"):
        make_trainer(tmp_path, model, ROWS, run | {"optimizer.learning_rate": 1e30}).train()
    assert saved_steps(tmp_path) == [1]
    cured = make_trainer(tmp_path, model, ROWS, run).train()
    unbroken = make_trainer(tmp_path / "other", model, ROWS, run | {"checkpoint.every_steps": None}).train()
    np.testing.assert_array_equal(curve(cured), curve(unbroken))  # so a trial changes nothing, either


def test_the_limit_on_skipped_updates_does_not_depend_on_steps_per_dispatch(model, tmp_path):
    """Three of four rows are bad, so each streak ends by itself within a long dispatch."""
    rows = [ROWS[0], *({"prompt": "<|im_start|>", "completion": letter} for letter in "xyz")]

    def loss(predictions, batch):
        return -predictions.log_probs() * jnp.where((batch["tokens"] == 3).any(), jnp.nan, 1.0)

    run = STEADY | {"train.steps": 16, "train.batch_size": 1, "train.per_device_batch_size": 1}
    outcomes = []
    for at_once in (1, 16):
        folder, changes = tmp_path / str(at_once), {"train.steps_per_dispatch": at_once}
        trainer = make_trainer(
            folder, model, rows, run | changes | {"train.max_skipped_updates": 2}, loss=loss
        )
        with pytest.raises(UserError, match="the 2 updates up to step") as raised:
            trainer.train()
        assert saved_steps(folder) == [len(logged(folder))] == [int(trainer.run.client.state.step)]
        outcomes.append((str(raised.value), [record.get("skipped") for record in logged(folder)]))
    assert outcomes[0] == outcomes[1]


def test_a_short_run_that_made_no_update_fails(model, tmp_path):
    trainer = make_trainer(tmp_path, model, ROWS, STEADY, loss=lambda found, _: found.log_probs() * jnp.nan)
    with pytest.raises(UserError, match="every update was skipped"):
        trainer.train()


def test_float16s_search_for_its_loss_scale_is_no_divergence(model, tmp_path, monkeypatch):
    monkeypatch.setattr("kithara_lite.training.state.FIRST_LOSS_SCALE", 2.0**30)
    changes = {
        "model.precision": "mixed_float16",
        "train.max_skipped_updates": 2,
        "checkpoint.every_steps": 4,
    }
    result = make_trainer(tmp_path, model, ROWS, STEADY | changes | {"train.steps": 4}).train()
    assert [record["skipped"] for record in result.history] == [True] * 4
    assert result.stop_reason == "finished"


@pytest.mark.parametrize(
    ("losses", "fails"), [([2, 300, 300, 2, 300, 300], False), ([2, *[300] * 3, 2], True)]
)
def test_absurd_losses_end_a_run_when_they_persist(losses, fails):
    weights = {"w": jax.numpy.ones(2)}
    watch = DivergenceWatch(weights, limit=3)
    watch.see([{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)], {}, 0)
    assert watch.approves(weights, len(losses), lambda _, index: losses[index]) is not fails
    assert bool(watch.failure) is fails
