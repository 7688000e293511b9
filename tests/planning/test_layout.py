"""`mesh: auto`. Where a run is needed, host devices are passed off as a TPU's."""

import random
from dataclasses import replace

import numpy as np
import pytest

from kithara_lite import Trainer
from kithara_lite.config.loading import dump_config, load_config
from kithara_lite.config.schema import MeshConfig
from kithara_lite.formats.peft import lora_from_config
from kithara_lite.planning import fitting, layout
from kithara_lite.planning.advice import active_parameter_count, parameter_count
from kithara_lite.planning.hardware import parse_slice
from kithara_lite.planning.job import Job
from kithara_lite.planning.layout import choose_layout
from kithara_lite.planning.memory import estimate, with_remat_chosen
from kithara_lite.planning.published import spec_for_planning
from kithara_lite.planning.timing import least_seconds, step_time
from kithara_lite.planning.workload import read_workload
from kithara_lite.run import summary
from tests.support.tiny_models import tiny_model
from tests.support.training import make_trainer, uneven_rows

GEMMA, LLAMA, LARGE = "google/gemma-2-2b", "meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.1-70B"


def placed(model, tpu, overrides="", slices=1):
    config, tpu = load_config({"model": {"name": model}}, overrides.split()), parse_slice(tpu)
    _, spec = spec_for_planning(config)
    job = Job.from_config(config, spec, lora_from_config(config, spec))
    return job.on(config.first_mesh, tpu.devices * slices, slices=slices), tpu


def sizes(job):
    return {axis: size for axis, size in job.mesh.items() if size > 1}


@pytest.mark.parametrize(
    ("model", "overrides", "slices", "expected"),
    [
        (GEMMA, "lora.rank=16", 1, {"data": 8}),
        (LLAMA, "lora.rank=16", 1, {"data": 8}),
        (LLAMA, "data.seq_len=8192", 1, {"fsdp": 8}),
        (LLAMA, "data.seq_len=8192", 3, {"data": 3, "fsdp": 8}),
        (LARGE, "lora.rank=16", 1, {"fsdp": 8}),
        (GEMMA, "lora.rank=16 mesh.fsdp=-1", 1, {"fsdp": 8}),
        (GEMMA, "lora.rank=16 mesh.tensor=2", 1, {"fsdp": 4, "tensor": 2}),
    ],
)
def test_weights_are_copied_where_they_fit_and_a_given_mesh_is_obeyed(model, overrides, slices, expected):
    assert sizes(choose_layout(*placed(model, "v6e-8", overrides, slices))) == expected


