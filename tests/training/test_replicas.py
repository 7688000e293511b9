"""Replicas exchange gradients once an update, however many micro-batches it has."""

import re

import numpy as np
import pytest

from tests.support.tiny_models import tiny_model
from tests.support.training import curve, make_trainer, preference_rows, uneven_rows

THREE_MICRO_BATCHES = {"mesh": {"data": 2, "fsdp": 1}, "train.per_device_batch_size": 1, "train.steps": 3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "gemma2", num_hidden_layers=2)


def test_no_loop_holds_a_collective(model, tmp_path):
    overrides = THREE_MICRO_BATCHES | {"train.steps_per_dispatch": 1}
    text = (
        make_trainer(tmp_path, model, uneven_rows(6), overrides, 2).run.prepare().lower().compile().as_text()
    )
    loops, _, entry = text.partition("\nENTRY ")
    # The CPU's compiler keeps those whose groups have one device each.
    collective = re.compile(
        r" (all-[\w-]+|reduce-scatter|collective-permute)\((?!.*groups=(?:\{\{0\},|mesh\S+ \{\}))"
    )
    assert " while(" in entry
    assert collective.search(entry)
    assert not collective.findall(loops)


@pytest.mark.slow
def test_dropout_and_preference_pairs_give_one_devices_results(model, tmp_path):
    overrides = {"lora": {"rank": 4, "dropout": 0.3}, "train.objective": "dpo", "train.steps": 3}
    one = make_trainer(tmp_path / "one", model, preference_rows(5), overrides).train()
    two = make_trainer(
        tmp_path / "two", model, preference_rows(5), overrides | THREE_MICRO_BATCHES, 2
    ).train()
    assert np.ptp(curve(one)) > 1e-3
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(curve(two, key), curve(one, key), rtol=1e-4, err_msg=key)
