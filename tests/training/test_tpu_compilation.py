"""The real training step, through the real TPU compiler. Nothing here runs on a TPU."""

import re

import pytest
from jax.experimental import topologies

from kithara_lite.config.schema import MeshConfig
from kithara_lite.parallel.mesh import build_mesh
from tests.support.tiny_models import tiny_model
from tests.support.training import make_trainer, uneven_rows

pytest.importorskip("libtpu")


def step_for(tpu, precision, tmp_path, monkeypatch, **axes):
    mesh = build_mesh(MeshConfig(**axes), topologies.get_topology_desc(tpu, platform="tpu").devices)
    monkeypatch.setattr("tests.support.training.build_mesh", lambda *_: mesh)
    monkeypatch.setattr("kithara_lite.ops.attention.Attention.checked", lambda self, *_: self)
    model = tiny_model(tmp_path / "model", "gemma2", hidden_size=128, head_dim=128, num_hidden_layers=2)
    overrides = {
        "model.precision": precision,
        "data.seq_len": 256,
        "data.packing": True,
        "train": {"batch_size": 8, "per_device_batch_size": 1, "steps_per_dispatch": 2},
    }
    return make_trainer(tmp_path, model, uneven_rows(), overrides).run.prepare()


def test_float32_products_are_asked_for_in_full(tmp_path, monkeypatch):
    products = re.findall(
        r"stablehlo\.dot_general.*", step_for("v5e:2x2", "float32", tmp_path, monkeypatch).lower().as_text()
    )
    assert products
    assert all("HIGHEST" in product for product in products)


def test_the_step_compiles_for_v5e_with_splash_and_no_host_transfer(tmp_path, monkeypatch):
    step = step_for("v5e:2x2", "auto", tmp_path, monkeypatch)
    compiled = step.lower().compile()
    text = compiled.as_text()

    assert step.network.precision == "mixed_bfloat16"
    kernels = set(re.findall(r'%splash_mha_(fwd|dq|dkv)\w*.* custom-call\(.*"flops":"[1-9]', text))
    assert kernels == {"fwd", "dq", "dkv"}
    assert not re.search(r" (infeed|outfeed|send|recv)\(|is_host_transfer=true|callback|S\(5\)", text)
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes > 0.9 * memory.output_size_in_bytes


def test_replicas_of_sharded_weights_compile_for_v6e_with_its_options(tmp_path, monkeypatch):
    text = step_for("v6e:2x2", "auto", tmp_path, monkeypatch, data=2, fsdp=2).lower().compile().as_text()
    assert "tpu_custom_call" in text
    assert re.search(r'%all-gather.*-start.*async_execution_thread="sparsecore"', text)
