"""Ray looks for cloud metadata servers, so it runs only where nothing but loopback can be reached."""

import importlib.util
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.support.isolation import isolated
from tests.support.small_runs import assert_same_run, finish, small_config, start

STEPS = "train.steps=30"


def test_two_ray_workers_lose_one_and_still_make_the_one_process_run(tmp_path):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed.")
    config = small_config(tmp_path)
    variables = {
        "JAX_NUM_CPU_DEVICES": "2",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray to loopback
        "RAY_raylet_start_wait_time_s": "200",
    }
    command = isolated(sys.executable, "-m", __name__, config, tmp_path / "ray")
    driver = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=900)
    printed = driver.stdout + driver.stderr
    assert driver.returncode == 0, printed
    assert printed.count("A worker was lost") == 1
    assert "Resuming from step" in printed
    assert "Refused: No data file matches" in printed
    finish(start(config, tmp_path / "one", STEPS, devices=4))
    assert_same_run(tmp_path / "ray", tmp_path / "one", tolerance=1e-4)


def drive(config, output_dir):
    import psutil
    import ray

    from kithara_lite import UserError, train_on_ray

    def kill_a_worker():
        while not any(path.name.isdigit() for path in Path(output_dir).glob("checkpoints/*")):
            time.sleep(0.1)
        children = psutil.Process().children(recursive=True)
        workers = [child for child in children if "_Worker.train" in "".join(child.cmdline())]
        workers[-1].send_signal(signal.SIGKILL)

    ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=100 * 2**20)
    threading.Thread(target=kill_a_worker, daemon=True).start()
    overrides, resources = [f"output_dir={output_dir}", STEPS], {"CPU": 1}
    assert train_on_ray(config, overrides, workers=2, resources_per_worker=resources).steps == 30
    try:
        train_on_ray(
            config, [*overrides, "data.train=absent.jsonl"], workers=1, resources_per_worker=resources
        )
    except UserError as error:
        print(f"Refused: {error}")


if __name__ == "__main__":
    drive(*sys.argv[1:])
