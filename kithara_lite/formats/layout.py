"""How a checkpoint stores experts. Inside, they are always fused, under transformers 5's names."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from kithara_lite.formats.tensors import Shapes, StoredTensor
from kithara_lite.models.blocks.experts import MATRICES
from kithara_lite.models.families.common import Family


@dataclass(frozen=True)
class Joined(StoredTensor):
    """[experts, rows, columns], from each expert's own tensors, one above the other."""

    parts: tuple[StoredTensor, ...] = ()

    def _read_window(self, values: np.ndarray, first_row: int, columns: tuple[slice, ...]) -> None:
        height = self.parts[0].shape[0]
        each = self.shape[1] // height
        first, end, _ = (columns[0] if columns else slice(None)).indices(self.shape[1])
        for expert, rows in enumerate(values, first_row):
            for number, part in enumerate(self.parts[expert * each : (expert + 1) * each]):
                low, high = max(first, number * height), min(end, (number + 1) * height)
                if low < high:
                    part._read_window(rows[low - first : high - first], low - number * height, columns[1:])


@dataclass(frozen=True)
class Layout:
    renamed: Mapping[str, str] = field(default_factory=dict)  # see `Family`
    expert_names: tuple[str, ...] = ()  # if each expert has its own tensors: gate, up and down

    @classmethod
    def of(cls, names: Collection[str], family: Family) -> "Layout":
        def has(text: str) -> bool:
            return any(text in name for name in names)

        renamed = {ours: theirs for ours, theirs in family.renamed.items() if has(theirs)}
        return cls(renamed, family.expert_names if has(".experts.0.") else ())

    def stored_shapes(self, shapes: Shapes) -> dict[str, tuple[int, ...]]:
        return {
            part: size for name, shape in shapes.items() for part, size in self._parts(name, shape).items()
        }

    def joined(self, stored: Mapping[str, StoredTensor], shapes: Shapes) -> dict[str, StoredTensor]:
        """From tensors of the `stored_shapes`, those of `shapes`."""

        def join(shape: tuple[int, ...], first: StoredTensor, *rest: StoredTensor) -> StoredTensor:
            if first.shape == shape:
                return first
            return Joined(first.name, first.path, first.offset, shape, first.dtype, parts=(first, *rest))

        return {
            name: join(shape, *(stored[part] for part in self._parts(name, shape)))
            for name, shape in shapes.items()
        }

    def split(self, tensors: Iterable[np.ndarray], shapes: Shapes) -> Iterator[np.ndarray]:
        """The reverse, in order."""
        for (name, shape), values in zip(shapes.items(), tensors, strict=True):
            size = next(iter(self._parts(name, shape).values()))
            yield from [values] if size == shape else values.reshape(values.size // math.prod(size), *size)

    def _parts(self, name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The stored tensors that this one is made of, in the order of its numbers."""
        for ours, theirs in self.renamed.items():
            name = name.replace(ours, theirs)
        module, _, matrix = name.rpartition(".")
        if not (self.expert_names and matrix in MATRICES):
            return {name: shape}
        own = self.expert_names[:2] if matrix == MATRICES[0] else self.expert_names[2:]
        count, rows, columns = shape
        return {
            f"{module}.{n}.{one}.weight": (rows // len(own), columns) for n in range(count) for one in own
        }
