"""Make the batch of any step, as a pure function of the data, the seed and the step."""

import contextlib
import copy
import json
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from kithara_lite import storage
from kithara_lite.config.checks import too_many_rows
from kithara_lite.console import warn
from kithara_lite.data.batches.collator import Packing, collate
from kithara_lite.data.datasets import Dataset
from kithara_lite.data.example import Example
from kithara_lite.data.records import UNUSED, Notes, RawRow
from kithara_lite.errors import UserError


class Dataloader:
    """How a data set is batched. `batch_size` is the global batch: an update's rows, over all devices."""

    def __init__(
        self,
        dataset: Dataset,
        per_device_batch_size: int | Literal["auto"] = 1,
        dataset_is_sharded_per_host: bool = False,
        *,
        batch_size: int | Literal["auto"] | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise UserError(
                f"Dataloader was given a {type(dataset).__name__}. Wrap the rows in SFTDataset, "
                "TextCompletionDataset or PreferenceDataset first."
            )
        if dataset_is_sharded_per_host:
            raise UserError(
                "dataset_is_sharded_per_host=True isn't supported: hosts with shards of their own run out at "
                "different steps, and can't resume on another number of hosts. Give every host the whole "
                "data set (streaming=True if it is large), and each takes its own rows."
            )
        self.chooses_micro_batch = per_device_batch_size == "auto"
        per_device_batch_size = 1 if per_device_batch_size == "auto" else per_device_batch_size
        sizes = {"per_device_batch_size": per_device_batch_size}
        sizes |= {} if batch_size is None or batch_size == "auto" else {"batch_size": batch_size}
        for name, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                raise UserError(f"{name} is {size!r}. It must be a whole number, 1 or more.")
            if problem := too_many_rows(name, size, dataset.max_seq_len):
                raise UserError(problem)
        self.dataset, self.per_device_batch_size, self.batch_size = dataset, per_device_batch_size, batch_size
        self.shuffle, self.seed = shuffle, seed

    def replace(self, **changes: Any) -> Self:
        """A copy with other values for some attributes. It shares the data set, and so is cheap."""
        if unknown := changes.keys() - vars(self).keys():
            raise TypeError(f"A Dataloader has no {', '.join(sorted(unknown))}.")
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def plan(self, rows_per_step: int, max_examples: int | None = None) -> "BatchPlan":
        dataset = self.dataset if max_examples is None else self.dataset.sample(max_examples, self.seed)
        return BatchPlan(dataset, rows_per_step, self.seed if self.shuffle else None)


class BatchPlan:
    """Which examples are in each row of each step. Every host makes the same plan, and takes its own rows.

    For a stream, `steps_per_epoch` and `sequence_count` are None, and the shares are its first window's.
    """

    distinct_positions: int | None = None  # of a row, if its texts share prefixes and batches have `sources`

    def __init__(self, dataset: Dataset, rows_per_step: int, seed: int | None) -> None:
        self.dataset, self.rows_per_step, self.seed = dataset, rows_per_step, seed
        self._lengths = dataset.column("length")  # [examples, sequences of an example]
        self.row_length = dataset.max_seq_len * dataset.sequences_per_example
        room = dataset.fill_limit or self.row_length  # a longer example has a row to itself
        self._packing = Packing(np.minimum(self._lengths.sum(axis=1), room), room, dataset.packed)
        self._epoch: int | None = None
        self.row_count = self._packing.row_count
        rooms = dataset.column("image_room").sum(axis=1)
        self.image_tokens = self._packing.most_in_a_row(rooms)  # a row's budget
        positions = self.row_count * self.row_length
        self.fill = float(self._lengths.sum(dtype=np.int64) / positions)
        self.trained_share = float(dataset.column("trained").sum(dtype=np.int64) / positions)

        self._steps = -(-self.row_count // rows_per_step)
        self.steps_per_epoch: int | None = self._steps
        self.sequence_count: int | None = self._lengths.size
        self.longest_example = int(self._lengths.max())  # attention looks no further back
        if dataset.task == "unpaired":  # KTO also scores one example's prompt with another's answer
            self.longest_example = min(2 * self.longest_example, self.row_length)
        # The length of the example that a token is in, on average.
        self.typical_example = float(np.square(self._lengths, dtype=np.float64).sum() / self._lengths.sum())
        self._stream = _StreamRows(dataset, seed) if dataset.stream else None
        if dataset.stream:
            self.steps_per_epoch = self.sequence_count = None
            self.longest_example = self.row_length
            self.image_tokens = self.image_tokens and self.row_length

    def batch(self, step: int, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The collator's arrays [n, row_length] for `rows` [n] of a step. Steps count on through the epochs.

        Pairs add `sequences`: 2 * pair for chosen, 2 * pair + 1 for rejected, and -1 for padding.
        """
        dataset = self.dataset
        collated = partial(collate, field_names=dataset.field_names, image_tokens=self.image_tokens)
        if self._stream:
            streamed = {row: self._stream.row(step * self.rows_per_step + int(row)) for row in sorted(rows)}
            return collated([streamed[row] for row in rows], self.row_length)
        chosen = self.row_examples(step, rows)
        stored = [dataset.sequences(dataset.examples[examples]).ravel().tolist() for examples in chosen]
        batch = collated([[dataset.store[n] for n in row] for row in stored], self.row_length)
        if dataset.is_preference:
            batch["sequences"] = np.full_like(batch["tokens"], -1)
            for row, examples in zip(batch["sequences"], chosen, strict=True):
                numbers = np.repeat(dataset.sequences(examples).ravel(), self._lengths[examples].ravel())
                row[: len(numbers)] = numbers
        return batch

    def row_examples(self, step: int, rows: np.ndarray) -> list[np.ndarray]:
        """For each of a step's `rows`, its examples' places in `dataset.examples`. Not for a stream."""
        epoch, step = divmod(step, self._steps)
        if self.seed is not None and epoch != self._epoch:
            self._packing.deal([self.seed, 0, epoch])
            self._epoch = epoch
        return [self._packing.row(step * self.rows_per_step + int(row)) for row in rows]


class _StreamRows:
    """The packed rows of a stream, which is tokenised a window at a time.

    How many rows each window gave is kept in the cache, so that a resumed run reads past the windows that it
    has done without tokenising them. Without that file it is only slower.
    """

    def __init__(self, dataset: Dataset, seed: int | None) -> None:
        self.dataset, self.seed, self._bookmarks = dataset, seed, dataset.bookmarks(seed)
        try:
            self._row_counts: list[int] = json.loads(self._bookmarks.read_text())
        except (OSError, ValueError):
            self._row_counts = []
        self._rewind()

    def _rewind(self) -> None:
        self._reading_notes = Notes()
        self._windows = enumerate(self.dataset.windows(self.seed, self._reading_notes))
        self._first_row = self._end_row = 0

    def row(self, row: int) -> list[Example]:
        if row < self._first_row:
            self._rewind()
        while row >= self._end_row:
            number, window = next(self._windows)
            self._first_row = self._end_row
            if number < len(self._row_counts) and row >= self._first_row + self._row_counts[number]:
                self._end_row += self._row_counts[number]
            else:
                self._end_row += self._load(number, window)
        return [self._store[sequence] for sequence in self._packing.row(row - self._first_row).tolist()]

    def _load(self, number: int, window: list[RawRow]) -> int:
        """Tokenise and pack a window, and return its number of rows."""
        self._store = self.dataset.tokenise_window(window)
        for line in self._reading_notes.lines() + self._store.notes.lines():
            if UNUSED not in line and not line.startswith("Texts split"):
                warn(f"Window {number + 1} of the stream. {line}")
        self._reading_notes.counts.clear()
        count = 0
        if len(self._store.index):
            self._packing = Packing(
                self._store.index["length"], self.dataset.max_seq_len, self.dataset.packed
            )
            self._packing.deal(None if self.seed is None else [self.seed, number])
            count = self._packing.row_count
        if number == len(self._row_counts):
            self._row_counts.append(count)
            with contextlib.suppress(UserError):  # a full disk shouldn't stop the run for a shortcut's sake
                storage.write_whole(self._bookmarks, json.dumps(self._row_counts))
        return count
