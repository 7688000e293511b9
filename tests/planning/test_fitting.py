"""The trainer's use of the estimate. Memory sizes are made up, so that a tiny model meets them."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from kithara_lite import UserError
from kithara_lite.config.loading import load_config
from kithara_lite.planning import fitting, memory
from kithara_lite.planning.job import Job
from kithara_lite.training.step import TrainStep
from tests.support.tiny_models import tiny_model
from tests.support.training import make_trainer, uneven_rows


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("fitting") / "model")


@pytest.fixture
def trainer(tmp_path, model):
    return make_trainer(tmp_path, model, uneven_rows(), devices=2)


def compiler_that_takes(levels, monkeypatch):
    """Returns the list of levels that it is asked for."""
    asked = []

    def compile_step(step):
        asked.append(step.network.remat)
        if step.network.remat not in levels:
            raise jax.errors.JaxRuntimeError(
                "RESOURCE_EXHAUSTED: Ran out of memory on HBM, the total memory required for HLO temporaries "
                "(2.50T) exceeds available HBM (15.75G)."
            )
        return SimpleNamespace(memory_analysis=lambda: None)

    monkeypatch.setattr(TrainStep, "lower", lambda step: SimpleNamespace(compile=lambda: compile_step(step)))
    return asked


def test_a_job_too_large_is_refused_before_its_weights_or_data_are_read(tmp_path, model, monkeypatch):
    only_config = tmp_path / "model"
    only_config.mkdir()
    (only_config / "config.json").write_text((model / "config.json").read_text())
    monkeypatch.setattr(fitting, "host_bytes", lambda: 2**20)
    with pytest.raises(UserError, match=r"(?s)have 512.00 KiB.*train.check_memory=false"):
        make_trainer(tmp_path, only_config, uneven_rows(), devices=2)
    make_trainer(tmp_path, model, uneven_rows(), {"train.check_memory": False}, devices=2)


@pytest.mark.parametrize(
    "overrides",
    [{}, {"lora.rank": 4, "optimizer.name": "adafactor", "train.batch_size": 24, "model.quantize": "int8"}],
)
def test_plan_and_train_see_the_same_job(tmp_path, model, overrides):
    run = make_trainer(tmp_path, model, uneven_rows(), overrides, devices=2).run
    config, decoder = load_config(run.outputs.config), run.prepare().network
    planned = Job.from_config(config, decoder.spec, decoder.lora).on(config.first_mesh, 2, "cpu")
    assert fitting.job_of(run.prepare(), decoder) == replace(planned, chooses_mesh=False)


def test_auto_steps_down_until_the_compiler_takes_it_and_says_so(trainer, monkeypatch, capsys):
    asked = compiler_that_takes({"residual", "full"}, monkeypatch)
    step, _ = fitting.compile_to_fit(trainer.run.prepare())
    assert asked == ["matmuls", "gate", "residual"]
    assert step.network.remat == "residual"
    assert "With remat gate, the compiler needs 2.50 TiB" in capsys.readouterr().out


def test_auto_starts_from_what_the_estimate_allows(trainer, monkeypatch):
    step, asked = trainer.run.prepare(), compiler_that_takes(memory.AUTO_LEVELS, monkeypatch)
    needed = memory.estimate(replace(fitting.job_of(step, step.network), remat="qkv")).peak
    monkeypatch.setattr(fitting, "host_bytes", lambda: 4 * needed + 4)  # two devices, each filled by half
    fitting.compile_to_fit(step)
    assert asked == ["qkv"]


def test_a_level_that_the_user_chose_is_never_changed(trainer, monkeypatch):
    step, asked = trainer.run.prepare(), compiler_that_takes({"full"}, monkeypatch)
    with pytest.raises(fitting.DoesNotFit) as refusal:
        fitting.compile_to_fit(replace(step, network=replace(step.network, remat="gate")))
    assert (asked, refusal.value.needed) == (["gate"], 2.5 * 2**40)


def test_a_real_failure_to_allocate_comes_with_advice(trainer):
    with (
        pytest.raises(UserError, match=r"(?s)ran out of memory.*train.per_device_batch_size=1"),
        fitting.explaining_out_of_memory(lambda: trainer.run.prepare()),
    ):
        jnp.zeros((2**30, 2**28), jnp.int8).block_until_ready()


def test_other_networks_and_other_errors_are_left_alone():
    step = SimpleNamespace(network=object(), lower=lambda: SimpleNamespace(compile=lambda: "program"))
    assert fitting.compile_to_fit(step) == (step, "program")
    with pytest.raises(UserError, match="use more devices"), fitting.explaining_out_of_memory(lambda: step):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    with pytest.raises(KeyError), fitting.explaining_out_of_memory(lambda: step):
        raise KeyError("RESOURCE_EXHAUSTED")


@pytest.mark.parametrize("file", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_containers_limit_counts(tmp_path, monkeypatch, file):
    monkeypatch.setattr("kithara_lite.parallel.machine._CGROUPS", tmp_path)
    (tmp_path / "memory").mkdir()
    (tmp_path / file).write_text("max\n")
    assert fitting.host_bytes() > 2**30
    (tmp_path / file).write_text("123456\n")
    assert fitting.host_bytes() == 123456
