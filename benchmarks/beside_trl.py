"""kithara_lite and TRL with PEFT on the same job, one after the other, each in a process of its own.

    python benchmarks/beside_trl.py gsm8k train.jsonl [--full]     # speed and peak memory
    python benchmarks/beside_trl.py banking77 train.csv test.csv   # time and exact match
    python benchmarks/beside_trl.py experts train.jsonl            # speed on Granite 3.1 1B-A400M

The first two train SmolLM2-135M. All have no gradient checkpointing in TRL; in float32 on the CPU and
bfloat16 on a GPU. Run nothing else meanwhile.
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

MODEL = "HuggingFaceTB/SmolLM2-135M"
EXPERTS_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LORA = {"rank": 16, "alpha": 32}
LENGTH = 512
WARM_UP = 1
TRL_BATCHES = {
    "padded": {"per_device_train_batch_size": 4},
    "packed": {"per_device_train_batch_size": 2, "packing": True},
}


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def steady_rate(history, warm_up):
    """Real tokens a second, from the end of step `warm_up` on."""
    steps = [record for record in history if "tokens" in record]
    first, last = steps[warm_up - 1], steps[-1]
    return (last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"])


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


def trl(folder, rows, lora, settings, test_rows=None, name=MODEL, targets=None):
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
    targets = targets or {"target_modules": "all-linear"}
    adapter = peft.LoraConfig(r=LORA["rank"], lora_alpha=LORA["alpha"], task_type="CAUSAL_LM", **targets)
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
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


def read_gsm8k(path):
    records = map(json.loads, Path(path).read_text().splitlines())
    return [{"prompt": record["question"], "completion": "\n" + record["answer"]} for record in records]


def gsm8k(args):
    rows, lora, steps = read_gsm8k(args.train), not args.full, {"max_steps": args.steps}
    mine = measure(
        "kithara_lite", ours, rows, lora, {"train.steps": args.steps, "train.per_device_batch_size": 2}
    )
    for name, settings in TRL_BATCHES.items():
        theirs = measure(f"TRL, {name}", trl, rows, lora, steps | settings)
        print(f"Speed over TRL, {name}: {mine['tokens_per_second'] / theirs['tokens_per_second']:.2f}x")


def experts(args):
    """The same adapter on both sides, and no router loss. PEFT's `all-linear` would skip the experts."""
    rows, modules = read_gsm8k(args.train)[:400], ["q_proj", "k_proj", "v_proj", "o_proj"]
    parameters = [] if args.attention_only else ["experts.gate_up_proj", "experts.down_proj"]
    overrides = {
        "model.name": args.model,
        "lora.targets": modules + parameters,
        "data.chat": False,
        "train": {"steps": args.steps, "per_device_batch_size": 2, "router_loss": 0},
    }
    mine = measure("kithara_lite", ours, rows, True, overrides)
    targets = {"target_modules": modules, "target_parameters": parameters or None}
    settings = {"max_steps": args.steps, "router_aux_loss_coef": 0.0}
    for name in args.trl:
        theirs = measure(
            f"TRL, {name}", trl, rows, True, settings | TRL_BATCHES[name], None, args.model, targets
        )
        print(f"Speed over TRL, {name}: {mine['tokens_per_second'] / theirs['tokens_per_second']:.2f}x")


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
        "train": {"batch_size": 1, "epochs": 1},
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
    sparse = jobs.add_parser("experts")
    sparse.add_argument("train")
    sparse.add_argument("--model", default=EXPERTS_MODEL)
    sparse.add_argument("--steps", type=int, default=3)
    sparse.add_argument("--attention-only", action="store_true", help="no adapter on the experts")
    sparse.add_argument("--trl", nargs="*", choices=TRL_BATCHES, default=list(TRL_BATCHES))
    sparse.set_defaults(job=experts)
    intents = jobs.add_parser("banking77")
    intents.add_argument("train")
    intents.add_argument("test")
    intents.set_defaults(job=banking77)
    args = parser.parse_args()
    args.job(args)


if __name__ == "__main__":
    main()
