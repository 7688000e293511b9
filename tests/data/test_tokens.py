"""Which tokens an example has, and which of them are trained."""

import numpy as np
import pytest

from kithara_lite.data.batches.dataloader import Dataloader
from kithara_lite.data.datasets import PreferenceDataset, SFTDataset, TextCompletionDataset
from kithara_lite.data.tokenizer import PieceTokenizer
from kithara_lite.errors import UserError
from tests.support.data import chat, examples, make_tokenizer, summary, texts, trained


def exchange(prompt, completion):
    return {"prompt": prompt, "completion": completion}


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_a_token_never_spans_prompt_and_answer(kind):
    tokenizer = make_tokenizer(kind)
    assert tokenizer.tokenize("Colour: red")[-1][1:] == "red"  # as one string, the space joins the answer
    data = SFTDataset([exchange("Colour: ", "red")], tokenizer)
    assert trained(data) == [["red</s>"]]
    assert texts(data)[0].endswith("Colour: red</s>")
    assert data.prompts() == [(tokenizer.encode("Colour: "), "red")]


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_an_answer_that_starts_a_word_has_the_tokens_of_the_whole_text(kind):
    tokenizer = make_tokenizer(kind)
    data = SFTDataset([exchange("Colour:", " red fox")], tokenizer)
    assert examples(data)[0]["token_ids"] == tokenizer.encode("Colour: red fox</s>")
    assert trained(data) == [[" red fox</s>"]]


def test_bos_and_eos_come_once_even_when_typed():
    rows = [exchange("Q", "A"), exchange("<s>Q", "A</s>"), exchange("Q", "A</s>\n")]
    assert texts(SFTDataset(rows, make_tokenizer())) == ["<s>QA</s>"] * 3


def test_no_bos_is_added_for_a_tokenizer_that_adds_none():
    assert texts(SFTDataset([exchange("Q", "A")], make_tokenizer(bos=False))) == ["QA</s>"]


def test_the_stop_token_is_trained_when_it_is_also_the_padding():
    tokenizer = make_tokenizer(pad="</s>")
    data = SFTDataset([exchange("Q", "A")], tokenizer, max_seq_len=8)
    batch = Dataloader(data).plan(1).batch(0, np.arange(1))
    assert batch["targets"][batch["weights"] > 0].tolist() == tokenizer.convert_tokens_to_ids(["A", "</s>"])
    assert data.stop_token_ids == (tokenizer.eos_token_id,)


def test_a_prompt_that_fills_the_row_is_dropped_and_counted():
    rows = [exchange("Q" * 40, "A"), exchange("Q", "A"), exchange("Q" * 31, "A")]
    data = SFTDataset(rows, make_tokenizer(), max_seq_len=32)
    assert texts(data) == ["<s>QA</s>"]
    assert "dropped because the prompt alone fills data.seq_len (32): 2 (first: row 1)" in summary(data)
    with pytest.raises(UserError, match=r"(?s)Nothing to train on.*seq_len"):
        SFTDataset(rows[:1], make_tokenizer(), max_seq_len=32)


def test_a_cut_answer_gets_no_stop_token_and_a_whole_one_does():
    data = SFTDataset([exchange("Q", "ABCDEFGH"), exchange("Q", "ABC")], make_tokenizer(), max_seq_len=6)
    assert trained(data) == [["ABCD"], ["ABC</s>"]]
    assert "Rows cut at data.seq_len (6), losing their end: 1 (row 1)" in summary(data)


@pytest.mark.parametrize("answer", [" ", "</s>"])
def test_an_empty_answer_is_dropped_and_counted(answer):
    data = SFTDataset([exchange("Q", "A"), exchange("Q", answer)], make_tokenizer())
    assert len(data) == 1
    assert "dropped because an answer is empty: 1 (row 2)" in summary(data)


