"""Rows of token ids, lists of Examples, loss weights on messages, and numeric columns."""

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from kithara_lite import Dataloader, Example, PreferenceDataset, PromptDataset, SFTDataset, UserError
from kithara_lite.data.readers import mixing
from tests.support.data import chat, examples, make_tokenizer, summary, write_jsonl

TEXTS = [{"prompt": "Q" * count, "completion": " red" + "!" * count} for count in range(1, 6)]


def load(rows, **options):
    return SFTDataset(rows, make_tokenizer(), **{"max_seq_len": 32} | options)


def first_batch(data, rows=1):
    return Dataloader(data, shuffle=False).plan(rows).batch(0, np.arange(rows))


def as_ids(row):
    """The ids, and 1 where they are the answer's."""
    tokenizer = make_tokenizer()
    prompt = tokenizer.encode(row["prompt"])
    answer = [*tokenizer.encode(row["completion"], add_special_tokens=False), tokenizer.eos_token_id]
    return np.array(prompt + answer), np.array([0] * len(prompt) + [1] * len(answer))


def padded(ids, mask):
    arrays = {"input_ids": ids, "attention_mask": ids * 0 + 1}
    labels = np.pad(np.where(mask, ids, -100), (2, 3))  # the padding's labels aren't -100
    return {name: np.pad(array, (2, 3)) for name, array in arrays.items()} | {"labels": labels}


FORMS = {
    "labels": lambda ids, mask: {"input_ids": ids, "labels": np.where(mask, ids, -100)},
    "completion_mask": lambda ids, mask: {"input_ids": ids, "completion_mask": mask, "labels": ids},
    "assistant_masks": lambda ids, mask: {"Input IDs": ids, "assistant_masks": mask > 0},
    "padded": padded,
    "example": Example,
}


@pytest.mark.parametrize("form", FORMS)
def test_tokenised_rows_are_the_same_data_as_their_text(form):
    data, text = load([FORMS[form](*as_ids(row)) for row in TEXTS]), load(TEXTS)
    np.testing.assert_equal(*(first_batch(one.to_packed_dataset(), 2) for one in (data, text)))
    assert data.fingerprint == text.fingerprint and data.prompts() == text.prompts()
    asked = [[(one.ids, one.prompt, one.expected) for one in each.read_prompts()] for each in (data, text)]
    assert asked[0] == [(ids, f"<s>{prompt}", expected) for ids, prompt, expected in asked[1]]
    assert "isn't used" not in summary(data)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_ids_weights_and_fields_come_through_files_streams_and_the_cache(
    suffix, streaming, tmp_path, monkeypatch
):
    monkeypatch.setattr(mixing, "WINDOW_RECORDS", 2)
    rows = [
        {"input_ids": [9, 10 + n, 20], "loss_mask": [1, 1 / n, 1], "gain": [0, n, -n], "score": n / 4}
        for n in (1, 2, 4)
    ]
    path = tmp_path / f"rows.{suffix}"
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif suffix == "csv":
        lines = [rows[0].keys(), *(row.values() for row in rows)]
        path.write_text("\n".join(",".join(f'"{cell}"' for cell in line) for line in lines))
    else:
        write_jsonl(path, rows)
    for _ in ("tokenised", "from the cache"):
        data = load(path, fields=["score", "gain"], streaming=streaming, max_seq_len=3)
        batch = first_batch(data, 3)
        assert data.field_names == ("gain", "score")
        assert batch["targets"].tolist() == [[11, 20, 0], [12, 20, 0], [14, 20, 0]]
        assert batch["weights"].tolist() == [[1, 1, 0], [0.5, 1, 0], [0.25, 1, 0]]
        assert batch["gain"].tolist() == [[1, -1, 0], [2, -2, 0], [4, -4, 0]]
        assert batch["score"].tolist() == [[0.25, 0.25, 0], [0.5, 0.5, 0], [1, 1, 0]]


