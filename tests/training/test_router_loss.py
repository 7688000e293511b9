"""Whole updates of a model with experts. tests/reference holds the loss's value against transformers."""

import numpy as np
import pytest

from kithara_lite.errors import UserError
from tests.support.tiny_models import tiny_model
from tests.support.training import curve, make_trainer, preference_rows, uneven_rows

ROWS = uneven_rows(6)
SHORT = {"train.steps": 3, "model.remat": "none", "optimizer": {"name": "sgd", "learning_rate": 0.3}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "granitemoe", num_hidden_layers=1)


@pytest.fixture(scope="module")
def balanced(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("balanced")
    overrides = SHORT | {"train.router_loss": 20.0, "data.eval": str(folder / "rows.jsonl")}
    return folder, make_trainer(folder, model, ROWS, overrides).train()


def test_it_is_in_neither_loss(balanced):
    _, result = balanced
    assert curve(result, "eval_loss")[0] == pytest.approx(curve(result)[0], rel=1e-5)
    assert not [key for record in result.history for key in record if key.startswith("eval_router")]


def test_the_run_is_the_same_in_micro_batches_with_empty_rows_on_replicas(balanced, model, tmp_path):
    overrides = {"train.router_loss": 20.0, "train.per_device_batch_size": 2, "mesh": {"data": 2, "fsdp": 1}}
    result = make_trainer(tmp_path, model, ROWS, SHORT | overrides, devices=2).train()
    for key in ("loss", "router_loss", "expert_load", "grad_norm"):
        np.testing.assert_allclose(curve(result, key), curve(balanced[1], key), rtol=1e-4)


def test_quantized_experts_learn_pairs_with_an_adapter(model, tmp_path):
    lora = {"rank": 2, "targets": ["experts.down_proj"]}
    overrides = {"train.objective": "simpo", "lora": lora, "model.quantize": "nf4"}
    trainer = make_trainer(tmp_path, model, preference_rows(4), SHORT | overrides)
    result = trainer.train()
    assert curve(result)[-1] < curve(result)[0] and len(curve(result, "router_loss")) == 3
    quantized = {
        name.split(".", 2)[2] for name, one in trainer.model.frozen.items() if hasattr(one, "scales")
    }
    assert quantized == {
        "experts.gate_up_proj",
        "experts.down_proj",
        *(f"{one}_proj.weight" for one in "qkvo"),
    }


def test_a_resumed_run_keeps_its_weight(balanced, model):
    overrides = SHORT | {"train.steps": 4, "data.eval": str(balanced[0] / "rows.jsonl")}
    with pytest.raises(UserError, match=r"train.router_loss.*20\.0.*0\.03"):
        make_trainer(balanced[0], model, ROWS, overrides).train()


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", {"train.router_loss": 0.01}, "train.router_loss is 0.01, but the model has no experts"),
        ("llama", {"mesh.expert": 2}, "mesh.expert is 2, but the model has no experts"),
        ("mixtral", {"mesh.expert": 4}, "mesh.expert is 4, which doesn't divide the model's 6 experts"),
        ("mixtral", {"lora.dropout": 0.1}, r"no dropout.*lora.targets=\[q_proj,k_proj,v_proj,o_proj\]"),
        ("mixtral", {"lora.targets": ["down_proj"]}, "Its experts are experts.gate_up_proj and"),
    ],
)
def test_what_cannot_apply_is_refused(family, overrides, message, tmp_path):
    with pytest.raises(UserError, match=message):
        make_trainer(tmp_path, tiny_model(tmp_path / "base", family), ROWS, overrides, devices=4).train()
