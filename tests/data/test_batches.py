"""Packing, shuffling, mixing and streaming: which examples are in which rows."""

from collections import Counter

import numpy as np
import pytest

from kithara_lite.data.batches.collator import pack_lengths
from kithara_lite.data.batches.dataloader import Dataloader
from kithara_lite.data.datasets import PreferenceDataset, SFTDataset
from kithara_lite.data.readers import mixing
from kithara_lite.errors import UserError
from tests.support.data import examples, make_tokenizer, summary, write_jsonl


def numbered(count, start=0, padding=None):
    """Rows whose prompt is their number."""
    padding = [1] * count if padding is None else padding
    return [{"prompt": f"{start + i:04}", "completion": "X" * int(padding[i])} for i in range(count)]


def sequences_in(batch):
    return [
        tuple(tokens[segments == segment].tolist())
        for tokens, segments in zip(batch["tokens"], batch["segments"], strict=True)
        for segment in range(1, segments.max() + 1)
    ]


def numbers_in(plan, steps, rows):
    batches = (plan.batch(step, np.arange(rows)) for step in steps)
    return [int(make_tokenizer().decode(ids[1:5])) for batch in batches for ids in sequences_in(batch)]


def random_lengths(random, count, most):
    mixes = [
        random.integers(1, most + 1, count),
        np.full(count, random.integers(1, most + 1)),
        random.choice([1, most], count),
        np.clip(random.lognormal(1.5, 1.2, count).astype(int), 1, most),
    ]
    return mixes[random.integers(len(mixes))]


@pytest.mark.parametrize("seed", range(40))
def test_every_example_comes_once_an_epoch_on_any_number_of_hosts(seed):
    random = np.random.default_rng(seed)
    count, seq_len, hosts = random.integers(1, 60), int(random.integers(8, 80)), random.integers(1, 5)
    rows_per_step = int(hosts * random.integers(1, 4))
    rows = numbered(count, padding=random_lengths(random, count, seq_len))
    data = SFTDataset(rows, make_tokenizer(), max_seq_len=seq_len)
    data = data.to_packed_dataset() if seed % 4 else data
    whole, *plans = (Dataloader(data, seed=seed).plan(rows_per_step) for _ in range(hosts + 1))
    shares = np.split(np.arange(rows_per_step), hosts)
    for epoch in (2, 0):
        seen = []
        for step in range(epoch * whole.steps_per_epoch, (epoch + 1) * whole.steps_per_epoch):
            parts = [plan.batch(step, share) for plan, share in zip(plans, shares, strict=True)]
            batch = whole.batch(step, np.arange(rows_per_step))
            for name, array in batch.items():
                assert array.shape == (rows_per_step, seq_len)
                np.testing.assert_array_equal(np.concatenate([part[name] for part in parts]), array)
            assert batch["weights"].sum() > 0
            assert batch["positions"].max() < whole.longest_example
            seen += sequences_in(batch)
        assert sorted(seen) == sorted(tuple(example["token_ids"]) for example in examples(data))


@pytest.mark.parametrize("seed", range(60))
def test_packing_keeps_every_length_and_overfills_no_row(seed):
    random = np.random.default_rng(seed)
    capacity = int(random.integers(2, 300))
    lengths = random_lengths(random, random.integers(1, 500), capacity)
    slots, starts = pack_lengths(lengths, capacity)
    assert sorted(slots) == sorted(lengths)
    assert (np.diff(starts) > 0).all() and np.add.reduceat(slots, starts[:-1]).max() <= capacity
    np.testing.assert_array_equal(pack_lengths(random.permutation(lengths), capacity)[0], slots)


@pytest.mark.parametrize("median", [25, 170, 600])
def test_packing_fills_rows(median):
    lengths = np.clip(np.random.default_rng(0).lognormal(np.log(median), 0.4, 20_000).astype(int), 2, 2048)
    _, starts = pack_lengths(lengths, 2048)
    assert lengths.sum() / (2048 * (len(starts) - 1)) > 0.98


@pytest.mark.parametrize("bos", [True, False])
def test_no_label_crosses_a_boundary(bos):
    data = SFTDataset(["ABC", "DE FG", "HI"], make_tokenizer(bos=bos), max_seq_len=24).to_packed_dataset()
    batch = Dataloader(data).plan(2).batch(0, np.arange(2))
    tokens, segments, weights = batch["tokens"][0], batch["segments"][0], batch["weights"][0]
    same_sequence = (segments[:-1] == segments[1:]) & (segments[1:] > 0)
    np.testing.assert_array_equal(weights, [*same_sequence, False])
    np.testing.assert_array_equal(batch["targets"][0, :-1][same_sequence], tokens[1:][same_sequence])
    for segment in (1, 2, 3):
        assert batch["positions"][0, segments == segment].tolist() == list(range((segments == segment).sum()))
    assert not any(array[1].any() for array in batch.values())  # the row that fills out the last step