def test_ids_alone_are_all_trained_and_have_no_prompt():
    data = load([{"input_ids": [9, 10, 11]}])
    assert first_batch(data)["weights"][0, :4].tolist() == [1, 1, 0, 0]
    assert data.prompts() == data.read_prompts() == []
    [prompt] = PromptDataset([{"input_ids": [9, 10, 11]}], make_tokenizer()).read_prompts()
    assert (prompt.ids, prompt.expected) == ([9, 10, 11], None)


def test_long_rows_are_cut_with_their_fields_and_untrained_ones_are_dropped():
    masks = [[0, 0, 1, 1, 1], [0, 0, 0, 1, 1], [0] * 5]
    data = load([Example(range(20, 25), mask, {"place": range(5)}) for mask in masks], max_seq_len=3)
    assert [(one["token_ids"], one["fields"]) for one in examples(data)] == [
        ([20, 21, 22], {"place": [0, 1, 2]})
    ]
    assert all(note in summary(data) for note in ("cut at", "prompt alone fills", "no token is trained"))


def test_generation_stops_at_the_special_token_that_ends_tokenised_answers():
    end = make_tokenizer().convert_tokens_to_ids("<|im_end|>")
    data = load([Example([20, 21, 22, end, 23], [0, 0, 1, 1, 0]), Example([20, 21, 22], [0, 0, 1])])
    assert data.stop_token_ids == (make_tokenizer().eos_token_id, end)


def test_a_row_with_both_is_read_from_its_text_unless_the_ids_are_asked_for():
    rows = [TEXTS[0] | {"input_ids": [20, 21]}]
    assert load(rows).fingerprint == load(TEXTS[:1]).fingerprint
    assert "column input_ids isn't used" in summary(load(rows))
    assert examples(load(rows, column_mapping={"input_ids": "input_ids"}))[0]["token_ids"] == [20, 21]


def test_a_window_of_a_stream_is_bounded_in_tokens(monkeypatch):
    monkeypatch.setattr(mixing, "WINDOW_RECORDS", 6)
    assert len(load([{"input_ids": [20] * 1000}] * 9, streaming=True).store.index) == 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"labels": [21, 22, -100]}, r"labels\[0\] is 21, and input_ids has 20 there. Don't shift"),
        ({"labels": [20, 21]}, r"labels has shape \[2\]"),
        ({"labels": 1}, "labels should be a list"),
        ({"input_ids": [20, 2.5]}, "input_ids holds numbers of type float"),
        ({"input_ids": [[20, 21]]}, "one flat list"),
        ({"attention_mask": [1, 0, 1]}, "0s only for padding"),
        ({"position_ids": [0, 1, 0]}, "packs several examples"),
        ({"seq_lengths": [2, 1]}, "packs several examples"),
        ({"loss_mask": [0, -1, 1]}, r"loss_mask\[1\] is -1"),
        ({"score": [1, 2]}, r"score has shape \[2\]"),
        ({"score": "high"}, "score should be a finite number, but is 'high'"),
        ({"score": float("inf")}, "finite number"),
        ({"score": None}, "with score missing"),
        (TEXTS[0] | {"score": [1, 2, 3]}, "score is a list, which needs input_ids"),
    ],
)
def test_a_wrong_row_is_refused_by_its_place_or_skipped(row, message):
    good = {"input_ids": [20, 21, 22], "score": 1}
    with pytest.raises(UserError, match=f"row 2: .*{message}"):
        load([good, good | row], fields=["score"])
    assert len(load([good, good | row], fields=["score"], skip_broken=True)) == 1


def test_fields_that_cannot_be_had_are_refused():
    with pytest.raises(UserError, match="names the column score, which is missing"):
        load(TEXTS, fields=["score"])
    with pytest.raises(UserError, match="can't be named 'weights'"):
        load(TEXTS, fields=["weights"])
    with pytest.raises(UserError, match="rewards get every column"):
        PromptDataset(TEXTS, make_tokenizer(), fields=["score"])
    uneven = [Example([20, 21], fields={"a": 1, "b": 1}), Example([20, 21], fields={"a": 1})]
    with pytest.raises(UserError, match=r"row 2: it has the fields \['a'\], and the first example has"):
        load(uneven)
    assert load(uneven, fields=["a"]).field_names == ("a",)