def test_experts_stay_in_place_where_that_is_faster_and_cost_only_when_picked(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mixtral"}')  # the defaults are Mixtral 8x7B's
    job, tpu = placed(str(tmp_path), "v6e-8", "lora.rank=16 data.seq_len=2048")
    assert (parameter_count(job.spec), active_parameter_count(job.spec)) == (46_702_792_704, 12_879_925_248)
    chosen = choose_layout(job, tpu)
    assert chosen.mesh["expert"] > 1
    before, after = step_time(job, tpu), step_time(chosen, tpu)
    assert after.overlapped < before.overlapped / 4 and after.seconds < before.seconds
    all_experts = 6 * parameter_count(job.spec) * 2048 / tpu.chip.flops
    assert all_experts / 4 < least_seconds(job, tpu)["products"] < all_experts / 3


def test_a_row_is_split_only_where_it_must_be():
    job, tpu = placed(LLAMA, "v6e-8", "lora.rank=16 data.seq_len=131072")
    chosen = choose_layout(job, tpu)
    assert estimate(job).peak > tpu.chip.hbm_bytes > estimate(chosen).peak
    assert chosen.mesh["context"] > 1 and chosen.rows == 8
    assert choose_layout(replace(job, seq_len=16384), tpu).mesh["context"] == 1


def test_a_choice_keeps_the_batch_and_what_was_given_and_is_never_slower_or_too_large():
    draw, changed = random.Random(0), set()
    options = [
        ("lora=null", "lora.rank=16"),
        ("data.seq_len=512", "data.seq_len=4096", "data.seq_len=65536"),
        ("train.batch_size=null", "train.batch_size=3", "train.batch_size=96"),
        ("train.per_device_batch_size=auto", "train.per_device_batch_size=2"),
        ("model.remat=auto", "model.remat=qkv"),
    ]
    for _ in range(40):
        slices, overrides = draw.choice([1, 1, 2]), " ".join(map(draw.choice, options))
        job, tpu = placed(draw.choice([GEMMA, LLAMA]), draw.choice(["v5e-16", "v6e-8"]), overrides, slices)
        chosen, capacity = choose_layout(job, tpu), tpu.chip.hbm_bytes
        assert chosen.rows == (job.rows or job.rows_per_device * job.devices)
        assert (chosen.devices, chosen.remat, chosen.mesh["data"] % slices) == (job.devices, job.remat, 0)
        assert job.chooses_micro_batch or chosen.rows_per_device == 2
        if estimate(job).peak < 0.95 * capacity:
            before, after = (step_time(with_remat_chosen(one, capacity), tpu) for one in (job, chosen))
            assert after.seconds <= before.seconds and estimate(chosen).peak < 0.95 * capacity
        changed |= {axis for axis in job.mesh if job.mesh[axis] != chosen.mesh[axis]}
        changed |= {"rows"} if chosen.rows_per_device != job.rows_per_device else set()
    assert changed == {"data", "fsdp", "context", "rows"}


def test_auto_is_the_default_and_any_key_turns_it_off(tmp_path):
    config = load_config({"model": {"name": GEMMA}})
    (tmp_path / "stored.yaml").write_text(dump_config(config))
    assert config.mesh == load_config(tmp_path / "stored.yaml").mesh == "auto"
    assert load_config(tmp_path / "stored.yaml", ["mesh.data=1"]).mesh == MeshConfig()
    assert load_config({"model": {"name": GEMMA}, "mesh": {"tensor": 2}}, ["mesh=auto"]).mesh == "auto"


def test_a_run_moves_to_the_planned_layout_and_resumes_on_the_same_losses(tmp_path, monkeypatch, capsys):
    model, rows, tpu = tiny_model(tmp_path / "model"), uneven_rows(), parse_slice("v6e-4")
    tpu = replace(tpu, chip=replace(tpu.chip, link_bandwidth=1e9))  # so that a tiny model's gathers count
    settings = {"lora.rank": 4, "train.per_device_batch_size": "auto", "train.batch_size": 8}

    def trainer(folder, steps):
        (tmp_path / folder).mkdir(exist_ok=True)
        more = {"train.steps": steps, "optimizer.schedule": "constant"}
        return make_trainer(tmp_path / folder, model, rows, settings | more, devices=4)

    def losses(trainer: Trainer):
        return [record["loss"] for record in trainer.train().history if "loss" in record]

    expected = losses(plain := trainer("plain", 4))
    assert plain.run.prepare().network.mesh.shape["fsdp"] == 4
    losses(trainer("moved", 2))

    monkeypatch.setattr(fitting, "hardware_of", lambda devices: tpu)
    monkeypatch.setattr(summary, "chip_for_device_kind", lambda kind: tpu.chip)
    moved = trainer("moved", 4)
    assert all(len(weight.devices()) == 4 for weight in moved.model.frozen.values())  # loaded before the move
    np.testing.assert_allclose(losses(moved), expected, rtol=1e-5)
    shape, config = moved.run.prepare().shape, moved.run.outputs.config
    assert shape.mesh.shape["data"] == 4
    assert all(weight.is_fully_replicated for weight in moved.model.frozen.values())

    assert load_config(tmp_path / "moved/run/config.yaml").mesh == MeshConfig(data=-1, fsdp=1)

    network = moved.model.network
    job = read_workload(config, Job.from_config(config, network.spec, network.lora), False).job
    planned = layout.choose_layout(job.on(config.first_mesh, 4, "cpu"), tpu)
    assert (planned.mesh, planned.rows_per_device) == (dict(shape.mesh.shape), shape.rows_per_device)
    seconds = step_time(replace(planned, remat=moved.run.prepare().network.remat), tpu).seconds
    assert f"s measured, {seconds:.3g} s planned; MFU" in capsys.readouterr().out
