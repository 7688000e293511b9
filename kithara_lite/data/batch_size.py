"""`train.batch_size: auto`: an update's rows and their length, from the data and not the mesh."""

import copy
import math

from kithara_lite.data.datasets import Dataset
from kithara_lite.data.packing import Packing

ENOUGH_UPDATES = 32
USUAL_ROWS = 8  # one for each chip of the largest single host
MOST_ROWS = 256


def choose_batch(train: Dataset, held_out: Dataset | None, epochs: int) -> tuple[int, int]:
    """The rows of an update, and `seq_len`.

    Large data gets a batch that grows with its square root. Small data gets shorter rows, and so more of
    them, as far as no example is cut. Only then does the batch shrink.
    """
    longest = max(int(one.column("length").max()) for one in (train, held_out) if one)
    for seq_len in row_lengths(train):
        if seq_len < longest and seq_len < train.max_seq_len:
            break
        chosen = seq_len
        lengths, capacity = train.column("length").sum(axis=1), seq_len * train.sequences_per_example
        total = epochs * Packing(lengths, capacity, train.packed).row_count
        if train.packed and total >= 2 * ENOUGH_UPDATES * USUAL_ROWS:
            break
    rows = min(max(math.isqrt(total) // 2, USUAL_ROWS), MOST_ROWS, max(total // ENOUGH_UPDATES, 1))
    return 1 << (rows.bit_length() - 1), chosen


def row_lengths(dataset: Dataset) -> list[int]:
    """Each `seq_len` that `auto` may choose, from the longest. A stream's longest example isn't known."""
    halvings = 1 if dataset.stream else dataset.max_seq_len.bit_length() - 1
    return [dataset.max_seq_len >> count for count in range(halvings)]


def shortened(dataset: Dataset, seq_len: int) -> Dataset:
    """As if it had been read with this `seq_len`, unless that would cut an example."""
    if not int(dataset.column("length").max()) <= seq_len < dataset.max_seq_len:
        return dataset
    shorter = copy.copy(dataset)
    shorter.max_seq_len = seq_len
    return shorter
