"""However a file or a row is damaged, it loads or is refused with a message. It never crashes."""

import contextlib
import copy
import json
import random

import pytest

from kithara_lite.data.datasets import PreferenceDataset, SFTDataset
from kithara_lite.errors import UserError
from tests.support.data import chat, examples, make_tokenizer

TRIES = 80
CALL = {"id": "a", "function": {"name": "f", "arguments": '{"x": 1.5}'}}
ROWS = [
    {"prompt": "Q", "completion": "A"},
    {"instruction": "Q", "input": "I", "output": "A", "system": "S", "history": [["P", "B"]]},
    {"prompt": chat("Q")["messages"], "chosen": chat("Q", "A")["messages"], "rejected": "B"},
    {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Q"}]},
            {"role": "assistant", "content": "", "tool_calls": [CALL], "weight": 1},
            {"role": "tool", "content": "R", "tool_call_id": "a"},
            {"role": "assistant", "content": "A", "reasoning": "T"},
        ],
        "tools": [{"name": "f"}],
    },
]
ODD_VALUES = [
    None,
    "",
    " ",
    "</s>",
    "assistant",
    "system",
    "{",
    "[]",
    0,
    1.5,
    True,
    [],
    {},
    [[]],
    [None],
    [{}],
]
FILES = {
    "a.csv": 'prompt,completion\n"Café, two\nlines",1\nQ,"A ""B"""\n',
    "a.jsonl": "\n".join(map(json.dumps, ROWS[:2])),
    "a.json": json.dumps(ROWS[:2], indent=1),
}


def load(kind, source, **options):
    with contextlib.suppress(UserError):
        data = kind(source, make_tokenizer(bos=False), chat_template="chatml", **options)
        assert all(example["trained"] for example in examples(data))
        assert len(data.prompts()) <= len(data)


@pytest.mark.parametrize("row", ROWS, ids=["prompt", "alpaca", "pair", "tools"])
def test_any_value_anywhere_in_a_row(row):
    chance = random.Random(0)
    for _ in range(TRIES):
        damaged = copy.deepcopy(row)
        for _ in range(chance.randint(1, 2)):
            inner = damaged
            while True:
                box, key = inner, chance.choice(list(inner if isinstance(inner, dict) else range(len(inner))))
                inner = box[key]
                if not (inner and isinstance(inner, dict | list)) or chance.random() < 0.2:
                    break
            box[key] = copy.deepcopy(chance.choice(ODD_VALUES))
        load(PreferenceDataset if "chosen" in row else SFTDataset, [damaged])


@pytest.mark.parametrize("name", FILES)
def test_any_bytes_anywhere_in_a_file(tmp_path, name):
    chance = random.Random(0)
    for attempt in range(TRIES):
        content = bytearray(FILES[name].encode(chance.choice(["utf-8", "utf-8", "utf-16"])))
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(content) + 1)
            content[at : at + chance.choice([0, 1, 5, 500])] = [chance.choice(b'\0\n\r",;[]{}\\ \xff\xd8')]
        (tmp_path / name).write_bytes(content)
        load(SFTDataset, tmp_path / name, skip_broken=attempt % 2 == 1)
