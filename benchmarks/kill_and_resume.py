"""Kill a run with SIGKILL at random moments, rerun it each time, and compare it with an unbroken run.

    python benchmarks/kill_and_resume.py --folder runs/kills --config tiny.yaml train.steps=300

With several `--devices`, the broken run takes them in turn as its number of CPU devices, so that each resume
is on another mesh. Kills are aimed at training, at saves and at start-up, and the last at the export.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

SLOW_IMPORTS = [
    "kithara_lite.api.trainer",
    "orbax.checkpoint",
    "transformers.models.auto.tokenization_auto",
]
SAVE_OFTEN = ("checkpoint.every_steps=2", "checkpoint.keep=1")


def compare(
    arguments: Sequence[str], folder: Path, kills: int, devices: Sequence[int], seed: int = 0
) -> dict:
    """`arguments` are those of `kithara-lite train`."""
    unbroken, broken, chance = folder / "unbroken", folder / "broken", random.Random(seed)
    folder.mkdir(parents=True)

    # Each run is a fork of a process that has done the imports, which would otherwise take most of the time.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(SLOW_IMPORTS)

    def start(output_dir: Path, device_count: int, *more: str) -> multiprocessing.process.BaseProcess:
        command = ["train", *arguments, *more, f"output_dir={output_dir}"]
        process = processes.Process(target=_train, args=(command, device_count, folder / "log.txt"))
        process.start()
        return process

    def wait_until(happened: Callable[[], bool]) -> None:
        while not happened():
            if not process.is_alive():
                raise SystemExit(
                    f"The run ended before its kill. Raise train.steps, or see {folder}/log.txt."
                )
            time.sleep(0.01)

    def is_saving() -> bool:
        return any(broken.glob("checkpoints/*.orbax-checkpoint-tmp"))

    def latest() -> int:
        return max(
            (int(path.name) for path in broken.glob("checkpoints/*") if path.name.isdigit()), default=0
        )

    def run_to_the_end(output_dir: Path, *more: str) -> None:
        whole = start(output_dir, devices[0], *more)
        whole.join()
        if whole.exitcode:
            raise SystemExit(f"The run in {output_dir} failed. See {folder}/log.txt.")

    run_to_the_end(unbroken)
    last_step, in_saves, resumed_from = len(_steps(unbroken)), 0, []
    for kill in range(kills):
        before = latest()
        process = start(broken, devices[kill % len(devices)], *SAVE_OFTEN)
        if kill == kills - 1:
            wait_until(lambda: latest() == last_step)
        elif kill % 6 == 5:
            time.sleep(chance.uniform(0, 3))
        else:
            wait_until(lambda before=before: latest() > before)
            time.sleep(chance.uniform(0, 0.3))
            if kill % 3 == 0:
                wait_until(is_saving)
        process.kill()
        process.join()
        in_saves += is_saving() and latest() > before
        resumed_from.append(latest())
    run_to_the_end(broken, *SAVE_OFTEN)

    expected, found = _weights(unbroken), _weights(broken)
    pairs = zip(_steps(broken), _steps(unbroken), strict=False)
    return {
        "kills": kills,
        "kills_that_left_half_a_save": in_saves,
        "resumed_from": resumed_from,
        "each_step_once": [record["step"] for record in _steps(broken)] == list(range(1, last_step + 1)),
        "largest_loss_difference": max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in pairs),
        "largest_weight_difference": max(float(np.abs(found[n] - expected[n]).max()) for n in expected),
    }


def _train(command: list[str], device_count: int, log_file: Path) -> None:
    import jax

    from kithara_lite.cli.main import main

    jax.config.update("jax_num_cpu_devices", device_count)
    with open(log_file, "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        sys.exit(main(command))


def _steps(output_dir: Path) -> list[dict]:
    records = map(json.loads, (output_dir / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if "loss" in record]


def _weights(output_dir: Path) -> dict[str, np.ndarray]:
    files = [*output_dir.glob("model/*.safetensors"), *output_dir.glob("adapter/*.safetensors")]
    return {name: array for file in files for name, array in load_file(file).items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--folder", type=Path, required=True, help="a new folder for the two runs")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--devices", type=int, nargs="+", default=[2])
    options, train_arguments = parser.parse_known_args()
    print(json.dumps(compare(train_arguments, options.folder, options.kills, options.devices)))
