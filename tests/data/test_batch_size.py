import numpy as np
import pytest

from kithara_lite import Dataloader, PreferenceDataset, SFTDataset
from kithara_lite.data.batch_size import ENOUGH_UPDATES, MOST_ROWS, choose_batch, shortened
from kithara_lite.formats.source import ModelSource


@pytest.fixture(scope="module")
def tokenizer():
    return ModelSource("builtin:tiny").tokenizer()


@pytest.mark.parametrize("seed", range(24))
def test_any_data_gets_enough_updates_and_loses_no_token(seed, tokenizer):
    random = np.random.default_rng(seed)
    count, longest, epochs = int(2 ** random.uniform(1, 12)), random.integers(2, 150), random.integers(1, 4)
    kind, answers = (PreferenceDataset, ["chosen", "rejected"]) if seed % 3 == 0 else (SFTDataset, ["answer"])
    rows = [{key: "x" * random.integers(1, longest) for key in ["prompt", *answers]} for _ in range(count)]

    def read(seq_len):
        dataset = kind(rows, tokenizer, max_seq_len=seq_len)
        return dataset.to_packed_dataset() if seed % 4 else dataset

    dataset = read(1000)
    batch_size, seq_len = choose_batch(dataset, None, int(epochs))
    shorter = shortened(dataset, seq_len)
    assert shorter.max_seq_len == seq_len >= dataset.column("length").max()
    assert shorter.fingerprint == read(seq_len).fingerprint
    updates = epochs * Dataloader(shorter).plan(batch_size).steps_per_epoch
    assert 1 <= batch_size <= MOST_ROWS
    assert updates >= ENOUGH_UPDATES or (batch_size == 1 and seq_len // 2 < dataset.column("length").max())


def test_large_data_keeps_its_rows_and_a_long_held_out_example_is_not_cut(tokenizer):
    def read(rows):
        return SFTDataset(rows, tokenizer, max_seq_len=64).to_packed_dataset()

    short = [{"prompt": "ab", "completion": "cdef"}]
    assert choose_batch(read(short * 8), None, 20_000) == (64, 64)
    assert choose_batch(read(short * 300), None, 1) == (8, 8)
    assert choose_batch(read(short * 300), read([{"text": "x" * 20}]), 1) == (2, 32)
