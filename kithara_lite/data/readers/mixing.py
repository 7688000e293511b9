"""Combine sources: repeat examples until each source has its share, or interleave a stream's rows."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from kithara_lite.data.readers.sources import Part, Source
from kithara_lite.data.records import Notes, RawRow
from kithara_lite.errors import UserError

_MAX_MIXED_EXAMPLES = 100_000_000
WINDOW_RECORDS = 20_000
_CHARACTERS_A_RECORD = 2000  # a long text counts as several records, to bound a window's memory
_OPEN_FILES = 16


def choose_weights(listed: Sequence[float] | None, own: list[float | None]) -> Sequence[float] | None:
    """`data.weights`, or the weights that the sources have themselves."""
    if any(own):
        if listed is not None:
            raise UserError("weights and a source's own weight say the same thing. Keep one of them.")
        return [weight or 1.0 for weight in own]
    if listed is not None and (len(listed) != len(own) or not all(weight > 0 for weight in listed)):
        raise UserError(f"data.weights needs a positive number for each of the {len(own)} sources.")
    return listed


def mix(examples: np.ndarray, sources: np.ndarray, weights: Sequence[float], names: list[str]) -> np.ndarray:
    """Repeat `examples` [n], from `sources` [n], until each source has its share. None is left out."""
    groups = [examples[sources == number] for number in range(len(weights))]
    scale = max(len(group) / weight for group, weight in zip(groups, weights, strict=True))
    if scale * sum(weights) > _MAX_MIXED_EXAMPLES:
        raise UserError(
            f"data.weights make an epoch of over {_MAX_MIXED_EXAMPLES:,} examples. Even them out."
        )
    mixed = []
    for name, group, weight in zip(names, groups, weights, strict=True):
        if not len(group):
            raise UserError(f"{name} has a weight, but no example to train on. Remove it.")
        shuffled = np.random.default_rng(0).permutation(group)
        mixed.append(np.sort(np.resize(shuffled, round(scale * weight))))
    return np.concatenate(mixed)


def windows(
    sources: list[Source], weights: Sequence[float] | None, seed: int | None, notes: Notes
) -> Iterator[list[RawRow]]:
    """A stream's rows, in endless windows that depend only on the arguments. With no seed, in file order."""

    def passes(numbers: Sequence[int]) -> Iterator[Iterator[RawRow]]:
        parts = [(number, part) for number in numbers for part in sources[number].parts]
        return (_interleave(parts, seed, epoch, notes) for epoch in itertools.count())

    if weights is None:
        stretches = passes(range(len(sources)))  # a window never spans two passes, so each is an epoch
    else:
        streams = [itertools.chain.from_iterable(passes([number])) for number in range(len(sources))]
        random, shares = np.random.default_rng(seed or 0), np.divide(weights, sum(weights))
        draws = (draw for _ in itertools.count() for draw in random.choice(len(streams), 1000, p=shares))
        stretches = iter([(next(streams[draw]) for draw in draws)])
    for records in stretches:
        window, size = [], 0
        for record in records:
            window.append(record)
            size += 1 + sources[record.source].shaper.characters(record.row) // _CHARACTERS_A_RECORD
            if size >= WINDOW_RECORDS:
                yield window
                window, size = [], 0
        if window:
            yield window


def _interleave(
    parts: list[tuple[int, Part]], seed: int | None, epoch: int, notes: Notes
) -> Iterator[RawRow]:
    """One pass over the files, several at a time, so that a window isn't all from one of them."""
    count = len(parts)
    order = range(count) if seed is None else np.random.default_rng([seed, epoch]).permutation(count)
    waiting = ((*parts[index], parts[index][1].read(notes)) for index in order)
    reading = list(itertools.islice(waiting, 1 if seed is None else _OPEN_FILES))
    empty = True
    while reading:
        source, part, records = reading.pop(0)
        if (record := next(records, None)) is None:
            reading += itertools.islice(waiting, 1)
        else:
            empty = False
            reading.append((source, part, records))
            yield record._replace(source=source, folder=part.folder)
    if empty:
        raise UserError("A streamed source has no rows. Check data.train.")