def test_a_rows_number_reaches_both_sides_of_a_pair_and_every_part_of_a_split_text():
    pair = [{"prompt": "Q", "chosen": "A", "rejected": "BB", "margin": True}]
    pairs = PreferenceDataset(pair, make_tokenizer(), fields=["margin"]).to_packed_dataset()
    batch = first_batch(pairs, 2)
    np.testing.assert_array_equal(batch["margin"], batch["targets"] > 0)
    batch = first_batch(load([{"text": "X" * 9, "gain": "-.5"}], fields="gain", max_seq_len=5), 3)
    np.testing.assert_array_equal(batch["gain"], -0.5 * batch["weights"])
    assert batch["weights"].sum() == 10


def test_the_fingerprint_sees_weights_and_the_columns_that_were_asked_for(monkeypatch):
    one, other = ([row | {"score": score, "rank": score} for row in TEXTS] for score in (1, 2))
    assert load(one).fingerprint == load(other).fingerprint == load(TEXTS).fingerprint
    long = np.full(3000, 20)  # NumPy would print these with the middle left out
    variants = [
        load(one),
        load(one, fields=["score"]),
        load(other, fields=["score"]),
        load(one, fields=["rank"]),
    ]
    for weight in (0.5, 0.25):
        variants.append(load([Example(long, np.where(np.arange(3000) == 9, weight, 1))]))
    assert len({data.fingerprint for data in variants}) == len(variants)
    monkeypatch.setattr("kithara_lite.data.encoder._VERSION", -1)
    monkeypatch.setattr("kithara_lite.data.encoder._BATCH_RECORDS", 2)
    assert load(one, fields=["score"]).fingerprint == variants[1].fingerprint


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
@pytest.mark.parametrize(
    ("marks", "parts", "weights"),
    [
        ({"weight": 0.5}, [{}, {}], [0.5, 0.5, 0.5]),
        ({"loss_scale": 3, "train": True}, [{"train": False}, {"train": True}], [0, 3, 3]),
        ({}, [{"weight": 0.25}, {"weight": 2}], [0.25, 2, 1]),
        ({"weight": 0}, [{}, {"weight": 0.5}], [0, 0.5, 0.5]),
    ],
)
def test_a_weight_goes_to_its_own_tokens_and_changes_none(kind, marks, parts, weights):
    tokenizer, row = make_tokenizer(kind), chat("Q", "XY", "R", "Z")
    [plain] = examples(SFTDataset([row], tokenizer, chat_template="chatml"))
    row["messages"][1] |= marks | {"content": [{"text": t} | own for t, own in zip("XY", parts, strict=True)]}
    data = SFTDataset([row], tokenizer, chat_template="chatml")
    [weighted] = examples(data)
    assert weighted["token_ids"] == plain["token_ids"]
    first, last = (plain["token_ids"].index(tokenizer.convert_tokens_to_ids(text)) for text in "XZ")
    expected = np.zeros(len(plain["token_ids"]))
    expected[first : first + 3], expected[last : last + 2] = weights, 1
    assert weighted["loss_mask"] == expected.tolist()
    assert data.read_prompts()[0].ids == plain["token_ids"][:last]


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({"weight": "0.5"}, "use a number"),
        ({"weight": float("inf")}, "use a number"),
        ({"train": 0.5}, "use 1 or 0"),
        ({"weight": 0.5, "loss_scale": 2}, "two weights"),
        ({"weight": 0.5}, "a pair is compared by whole answers"),
    ],
)
def test_a_weight_that_cannot_be_applied_is_refused(marks, message):
    row = {"prompt": "Q", "chosen": [{"role": "assistant", "content": "A"} | marks], "rejected": "B"}
    with pytest.raises(UserError, match=message):
        PreferenceDataset([row], make_tokenizer(), chat_template="chatml")
