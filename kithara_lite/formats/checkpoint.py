"""A Hugging Face checkpoint's tensors, checked against those that the model's blocks declare."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from kithara_lite.errors import UserError
from kithara_lite.formats.folders import Folder, requested_together
from kithara_lite.formats.packed import unpacked
from kithara_lite.formats.tensors import INDEX, SINGLE_FILE, Shapes, StoredTensor, check_tensors, read_header
from kithara_lite.models.blocks.base import WeightInfo
from kithara_lite.models.blocks.experts import MATRICES
from kithara_lite.models.families import family_and_settings, wrapper_of
from kithara_lite.models.families.common import Family
from kithara_lite.models.spec import EMBEDDING, HEAD, ModelSpec

_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_STORED_FREQUENCIES = ".rotary_emb.inv_freq"  # old checkpoints saved this constant
_COMPARED_ROWS = 1024


@dataclass(frozen=True)
class Joined(StoredTensor):
    """A fused tensor [experts, rows, columns], read from a checkpoint that has tensors for each expert."""

    parts: tuple[StoredTensor, ...] = ()

    def read_window(self, values: np.ndarray, first_row: int, columns: tuple[slice, ...]) -> None:
        height = self.parts[0].shape[0]
        each = self.shape[1] // height
        first, end, _ = (columns[0] if columns else slice(None)).indices(self.shape[1])
        for expert, rows in enumerate(values, first_row):
            for number, part in enumerate(self.parts[expert * each : (expert + 1) * each]):
                low, high = max(first, number * height), min(end, (number + 1) * height)
                if low < high:
                    part.read_window(rows[low - first : high - first], low - number * height, columns[1:])


@dataclass(frozen=True)
class Layout:
    """How a checkpoint names and splits its experts. The decoder has them fused, as transformers 5 does."""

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
        """Present the stored tensors as the fused ones that `shapes` names."""

        def join(shape: tuple[int, ...], first: StoredTensor, *rest: StoredTensor) -> StoredTensor:
            if first.shape == shape:
                return first
            return Joined(first.name, first.path, first.offset, shape, first.dtype, parts=(first, *rest))

        return {
            name: join(shape, *(stored[part] for part in self._parts(name, shape)))
            for name, shape in shapes.items()
        }

    def split(self, tensors: Iterable[np.ndarray], shapes: Shapes) -> Iterator[np.ndarray]:
        """The inverse of `joined`, for an export: each fused tensor as its stored parts, in order."""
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


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, StoredTensor]  # those of `checkpoint_shapes`
    unused: dict[str, StoredTensor]  # the family's, named as without a wrapper, like the former
    towers: dict[str, StoredTensor]  # named as they are stored
    layout: Layout = field(default_factory=Layout)


def tensor_shapes(weights: Mapping[str, WeightInfo]) -> dict[str, tuple[int, ...]]:
    """Our weights as a checkpoint's tensors, in the same order, with each stack taken apart."""
    return {name: info.shape[info.is_stacked :] for info in weights.values() for name in info.tensors}


def checkpoint_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    return tensor_shapes(spec.weights())


def open_checkpoint(folder: Folder, spec: ModelSpec, config: dict[str, Any]) -> Checkpoint:
    """Find the model's tensors and check them against `checkpoint_shapes(spec)`. Only headers are read."""
    wrapper, (family, settings) = wrapper_of(config), family_and_settings(config)
    patterns = family.unused(settings)
    stored: dict[str, StoredTensor] = {}
    for header in requested_together(read_header, folder.open_weights(_weight_files(folder))):
        for tensor in header.values():
            _add(stored, tensor.name, tensor)
    checkpoint = Checkpoint({}, {}, {})
    for tensor in unpacked(stored, settings.mapping("quantization_config")).values():
        name = wrapper.text_name(tensor.name) if wrapper else tensor.name
        if name is None:
            checkpoint.towers[tensor.name] = tensor
        elif any(fnmatchcase(name, pattern) for pattern in patterns):
            _add(checkpoint.unused, name, tensor)
        elif not name.endswith(_STORED_FREQUENCIES):
            _add(checkpoint.tensors, name, tensor)
    tensors = checkpoint.tensors
    shapes, embedding = checkpoint_shapes(spec), f"model.{EMBEDDING}.weight"
    head = tensors.pop(f"{HEAD}.weight", None) if spec.tied else None
    if head is not None:
        tensors.setdefault(embedding, head)  # a tied table may be saved under either name, or both
    layout = Layout.of(tensors, family)
    check_tensors(tensors, layout.stored_shapes(shapes), folder.label, "config.json")
    if head is not None and head is not tensors[embedding]:
        check_tensors({embedding: head}, {embedding: shapes[embedding]}, folder.label, "config.json")
        if not _equal(head, tensors[embedding]):
            raise UserError(
                f"{folder.label} ties its head to its embedding, but {head.name} differs from {embedding}. "
                'Set "tie_word_embeddings": false in its config.json to keep both.'
            )
    return replace(checkpoint, tensors=layout.joined(tensors, shapes), layout=layout)


def lacks_safetensors(folder: Folder, expected: str) -> UserError:
    if pickles := sorted(name for name in folder.names if name.endswith(_PICKLES) and "args" not in name):
        return UserError(
            f"{folder.label} has its weights only as a pickle ({pickles[0]}), which could run code and is "
            "never read. If you trust it, load it with torch and save it again as safetensors."
        )
    return folder.lacks(expected)


def _add(tensors: dict[str, StoredTensor], name: str, tensor: StoredTensor) -> None:
    if name in tensors:
        raise UserError(f"{name} is in both {tensors[name].path} and {tensor.path}. Save the model again.")
    tensors[name] = tensor


def _weight_files(folder: Folder) -> list[str]:
    if SINGLE_FILE in folder.names:  # transformers prefers it to an index too
        return [SINGLE_FILE]
    if INDEX not in folder.names:
        raise lacks_safetensors(folder, f"weights ({SINGLE_FILE} or {INDEX})")
    files = folder.read_json(INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise UserError(f"{folder.label}/{INDEX} has no weight_map from tensors to files. Copy it again.")
    return sorted(set(files.values()))


def _equal(one: StoredTensor, other: StoredTensor) -> bool:
    for start in range(0, one.shape[0], _COMPARED_ROWS):
        rows = np.empty((2, min(_COMPARED_ROWS, one.shape[0] - start), one.shape[1]), np.float32)
        one.read_into(rows[0], (slice(start, start + _COMPARED_ROWS),))
        other.read_into(rows[1], (slice(start, start + _COMPARED_ROWS),))
        if not np.array_equal(rows[0], rows[1]):
            return False
    return True
