"""A whole model trains to the same numbers with the kernels that GPUs take, here on host devices."""

from dataclasses import replace

import numpy as np
import pytest

from kithara_lite.ops.attention import Attention
from kithara_lite.ops.grouped_matmul import Kernel
from tests.support.tiny_models import tiny_model
from tests.support.training import make_trainer, uneven_rows


@pytest.mark.slow
def test_sinks_windows_and_experts_give_the_curves_of_the_cpus_kernels(tmp_path, monkeypatch):
    model, chosen = tiny_model(tmp_path / "model", "gpt_oss", num_hidden_layers=2), Attention.chosen

    def curves(name):
        keys = {"data.seq_len": 128, "data.packing": True, "train.batch_size": 2, "train.steps": 3}
        keys |= {"train.per_device_batch_size": 2, "model.remat": "attention", "lora.rank": 2}
        history = make_trainer(tmp_path / name, model, uneven_rows(30), keys).train().history
        return [[record["loss"], record["grad_norm"]] for record in history]

    expected = curves("cpu")
    monkeypatch.setattr(
        Attention, "chosen", lambda *given: replace(chosen(*given), fixed_loops=True, block=64)
    )
    monkeypatch.setattr(Kernel, "for_device", lambda *_: Kernel("batched"))
    np.testing.assert_allclose(curves("gpu"), expected, rtol=1e-4)
