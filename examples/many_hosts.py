"""One run over several processes. Start this same script on each host.

On a TPU pod or under Slurm, the processes find each other. Elsewhere, say where the first one is:

    python examples/many_hosts.py --coordinator localhost:8476 --processes 2 --process-id 0 &
    python examples/many_hosts.py --coordinator localhost:8476 --processes 2 --process-id 1
"""

import argparse

import jax

from kithara_lite import Trainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--output", default="runs/many_hosts", help="a folder that all hosts share, or gs://")
parser.add_argument("--coordinator")
parser.add_argument("--processes", type=int)
parser.add_argument("--process-id", type=int)
args = parser.parse_args()

config = {
    "model": {"name": args.model},
    "lora": {"rank": 16},
    # Every host is given all the data, and reads its own rows of each batch.
    "data": {"train": "bundled:quickstart_train.jsonl", "chat": True, "seq_len": 128},
    # With batch_size set, the run is the same on any number of hosts.
    "train": {"steps": args.steps, "batch_size": 8},
    "distributed": {
        "coordinator": args.coordinator,
        "processes": args.processes,
        "process_id": args.process_id,
    },
    "output_dir": args.output,
}
result = Trainer.from_config(config).train()
print(f"Host {jax.process_index()} of {jax.process_count()}: loss {result.loss:.6f}")