@pytest.mark.parametrize("packed", [True, False])
def test_a_sorted_file_is_fully_shuffled_anew_each_epoch(packed):
    data = SFTDataset(numbered(600), make_tokenizer(), max_seq_len=70)
    data = data.to_packed_dataset() if packed else data
    rows = 6 if packed else 60
    plan = Dataloader(data).plan(rows)
    first = numbers_in(plan, [0], rows)
    assert {number // 100 for number in first} == set(range(6))
    assert first == numbers_in(Dataloader(data).plan(rows), [0], rows)
    assert first != numbers_in(Dataloader(data, seed=1).plan(rows), [0], rows)
    assert len(set(first) & set(numbers_in(plan, [plan.steps_per_epoch], rows))) < 20


def test_without_shuffling_rows_come_in_file_order():
    plan = Dataloader(SFTDataset(numbered(5), make_tokenizer()), shuffle=False).plan(2)
    assert numbers_in(plan, range(6), 2) == [0, 1, 2, 3, 4] * 2


def test_a_sample_is_seeded_and_not_the_first_rows():
    data = SFTDataset(numbered(600), make_tokenizer(), max_seq_len=8)
    sample = numbers_in(Dataloader(data).plan(60, max_examples=60), [0], 60)
    assert len(set(sample)) == 60 and {number // 100 for number in sample} == set(range(6))
    assert data.sample(60, 0).fingerprint == data.sample(60, 0).fingerprint != data.sample(60, 1).fingerprint


def test_a_pair_stays_in_one_row_as_neighbouring_segments():
    rows = [{"prompt": f"{i:04}", "chosen": "C" * (i % 5 + 1), "rejected": "R" * 4} for i in range(12)]
    data = PreferenceDataset(rows, make_tokenizer(), max_seq_len=24).to_packed_dataset()
    plan = Dataloader(data).plan(8)
    batch = plan.batch(0, np.arange(8))
    assert (plan.steps_per_epoch, plan.row_length, plan.sequence_count) == (1, 48, 24)
    assert batch["segments"].max() == 4
    np.testing.assert_array_equal(batch["sequences"] < 0, batch["segments"] == 0)
    for number, example in enumerate(examples(data)):
        assert batch["tokens"][batch["sequences"] == number].tolist() == example["token_ids"]
    for pair in range(12):
        [(row, segment)], [rejected] = (
            {
                (row, batch["segments"][row, at])
                for row, at in np.argwhere(batch["sequences"] == 2 * pair + side)
            }
            for side in (0, 1)
        )
        assert segment % 2 == 1 and rejected == (row, segment + 1)


@pytest.fixture
def two_files(tmp_path):
    return [
        write_jsonl(tmp_path / "a.jsonl", numbered(90)),
        write_jsonl(tmp_path / "b.jsonl", numbered(10, 100)),
    ]


def test_weights_repeat_the_smaller_source_and_lose_nothing(two_files):
    data = SFTDataset(two_files, make_tokenizer(), max_seq_len=8, weights=[3, 1])
    counts = Counter(numbers_in(Dataloader(data).plan(120), [0], 120))
    assert counts == dict.fromkeys(range(90), 1) | dict.fromkeys(range(100, 110), 3)
    assert "b.jsonl: 30 (25%)" in summary(data)


def test_repeats_never_put_a_held_out_example_into_training(two_files):
    train, held_out = SFTDataset(two_files, make_tokenizer(), weights=[1, 1]).split(0.3)
    assert len(held_out) == 30
    assert sorted([*set(train.examples), *held_out.examples]) == list(range(100))


@pytest.fixture
def stream(two_files, tmp_path, monkeypatch):
    monkeypatch.setattr(mixing, "WINDOW_RECORDS", 16)

    def make(cache="cache", **options):
        options |= {"max_seq_len": 16, "streaming": True, "cache_dir": tmp_path / cache}
        return SFTDataset(two_files, make_tokenizer(), **options).to_packed_dataset()

    return make


def test_a_stream_gives_each_example_once_a_pass(stream):
    plan = Dataloader(stream()).plan(5)
    assert plan.steps_per_epoch is None
    for steps in (range(10), range(10, 20)):
        assert sorted(numbers_in(plan, steps, 5)) == [*range(90), *range(100, 110)]


def test_a_stream_resumes_without_tokenising_what_it_has_done(stream, monkeypatch):
    straight = numbers_in(Dataloader(stream()).plan(4), range(20), 4)
    resumed, elsewhere = Dataloader(stream()).plan(4), Dataloader(stream("empty cache")).plan(4)
    assert numbers_in(elsewhere, range(17, 20), 4) == straight[17 * 8 :]

    tokenised, tokenise = [], SFTDataset.tokenise_window
    monkeypatch.setattr(SFTDataset, "tokenise_window", lambda *args: tokenised.append(1) or tokenise(*args))
    assert numbers_in(resumed, [17], 4) == straight[17 * 8 : 18 * 8]
    assert len(tokenised) == 1
    assert numbers_in(resumed, [1], 4) == straight[8:16]


def test_a_stream_mixes_by_weight(stream):
    numbers = np.array(numbers_in(Dataloader(stream(weights=[1, 3])).plan(10), range(30), 10))
    assert 0.68 < (numbers >= 100).mean() < 0.82


def test_a_stream_says_what_it_drops(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(mixing, "WINDOW_RECORDS", 4)
    path = write_jsonl(tmp_path / "a.jsonl", numbered(8, padding=[1] * 6 + [0, 1]))
    numbers_in(Dataloader(SFTDataset(path, make_tokenizer(), streaming=True)).plan(7), [0], 7)
    assert f"an answer is empty: 1 ({path}, line 7)" in capsys.readouterr().err


def test_a_stream_refuses_what_needs_all_of_it(stream):
    with pytest.raises(UserError, match="max_examples needs all the examples"):
        stream().sample(3)


def test_a_selection_of_nothing_is_refused():
    data = SFTDataset(numbered(8), make_tokenizer())
    with pytest.raises(UserError, match="Ask for 1 or more"):
        data.sample(0)
    with pytest.raises(UserError, match="between 0 and 1"):
        data.split(0)
