"""Image features: the frozen stages of a vision tower, run once for each image and kept on disk.

Each host runs them on its own devices, with no collective, so the thread that makes batches can do it while
the training step runs. A tile has a row to itself, so its features don't depend on what else is in a batch.
"""

import contextlib
import hashlib
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kithara_lite.data.example import Image
from kithara_lite.errors import UserError
from kithara_lite.formats.loading import load_frozen_vision
from kithara_lite.formats.source import ModelSource
from kithara_lite.inference.feature_cache import FeatureCache
from kithara_lite.models.blocks.base import Context
from kithara_lite.models.decoder import Decoder
from kithara_lite.models.network import Network, Weights
from kithara_lite.models.precision import matmul_precision
from kithara_lite.parallel.sharding import ROWS

# Raise this whenever the same tower would give other features, so that old files aren't used.
_VERSION = 1
DECODING_THREADS = min(os.cpu_count() or 1, 16)
# Calls of the tower, each from its own thread. An accelerator then has the next one queued, and a CPU fills
# the cores that one call's small operations leave idle.
CALLS_AT_ONCE = 2

_Tile = tuple[Image, np.ndarray]  # its image, and its patches or features as [tokens, size]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def inputs_name(frozen_model: str) -> str:
    """The batch's array of this model's features, which stands in for the trained model's `image_inputs`."""
    return f"image_inputs.{frozen_model}"


def image_fields(decoder: Network, budget: int) -> dict[str, tuple[tuple[int, ...], Any]]:
    """The arrays that list a row's image tokens: each one's shape after [rows], and its type."""
    assert isinstance(decoder, Decoder) and decoder.spec.vision
    inputs = (budget, decoder.spec.vision.input_size)
    return {"image_places": ((budget, 5), np.int32), "image_inputs": (inputs, decoder.dtype)}


