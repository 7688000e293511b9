"""GRPO on SmolLM2-135M-Instruct, here and in TRL, each in a process of its own and scored in transformers.

    python benchmarks/learn_from_rewards.py --seeds 0 1 2     # the held-out reward, before and after
    python benchmarks/learn_from_rewards.py --seeds 0 --trl   # and the time beside TRL's GRPOTrainer

The job is configs/grpo.yaml, on 160 of the bundled sums, with the other 40 held out. Both sides use LoRA, no
gradient checkpointing, and the same precision. Times include imports, loading and compiling from a cold
cache. Run nothing else meanwhile.
"""

import argparse
import json
import re
import shutil
import tempfile
import time
from pathlib import Path
from statistics import fmean

from beside_trl import measure, write_rows

from kithara_lite.config.loading import load_config
from kithara_lite.locations import recipes_folder

RECIPE = load_config("grpo.yaml")
SUMS = map(json.loads, (recipes_folder() / "data/sums.jsonl").read_text().splitlines())
ROWS = [
    {
        "prompt": [{"role": "system", "content": row["system"]}, {"role": "user", "content": row["prompt"]}],
        "answer": row["answer"],
    }
    for row in SUMS
]
TRAIN, HELD_OUT = ROWS[:160], ROWS[160:]


def right_number(completions, answer, **_):
    lasts = (re.findall(r"\d+", one[0]["content"])[-1:] for one in completions)
    return [float(last == [expected]) for last, expected in zip(lasts, answer, strict=True)]


def number_alone(completions, **_):
    return [float(bool(re.fullmatch(r"\d+\.?", one[0]["content"].strip()))) for one in completions]


def timed(start, history):
    """`history` has each update's reward, and the time at its end."""
    rewards, ends = zip(*history, strict=True)
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": time.process_time(),
        "seconds_an_update": (ends[-1] - ends[0]) / (len(ends) - 1),
        "first_reward": rewards[0],
        "last_reward": rewards[-1],
    }


def ours(folder, adapter, seed, args):
    start = time.perf_counter()
    from kithara_lite import Trainer

    overrides = {
        "model": {"name": args.model, "precision": args.precision},
        "data": {"train": write_rows(f"{folder}/train.jsonl", TRAIN), "eval": None},
        "train": {"steps": args.steps, "seed": seed},
        "grpo.rewards": [right_number, number_alone],
        "output_dir": f"{folder}/run",
        "cache_dir": args.cache_dir or f"{folder}/cache",
    }
    result = Trainer.from_config(RECIPE, overrides).train()
    shutil.move(result.export_dir, adapter)
    figures = timed(start, [(record["reward"], record["seconds"]) for record in result.history])
    return figures | {"share_generating": result.data_wait_fraction}


def theirs(folder, adapter, seed, args):
    start, history = time.perf_counter(), []
    import datasets
    import peft
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "reward" in logs:
                history.append((logs["reward"], time.perf_counter()))

    grpo, lora = RECIPE.grpo, RECIPE.lora
    settings = trl.GRPOConfig(
        output_dir=folder,
        max_steps=args.steps,
        per_device_train_batch_size=grpo.prompts * grpo.generations,
        num_generations=grpo.generations,
        max_completion_length=grpo.max_new_tokens,
        learning_rate=RECIPE.optimizer.learning_rate,
        lr_scheduler_type=RECIPE.optimizer.schedule,
        seed=seed,
        use_cpu=True,
        bf16=args.precision != "float32",
        model_init_kwargs={"dtype": args.precision.removeprefix("mixed_")},
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = trl.GRPOTrainer(
        args.model,
        [right_number, number_alone],
        settings,
        datasets.Dataset.from_list(TRAIN),
        peft_config=peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear"),
        callbacks=[Clock()],
    )
    trainer.train()
    trainer.save_model(str(adapter))
    return timed(start, history)


def greedy_texts(name, adapter, prompts, new_tokens):
    """By transformers, in float32. A prompt is text or messages."""
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload() if adapter else model
    if not isinstance(prompts[0], str):
        prompts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
    return tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def score(name, adapter):
    prompts, expected = ([row[key] for row in HELD_OUT] for key in ("prompt", "answer"))
    answers = [
        [{"content": text}] for text in greedy_texts(name, adapter, prompts, RECIPE.grpo.max_new_tokens)
    ]
    parts = {one.__name__: fmean(one(answers, answer=expected)) for one in (right_number, number_alone)}
    print(
        json.dumps({"held out": adapter.name if adapter else "before", "reward": sum(parts.values())} | parts)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--trl", action="store_true")
    parser.add_argument("--steps", type=int, default=RECIPE.train.steps)
    parser.add_argument("--model", default=RECIPE.model.name)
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
            score(args.model, adapter)


if __name__ == "__main__":
    main()
