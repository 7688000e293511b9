"""Which pages of the decoding state are each layer's. See blocks/state.py."""

import functools
from dataclasses import dataclass

import numpy as np

from kithara_lite.models.blocks.state import Paging, StateInfo
from kithara_lite.models.spec import ModelSpec

HIDDEN = "hidden"  # the last layer's output for each row's latest token, from which the next is chosen


@dataclass(frozen=True)
class PageTable:
    infos: dict[str, StateInfo]
    counts: dict[str, int]
    first_pages: dict[str, np.ndarray]  # by layer
    reaches: np.ndarray  # by layer


@functools.lru_cache(256)
def page_table(spec: ModelSpec, dtype: str, paging: Paging) -> PageTable:
    layers = {number: layer for layer, numbers in spec.stacks(None, dtype).values() for number in numbers}
    infos, counts = {HIDDEN: StateInfo((spec.hidden_size,), (None,), dtype)}, {HIDDEN: 1}
    first_pages = {HIDDEN: np.zeros(len(layers), np.int32)}
    latest: dict[tuple[str, int | None], int] = {}
    for number, kind in enumerate(spec.layers):
        for key, info in layers[number].site.state.items():
            if not info.borrowed:
                infos[key], latest[key, kind.window] = info, counts.get(key, 0)
                counts[key] = counts.get(key, 0) + paging.pages(info, kind.window)
            first_pages.setdefault(key, np.zeros(len(layers), np.int32))[number] = latest[key, kind.window]
    reaches = np.array([paging.reach(kind.window) for kind in spec.layers], np.int32)
    return PageTable(infos, counts, first_pages, reaches)