class ImageFeatures:
    """For one model. Nothing is read until an image comes, and the tower only when one isn't on disk."""

    def __init__(self, source: ModelSource, decoder: Decoder, cache: FeatureCache) -> None:
        self._source, self._cache = source, cache
        self._decoder, self._lock = on_this_host(decoder), threading.Lock()
        self.computed, self.tower_time = 0, _Stopwatch()  # the images that the tower has run on, and how long

    def abstract(self, budget: int) -> dict[str, tuple[tuple[int, ...], Any]]:
        return image_fields(self._decoder, budget)

    def filled(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The collator's batch, with `image_inputs` [rows, budget, size] in place of its `images`."""
        if "images" not in batch:
            return batch
        return {name: one for name, one in batch.items() if name != "images"} | {
            "image_inputs": self.inputs(batch)
        }

    def inputs(self, batch: Mapping[str, np.ndarray]) -> np.ndarray:
        rows, shape = batch["images"], (*batch["image_places"].shape[:2], self._source.vision.input_size)
        found, inputs = self.of([one for row in rows for one in row]), np.zeros(shape, self._decoder.dtype)
        for listed, images in zip(inputs, rows, strict=True):
            if images:
                listed[: sum(one.tokens for one in images)] = np.concatenate([found[one] for one in images])
        return inputs

    def of(self, images: Sequence[Image]) -> dict[Image, np.ndarray]:
        """What the frozen stages make of each image, as [tokens, size]."""
        images = list(dict.fromkeys(images))
        if not self._source.vision.frozen_stages:
            return dict(self._decoded(images))
        with self._lock:
            found = {image: values for image in images if (values := self._read(image)) is not None}
            for image, values in self._computed([image for image in images if image not in found]):
                found[image], self.computed = values, self.computed + 1
                self._cache.write(self._file(image), values.tobytes())
        return found

    def _decoded(self, images: Sequence[Image]) -> Iterator[tuple[Image, np.ndarray]]:
        """Each image with its patches. Threads decode a few images ahead of the caller."""
        vision = self._source.vision

        def decode(image: Image) -> tuple[Image, np.ndarray]:
            patches, size = image.patches(), vision.merge**2 * vision.patch_values
            if (image.token_id, patches.shape) != (vision.token_id, (image.tokens, size)):
                raise UserError(
                    f"{self._source.name} takes {size:,} values for each image token, whose id is "
                    f"{vision.token_id}. The image processor gives {patches.shape[1]:,}, and the id "
                    f"{image.token_id}. Use the model's own processor, and its patch size."
                )
            return image, patches.astype(self._decoder.dtype, copy=False)

        return _map_ahead(decode, images, DECODING_THREADS)

    def _computed(self, images: Sequence[Image]) -> Iterator[tuple[Image, np.ndarray]]:
        """Each call of the tower takes one tile for each device, of one padded size."""
        if not images:
            return
        decoder, weights, mesh = self._checked, self._weights, self._decoder.mesh

        def groups() -> Iterator[list[_Tile]]:
            by_size: dict[int, list[_Tile]] = {}
            for image, patches in self._decoded(images):
                for tile in np.split(patches, image.tiles):
                    by_size.setdefault(size := _padded_size(image), []).append((image, tile))
                    if len(by_size[size]) == mesh.size:
                        yield by_size.pop(size)
            yield from by_size.values()

        def call(group: list[_Tile]) -> list[_Tile]:
            shape = (mesh.size, _padded_size(group[0][0]))
            x, places = np.zeros((*shape, group[0][1].shape[1]), decoder.dtype), np.zeros((*shape, 5), "i4")
            for row, (image, tile) in enumerate(group):
                x[row, : len(tile)], places[row, : len(tile)] = tile, image.places()[: len(tile)]
            given = jax.device_put((x, places), NamedSharding(mesh, PartitionSpec(ROWS)))
            with self.tower_time.running():
                results = np.asarray(frozen_pass(decoder, weights, *given))
            return [(image, results[row, : len(tile)]) for row, (image, tile) in enumerate(group)]

        tiles = {image: list[np.ndarray]() for image in images}
        for image, values in chain.from_iterable(_map_ahead(call, groups(), CALLS_AT_ONCE)):
            tiles[image].append(values)
            if len(tiles[image]) == image.tiles:
                yield image, np.concatenate(tiles.pop(image))

    @cached_property
    def _checked(self) -> Decoder:
        return self._decoder.checked_for_tower()

    @cached_property
    def _weights(self) -> Weights:
        return load_frozen_vision(self._source, self._decoder.mesh, self._decoder.dtype)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of every byte of the frozen weights: a tuned copy may differ from its base in a few."""
        digest = hashlib.sha256()
        for _, tensor in sorted(self._source.frozen_vision_tensors.items()):
            for piece in tensor.pieces():
                digest.update(piece)
        return digest.hexdigest()[:16]

    @cached_property
    def _folder(self) -> Path:
        about = (_VERSION, self.fingerprint, self._decoder.precision, self._source.vision)
        return self._cache.folder / hashlib.sha256(repr(about).encode()).hexdigest()[:32]

    def _file(self, image: Image) -> Path:
        return self._folder / image.key[:2] / image.key  # each write lists its folder, so those stay small

    def _read(self, image: Image) -> np.ndarray | None:
        """None, if the file is missing or cut short."""
        content, dtype = self._cache.read(self._file(image)), self._decoder.dtype
        shape = (image.tokens, self._source.vision.input_size)
        is_whole = len(content) == math.prod(shape) * dtype.itemsize
        return np.frombuffer(content, dtype).reshape(shape) if is_whole else None


class _Stopwatch:
    """The time in which at least one of several threads was inside `running`."""

    def __init__(self) -> None:
        self._lock, self._inside, self._total = threading.Lock(), 0, 0.0

    def seconds(self) -> float:
        with self._lock:
            return self._total + time.perf_counter() * bool(self._inside)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._lock:
            self._total -= time.perf_counter() * (not self._inside)
            self._inside += 1
        try:
            yield
        finally:
            with self._lock:
                self._inside -= 1
                self._total += time.perf_counter() * (not self._inside)


def _map_ahead(
    function: Callable[[_Item], _Result], items: Iterable[_Item], threads: int
) -> Iterator[_Result]:
    """As `map`, by threads that work only a few items ahead of the caller, so that memory is bounded."""
    with ThreadPoolExecutor(threads, "images") as pool:
        ahead: deque = deque()
        for item in items:
            ahead.append(pool.submit(function, item))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        yield from (one.result() for one in ahead)


def _padded_size(image: Image) -> int:
    """A tile's tokens, rounded up to 16, 32, 48, 64, 96, 128, 192, ..., so that few sizes are compiled."""
    tokens = image.tokens // image.tiles
    step = max(16, 1 << tokens.bit_length() >> 2)
    return -(-tokens // step) * step


def on_this_host(decoder: Decoder) -> Decoder:
    """On a mesh of this host's devices alone, which splits rows and nothing else."""
    devices = np.array(decoder.mesh.local_devices).reshape(-1, *[1] * (len(decoder.mesh.shape) - 1))
    return decoder.on(Mesh(devices, decoder.mesh.axis_names))


@partial(jax.jit, static_argnums=0)
def frozen_pass(decoder: Decoder, weights: Weights, x: Array, places: Array) -> Array:
    """A tile's patches in each row of x [rows, tokens, values] -> its features [rows, tokens, size]."""
    vision, tiles = decoder.spec.vision, places[..., 0]
    assert vision
    with matmul_precision(decoder.precision, decoder.mesh):
        return vision.run(vision.frozen_stages, weights, x, places, Context(decoder.attention, tiles, tiles))
