"""Each source may have its own templates, encoding and weight, in a config and in Python."""

import pytest

from kithara_lite.config.loading import dump_config, load_config
from kithara_lite.data.datasets import SFTDataset
from kithara_lite.data.from_config import datasets_from_config
from kithara_lite.data.readers.cells import fill_template
from kithara_lite.data.readers.files import local_files
from kithara_lite.errors import UserError
from tests.support.data import chat, make_tokenizer, texts, write_jsonl

MIXED = """
model: {name: none}
data:
  chat_template: plain
  train:
    - {path: faults.csv, prompt: "Fault: {text}\\nTeam:", completion: " {team}", weight: 2, encoding: cp1251}
    - chats.jsonl
  eval:
    - {path: faults.csv, prompt: "{text}", completion: "{team}", chat: true, encoding: cp1251}
"""
FAULT, CHAT = "<s>Fault: Течь\nTeam: pipes</s>", "<s>User:\nQ\n\nAssistant:\nA</s>"
ENTRY = {
    "path": "faults.csv",
    "prompt": "Fault: {text}\nTeam:",
    "completion": " {team}",
    "encoding": "cp1251",
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "faults.csv").write_text("text,team\nТечь,pipes\n", encoding="cp1251")
    write_jsonl(tmp_path / "chats.jsonl", [chat("Q", "A")])
    (tmp_path / "mixed.yaml").write_text(MIXED)


def test_each_source_of_a_config_has_its_own_settings():
    train, held_out = datasets_from_config(load_config("mixed.yaml"), make_tokenizer(), "sft")
    assert texts(train) == [FAULT, CHAT]
    assert train.examples.tolist() == [0, 0, 1]
    assert texts(held_out) == ["<s>User:\nТечь\n\nAssistant:\npipes</s>"]


def test_entries_survive_a_saved_config_and_a_change_of_paths(tmp_path):
    config = load_config("mixed.yaml")
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    assert load_config("saved.yaml") == config
    moved = config.data.with_paths(lambda key, position, path: f"{key}/{position}/{path}")
    assert [one.path for one in moved.sources("train")] == ["train/0/faults.csv", "train/1/chats.jsonl"]
    assert moved.sources("eval")[0].chat


@pytest.mark.parametrize("streaming", [False, True])
def test_each_source_in_python_has_its_own_settings(streaming):
    data = SFTDataset([ENTRY, "chats.jsonl"], make_tokenizer(), chat_template="plain", streaming=streaming)
    assert sorted(texts(data)) == [FAULT, CHAT]


def test_a_change_to_one_sources_template_is_not_cached_over():
    assert texts(SFTDataset([ENTRY], make_tokenizer())) == [FAULT]
    assert texts(SFTDataset([ENTRY | {"prompt": "{text}"}], make_tokenizer())) == ["<s>Течь pipes</s>"]


@pytest.mark.parametrize(("path", "answer"), [("notes.md", "A"), ("src/a.js", "f({x})")])
def test_rows_with_a_path_column_are_still_rows(path, answer):
    rows = [{"path": path, "prompt": "Q", "completion": answer}]
    assert texts(SFTDataset(rows, make_tokenizer())) == [f"<s>Q{answer}</s>"]


def test_mistakes_in_an_entry_are_refused():
    with pytest.raises(UserError, match=r"faults\.csv, wieght"):
        SFTDataset([ENTRY | {"wieght": 2}], make_tokenizer())
    with pytest.raises(UserError, match="Keep one"):
        SFTDataset([ENTRY | {"weight": 2}], make_tokenizer(), weights=[1])
    with pytest.raises(UserError, match="Keep one"):
        load_config("mixed.yaml", ["data.weights=[1, 1]"])


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("set [old]/*.csv", ["a [1].csv", "a1.csv", "a2.csv"]),
        ("set [old]/a[12].csv", ["a1.csv", "a2.csv"]),
        ("set [old]/* [1].csv", ["a [1].csv"]),
        ("* [old]/a2.csv", ["a2.csv"]),
    ],
)
def test_brackets_in_a_name_match_themselves(tmp_path, pattern, found):
    (tmp_path / "set [old]").mkdir()
    for name in ("a1.csv", "a2.csv", "a [1].csv"):
        (tmp_path / "set [old]" / name).touch()
    assert local_files(pattern) == [f"set [old]/{name}" for name in found]


def test_the_prompt_format_fills_a_new_row_as_training_did():
    data = SFTDataset(["chats.jsonl", ENTRY], make_tokenizer(), chat_template="plain")
    assert data.prompt_format == {"prompt": ENTRY["prompt"], "completion": ENTRY["completion"]}
    assert FAULT.startswith("<s>" + fill_template(data.prompt_format["prompt"], {"Text": "Течь"}))
    with pytest.raises(UserError, match="names the column text"):
        fill_template(ENTRY["prompt"], {"other": 1})


def test_templates_that_miss_a_whole_source_are_not_mended_by_skipping():
    options = {key: ENTRY[key] for key in ("prompt", "completion", "encoding")}
    with pytest.raises(UserError, match=r"(?s)chats\.jsonl, line 1.*its own templates") as error:
        SFTDataset(["faults.csv", "chats.jsonl"], make_tokenizer(), **options)
    assert "skip_broken" not in str(error.value)
    with pytest.raises(UserError, match=r"nothing is left of chats\.jsonl"):
        SFTDataset(["faults.csv", "chats.jsonl"], make_tokenizer(), skip_broken=True, **options)
