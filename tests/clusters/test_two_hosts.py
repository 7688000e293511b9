"""Two real processes with two devices each, over loopback."""

import json
import os
import resource
import signal
import sys

import pytest

from kithara_lite import Trainer
from tests.support.small_runs import assert_same_run, finish, host_settings, small_config, start


def evaluations(folder):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record["eval_loss"] for record in records if "eval_loss" in record]


def test_two_hosts_make_the_one_process_run_and_one_process_resumes_theirs(tmp_path, capsys):
    config, one, two = small_config(tmp_path), tmp_path / "one", tmp_path / "two"
    held_out = f"data.eval={tmp_path / 'rows.jsonl'}"

    def train_here(folder):
        Trainer.from_config(config, [f"output_dir={folder}", held_out, "mesh.tensor=2"]).train()

    pair = [start(config, two, held_out, "checkpoint.keep=4", *settings) for settings in host_settings()]
    first, second = finish(*pair)
    assert "Finished at step 12" in first
    assert "Finished" not in second
    train_here(one)
    assert_same_run(two, one, tolerance=1e-4)
    assert evaluations(two) == pytest.approx(evaluations(one), abs=1e-4)

    for lost in ("checkpoints/6", "checkpoints/9", "checkpoints/12", "model"):
        (two / lost).rename(tmp_path / lost.replace("/", "-"))
    train_here(two)
    assert "Resuming from step 3" in capsys.readouterr().out
    assert_same_run(two, one, tolerance=1e-4)


def test_what_befalls_one_host_reaches_the_other(tmp_path):
    """One pair of processes meets each mishap in turn, since starting them is what takes the time."""
    pair = [start("", tmp_path, *settings, program=("-m", __name__)) for settings in host_settings()]
    first, second = [process.communicate(timeout=300)[0] for process in pair]
    for printed in (first, second):
        assert "The hosts don't share output_dir" in printed
        assert "Decision(stop_reason='signal', save=True)" in printed
        assert "Could not save step 2" in printed
    assert [process.returncode for process in pair] == [-signal.SIGABRT, -signal.SIGKILL]
    assert "another task died" in first
    assert [path.name for path in tmp_path.glob("saves/?")] == ["1"]


def meet_mishaps(output_dir, coordinator, processes, process_id):
    import jax
    import numpy as np

    from kithara_lite import Checkpointer, UserError
    from kithara_lite.checkpointing.run_folder import RunFolder
    from kithara_lite.config.schema import DistributedConfig
    from kithara_lite.parallel import hosts
    from kithara_lite.training.stopping import StopRequests

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    hosts._HEARTBEAT_TIMEOUT_SECONDS = 10
    hosts.start_runtime(
        DistributedConfig(coordinator=coordinator, processes=processes, process_id=process_id)
    )
    is_unlucky = jax.process_index() == 1
    try:
        RunFolder(f"{output_dir}/{process_id}").claim().__enter__()
    except UserError as error:
        print(error, flush=True)

    with StopRequests() as stop:
        if is_unlucky:
            signal.raise_signal(signal.SIGTERM)
        print(stop.poll(False), flush=True)

    numbers = np.random.default_rng(0).random(400_000, dtype=np.float32)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.P("rows"))
    state = {"numbers": jax.make_array_from_callback(numbers.shape, sharding, lambda index: numbers[index])}
    checkpointer = Checkpointer(f"{output_dir}/saves", use_async=False, max_to_keep=1)
    checkpointer.save_state(1, state, {})
    if is_unlucky:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    try:
        checkpointer.save_state(2, state, {})
    except UserError as error:
        print(error, flush=True)

    if is_unlucky:
        os.kill(os.getpid(), signal.SIGKILL)
    stop.poll(False)


if __name__ == "__main__":
    meet_mishaps(*(setting.partition("=")[2] for setting in sys.argv[-4:]))
