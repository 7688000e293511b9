"""safetensors files, read a slice at a time and written a tensor at a time.

The library keeps a whole file mapped while reading, and wants a whole file's tensors in memory to write.
"""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from kithara_lite.errors import UserError

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
SHARD_BYTES = 4 * 2**30

_DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_LARGEST_HEADER = 100 * 2**20
_WINDOW_BYTES = 16 * 2**20

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str  # the format's code, such as BF16

    def read(self) -> np.ndarray:
        """The whole tensor in float32."""
        values = np.empty(self.shape, np.float32)
        self.read_into(values, (slice(None),))
        return values

    def read_into(self, values: np.ndarray, index: tuple[slice, ...]) -> None:
        """`values[...] = tensor[index]`. Mapped pages count as our memory, so few are mapped at once."""
        dtype = np.dtype(_DTYPES[self.dtype])
        row_bytes = math.prod(self.shape[1:]) * dtype.itemsize
        first, end, _ = index[0].indices(self.shape[0])
        step = max(1, _WINDOW_BYTES // row_bytes)
        for start in range(first, end, step):
            rows = min(step, end - start)
            window = np.memmap(
                self.path, dtype, "r", self.offset + start * row_bytes, (rows, *self.shape[1:])
            )
            values[start - first : start - first + rows] = window[(slice(None), *index[1:])]


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Where each tensor of a file lies, having checked that all of it is there."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise UserError(
                f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder."
            )
        length = int.from_bytes(start, "little")
        header = file.read(length) if length <= _LARGEST_HEADER else b""
    try:
        entries = {name: entry for name, entry in json.loads(header).items() if name != "__metadata__"}
        tensors = {name: _stored(name, path, 8 + length, entry) for name, entry in entries.items()}
        needed = 8 + length + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(
            f"{path} is truncated, or is no safetensors file. Download or copy it again."
        ) from error
    if size < needed:
        raise UserError(
            f"{path} is truncated: it has {size:,} of {needed:,} bytes. Download or copy it again."
        )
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


def write_file(path: Path, shapes: Shapes, dtype: str, tensors: Iterator[np.ndarray]) -> None:
    """Write the next `len(shapes)` of `tensors`, which come in the order of `shapes`."""
    code = next(code for code, known in _DTYPES.items() if np.dtype(known).name == dtype)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + _byte_count(shape, dtype)
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            file.write(cast(name, next(tensors), shape, dtype).view(np.uint8).data)


def write_shards(folder: Path, shapes: Shapes, dtype: str, tensors: Iterator[np.ndarray]) -> None:
    """Write a model's tensors as files of at most SHARD_BYTES, with an index."""
    shards: list[dict[str, tuple[int, ...]]] = []
    room = 0
    for name, shape in shapes.items():
        if _byte_count(shape, dtype) > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = shape
        room -= _byte_count(shape, dtype)
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else SINGLE_FILE
        write_file(folder / file, shard, dtype, tensors)
        files |= dict.fromkeys(shard, file)
    total = sum(_byte_count(shape, dtype) for shape in shapes.values())
    (folder / INDEX).write_text(
        json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2)
    )


def cast(name: str, values: np.ndarray, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """`values` in `dtype` and in row-major order, whatever their order in memory was."""
    if values.shape != shape:
        raise ValueError(f"{name} has shape {values.shape}, not {shape}.")
    if dtype == "float16" and max(values.max(), -values.min()) > np.finfo(np.float16).max:
        raise UserError(f"{name} has values too large for float16. Export in bfloat16 or float32.")
    return np.ascontiguousarray(values, dtype)


def _stored(name: str, path: Path, data_start: int, entry: dict[str, Any]) -> StoredTensor:
    (start, end), shape, code = entry["data_offsets"], tuple(entry["shape"]), entry["dtype"]
    if any(type(number) is not int or number < 0 for number in (start, end, *shape)):
        raise ValueError(f"{name} has a malformed entry")
    if code in _DTYPES and end - start != _byte_count(shape, _DTYPES[code]):
        raise ValueError(f"{name}'s size doesn't match its shape")
    return StoredTensor(name, path, data_start + start, shape, code)


def _byte_count(shape: tuple[int, ...], dtype: Any) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def _first_of(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")
