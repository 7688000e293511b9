"""Train every weight, from a config. The run resumes by itself, and leaves a model and a report."""

import argparse

from kithara_lite import Trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--output", default="runs/full_fine_tune")
args = parser.parse_args()

config = {
    "model": {"name": args.model},
    "lora": None,
    "data": {
        "train": "bundled:quickstart_train.jsonl",
        "prompt": "Request: {prompt}\nCommand:",
        "completion": " {completion}",
        "seq_len": 128,
    },
    "train": {"steps": args.steps},
    "optimizer": {"learning_rate": 1e-4},
    "output_dir": args.output,
}
result = Trainer.from_config(config).train()
print(f"transformers loads the result from {result.export_dir}")
