"""`plan --gpu --compile`, through the real GPU compiler with no GPU. It needs the gpu-compiler extra."""

import gzip
import json
import os
import subprocess
import sys

import pytest

from kithara_lite.planning.hlo import Program
from tests.support.published_models import published_model


def plan(model, *words):
    """In a process of its own, since the tests turn XLA's optimisations off."""
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("XLA_", "JAX_"))}
    command = [sys.executable, "-m", "kithara_lite", "plan", "--config", "llama8b_lora.yaml", "--json"]
    command += [f"model.name={model}", "data.train=null", "data.seq_len=2048", *words]
    child = subprocess.run(command, capture_output=True, text=True, env=plain)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout), child.stderr


def test_a_quantized_step_compiles_in_the_estimated_memory(tmp_path):
    model, dump = published_model(tmp_path, "llama-3.2-1b"), tmp_path / "step.hlo.gz"
    words = ("--gpu", "3060:2", "model.quantize=nf4", "mesh.fsdp=2")
    (estimate, _), (result, _) = plan(model, *words), plan(model, *words, "--dump-hlo", str(dump))
    assert (result["fits"], result["source"], result["program"]) == (True, "compiler", "train")
    assert all(result[key] == estimate[key] for key in ("mesh", "remat", "batch_size"))
    assert estimate["peak_bytes_per_chip"] == pytest.approx(result["peak_bytes_per_chip"], rel=0.15)
    program = Program(gzip.decompress(dump.read_bytes()).decode())
    assert "__cudnn$fmha" in program.text and result["unknown_loops"] <= 2
    # Half of the layers' 0.97 billion numbers, at 4.25 bits, come twice. The head's traffic is smaller.
    assert 1 < result["traffic_bytes"] / (0.973e9 * 4.25 / 8) < 1.5


def test_decoding_a_model_that_is_too_large_to_copy_gathers_no_weight(tmp_path):
    result, text = plan(published_model(tmp_path, "llama-3.1-70b"), "--gpu", "h100:8", "--program", "decode")
    assert (result["fits"], result["gathers_weights"], result["weight_traffic_bytes"]) == (True, False, 0)
    assert result["generation"]["mesh"]["context"] == 8 and "No weight is gathered" in text
    assert 0 < result["traffic_bytes"] < result["estimated_bytes"]["weights"] / 8
