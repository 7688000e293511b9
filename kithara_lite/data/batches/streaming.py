"""Train on a corpus that is too large to tokenise first, a window of records at a time."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from kithara_lite import storage
from kithara_lite.console import warn
from kithara_lite.data.batches.collator import Packing, collate
from kithara_lite.data.encoder import Encoder
from kithara_lite.data.readers.sources import Part, Source
from kithara_lite.data.records import UNUSED, Notes, Record
from kithara_lite.data.store import TokenStore
from kithara_lite.errors import UserError

WINDOW_RECORDS = 20_000
_CHARACTERS_A_RECORD = 2000  # a long text counts as several records, to bound a window's memory
_OPEN_FILES = 16


class Stream:
    """Endless windows of records. They depend only on the sources, the weights and the seed."""

    def __init__(self, sources: list[Source], weights: Sequence[float] | None, encoder: Encoder) -> None:
        self._sources, self._weights, self._encoder = sources, weights, encoder

    def windows(self, seed: int | None, notes: Notes) -> Iterator[list[Record]]:
        numbered = [[(number, part) for part in source.parts] for number, source in enumerate(self._sources)]
        if self._weights is None:
            for epoch in itertools.count():  # a window never spans two passes, so each pass is an epoch
                yield from _in_windows(_interleave(list(itertools.chain(*numbered)), seed, epoch, notes))
        else:
            streams = [_endless(parts, seed, notes) for parts in numbered]
            random, shares = np.random.default_rng(seed or 0), np.divide(self._weights, sum(self._weights))
            draws = (draw for _ in itertools.count() for draw in random.choice(len(streams), 1000, p=shares))
            yield from _in_windows(next(streams[draw]) for draw in draws)

    def tokenise(self, window: list[Record]) -> TokenStore:
        return TokenStore.in_memory(lambda notes: self._encoder.encode(window, notes))


def _interleave(
    parts: list[tuple[int, Part]], seed: int | None, epoch: int, notes: Notes
) -> Iterator[Record]:
    """One pass over the files, several at a time, so that a window isn't all from one of them."""
    order = (
        range(len(parts)) if seed is None else np.random.default_rng([seed, epoch]).permutation(len(parts))
    )
    waiting = ((parts[index][0], parts[index][1].read(notes)) for index in order)
    reading = list(itertools.islice(waiting, 1 if seed is None else _OPEN_FILES))
    empty = True
    while reading:
        source, records = reading.pop(0)
        if (record := next(records, None)) is None:
            reading += itertools.islice(waiting, 1)
        else:
            empty = False
            reading.append((source, records))
            yield record._replace(source=source)
    if empty:
        raise UserError("A streamed source has no rows. Check data.train.")


def _endless(parts: list[tuple[int, Part]], seed: int | None, notes: Notes) -> Iterator[Record]:
    for epoch in itertools.count():
        yield from _interleave(parts, seed, epoch, notes)


def _in_windows(records: Iterator[Record]) -> Iterator[list[Record]]:
    window, size = [], 0
    for record in records:
        window.append(record)
        cells = record.row.values() if isinstance(record.row, dict) else [getattr(record.row, "text", "")]
        size += 1 + sum(len(cell) for cell in cells if isinstance(cell, str)) // _CHARACTERS_A_RECORD
        if size >= WINDOW_RECORDS:
            yield window
            window, size = [], 0
    if window:
        yield window


class StreamRows:
    """Row n of a stream. The number of rows in each window is kept in the cache, so that a resumed run
    reads past the windows that it has done without tokenising them. Without that file it is only slower."""

    def __init__(
        self, stream: Stream, row_length: int, packed: bool, seed: int | None, bookmarks: Path
    ) -> None:
        self._stream, self._row_length, self._packed, self._seed = stream, row_length, packed, seed
        self._bookmarks = bookmarks
        try:
            self._row_counts: list[int] = json.loads(bookmarks.read_text())
        except (OSError, ValueError):
            self._row_counts = []
        self._rewind()

    def _rewind(self) -> None:
        self._reading_notes = Notes()
        self._windows = enumerate(self._stream.windows(self._seed, self._reading_notes))
        self._first_row = self._end_row = 0

    def batch(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        examples = {}
        for row in sorted(rows.tolist()):
            self._seek(row)
            examples[row] = list(map(self._store.example, self._packing.row(row - self._first_row).tolist()))
        return collate([examples[row] for row in rows.tolist()], self._row_length)

    def _seek(self, row: int) -> None:
        if row < self._first_row:
            self._rewind()
        while row >= self._end_row:
            number, window = next(self._windows)
            self._first_row = self._end_row
            if number < len(self._row_counts) and row >= self._first_row + self._row_counts[number]:
                self._end_row += self._row_counts[number]
            else:
                self._end_row += self._load(number, window)

    def _load(self, number: int, window: list[Record]) -> int:
        self._store = self._stream.tokenise(window)
        for line in self._reading_notes.lines() + self._store.notes.lines():
            if UNUSED not in line and not line.startswith("Texts split"):
                warn(f"Window {number + 1} of the stream. {line}")
        self._reading_notes.counts.clear()
        count = 0
        if len(self._store.index):
            self._packing = Packing(self._store.index["length"], self._row_length, self._packed)
            self._packing.deal(None if self._seed is None else [self._seed, number])
            count = self._packing.row_count
        if number == len(self._row_counts):
            self._row_counts.append(count)
            with contextlib.suppress(UserError):  # a full disk shouldn't stop the run for a shortcut's sake
                storage.write_whole(self._bookmarks, json.dumps(self._row_counts))
        return count
