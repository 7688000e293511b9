"""safetensors files, read a slice at a time and written a tensor at a time.

The library keeps a whole file mapped while reading, and wants a whole file's tensors in memory to write.
"""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from kithara_lite.errors import UserError
from kithara_lite.formats.folders import requested_together
from kithara_lite.storage import PathLike, RemoteFile, write_stream

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
SHARD_BYTES = 4 * 2**30

_DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_READABLE = _DTYPES | {"U8": np.uint8, "F8_E4M3": ml_dtypes.float8_e4m3fn}  # for MXFP4 and FP8
_LARGEST_HEADER = 100 * 2**20
_WINDOW_BYTES = 16 * 2**20
_FETCH_AGAIN = "Download or copy it again."

Shapes = Mapping[str, tuple[int, ...]]


class DamagedFile(UserError):
    """What was read is no whole safetensors file, as opposed to a failure to read it."""


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path | RemoteFile
    offset: int
    shape: tuple[int, ...]
    dtype: str  # the format's code, such as BF16
    size: int = 0  # in bytes

    def read(self) -> np.ndarray:
        """The whole tensor in float32."""
        values = np.empty(self.shape, np.float32)
        self.read_into(values, (slice(None),))
        return values

    def read_into(self, values: np.ndarray, index: tuple[slice, ...]) -> None:
        """`values[...] = tensor[index]`."""
        read_slices([(self, values, index)])

    def pieces(self) -> Iterator[bytes | memoryview]:
        """Its bytes as they are, whatever its type."""
        end = self.offset + self.size
        for start in range(self.offset, end, _WINDOW_BYTES):
            yield _read_range(self.path, start, min(start + _WINDOW_BYTES, end))

    def small_values(self) -> np.ndarray:
        """All values, flattened, in float32. Unlike `read`, it works on a scalar too."""
        return np.frombuffer(b"".join(self.pieces()), _DTYPES[self.dtype]).astype(np.float32)

    def rows(self, first: int, count: int) -> np.ndarray:
        """`tensor[first : first + count]` in its stored type. A local file is memory-mapped."""
        dtype, shape = np.dtype(_READABLE[self.dtype]), (count, *self.shape[1:])
        start = self.offset + first * _byte_count(shape[1:], dtype)
        if isinstance(self.path, RemoteFile):
            data = self.path.read(start, start + _byte_count(shape, dtype))
            return np.frombuffer(data, dtype).reshape(shape)
        return np.memmap(self.path, dtype, "r", start, shape)

    def read_window(self, values: np.ndarray, first_row: int, columns: tuple[slice, ...]) -> None:
        values[...] = self.rows(first_row, len(values))[(slice(None), *columns)]


