"""Rows from pandas and from `datasets`, and data sets that are laid out as on the hub."""

import pytest

from kithara_lite.config.loading import load_config
from kithara_lite.data.datasets import SFTDataset
from kithara_lite.data.from_config import datasets_from_config
from kithara_lite.errors import UserError
from tests.support.data import make_tokenizer, texts, write_jsonl

datasets = pytest.importorskip("datasets")
pandas = pytest.importorskip("pandas")

ROWS = [{"prompt": "Q", "completion": "A"}, {"prompt": "R", "completion": "B"}]
TEXTS = ["<s>QA</s>", "<s>RB</s>"]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


def test_rows_in_python():
    table = datasets.Dataset.from_list(ROWS)
    for source in (pandas.DataFrame(ROWS), table, table.to_iterable_dataset()):
        assert texts(SFTDataset(source, make_tokenizer())) == TEXTS


def test_a_missing_cell_in_pandas_is_not_trained_as_nan():
    with pytest.raises(UserError, match="row 3"):
        SFTDataset(pandas.DataFrame([*ROWS, {"prompt": "S"}]), make_tokenizer())


@pytest.mark.parametrize("streaming", [False, True])
def test_training_and_evaluation_take_their_own_splits(tmp_path, streaming):
    folder = tmp_path / "set"
    folder.mkdir()
    write_jsonl(folder / "train.jsonl", ROWS[:1])
    write_jsonl(folder / "test.jsonl", ROWS[1:])
    data = {"train": str(folder), "eval": str(folder), "streaming": streaming}
    config = load_config({"model": {"name": "builtin:tiny"}, "data": data, "train": {"steps": 1}})
    train, held_out = datasets_from_config(config, make_tokenizer(), "sft")
    assert texts(train) + texts(held_out) == TEXTS


def test_a_saved_data_set_and_a_named_split(tmp_path):
    datasets.DatasetDict(extra=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "set")
    assert texts(SFTDataset(f"{tmp_path}/set@extra", make_tokenizer())) == TEXTS
    with pytest.raises(UserError, match=r"has no split train.*extra"):
        SFTDataset(f"{tmp_path}/set", make_tokenizer())


def test_a_null_inside_a_json_cell_is_kept_in_memory_and_in_parquet(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"day": None}}]}
    rows = [{"messages": [{"role": "user", "content": "Q"}, call]}]
    table = datasets.Dataset.from_list(rows, datasets.Features(messages=datasets.List(datasets.Json())))
    table.to_parquet(tmp_path / "a.parquet")
    for source in (table, tmp_path / "a.parquet"):
        assert '{"day": null}' in texts(SFTDataset(source, make_tokenizer(), chat_template="plain"))[0]
