"""A sweep of six rates beside six whole runs: its share of their time, and whether it picks their winner.

python benchmarks/sweep.py FOLDER                      # SmolLM2-135M; `study_tasks.py` says what FOLDER holds
python benchmarks/sweep.py FOLDER --task instructions  # free text, in one epoch

Each run is the command that a user would give. Both sides start with empty caches of tokens and programs, and
the six runs share theirs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from safetensors.numpy import load_file
from study_tasks import TASKS

RATE = "optimizer.learning_rate"


def timed(*words):
    """The command's seconds and its rows, of which a run that diverged has none."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "kithara_lite", *words, "--json"], capture_output=True)
    if done.returncode and b"Training diverged" not in done.stderr:
        sys.exit(done.stderr.decode())
    return time.perf_counter() - start, [json.loads(line) for line in done.stdout.splitlines()]


def write_config(folder, args):
    train, held_out = TASKS[args.task](args.folder, args.examples)
    data = {}
    for key, pairs in {"train": train, "eval": held_out[: args.held_out]}.items():
        rows = (json.dumps({"prompt": prompt, "completion": f" {answer}"}) for prompt, answer in pairs)
        Path(data.setdefault(key, f"{folder}/{key}.jsonl")).write_text("\n".join(rows))
    Path(folder, "config.yaml").write_text(
        json.dumps({"model": {"name": args.model}, "lora": {}, "data": data})
    )
    return ["--config", f"{folder}/config.yaml", *args.set]


def adapter_bytes(folder):
    return {
        name: one.tobytes() for name, one in load_file(f"{folder}/adapter/adapter_model.safetensors").items()
    }


def measure(folder, args):
    config = write_config(folder, args)
    timed("data", *config, f"cache_dir={folder}/unused")  # so that no timing has the tokenizer's download
    seconds, trials = timed("sweep", *config, f"output_dir={folder}/sweep", f"cache_dir={folder}/one")
    whole_seconds = 0.0
    for trial in trials:
        place = [f"output_dir={folder}/{trial['trial']}", f"cache_dir={folder}/six"]
        spent, rows = timed("train", *config, f"{RATE}={trial['config'][RATE]}", *place)
        whole_seconds += spent
        trial["whole_run"] = {"seconds": spent, "eval_loss": rows[0]["eval_loss"] if rows else None}
        print(json.dumps({key: value for key, value in trial.items() if key != "output_dir"}), flush=True)
    [picked] = [one for one in trials if one["status"] == "best"]
    winner = min(
        (one for one in trials if one["whole_run"]["eval_loss"] is not None),
        key=lambda one: one["whole_run"]["eval_loss"],
    )
    gap, error = picked["eval_loss"] - winner["whole_run"]["eval_loss"], picked["eval_loss_stderr"]
    return {
        "sweep_seconds": seconds,
        "whole_seconds": whole_seconds,
        "share_of_time": seconds / whole_seconds,
        "share_of_steps": sum(one["steps"] for one in trials) / (len(trials) * picked["steps"]),
        "picked": picked["config"][RATE],
        "winner": winner["config"][RATE],
        "gap": gap,
        "standard_error": error,
        "within_error": gap <= (error or 0),
        "equals_the_run_alone": adapter_bytes(f"{folder}/sweep")
        == adapter_bytes(f"{folder}/{picked['trial']}"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="downloaded beforehand")
    parser.add_argument("--task", choices=TASKS, default="labels")
    parser.add_argument("--examples", type=int, default=80, help="to train on")
    parser.add_argument("--held-out", type=int, default=24, help="examples to score")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for every run")
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(folder, parser.parse_args())))


if __name__ == "__main__":
    main()
