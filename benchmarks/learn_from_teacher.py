"""SmolLM2-135M distilled from a tuned SmolLM2-360M-Instruct, beside plain SFT on the same rows.

    python benchmarks/learn_from_teacher.py train.csv test.csv   # Banking77's files

The teacher is tuned on the students' rows too, so it knows no label that they lack. Each run is one epoch
of LoRA, with the default batch and rate. Accuracy is of greedy answers in transformers.
"""

import argparse
import csv
import json
import random
import tempfile
import time

from beside_trl import write_rows
from learn_from_rewards import greedy_answers

from kithara_lite import Trainer

NEW_TOKENS = 12


def read(path, intents, count):
    with open(path, newline="", encoding="utf-8") as file:
        records = list(csv.DictReader(file))
    chosen = random.Random(0).sample(sorted({row["category"] for row in records}), intents)
    rows = [
        {"prompt": f"Message: {row['text']}\nIntent:", "completion": f" {row['category']}"}
        for row in records
        if row["category"] in chosen
    ]
    return random.Random(0).sample(rows, min(count, len(rows)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--intents", type=int, default=8)
    parser.add_argument("--rows", type=int, default=320, help="to train on, once each")
    parser.add_argument("--test-rows", type=int, default=160)
    args = parser.parse_args()
    rows, test = read(args.train, args.intents, args.rows), read(args.test, args.intents, args.test_rows)

    with tempfile.TemporaryDirectory() as folder:
        taught = {"train.objective": "distill", "distill.teacher": args.teacher}
        taught["distill.adapter"] = f"{folder}/teacher/adapter"
        own_answers = {"distill.on_policy": True, "distill.max_new_tokens": NEW_TOKENS}
        runs = {
            "teacher": (args.teacher, {}),
            "sft": (args.student, {}),
            "sft, then on-policy": (
                args.student,
                taught | own_answers | {"model.adapter": f"{folder}/sft/adapter"},
            ),
            "off-policy": (args.student, taught),
        }
        for name, (model, overrides) in runs.items():
            config = {
                "model": {"name": model},
                "lora": {},
                "data": {"train": write_rows(f"{folder}/rows.jsonl", rows)},
                "train": {"epochs": 1},
                "output_dir": f"{folder}/{name}",
            }
            start = time.perf_counter()
            adapter = Trainer.from_config(config, overrides).train().export_dir
            seconds = round(time.perf_counter() - start)
            texts, stopped = greedy_answers(model, adapter, [row["prompt"] for row in test], NEW_TOKENS)
            right = [text.strip() == row["completion"].strip() for text, row in zip(texts, test, strict=True)]
            accuracy = sum(right) / len(test)
            error = round((accuracy * (1 - accuracy) / len(test)) ** 0.5, 3)
            wrong = [text for text, is_right in zip(texts, right, strict=True) if not is_right]
            figures = {"accuracy": accuracy, "stderr": error, "stopped": sum(stopped) / len(test)}
            figures |= {"seconds": seconds, "some_wrong": wrong[:8]}
            print(json.dumps({"run": name} | figures), flush=True)


if __name__ == "__main__":
    main()
