"""GRPO on SmolLM2-135M-Instruct, here and in TRL, each in a process of its own and scored in transformers.

    python benchmarks/learn_from_rewards.py rooms --seeds 0 1 2    # the held-out reward, before and after
    python benchmarks/learn_from_rewards.py sums --seeds 0 --trl   # and the time beside TRL's GRPOTrainer

rooms  Name the room of a bundled request, in one token. The cheapest task to learn.
sums   Answer a bundled sum with its number alone, in up to 12 tokens, as configs/grpo.yaml does.

Both sides have LoRA and the same precision, and TRL has no gradient checkpointing. Times include imports,
loading, and compiling from a cold cache. Run nothing else meanwhile.
"""

import argparse
import json
import re
import shutil
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from beside_trl import measure, write_rows

DATA = Path(__file__).parents[1] / "configs/data"
RANK, ALPHA, GENERATIONS, TRAINED_ROWS = 16, 32, 8, 160


class Task(NamedTuple):
    rows: list  # those past TRAINED_ROWS are held out
    rewards: list
    prompts: int
    new_tokens: int
    rate: float


def bundled(*names):
    return [json.loads(line) for name in names for line in (DATA / name).read_text().splitlines()]


def right_room(completions, answer, **_):
    return [float(text.strip() == room) for text, room in zip(completions, answer, strict=True)]


def right_number(completions, answer, **_):
    lasts = (re.findall(r"\d+", one[0]["content"])[-1:] for one in completions)
    return [float(last == [expected]) for last, expected in zip(lasts, answer, strict=True)]


def number_alone(completions, **_):
    return [float(bool(re.fullmatch(r"\d+\.?", one[0]["content"].strip()))) for one in completions]


ROOMS = [
    {"prompt": f"Request: {row['prompt']}\nThe room is the", "answer": row["completion"].split()[1]}
    for row in bundled("quickstart_train.jsonl", "quickstart_eval.jsonl")
]
SUMS = [
    {
        "prompt": [{"role": "system", "content": row["system"]}, {"role": "user", "content": row["prompt"]}],
        "answer": row["answer"],
    }
    for row in bundled("sums.jsonl")
]
TASKS = {
    "rooms": Task(ROOMS, [right_room], prompts=8, new_tokens=1, rate=3e-4),
    "sums": Task(SUMS, [right_number, number_alone], prompts=4, new_tokens=12, rate=3e-4),
}


def timed(start, history):
    """`history` has each update's reward, and the time at its end."""
    rewards, ends = zip(*history, strict=True)
    return {
        "seconds": time.perf_counter() - start,
        "seconds_an_update": (ends[-1] - ends[0]) / (len(ends) - 1),
        "first_reward": rewards[0],
        "last_reward": rewards[-1],
    }


def ours(folder, adapter, seed, args):
    start, task = time.perf_counter(), TASKS[args.task]
    from kithara_lite import Trainer

    sizes = {"prompts": task.prompts, "generations": GENERATIONS, "max_new_tokens": task.new_tokens}
    config = {
        "model": {"name": args.model, "precision": args.precision},
        "lora": {"rank": RANK, "alpha": ALPHA},
        "data": {"train": write_rows(f"{folder}/train.jsonl", task.rows[:TRAINED_ROWS])},
        "train": {"objective": "grpo", "steps": args.steps, "seed": seed},
        "grpo": {"rewards": task.rewards} | sizes,
        "optimizer": {"learning_rate": task.rate, "schedule": "constant", "warmup_steps": 0},
        "output_dir": f"{folder}/run",
        "cache_dir": args.cache_dir or f"{folder}/cache",
    }
    result = Trainer.from_config(config).train()
    shutil.move(result.export_dir, adapter)
    figures = timed(start, [(record["reward"], record["seconds"]) for record in result.history])
    return figures | {"share_generating": result.data_wait_fraction}


def theirs(folder, adapter, seed, args):
    start, task, history = time.perf_counter(), TASKS[args.task], []
    import datasets
    import peft
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "reward" in logs:
                history.append((logs["reward"], time.perf_counter()))

    settings = trl.GRPOConfig(
        output_dir=folder,
        max_steps=args.steps,
        per_device_train_batch_size=task.prompts * GENERATIONS,
        num_generations=GENERATIONS,
        max_completion_length=task.new_tokens,
        learning_rate=task.rate,
        lr_scheduler_type="constant",
        seed=seed,
        use_cpu=True,
        bf16=args.precision != "float32",
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(
            args.model, dtype=args.precision.removeprefix("mixed_")
        ),
        task.rewards,
        settings,
        datasets.Dataset.from_list(task.rows[:TRAINED_ROWS]),
        peft_config=peft.LoraConfig(
            r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
        callbacks=[Clock()],
    )
    trainer.train()
    trainer.save_model(str(adapter))
    return timed(start, history)


def greedy_answers(name, adapter, prompts, new_tokens):
    """Each answer's text and whether it stopped, by transformers in float32. A prompt is text or messages."""
    import numpy as np
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload() if adapter else model
    if adapter and Path(adapter, "generation_config.json").exists():  # PEFT keeps the base's stop tokens
        model.generation_config = transformers.GenerationConfig.from_pretrained(adapter)
    if not isinstance(prompts[0], str):
        prompts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, tokenize=False)
    stops, answers = np.ravel(model.generation_config.eos_token_id), {}
    by_length = sorted(set(prompts), key=len)  # so that a batch has little padding
    for start in range(0, len(by_length), 40):
        inputs = tokenizer(batch := by_length[start : start + 40], padding=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
        answers |= zip(batch, ids[:, inputs.input_ids.shape[1] :].tolist(), strict=True)
    ordered = [answers[prompt] for prompt in prompts]
    return tokenizer.batch_decode(ordered, skip_special_tokens=True), [
        bool(np.isin(one, stops).any()) for one in ordered
    ]


def score(name, adapter, task):
    seen = [row["prompt"] for row in task.rows[:TRAINED_ROWS]]
    rows = [row for row in task.rows if row["prompt"] not in seen]
    texts, _ = greedy_answers(name, adapter, [row["prompt"] for row in rows], task.new_tokens)
    answers = texts if isinstance(seen[0], str) else [[{"content": text}] for text in texts]
    reward = sum(fmean(one(answers, answer=[row["answer"] for row in rows])) for one in task.rewards)
    print(
        json.dumps({"held out": adapter.name if adapter else "before", "rows": len(rows), "reward": reward})
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--trl", action="store_true")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["float32", "mixed_bfloat16"], default="float32")
    parser.add_argument("--cache-dir", help="keep compiled programs here, so that times leave compiling out")
    parser.add_argument("--folder", type=Path, help="keep the adapters here. All that it has are scored")
    args = parser.parse_args()
    sides = {"kithara_lite": ours} | ({"TRL": theirs} if args.trl else {})
    with tempfile.TemporaryDirectory() as temporary:
        (folder := args.folder or Path(temporary)).mkdir(exist_ok=True)
        for seed in args.seeds:
            runs = {f"{side}-{seed}": train for side, train in sides.items()}
            times = [measure(name, train, folder / name, seed, args) for name, train in runs.items()]
            for key in ("seconds", "seconds_an_update") if args.trl else ():
                print(f"{key} over TRL's: {times[0][key] / times[1][key]:.2f}")
        for adapter in [None, *sorted(folder.iterdir())]:
            score(args.model, adapter, TASKS[args.task])


if __name__ == "__main__":
    main()
