"""A Hugging Face checkpoint's tensors, checked against those that the model's blocks declare."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from kithara_lite.errors import UserError
from kithara_lite.formats.folders import Folder
from kithara_lite.formats.layout import Layout
from kithara_lite.formats.packed import unpacked
from kithara_lite.formats.tensors import INDEX, SINGLE_FILE, StoredTensor, check_tensors, read_headers
from kithara_lite.models.blocks.base import WeightInfo
from kithara_lite.models.families import family_of, quantization_of, unused_tensors, wrapper_of
from kithara_lite.models.spec import EMBEDDING, HEAD, ModelSpec

_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_STORED_FREQUENCIES = ".rotary_emb.inv_freq"  # old checkpoints saved this constant
_COMPARED_ROWS = 1024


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
    """Its tensors, checked against `checkpoint_shapes(spec)`. Reads headers, not values."""
    wrapper, patterns = wrapper_of(config), unused_tensors(config)
    stored: dict[str, StoredTensor] = {}
    for header in read_headers(folder.open_weights(_weight_files(folder))):
        for tensor in header.values():
            _add(stored, tensor.name, tensor)
    checkpoint = Checkpoint({}, {}, {})
    for tensor in unpacked(stored, quantization_of(config)).values():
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
    layout = Layout.of(tensors, family_of(config))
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
