"""Rows of texts that begin alike. A prefix's hidden states are the same in each, and are computed once."""

from collections.abc import Sequence

import numpy as np

MOST_DISTINCT_SHARE = 0.8  # of a row; above it, copying for attention costs about what is saved
WIDEST_ROW = 8192  # with the copies, which only attention sees


def common_prefix(one: Sequence[int], other: Sequence[int]) -> int:
    differences = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


class TextRow:
    """Whole texts, end to end. With `distinct`, the row has at most that many tokens that don't repeat the
    start of the text before, and `sources` gives each position's number among those."""

    def __init__(self, width: int, distinct: int | None) -> None:
        names = ("tokens", "positions", "segments", *["sources"] * bool(distinct))
        self.arrays = {name: np.zeros(width, np.int32) for name in names}
        self.end, self._texts, self._distinct = 0, 0, 0
        self._width, self._most_distinct = width, distinct
        self._last: Sequence[int] = ()

    def has_room(self, text: Sequence[int]) -> bool:
        if self.end + len(text) > self._width:
            return False
        most = self._most_distinct
        return not most or self._distinct + len(text) - common_prefix(self._last, text) <= most

    def add(self, text: Sequence[int]) -> None:
        start, self.end, self._texts = self.end, self.end + len(text), self._texts + 1
        values: dict = {"tokens": text, "positions": np.arange(len(text)), "segments": self._texts}
        if self._most_distinct:
            repeated = self.arrays["sources"][start - len(self._last) :][: common_prefix(self._last, text)]
            new = self._distinct + np.arange(len(text) - len(repeated))
            values["sources"], self._distinct = np.concatenate([repeated, new]), self._distinct + len(new)
        for name, value in values.items():
            self.arrays[name][start : self.end] = value
        self._last = text


def stacked(rows: Sequence[TextRow]) -> dict[str, np.ndarray]:
    return {name: np.stack([row.arrays[name] for row in rows]) for name in rows[0].arrays}
