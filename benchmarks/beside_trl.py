"""kithara_lite and TRL with PEFT on the same job, one after the other, each in a process of its own.

    python benchmarks/beside_trl.py gsm8k train.jsonl [--full]     # speed and peak memory
    python benchmarks/beside_trl.py banking77 train.csv test.csv   # time and exact match

Both train SmolLM2-135M, with no gradient checkpointing in TRL; in float32 on the CPU and bfloat16 on a GPU.
Run nothing else meanwhile.
"""

import argparse
import csv
import json
import multiprocessing
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from throughput import steady_rate

MODEL = "HuggingFaceTB/SmolLM2-135M"
LORA = {"rank": 16, "alpha": 32}
LENGTH = 512
WARM_UP = 1


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def ours(folder, rows, lora, overrides, test_rows=None):
    start = time.perf_counter()
    from kithara_lite import Trainer

    config = {
        "model": {"name": MODEL},
        "lora": LORA if lora else None,
        "data": {"train": write_rows(f"{folder}/train.jsonl", rows), "seq_len": LENGTH},
        "output_dir": f"{folder}/run",
        "cache_dir": f"{folder}/cache",  # cold, so the time includes compiling
    }
    trainer = Trainer.from_config(config, overrides)
    result = trainer.train()
    figures = {
        "steps": result.steps,
        "seconds": time.perf_counter() - start,
        "tokens_per_second": steady_rate(result.history, WARM_UP),
        "waiting_for_data": result.data_wait_fraction,
        "peak_gib": peak_gib(),
    }
    if test_rows:
        prompts = [row["prompt"] for row in test_rows]
        figures["exact_match"] = score(
            trainer.model.generate(prompts, max_new_tokens=20, strip_prompt=True), test_rows
        )
    return figures


def trl(folder, rows, lora, settings, test_rows=None):
    start = time.perf_counter()
    import datasets
    import peft
    import torch
    import transformers
    import trl

    history = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                history.append({"tokens": logs["num_tokens"], "seconds": time.perf_counter()})

    on_gpu = torch.cuda.is_available()
    arguments = trl.SFTConfig(
        output_dir=folder,
        max_length=LENGTH,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    adapter = peft.LoraConfig(
        r=LORA["rank"], lora_alpha=LORA["alpha"], target_modules="all-linear", task_type="CAUSAL_LM"
    )
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=adapter if lora else None,
        callbacks=[Clock()],
    )
    trainer.train()
    trainer.save_model()
    figures = {
        "steps": len(history),
        "seconds": time.perf_counter() - start,
        "tokens_per_second": steady_rate(history, WARM_UP),
        "peak_gib": peak_gib(),
    }
    if test_rows:
        model, tokenizer, answers = trainer.model.merge_and_unload().eval(), trainer.processing_class, []
        test_rows = sorted(test_rows, key=lambda row: len(row["prompt"]))
        for first in range(0, len(test_rows), 32):
            prompts = [row["prompt"] for row in test_rows[first : first + 32]]
            inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left").to(
                model.device
            )
            new = model.generate(**inputs, max_new_tokens=20, do_sample=False, use_cache=True)[
                :, inputs.input_ids.shape[1] :
            ]
            answers += tokenizer.batch_decode(new, skip_special_tokens=True)
        figures["exact_match"] = score(answers, test_rows)
    return figures


def peak_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def score(answers, rows):
    return sum(
        answer.strip() == row["completion"].strip() for answer, row in zip(answers, rows, strict=True)
    ) / len(rows)


def measure(name, function, *arguments):
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        figures = process.submit(function, folder, *arguments).result()
    print(json.dumps({"run": name} | {key: round(value, 4) for key, value in figures.items()}), flush=True)
    return figures


def gsm8k(args):
    records = map(json.loads, Path(args.train).read_text().splitlines())
    rows = [{"prompt": record["question"], "completion": "\n" + record["answer"]} for record in records]
    lora, steps = not args.full, {"max_steps": args.steps}
    mine = measure(
        "kithara_lite", ours, rows, lora, {"train.steps": args.steps, "train.per_device_batch_size": 2}
    )
    for name, settings in {
        "TRL, padded": {"per_device_train_batch_size": 4},
        "TRL, packed": {"per_device_train_batch_size": 2, "packing": True},
    }.items():
        theirs = measure(name, trl, rows, lora, steps | settings)
        print(f"Speed over {name}: {mine['tokens_per_second'] / theirs['tokens_per_second']:.2f}x")


def banking77(args):
    def read(path):
        with open(path, newline="", encoding="utf-8") as file:
            return [
                {"prompt": f"Message: {row['text']}\nIntent:", "completion": f" {row['category']}"}
                for row in csv.DictReader(file)
            ]

    rows, test_rows = random.Random(0).sample(read(args.train), 1600), read(args.test)[::5]
    # A packed row of 448 tokens holds about 16 of these examples, so one epoch is about 100 updates too.
    overrides = {
        "data.seq_len": 448,
        "optimizer": {"learning_rate": 1e-3, "warmup_steps": 8, "schedule": "linear"},
    }
    settings = {
        "per_device_train_batch_size": 16,
        "num_train_epochs": 1,
        "learning_rate": 1e-3,
        "warmup_steps": 8,
    }
    mine = measure("kithara_lite", ours, rows, True, overrides, test_rows)
    theirs = measure("TRL", trl, rows, True, settings, test_rows)
    print(f"Time over TRL's: {mine['seconds'] / theirs['seconds']:.2f}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    jobs = parser.add_subparsers(required=True)
    speed = jobs.add_parser("gsm8k")
    speed.add_argument("train")
    speed.add_argument("--full", action="store_true", help="a full fine-tune instead of LoRA")
    speed.add_argument("--steps", type=int, default=6)
    speed.set_defaults(job=gsm8k)
    intents = jobs.add_parser("banking77")
    intents.add_argument("train")
    intents.add_argument("test")
    intents.set_defaults(job=banking77)
    args = parser.parse_args()
    args.job(args)


if __name__ == "__main__":
    main()
