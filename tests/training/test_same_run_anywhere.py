"""How the work is laid out never changes the result."""

import numpy as np
import pytest

from kithara_lite.models.tuning import Tuning
from tests.support.tiny_models import tiny_model
from tests.support.training import curve, make_trainer, uneven_rows

ROWS = uneven_rows()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "gemma2", num_hidden_layers=2)


def train(folder, model, overrides=(), devices=1):
    held_out = {"data.eval": str(folder / "rows.jsonl")}
    return make_trainer(folder, model, ROWS, held_out | dict(overrides), devices).train()


@pytest.fixture(scope="module")
def plain(tmp_path_factory, model):
    overrides = {"train.steps_per_dispatch": 1, "model.remat": "none"}
    return train(tmp_path_factory.mktemp("plain"), model, overrides)


@pytest.mark.parametrize(
    ("devices", "overrides"),
    [
        pytest.param(4, {"model.remat": "full", "model.unroll": True}, id="fsdp, unrolled"),
        pytest.param(
            8,
            {"mesh": {"data": 2, "fsdp": 2, "tensor": 2}, "train.per_device_batch_size": 2},
            id="2x2x2, accumulated with empty rows",
        ),
        pytest.param(
            1,
            {
                "data.packing": True,
                "data.seq_len": 150,
                "train.batch_size": 3,
                "train.per_device_batch_size": 3,
            },
            id="packed",
        ),
        pytest.param(
            1,
            {
                "train.per_device_batch_size": 1,
                "train.steps_per_dispatch": 4,
                "train.eval_every": 5,
                "model.remat": "qkv",
            },
            id="accumulated a row at a time, in uneven dispatches",
        ),
        pytest.param(
            2,
            {"optimizer.offload": True, "model.offload_activations": True},
            id="offloaded",
        ),
    ],
)
def test_the_curves_are_the_same(devices, overrides, plain, model, tmp_path):
    result = train(tmp_path, model, overrides, devices)
    assert curve(plain)[-1] < curve(plain)[0] - 0.2
    for key in ("step", "loss", "grad_norm", "learning_rate", "tokens"):
        found, expected = ([r[key] for r in run.history if "loss" in r] for run in (result, plain))
        np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=key)
    np.testing.assert_allclose(curve(result, "eval_loss")[[0, -1]], curve(plain, "eval_loss"), atol=1e-4)


@pytest.mark.slow
def test_the_layout_for_v6e_changes_nothing(tmp_path, monkeypatch):
    model = tiny_model(tmp_path / "model", "gemma2", head_dim=128, num_hidden_layers=1)
    overrides = {"data.seq_len": 64, "data.packing": True, "train.steps": 3, "model.remat": "qkv"}
    overrides |= {"train.batch_size": 4, "train.per_device_batch_size": 1}
    expected = make_trainer(tmp_path / "plain", model, ROWS, overrides).train()
    monkeypatch.setattr("kithara_lite.models.decoder.tuning_for", lambda _: Tuning(row_major=True))
    overrides["mesh"] = {"data": 2, "fsdp": 1, "context": 2, "tensor": 2}
    trainer = make_trainer(tmp_path / "tuned", model, ROWS, overrides, devices=8)
    assert "x8x8x4x128xf32" in trainer.run.prepare().lower().as_text()  # the queries, in tiles
    found = trainer.train()
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(curve(found, key), curve(expected, key), rtol=1e-4, err_msg=key)


@pytest.mark.slow
def test_gathering_matrices_again_for_the_gradient_changes_nothing(model, tmp_path, monkeypatch):
    overrides = {"lora": {"rank": 2}, "model.remat": "full", "train.steps": 3}
    plain = make_trainer(tmp_path / "once", model, ROWS, overrides, devices=2)
    once, program = plain.train(), plain.run.prepare().lower().as_text()
    monkeypatch.setattr("kithara_lite.models.decoder.NARROW", 0)
    trainer = make_trainer(tmp_path / "twice", model, ROWS, overrides, devices=2)
    np.testing.assert_allclose(curve(trainer.train(), "grad_norm"), curve(once, "grad_norm"), rtol=1e-5)
    assert trainer.run.prepare().lower().as_text() != program


def test_the_first_loss_is_taken_before_the_update_and_by_token(plain):
    assert plain.history[0] == {"step": 0, "eval_loss": pytest.approx(curve(plain)[0], abs=1e-5)}
    tokens = sum(len(row["prompt"] + row["completion"]) + 2 for row in ROWS)  # with BOS and EOS
    assert curve(plain, "tokens").tolist() == [tokens * step for step in range(1, 7)]
