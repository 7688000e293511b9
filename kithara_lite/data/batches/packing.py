"""Decide which examples share a row, and lay rows out as the arrays that a step takes."""

import bisect
from collections import Counter
from collections.abc import Sequence

import numpy as np

from kithara_lite.data.store import TokenStore


def pack_lengths(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Pack `lengths` [examples] into rows: the lengths in row order [examples], and row starts [rows + 1].

    Long examples open rows, longest first. Short ones come in random order, so that a row is a fair sample
    of the data. When the next would leave an awkward gap, the row is closed with the best fits that are left.
    The result depends on the lengths alone, and not on their order in the file.
    """
    ordered = np.sort(lengths)
    short = int(np.searchsorted(ordered, capacity // 4, side="right"))
    queue = [*ordered[short:][::-1].tolist(), *np.random.default_rng(0).permutation(ordered[:short]).tolist()]
    easy_gap = min(int(ordered[len(ordered) // 4]), capacity // 4)  # plenty of examples are about this long
    left = dict(Counter(queue))
    taken_early = dict.fromkeys(left, 0)
    sizes = sorted(left)
    slots: list[int] = []
    starts, gap = [], 0
    for length in queue:
        if taken_early[length]:
            taken_early[length] -= 1
            continue
        left[length] -= 1
        if gap - length < easy_gap:
            while (fit := bisect.bisect_right(sizes, gap) - 1) >= 0:
                size = sizes[fit]
                if size <= length <= gap:
                    break  # the example in hand is the best fit
                if not left[size]:
                    del sizes[fit]
                    continue
                left[size] -= 1
                taken_early[size] += 1
                slots.append(size)
                gap -= size
            if length > gap:
                starts.append(len(slots))
                gap = capacity
        slots.append(length)
        gap -= length
    return np.array(slots), np.array([*starts, len(slots)])


class Packing:
    """Rows with slots of fixed lengths. Each epoch deals the examples to the slots of their length anew."""

    def __init__(self, lengths: np.ndarray, capacity: int, packed: bool) -> None:
        # NumPy sorts 16-bit keys in linear time.
        self._lengths = lengths.astype(np.uint16 if capacity < 2**16 else np.int64)
        self._slots_by_length = None
        self._starts = np.arange(len(lengths) + 1)
        if packed:
            slots, self._starts = pack_lengths(lengths, capacity)
            self._slots_by_length = np.argsort(slots.astype(self._lengths.dtype), kind="stable")
        self.row_count = len(self._starts) - 1
        self.deal(None)

    def deal(self, seed: Sequence[int] | None) -> None:
        """Arrange the examples for one epoch. With no seed, nothing is shuffled."""
        examples, self._row_order = np.arange(len(self._lengths)), np.arange(self.row_count)
        if seed is not None:
            random = np.random.default_rng(seed)
            random.shuffle(examples)
            random.shuffle(self._row_order)
        self._examples = examples.copy()
        if self._slots_by_length is not None:
            by_length = np.argsort(self._lengths[examples], kind="stable")
            self._examples[self._slots_by_length] = examples[by_length]

    def row(self, number: int) -> np.ndarray:
        """The examples of a row. Rows past the end are empty."""
        if number >= self.row_count:
            return self._examples[:0]
        row = self._row_order[number]
        return self._examples[self._starts[row] : self._starts[row + 1]]


def empty_batch(rows: int, row_length: int) -> dict[str, np.ndarray]:
    batch = {
        name: np.zeros((rows, row_length), np.int32)
        for name in ("tokens", "positions", "segments", "targets")
    }
    return {**batch, "weights": np.zeros((rows, row_length), np.float32)}


def fill_row(batch: dict[str, np.ndarray], row: int, store: TokenStore, sequences: np.ndarray) -> None:
    """Write the store's `sequences` end to end. The last token of each has no target."""
    start = 0
    for segment, sequence in enumerate(sequences.tolist(), 1):
        token_ids, trained = store[sequence]
        end = start + len(token_ids)
        batch["tokens"][row, start:end] = token_ids
        batch["positions"][row, start:end] = np.arange(len(token_ids))
        batch["segments"][row, start:end] = segment
        batch["targets"][row, start : end - 1] = token_ids[1:]
        batch["weights"][row, start : end - 1] = trained[1:]
        start = end
