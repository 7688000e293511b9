"""`train.batch_size: auto` in a run, and what is said or refused of other batch sizes."""

import numpy as np
import pytest

from kithara_lite import Callback, Dataloader, SFTDataset, Trainer, UserError
from kithara_lite.config.loading import load_config, recipes
from kithara_lite.formats.source import ModelSource
from tests.support.tiny_models import tiny_model
from tests.support.training import curve, make_trainer, on_devices, uneven_rows

ROWS = uneven_rows(150)
AUTO = {"data.packing": True, "data.seq_len": 384, "train.epochs": 3, "train.per_device_batch_size": 1}
AUTO |= {"train.batch_size": "auto", "train.steps_per_dispatch": 1}


class StopAtOnce(Callback):
    def on_step(self, record):
        return True


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def test_it_is_the_same_run_on_any_mesh_and_through_its_resolved_config(model, tmp_path, capsys):
    alone = make_trainer(tmp_path / "one", model, ROWS, AUTO).train()
    make_trainer(tmp_path / "eight", model, ROWS, AUTO, devices=8, callbacks=[StopAtOnce()]).train()
    resolved = load_config(tmp_path / "eight/run/config.yaml")
    assert (resolved.train.batch_size, resolved.data.seq_len) == ("auto", 384)
    assert "auto chose 8 rows, and seq_len 48" in (tmp_path / "eight/run/config.yaml").read_text()
    with on_devices(8):
        spread = Trainer.from_config(tmp_path / "eight/run/config.yaml").train()
    said = capsys.readouterr()
    assert alone.steps >= 32 and "Resuming" in said.out and "Warning" not in said.err
    np.testing.assert_allclose(curve(spread), curve(alone), atol=1e-4)


def test_a_stored_run_keeps_its_batch_and_a_wasteful_one_is_warned_of(model, tmp_path, capsys):
    wasteful = AUTO | {"train.batch_size": 32}
    assert (
        make_trainer(tmp_path, model, ROWS, wasteful | {"train.per_device_batch_size": 32}).train().steps == 3
    )
    warnings = capsys.readouterr().err
    assert "only 3 update(s)" in warnings and "% empty" in warnings and "batch_size=auto" in warnings
    spec = make_trainer(tmp_path, model, ROWS, AUTO | {"train.epochs": 40})._run.spec
    assert (spec.rows, spec.train.dataset.max_seq_len, spec.steps) == (32, 384, 40)


@pytest.mark.parametrize("name", sorted(recipes().keys() - {"tiny", "grpo"}))
def test_the_recipes_use_it(name):
    assert load_config(name).train.batch_size == "auto"


@pytest.mark.parametrize("key", ["train.batch_size", "train.per_device_batch_size", "lora.rank"])
def test_absurd_sizes_are_refused_as_the_config_loads(key):
    with pytest.raises(UserError, match=key):
        load_config("tiny.yaml", [f"{key}=1000000"])


def test_so_they_are_in_python():
    with pytest.raises(UserError, match="67,108,864 tokens at most"):
        Dataloader(SFTDataset(ROWS, ModelSource("builtin:tiny").tokenizer()), batch_size=10**9)


@pytest.mark.parametrize("option", [{"xla_no_such_option": 1}, {"xla_cpu_enable_fast_math": "sometimes"}])
def test_a_compiler_option_that_is_refused_is_named(option, model, tmp_path):
    with pytest.raises(UserError, match=rf"train.compiler_options \({next(iter(option))}\)"):
        make_trainer(tmp_path, model, ROWS[:2], {"train.compiler_options": option}).train()


def test_a_run_goes_on_over_changed_data_only_when_told_to(model, tmp_path, capsys):
    make_trainer(tmp_path, model, ROWS, AUTO, callbacks=[StopAtOnce()]).train()
    with pytest.raises(UserError, match=r"(?s)data: was.*resume_on_changed_data=true"):
        make_trainer(tmp_path, model, ROWS[:40], AUTO).train()
    told = AUTO | {"train.resume_on_changed_data": True}
    spec = make_trainer(tmp_path, model, ROWS[:40], told)._run.spec
    assert (spec.rows, spec.train.dataset.max_seq_len) == (8, 384)
    assert "other tokens in data" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"(?s)train.seed: was.*afresh.$"):
        make_trainer(tmp_path, model, ROWS[:40], told | {"train.seed": 1}).train()
