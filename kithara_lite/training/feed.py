"""Batches on their way to the devices, made ahead of time by a background thread where they can be."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from kithara_lite.errors import UserError
from kithara_lite.inference.features import ImageFeatures
from kithara_lite.models.network import Batch
from kithara_lite.reporting.records import Record
from kithara_lite.training.batch_shape import BatchShape

DISPATCHES_AHEAD = 2


class BatchSource(Protocol):
    def batch(self, step: int, rows: np.ndarray) -> dict[str, np.ndarray]: ...


class LiveSource(ABC):
    """A source that needs the weights of the update before, so nothing is made ahead."""

    on_answers: Callable[[list[Record]], None] | None = None  # is given the lines of rollouts.jsonl

    @abstractmethod
    def prepare(self, step: int) -> Record:
        """Make the batch, and return what to log of it. Every host calls this, in the main thread."""

    @abstractmethod
    def batch(self, step: int, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Rows of the batch that was prepared."""

    @abstractmethod
    def state(self) -> Any:
        """JSON that a checkpoint must hold for the next batch to be made again, or None."""

    @abstractmethod
    def restore(self, state: Any, step: int) -> None: ...


class SourceFailure(UserError):
    """A batch or a metric failed, and the weights are sound. The run saves them, and stops."""


class Span(NamedTuple):
    """The updates of one dispatch, counted from 0."""

    start: int
    stop: int


class Feed:
    def __init__(
        self, source: BatchSource, shape: BatchShape, features: Mapping[str, ImageFeatures | None]
    ) -> None:
        """`features` make the arrays of those names from a batch's images."""
        self.source, self.shape, self._features = source, shape, features
        self.seconds_waited, self.is_live = 0.0, isinstance(source, LiveSource)
        self.measured: dict[str, np.ndarray | None] = {}  # of the latest live batch, as a step's metrics are
        self._abstract = shape.abstract()
        tokens = self._abstract["tokens"]
        is_mine = np.zeros((shape.micro_batches, shape.rows_per_micro_batch), bool)
        for index in tokens.sharding.addressable_devices_indices_map(tokens.shape).values():
            is_mine[:, index[2]] = True
        self._my_rows = np.flatnonzero(is_mine.ravel()[: shape.rows])

    def load(self, span: Span) -> Batch:
        """Each host reads its own rows alone. All others stay zero: no segment and no weight."""
        arrays = {name: np.zeros(field.shape, field.dtype) for name, field in self._abstract.items()}
        for offset, step in enumerate(range(*span) if len(self._my_rows) else ()):
            rows = self.source.batch(step, self._my_rows)
            for name, array in arrays.items():
                values = features.inputs(rows) if (features := self._features.get(name)) else rows[name]
                array[offset].reshape(-1, *array.shape[3:])[self._my_rows] = values
        return self.shape.place(arrays)

    def prefetched(self, spans: Iterable[Span]) -> Generator[tuple[Span, Batch], None, None]:
        if isinstance(self.source, LiveSource):
            for span in spans:
                start = time.perf_counter()
                figures = self.source.prepare(span.start).items()
                self.measured = {name: None if one is None else np.array([one]) for name, one in figures}
                self.seconds_waited += time.perf_counter() - start
                yield span, self.load(span)
            return
        with ThreadPoolExecutor(1, "feed") as thread:
            queue: deque = deque()
            for span in spans:
                queue.append((span, thread.submit(self.load, span)))
                if len(queue) > DISPATCHES_AHEAD:
                    yield self._next(queue)
            while queue:
                yield self._next(queue)

    def micro_batches(self, steps: int, change: Callable[[Batch], Batch] | None = None) -> Iterator[Batch]:
        """The micro-batches of the first `steps` updates, each [rows, seq]. `change` is first applied to each
        whole update [1, micro_batches, rows, seq]."""
        for _, batches in self.prefetched(Span(step, step + 1) for step in range(steps)):
            batches = change(batches) if change else batches
            for index in range(self.shape.micro_batches):
                yield _micro_batch(batches, index)

    def _next(self, queue: deque) -> tuple[Span, Batch]:
        span, future = queue.popleft()
        start = self._clock()
        batch = future.result()
        self.seconds_waited += max(self._clock() - start, 0)
        return span, batch

    def _clock(self) -> float:
        """It stands still while a frozen vision tower runs, since the devices are then at work."""
        return time.perf_counter() - sum(one.tower_time.seconds() for one in self._features.values() if one)


@jax.jit
def _micro_batch(batches: Batch, index: int) -> Batch:
    return {name: array[0, index] for name, array in batches.items()}
