"""A run small enough to repeat many times, and ways to compare two of them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

ANIMALS = ["ant", "beaver", "cat", "dormouse", "eel"]


def small_config(folder):
    """Five rows in updates of four: an epoch is two steps, and its last row is on one host alone."""
    rows = [{"prompt": f"Spell {animal}:", "completion": " " + "-".join(animal)} for animal in ANIMALS]
    Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = str(Path(folder, "rows.jsonl"))
    config = {
        "model": {"name": "builtin:tiny", "precision": "float32", "remat": "full"},
        "data": {"train": data, "seq_len": 48, "packing": False},
        "train": {"steps": 12, "batch_size": 4, "steps_per_dispatch": 1},
        "optimizer": {"learning_rate": 1e-3, "warmup_steps": 2, "eps": 1e-5},
        "checkpoint": {"every_steps": 3},
        "report": {"samples": 0},
    }
    Path(folder, "run.yaml").write_text(json.dumps(config))
    return Path(folder, "run.yaml")


def start_script(*words, devices=2, **options):
    root = str(Path(__file__).parents[2])  # so that a script can import these helpers
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": root}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *words], env=environment, **pipes, **options)


def start(config, output_dir, *overrides, program=("-m", "kithara_lite"), **options):
    return start_script(
        *program, "train", "--config", config, f"output_dir={output_dir}", *overrides, **options
    )


def host_settings():
    """The overrides of each of two processes that meet over loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        shared = [f"distributed.coordinator=127.0.0.1:{listener.getsockname()[1]}", "distributed.processes=2"]
    return [[*shared, f"distributed.process_id={index}"] for index in range(2)]


def finish(*processes, status=0):
    """What each printed, once all have ended with that status."""
    try:
        printed = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [status] * len(processes), "\n".join(printed)
    return printed


def steps_of(output_dir):
    records = map(json.loads, Path(output_dir, "metrics.jsonl").read_text().splitlines())
    return [record for record in records if "loss" in record]


def weights_of(output_dir):
    files = [*Path(output_dir).glob("model/*.safetensors"), *Path(output_dir).glob("adapter/*.safetensors")]
    assert files
    return {name: array for file in files for name, array in load_file(file).items()}


def assert_same_run(found, expected, tolerance=0.0):
    for key in ("step", "loss", "learning_rate", "tokens"):
        curves = [[record[key] for record in steps_of(folder)] for folder in (found, expected)]
        np.testing.assert_allclose(*curves, rtol=0, atol=tolerance, err_msg=key)
    weights, reference = weights_of(found), weights_of(expected)
    assert weights.keys() == reference.keys()
    for name in weights:
        np.testing.assert_allclose(weights[name], reference[name], rtol=0, atol=tolerance, err_msg=name)
