"""Quantized checkpoints (MXFP4 and FP8), whose codes and scales are dequantized as they are read."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from kithara_lite.errors import UserError
from kithara_lite.formats.tensors import StoredTensor, as_bytes

_MXFP4_BYTES = 16  # a block of 32 numbers


@dataclass(frozen=True, kw_only=True)
class _Packed(StoredTensor):
    codes: StoredTensor
    scales: StoredTensor

    def pieces(self) -> Iterator[bytes | memoryview]:
        yield as_bytes(np.ascontiguousarray(self.rows(0, self.shape[0])))


class _Mxfp4(_Packed):
    """[experts, inputs, outputs], from codes [experts, outputs, inputs / 32, 16] and a scale a block."""

    def rows(self, first: int, count: int) -> np.ndarray:
        scales = self.scales.rows(first, count).astype(np.uint16)[..., None]
        pairs = _mxfp4_pairs().take(scales << 8 | self.codes.rows(first, count))
        return pairs.view(ml_dtypes.bfloat16).reshape(count, self.shape[2], -1).swapaxes(1, 2)


@dataclass(frozen=True, kw_only=True)
class _Fp8(_Packed):
    """A matrix with a scale for each block."""

    block: tuple[int, ...]

    def rows(self, first: int, count: int) -> np.ndarray:
        scales = self.scales.small_values().reshape(_grid(self.shape, self.block))
        own = scales[np.arange(first, first + count) // self.block[0]].repeat(self.block[1], axis=1)
        return self.codes.rows(first, count).astype(np.float32) * own[:, : self.shape[1]]


def unpacked(stored: Mapping[str, StoredTensor], quantization: Mapping[str, Any]) -> dict[str, StoredTensor]:
    """The tensors as an unquantized checkpoint has them. `quantization` is config.json's section."""
    tensors, method = dict(stored), quantization.get("quant_method")
    for name in stored:
        stem = name.removesuffix("_scales").removesuffix("_scale_inv")
        if method == "mxfp4" and name.endswith("_scales") and f"{stem}_blocks" in tensors:
            tensors[stem] = _mxfp4(stem, tensors.pop(f"{stem}_blocks"), tensors.pop(name))
        elif method == "fp8" and name.endswith(".weight_scale_inv") and stem in tensors:
            tensors[stem] = _fp8(tensors[stem], tensors.pop(name), quantization.get("weight_block_size"))
            # This one is for rounding the layer's input, which only a server does.
            tensors.pop(f"{stem.removesuffix('weight')}activation_scale", None)
    return tensors


def _mxfp4(name: str, codes: StoredTensor, scales: StoredTensor) -> StoredTensor:
    fits = len(scales.shape) == 3 and codes.shape == (*scales.shape, _MXFP4_BYTES)
    if not fits or (codes.dtype, scales.dtype) != ("U8", "U8"):
        raise _mismatch(codes, scales, "MXFP4")
    experts, outputs, blocks = scales.shape
    shape = (experts, blocks * 2 * _MXFP4_BYTES, outputs)
    return _Mxfp4(name, codes.path, 0, shape, "BF16", 2 * math.prod(shape), codes=codes, scales=scales)


def _fp8(codes: StoredTensor, scales: StoredTensor, block: Any) -> StoredTensor:
    is_whole = math.prod(scales.shape) == 1
    block = list(codes.shape) if is_whole else block
    is_block = isinstance(block, list) and [type(one) for one in block] == [int, int] and min(block) > 0
    fits = is_block and len(codes.shape) == 2 and (is_whole or scales.shape == _grid(codes.shape, block))
    if not fits or codes.dtype != "F8_E4M3" or scales.dtype not in ("F32", "BF16", "F16"):
        raise _mismatch(codes, scales, "FP8 E4M3 in blocks of quantization_config.weight_block_size")
    described = (codes.name, codes.path, 0, codes.shape, "F32", 4 * codes.size)
    return _Fp8(*described, codes=codes, scales=scales, block=tuple(block))


def _grid(shape: tuple[int, ...], block: Any) -> tuple[int, ...]:
    return tuple(math.ceil(size / step) for size, step in zip(shape, block, strict=True))


def _mismatch(codes: StoredTensor, scales: StoredTensor, kind: str) -> UserError:
    both = " and ".join(f"{one.name} ({one.dtype} {list(one.shape)})" for one in (codes, scales))
    return UserError(f"{both} in {codes.path} aren't {kind}. Give the unquantized model.")


@functools.cache
def _mxfp4_pairs() -> np.ndarray:
    """For each scale and byte, its two numbers, the low half's first. bfloat16 holds them exactly."""
    halves = np.arange(256, dtype=np.uint8)[:, None] >> np.array([0, 4], np.uint8) & 15
    units = halves.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    with np.errstate(over="ignore"):
        numbers = np.ldexp(units, np.arange(-127, 129)[:, None, None])
    return numbers.astype(ml_dtypes.bfloat16).view(np.uint32).ravel()
