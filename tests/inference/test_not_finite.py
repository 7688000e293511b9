"""A model that gives NaN fails wherever it is used, and says why."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kithara_lite import Model, UserError
from kithara_lite.cli.main import main
from kithara_lite.inference.engine import continuation_scores
from tests.support.data import write_jsonl
from tests.support.tiny_models import tiny_model
from tests.support.training import on_devices

UP = "model.layers.0.mlp.up_proj.weight"


def with_value(folder, tensor, value, place=(7, 3)):
    file = tiny_model(folder, num_hidden_layers=1) / "model.safetensors"
    tensors = load_file(file)
    tensors[tensor][place] = value
    save_file(tensors, file)
    return folder


@pytest.fixture(autouse=True)
def one_device():
    with on_devices(1):
        yield


@pytest.mark.parametrize(
    ("tensor", "value", "options", "named"),
    [
        (UP, np.nan, {}, "layers.mlp.up_proj.weight"),
        ("lm_head.weight", np.nan, {"temperature": 1.0, "top_k": 3}, "lm_head.weight"),  # spoils one logit
    ],
)
def test_generation_and_scoring_name_the_weight(tensor, value, options, named, tmp_path):
    model = Model.from_preset(with_value(tmp_path, tensor, value), precision="float32")
    with pytest.raises(UserError, match=f"among the weights, in {named}\\. Download"):
        model.generate("Hi", max_new_tokens=2, **options)
    with pytest.raises(UserError, match=named):
        continuation_scores(model.engine(), [[5, 6, 7]], [1])


def test_an_overflow_is_told_from_a_damaged_weight(tmp_path):
    model = Model.from_preset(with_value(tmp_path, UP, 6e4, place=7), precision="mixed_float16")
    with pytest.raises(UserError, match=r"overflow float16\. Set model\.precision"):
        model.generate("Hi", max_new_tokens=2)


def test_evaluate_fails(tmp_path, capsys):
    write_jsonl(tmp_path / "rows.jsonl", [{"text": "Hello"}])
    config = {
        "model": {"name": str(with_value(tmp_path / "model", UP, np.nan))},
        "data": {"eval": str(tmp_path / "rows.jsonl"), "seq_len": 16},
        "output_dir": str(tmp_path / "run"),
    }
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    assert main(["evaluate", "--config", str(tmp_path / "run.yaml")]) == 2
    assert "NaN or infinite losses: there is NaN or infinity among the weights" in capsys.readouterr().err


@pytest.mark.parametrize(("value", "rank"), [(np.nan, None), (-np.inf, 2)])
def test_nothing_is_exported(value, rank, tmp_path):
    model = Model.from_preset(with_value(tmp_path / "model", UP, value), rank, "float32")
    with pytest.raises(UserError, match=f"{UP} has NaN or infinity"):
        model.save_in_hf_format(tmp_path / "out")
    assert not list(tmp_path.glob("out/**/*.safetensors"))