@pytest.mark.parametrize("bos", [True, False])
@pytest.mark.parametrize("seq_len", [2, 7, 64])
def test_every_token_of_a_long_document_is_predicted_once(bos, seq_len):
    tokenizer, text = make_tokenizer(bos=bos), "the red fox and 12 hens\n" * 20
    data = TextCompletionDataset([{"text": text}], tokenizer, max_seq_len=seq_len)
    batch = Dataloader(data, shuffle=False).plan(len(data)).batch(0, np.arange(len(data)))
    assert batch["targets"][batch["weights"] > 0].tolist() == tokenizer.encode(text + "</s>")[1:]
    assert (batch["tokens"][:, 0] == tokenizer.bos_token_id).all() == bos
    assert data.prompts() == []


@pytest.mark.parametrize("bos", [True, False])
def test_a_text_file_that_is_read_in_passages_loses_nothing(tmp_path, monkeypatch, bos):
    monkeypatch.setattr("kithara_lite.data.readers.sources._PASSAGE_CHARACTERS", 50)
    text = "".join(f"Line {number} of the book\n" for number in range(30))
    (tmp_path / "book.txt").write_text(text)
    data = SFTDataset(tmp_path / "book.txt", make_tokenizer(bos=bos), max_seq_len=32)
    assert "".join(span for spans in trained(data) for span in spans) == text[0 if bos else 1 :] + "</s>"


def test_a_pair_is_dropped_whole_and_cut_by_side():
    rows = [
        {"prompt": "Q" * 9, "chosen": "A", "rejected": "B"},
        {"prompt": "Q", "chosen": "A", "rejected": "BBBBBBBBBB"},
        {"prompt": "Q", "chosen": "A", "rejected": "A"},
    ]
    data = PreferenceDataset(rows, make_tokenizer(), max_seq_len=6)
    assert trained(data) == [["A</s>"], ["BBBB"], ["A</s>"], ["A</s>"]]
    assert "are the same, and teach nothing: 1 (row 3)" in summary(data)


def test_a_limit_on_prompts_reaches_all_through_sorted_data():
    data = SFTDataset([exchange("Q", label) for label in "AAAABBBBCCCC"], make_tokenizer())
    assert [answer for _, answer in data.prompts(3)] == ["A", "B", "C"]
    assert data.prompts(0) == []


def test_the_tokens_in_use_are_reported():
    tokenizer = make_tokenizer()
    data = SFTDataset([exchange("<|im_start|>Colour:", " red")], tokenizer)
    assert tokenizer.convert_ids_to_tokens(list(data.special_token_ids)) == ["<s>", "</s>", "<|im_start|>"]
    assert data.largest_token_id == max(examples(data)[0]["token_ids"])
    assert data.chat_template is None


def test_an_eos_inside_an_answer_stays_a_token_and_is_counted():
    data = SFTDataset([exchange("Q", "A</s>"), exchange("Q", "A</s>B")], make_tokenizer())
    assert examples(data)[1]["token_ids"].count(data.tokenizer.eos_token_id) == 2
    assert "</s> inside their text, where it stays a special token: 1 (row 2)" in summary(data)


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
@pytest.mark.parametrize("filler", ["the red fox, and 12 hens\n", "x"])
def test_a_long_row_is_tokenised_only_as_far_as_it_is_kept(tmp_path, monkeypatch, kind, filler):
    long = filler * (5000 // len(filler))
    rows = [exchange("Q", long), exchange(long, "A"), chat("Q", "A", long, "B"), chat("Q", "A", long)]

    def load(rows, cache):
        options = {"max_seq_len": 32, "chat_template": "plain", "cache_dir": tmp_path / cache}
        data = SFTDataset(rows, make_tokenizer(kind), **options)
        return examples(data), data.summary()

    expected, document = load(rows, "whole"), load([{"text": long}], "whole")
    sizes, encode = [], PieceTokenizer._encode
    monkeypatch.setattr("kithara_lite.data.tokenizer._PASSAGE", 100)
    monkeypatch.setattr(
        PieceTokenizer, "_encode", lambda self, texts: sizes.extend(map(len, texts)) or encode(self, texts)
    )
    assert load(rows, "cut") == expected
    assert sum(sizes) < 2000
    assert load([{"text": long}], "cut") == document
