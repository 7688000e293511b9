"""`Example`, and the collator that lays examples out as a batch."""

import ml_dtypes
import numpy as np
import pytest

from kithara_lite import Dataloader, Example, SFTDataset, UserError
from kithara_lite.data.batches.collator import collate, pack
from tests.support.data import make_tokenizer


def test_a_mask_and_a_field_stand_where_their_token_is_the_target():
    first = Example([5, 6, 7], [0, 0.5, 1], {"score": [9, 2, 3]})
    second = Example(np.array([5, 6, 8]), np.ones(3, bool), {"score": np.array(4, ml_dtypes.bfloat16)})
    batch = collate([[first, second], []], 7, distinct=4)
    assert {name: array[0].tolist() for name, array in batch.items()} == {
        "tokens": [5, 6, 7, 5, 6, 8, 0],
        "targets": [6, 7, 0, 6, 8, 0, 0],
        "positions": [0, 1, 2, 0, 1, 2, 0],
        "segments": [1, 1, 1, 2, 2, 2, 0],
        "weights": [0.5, 1, 0, 1, 1, 0, 0],
        "score": [2, 3, 0, 4, 4, 0, 0],
        "sources": [0, 1, 2, 0, 1, 3, 0],
    }
    assert not any(array[1].any() for array in batch.values())
    short = collate([[first, second]], 4, drop_last_tokens=True)
    assert (short["tokens"].tolist(), short["targets"].tolist()) == ([[5, 6, 5, 6]], [[6, 7, 6, 8]])


def test_an_example_keeps_copies_of_its_arrays():
    tokens, mask = np.array([5, 6], np.int32), np.ones(2, np.float32)
    example = Example(tokens, mask)
    tokens[:] = 0
    assert (example.tokens.tolist(), example.loss_mask.tolist(), mask.tolist()) == ([5, 6], [0, 1], [1, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2, 3], [1, 1]), r"loss_mask has shape \[2\]. Give a number for each of 3 tokens"),
        (([1, 2], [0, 1], {"a": [1]}), r"The field a has shape \[1\]"),
        (([1, 2], [0, np.nan]), "loss_mask holds nan"),
        (([1, 2], [0, 1], {"a": 1e39}), "finite in float32"),
        (([1, 2], [0, -100]), r"loss_mask\[1\] is -100"),
        (([1, 2], [1, 0]), "only the first token"),
        (([1, 2.5],), "ids are integers"),
        (([1, -100],), "-100, which isn't a token id"),
        (([1, 2**31],), "isn't a token id"),
        (("Hello",), "only numbers, but is 'Hello'"),
        (([[1], [2, 3]],), "only numbers"),
        (([[1, 2]],), "one flat list"),
        (([],), "at least one"),
        (([1, 2], [0, None]), "only numbers"),
        (([1, 2], [0, 1], {"weights": 1}), "can't be named 'weights'"),
        (([1, 2], [0, 1], [0, 1]), "Give a dict"),
    ],
)
def test_a_wrong_example_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        Example(*arguments)


def test_examples_that_make_no_batch_are_refused():
    with pytest.raises(UserError, match="Only some of the examples have the field a"):
        collate([[Example([1, 2]), Example([1, 2], fields={"a": 1})]], 8)
    with pytest.raises(UserError, match="Example 1 has 5 tokens, and a row holds 4"):
        pack([Example([1]), Example([1] * 5)], 4)


@pytest.mark.parametrize("seed", range(20))
def test_every_example_is_packed_once_and_fits(seed):
    random, distinct = np.random.default_rng(seed), 20 if seed % 2 else None
    examples = [Example(random.integers(1, 3, random.integers(1, 21))) for _ in range(random.integers(40))]
    rows = pack(examples, 48, distinct)
    assert sorted(index for row in rows for index in row) == list(range(len(examples)))
    for row in rows:
        batch = collate([[examples[index] for index in row]], 48, distinct)
        assert batch["weights"].sum() == sum(len(examples[index]) - 1 for index in row)
        assert not distinct or batch["sources"].max() < distinct


def test_a_changed_copy_leaves_the_loader_as_it_was():
    loader = Dataloader(SFTDataset(["a"], make_tokenizer()), "auto", seed=3)
    changed = loader.replace(batch_size=4)
    assert (loader.batch_size, changed.batch_size, changed.seed) == (None, 4, 3)
    assert changed.chooses_micro_batch
