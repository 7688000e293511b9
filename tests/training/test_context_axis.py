"""Rows whose positions are split over devices give one device's results."""

import numpy as np
import pytest

from tests.support.tiny_models import tiny_model
from tests.support.training import curve, make_trainer, preference_rows, uneven_rows

PROMPTS = [[2, *range(40, 60)], [2, 77]]


@pytest.mark.parametrize(
    ("rows", "overrides"),
    [
        pytest.param(uneven_rows(), {"data.seq_len": 90}, id="in full, at a length that 4 doesn't divide"),
        pytest.param(
            preference_rows(),
            {"lora": {"rank": 4, "dropout": 0.3}, "train.objective": "dpo"},
            id="preference pairs, LoRA with dropout",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_packed_rows_with_sliding_windows(rows, overrides, tmp_path):
    model = tiny_model(tmp_path / "model", "gemma2", num_hidden_layers=2)
    batch = {"steps": 4, "batch_size": 2, "per_device_batch_size": 2}
    overrides = {"data.packing": True, "train": batch, "model.remat": "full"} | overrides
    one = make_trainer(tmp_path / "one", model, rows, overrides)
    four = make_trainer(tmp_path / "four", model, rows, overrides | {"mesh.context": 4}, devices=4)
    expected, found = one.train(), four.train()
    assert np.ptp(curve(expected)) > 0.01
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(curve(found, key), curve(expected, key), rtol=1e-4, err_msg=key)
    if "lora" not in overrides:
        options = {"max_new_tokens": 6, "stop_token_ids": [], "return_decoded": False}
        assert four.model.generate(PROMPTS, **options) == one.model.generate(PROMPTS, **options)
