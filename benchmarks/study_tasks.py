"""The tasks of `defaults_study.py`, as rows of a prompt and a completion, from public files in one folder:

banking77/{train,test}.csv                   PolyAI's Banking77
alpaca/instruction-data.json                 from Sebastian Raschka's LLMs-from-scratch
gsm8k/train_first3500.jsonl                  the first lines of OpenAI's GSM8K
"""

import csv
import json
import random
import re
from pathlib import Path


def banking(folder, name):
    with open(Path(folder, "banking77", name), newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def labels(folder, count, draw=0):
    """A customer's message to one of 12 intents."""
    train, test = banking(folder, "train.csv"), banking(folder, "test.csv")
    intents = random.Random(draw).sample(sorted({row["category"] for row in train}), 12)

    def rows(records, count):
        pairs = [
            (f"Message: {r['text']}\nIntent:", r["category"]) for r in records if r["category"] in intents
        ]
        return random.Random(draw).sample(pairs, count)

    return rows(train, count), rows(test, 240)


def instructions(folder, count):
    """Free text: an instruction to its answer."""
    records = json.loads(Path(folder, "alpaca/instruction-data.json").read_text())
    pairs = [(f"{r['instruction']} {r['input']}".strip() + "\nAnswer:", r["output"]) for r in records]
    random.Random(0).shuffle(pairs)
    return pairs[100 : 100 + count], pairs[:100]


def messages(folder, count):
    """Free text, of which there is more: an intent to a customer's message."""
    pairs = [(f"{r['category']}:", r["text"].strip()) for r in banking(folder, "train.csv")]
    random.Random(0).shuffle(pairs)
    return pairs[300 : 300 + count], pairs[:300]


def tool_calls(folder, count):
    """A short word problem to the first call of a calculator that its solution makes, as JSON."""
    lines = Path(folder, "gsm8k/train_first3500.jsonl").read_text().splitlines()
    pairs = []
    for record in sorted(map(json.loads, lines), key=lambda record: len(record["question"])):
        if found := re.search("<<(.*?)=", record["answer"]):
            call = {"name": "calculator", "arguments": {"expression": found[1]}}
            pairs.append((f"{record['question']}\nCall:", json.dumps(call)))
    pairs = pairs[: count + 100]
    random.Random(0).shuffle(pairs)
    return pairs[100:], pairs[:100]


TASKS = {one.__name__: one for one in (labels, instructions, messages, tool_calls)}