def read_slices(slices: Iterable[tuple[StoredTensor, np.ndarray, tuple[slice, ...]]]) -> None:
    """`values[...] = tensor[index]` for each, by windows of whole rows. Remote ones are asked for together.

    Mapped pages count as our memory, so one local window is mapped at a time.
    """
    requests = []
    for tensor, values, index in slices:
        first, end, _ = index[0].indices(tensor.shape[0])
        step = max(1, _WINDOW_BYTES // _byte_count(tensor.shape[1:], _DTYPES[tensor.dtype]))
        for row in range(first, end, step):
            window = (values[row - first : row - first + step], row, index[1:])
            if isinstance(tensor.path, RemoteFile):
                requests.append((tensor, *window))
            else:
                tensor.read_window(*window)
    requested_together(lambda request: request[0].read_window(*request[1:]), requests)


def read_header(path: Path | RemoteFile) -> dict[str, StoredTensor]:
    """Where each tensor of a file lies, having checked that all of it is there."""
    size = path.size if isinstance(path, RemoteFile) else path.stat().st_size
    start = _read_range(path, 0, 8)
    if start == b"version ":
        raise UserError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    length = int.from_bytes(start, "little")
    header = _read_range(path, 8, 8 + length) if length <= _LARGEST_HEADER else b""
    try:
        entries = {name: entry for name, entry in json.loads(header).items() if name != "__metadata__"}
        tensors = {name: _stored(name, path, 8 + length, entry) for name, entry in entries.items()}
        needed = 8 + length + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedFile(f"{path} is truncated, or is no safetensors file. {_FETCH_AGAIN}") from error
    if size < needed:
        raise DamagedFile(f"{path} is truncated: it has {size:,} of {needed:,} bytes. {_FETCH_AGAIN}")
    return tensors


def check_tensors(tensors: Mapping[str, StoredTensor], shapes: Shapes, place: str, config: str) -> None:
    """Refuse unless `tensors` are exactly those of `shapes`, which follow from the file `config`."""
    advice = f"Check that the weights and {config} belong together."
    if missing := [name for name in shapes if name not in tensors]:
        raise UserError(f"{place} lacks the tensor {_first_of(missing)}. {advice}")
    if extra := [tensor.name for name, tensor in tensors.items() if name not in shapes]:
        raise UserError(f"{place} has the tensor {_first_of(extra)}, which would go unused. {advice}")
    for name, shape in shapes.items():
        tensor = tensors[name]
        if tensor.dtype not in _DTYPES:
            raise UserError(
                f"{tensor.name} in {tensor.path} has type {tensor.dtype}. Give unquantized weights."
            )
        if tensor.shape != shape:
            raise UserError(
                f"{tensor.name} in {tensor.path} has shape {list(tensor.shape)}, not {list(shape)}. {advice}"
            )


def write_file(path: PathLike, shapes: Shapes, dtype: str, tensors: Iterator[np.ndarray]) -> None:
    """Write the next `len(shapes)` of `tensors`, which come in the order of `shapes`."""
    code = next(code for code, known in _DTYPES.items() if np.dtype(known).name == dtype)
    header = _header({name: (code, shape, _byte_count(shape, dtype)) for name, shape in shapes.items()})
    values = (cast(name, next(tensors), shape, dtype) for name, shape in shapes.items())
    write_stream(path, chain([header], map(as_bytes, values)))


def copy_file(path: PathLike, tensors: Mapping[str, StoredTensor]) -> None:
    """Write stored tensors as they are. The widest types go first, so that each tensor starts aligned."""
    names = sorted(tensors, key=lambda name: -tensors[name].size // (math.prod(tensors[name].shape) or 1))
    header = _header({name: (tensors[name].dtype, tensors[name].shape, tensors[name].size) for name in names})
    write_stream(path, chain([header], *(tensors[name].pieces() for name in names)))


def write_shards(
    folder: PathLike,
    shapes: Shapes,
    dtype: str,
    tensors: Iterator[np.ndarray],
    carried: Mapping[str, StoredTensor] | None = None,
) -> None:
    """Write a model's tensors as files of at most SHARD_BYTES, with an index, to a disk or a bucket.
    The `carried` ones follow in files of their own, byte for byte."""
    carried = carried or {}
    shards = _into_shards({name: _byte_count(shape, dtype) for name, shape in shapes.items()})
    shards += _into_shards({name: tensor.size for name, tensor in carried.items()})
    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else SINGLE_FILE
        if names[0] in carried:
            copy_file(os.path.join(folder, file), {name: carried[name] for name in names})
        else:
            write_file(os.path.join(folder, file), {name: shapes[name] for name in names}, dtype, tensors)
        files |= dict.fromkeys(names, file)
    size = total_bytes(shapes, dtype, carried.values())
    index = {"metadata": {"total_size": size}, "weight_map": files}
    write_stream(os.path.join(folder, INDEX), [json.dumps(index, indent=2).encode()])


def total_bytes(shapes: Shapes, dtype: str, carried: Iterable[StoredTensor] = ()) -> int:
    return sum(_byte_count(shape, dtype) for shape in shapes.values()) + sum(one.size for one in carried)


def cast(name: str, values: np.ndarray, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """`values` in `dtype` and in row-major order, whatever their order in memory was."""
    if values.shape != shape:
        raise ValueError(f"{name} has shape {values.shape}, not {shape}.")
    largest = np.maximum(values.max(), -values.min())
    if not np.isfinite(largest):
        raise UserError(
            f"{name} has NaN or infinity in it, and is not written. Download or copy the model or adapter "
            "again, or take an earlier checkpoint of the run that made it."
        )
    if dtype == "float16" and largest > np.finfo(np.float16).max:
        raise UserError(f"{name} has values too large for float16. Export in bfloat16 or float32.")
    return np.ascontiguousarray(values, dtype)


def as_bytes(values: np.ndarray) -> memoryview:
    return values.reshape(-1).view(np.uint8).data


def _read_range(path: Path | RemoteFile, start: int, end: int) -> bytes:
    if isinstance(path, RemoteFile):
        return path.read(start, end)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(end - start)


def _stored(name: str, path: Path | RemoteFile, data_start: int, entry: dict[str, Any]) -> StoredTensor:
    (start, end), shape, code = entry["data_offsets"], tuple(entry["shape"]), entry["dtype"]
    if any(type(number) is not int or number < 0 for number in (start, end, *shape)):
        raise ValueError(f"{name} has a malformed entry")
    if code in _READABLE and end - start != _byte_count(shape, _READABLE[code]):
        raise ValueError(f"{name}'s size doesn't match its shape")
    return StoredTensor(name, path, data_start + start, shape, code, end - start)


def _header(entries: Mapping[str, tuple[str, tuple[int, ...], int]]) -> bytes:
    """A safetensors header, from each tensor's type code, shape and size in bytes."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (code, shape, size) in entries.items():
        start, end = end, end + size
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _into_shards(sizes: Mapping[str, int]) -> list[list[str]]:
    shards: list[list[str]] = []
    room = -1
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= size
    return shards


def _byte_count(shape: tuple[int, ...], dtype: Any) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def _first_of(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")
