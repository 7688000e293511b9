"""benchmarks/small_disk.py, on a model of 15 MB and a disk of 5."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.isolation import isolated


def test_a_model_larger_than_the_disk_loads_from_a_bucket_and_exports_to_it():
    if not all(map(importlib.util.find_spec, ["gcsfs", "gcp_storage_emulator"])):
        pytest.skip("gcsfs or gcp-storage-emulator is not installed.")
    script = Path(__file__).parents[2] / "benchmarks" / "small_disk.py"
    command = isolated(sys.executable, script, "--layers=2", "--hidden=256", "--disk-mb=5")
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr[-5000:]
    assert run.stdout.count("all 21 tensors equal") == 2
