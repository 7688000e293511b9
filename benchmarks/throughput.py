"""Real tokens a second on this machine's devices, through the ordinary trainer.

    python benchmarks/throughput.py                                     # SmolLM2-135M with LoRA
    python benchmarks/throughput.py --config gemma2b_lora.yaml data.train=mine.jsonl

With no data given, the rows are random words: speed depends on their lengths alone.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from beside_trl import steady_rate

from kithara_lite import Callback, Trainer

WORDS = ["the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "with", "was", "on", "be"]


class Start(Callback):
    def on_start(self, run):
        self.run = run


def write_random_rows(path, count):
    """Prompts of 30 to 90 tokens and answers of 40 to 200."""
    random = np.random.default_rng(0)

    def text(shortest, longest):
        return " " + " ".join(random.choice(WORDS, random.integers(shortest, longest)))

    path.write_text(
        "".join(
            json.dumps({"prompt": text(30, 90), "completion": text(40, 200)}) + "\n" for _ in range(count)
        )
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--config", default="quickstart.yaml")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()

    import jax

    from kithara_lite.config.loading import load_config
    from kithara_lite.parallel.hosts import start_runtime

    start_runtime(load_config(args.config, args.overrides).distributed)
    on_cpu = jax.default_backend() == "cpu"
    steps, warm_up = (8, 2) if on_cpu else (128, 32)  # 32 is the longest dispatch
    with tempfile.TemporaryDirectory() as folder:
        write_random_rows(Path(folder) / "rows.jsonl", 20_000)
        settings = [
            f"data.train={folder}/rows.jsonl",
            "data.eval=null",
            "data.chat=false",
            f"data.seq_len={512 if on_cpu else 2048}",
            f"train.steps={steps}",
            "train.batch_size=null",
            "train.per_device_batch_size=1",  # else the data would decide the update's size
            f"output_dir={folder}/run",
        ]
        start = Start()
        result = Trainer.from_config(args.config, settings + args.overrides, callbacks=[start]).train()
    rate, run = steady_rate(result.history, min(warm_up, result.steps - 1)), start.run
    figures = {
        "devices": run.summary["Devices"],
        "real_tokens_per_second": round(rate, 1),
        "mfu": round(rate * run.flops_per_token / run.peak_flops, 3) if run.peak_flops else None,
        "waiting_for_data": round(result.data_wait_fraction, 5),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
