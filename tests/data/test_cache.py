"""The token cache is keyed by what decides the tokens, and survives races and damage."""

import subprocess
import sys

import pytest

from kithara_lite.data.datasets import SFTDataset
from kithara_lite.data.encoder import Encoder
from kithara_lite.errors import UserError
from tests.support.data import make_tokenizer, summary, texts, write_jsonl

ROWS = [{"prompt": "Q", "completion": "A"}, {"prompt": "Q", "completion": ""}]


@pytest.fixture
def load(tmp_path):
    def load(name="a.jsonl", rows=ROWS, tokenizer=None, **options):
        path = write_jsonl(tmp_path / name, rows)
        return SFTDataset(path, tokenizer or make_tokenizer(), cache_dir=tmp_path / "cache", **options)

    return load


def entries(tmp_path):
    return list((tmp_path / "cache" / "tokens").iterdir())


def test_a_second_start_tokenises_nothing_and_still_reports_drops(load, monkeypatch):
    first = load()
    monkeypatch.delattr(Encoder, "encode")
    second = load("moved.jsonl")
    assert (texts(second), second.fingerprint) == (texts(first), first.fingerprint)
    assert "an answer is empty: 1" in summary(second)


def test_whatever_changes_the_tokens_changes_the_key(load):
    variants = [
        load(),
        load(rows=[{"prompt": "R", "completion": "A"}, ROWS[1]]),
        load(tokenizer=make_tokenizer(bos=False)),
        load(tokenizer=make_tokenizer("spaces")),
        load(prompt="{prompt}:"),
        load(max_seq_len=3),
        load(chat=True, chat_template="plain"),
        load(chat=True, chat_template="chatml"),
    ]
    assert len({data.fingerprint for data in variants}) == len(variants)
    assert len({tuple(data.store[0].tokens) for data in variants}) == len(variants)
    assert load().to_packed_dataset().fingerprint != variants[0].fingerprint


@pytest.mark.parametrize("streaming", [False, True])
def test_the_fingerprint_outlives_an_upgrade_that_gives_the_same_tokens(load, monkeypatch, streaming):
    rows = [{"prompt": "Q" * count, "completion": "A"} for count in range(1, 6)]
    before = load(rows=rows, streaming=streaming).fingerprint
    monkeypatch.setattr("kithara_lite.data.encoder._VERSION", -1)
    monkeypatch.setattr("kithara_lite.data.encoder._BATCH_RECORDS", 2)
    assert load(rows=rows, streaming=streaming).fingerprint == before
    assert load(rows=rows, streaming=streaming, max_seq_len=512).fingerprint != before


def test_the_fingerprint_sees_which_tokens_are_trained_and_where_examples_end(load):
    cuts = [[("ab", "c")], [("a", "bc")], [("a", "b"), ("c", "d")], [("c", "d"), ("a", "b")]]
    rows = [[{"prompt": prompt, "completion": answer} for prompt, answer in cut] for cut in cuts]
    assert len({load(rows=one).fingerprint for one in rows}) == len(cuts)


def test_a_streams_fingerprint_covers_rows_past_its_first_window(load, monkeypatch):
    monkeypatch.setattr("kithara_lite.data.readers.mixing.WINDOW_RECORDS", 1)
    streams = [load(rows=[ROWS[0], {"prompt": last, "completion": "A"}], streaming=True) for last in "xy"]
    assert streams[0].fingerprint != streams[1].fingerprint


def test_a_tokenizer_left_with_truncation_on_gives_the_same_tokens(load):
    expected = load(prompt="{prompt}12345")
    make_tokenizer()("a b c", truncation=True, max_length=2, padding="max_length")
    assert load(prompt="{prompt}12345").fingerprint == expected.fingerprint
    make_tokenizer()("a b c", truncation=True, max_length=2)
    assert texts(load(prompt="{prompt}54321")) == ["<s>Q54321A</s>"]


def test_the_loser_of_a_race_uses_the_winners_entry(load, tmp_path, monkeypatch):
    encode = Encoder.encode

    def overtaken(*args):
        monkeypatch.undo()
        load()
        return encode(*args)

    monkeypatch.setattr(Encoder, "encode", overtaken)
    assert texts(load()) == ["<s>QA</s>"]
    assert len(entries(tmp_path)) == 1


def test_a_failure_leaves_no_entry(load, tmp_path):
    with pytest.raises(UserError):
        load(rows=[*ROWS, {"other": 1}])
    assert entries(tmp_path) == []


@pytest.mark.parametrize("file", ["tokens.bin", "index.bin", "about.json"])
def test_a_damaged_entry_is_written_again(load, tmp_path, file):
    load()
    path = entries(tmp_path)[0] / file
    path.write_bytes(path.read_bytes()[:-4])
    assert texts(load()) == ["<s>QA</s>"]


def test_a_cache_that_cannot_be_written_names_the_setting(load, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(UserError, match="Set cache_dir"):
        load()


def test_drafts_that_killed_jobs_left_are_cleared(load, tmp_path):
    load()
    [entry] = entries(tmp_path)
    die = f"from kithara_lite import storage\nwith storage.whole({str(entry)!r}): __import__('os')._exit(0)"
    subprocess.run([sys.executable, "-c", die], check=True)
    assert len(entries(tmp_path)) == 2
    load()
    assert set(entries(tmp_path)) == {entry}
