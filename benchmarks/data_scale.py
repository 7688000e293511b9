"""Time and memory of the data pipeline as the number of rows grows.

    python benchmarks/data_scale.py train.csv --prompt "Message: {text} Intent:" --completion " {category}"

The file's rows (CSV or JSONL) are repeated to each size. Each start is a new process, and is timed from a
loaded tokenizer to the first batch: hashing the file, tokenising or opening the cache, the summary, packing
and shuffling. Importing transformers and loading the tokenizer are timed apart. Memory is the peak
of the whole process.
"""

import argparse
import csv
import itertools
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def write_rows(source: Path, count: int, target: Path) -> None:
    with source.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file) if source.suffix == ".csv" else map(json.loads, file))
    with target.open("w") as file:
        file.writelines(itertools.islice(itertools.cycle(json.dumps(row) + "\n" for row in rows), count))


def start(args: argparse.Namespace, file: Path) -> str:
    began = time.perf_counter()
    import numpy as np

    from kithara_lite.console import console
    from kithara_lite.data.batches.dataloader import Dataloader
    from kithara_lite.data.datasets import SFTDataset
    from kithara_lite.data.tokenizer import load_tokenizer

    console.quiet = True
    tokenizer = load_tokenizer(args.tokenizer)
    loaded, cpu = time.perf_counter(), time.process_time()
    options = {"prompt": args.prompt, "completion": args.completion, "chat": args.chat}
    dataset = SFTDataset(file, tokenizer, max_seq_len=args.seq_len, cache_dir=file.parent, **options)
    dataset.summary()
    plan = Dataloader(dataset.to_packed_dataset()).plan(8)
    plan.batch(0, np.arange(8))
    seconds, cpu = time.perf_counter() - loaded, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (
        f"{dataset.column('length').sum():,} | {seconds:.2f} | {cpu:.2f} | {loaded - began:.2f} | "
        f"{peak / 1e9:.2f} | {plan.fill:.2%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--prompt")
    parser.add_argument("--completion")
    parser.add_argument("--chat", action="store_true")
    args = parser.parse_args()

    print(
        "| Rows | Start | Tokens | Data, s | Data, CPU s | Tokenizer, s | Peak GB | Fill |\n"
        + "|---" * 8
        + "|"
    )
    for count in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "rows.jsonl"
            write_rows(args.file, count, file)
            for name in ("first", "second"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    print(
                        f"| {count:,} | {name} | {process.submit(start, args, file).result()} |", flush=True
                    )


if __name__ == "__main__":
    main()
