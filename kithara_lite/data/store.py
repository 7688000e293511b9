"""Tokenised examples as three flat arrays, held in memory or memory-mapped from the token cache."""

import contextlib
import dataclasses
import hashlib
import io
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from kithara_lite import storage
from kithara_lite.data.encoder import Encoded
from kithara_lite.data.example import Example, Image
from kithara_lite.data.image_processor import ImageProcessor
from kithara_lite.data.readers.image_files import ImageFile, ImageFinder, is_unchanged
from kithara_lite.data.records import Notes

_TRAINED, _ID = np.array(2**31, np.uint32), np.array(2**31 - 1, np.uint32)  # the bits of a token's word
_INDEX = [("length", "<i4"), ("trained", "<i4"), ("source", "<i4"), ("kind", "u1"), ("key", "<u8")]
# `row` is its record's ordinal, and `image_room` is from `_image_rooms`.
_INDEX += [("row", "<i8"), ("image_room", "<i4"), ("arrays", "<u2")]
_FILES: dict[str, Any] = {"tokens.bin": "<u4", "index.bin": _INDEX, "values.bin": "<f4"}

# A model that sees has two more: each sequence's images, and the state of each file that was looked for.
_IMAGES, _LOOKED_FOR = "images.jsonl", "files.jsonl"

Encode = Callable[[Notes], Iterable[list[Encoded]]]


class TokenStore:
    """A numbered list of examples, called sequences here because a preference pair takes two.

    `words` [all tokens] holds their tokens end to end, and `index` [sequences] describes each. `values` holds
    [arrays, length] for each: its fields in name order, and then its loss mask if that isn't just 0s and 1s.
    Of an image it holds where the file is, and no pixels.
    """

    def __init__(
        self,
        words: np.ndarray,
        index: np.ndarray,
        values: np.ndarray,
        about: dict,
        images: "_HeldImages | _StoredImages | None" = None,
    ) -> None:
        self._images = images if about.get("has_images") else None
        self._words, self.index, self._values, self._digest = words, index, values, about["digest"]
        self.token_ids: list[int] = about["token_ids"]  # every id that occurs, in order
        self.field_names, self.notes = tuple(about["field_names"]), Notes(**about["notes"])
        lengths = index["length"].astype(np.int64)
        self._starts = np.r_[0, np.cumsum(lengths)]
        self._value_starts = np.r_[0, np.cumsum(lengths * index["arrays"])]

    def __getitem__(self, sequence: int) -> Example:
        words = self._words[self._starts.item(sequence) : self._starts.item(sequence + 1)]
        mask, fields = (words >= _TRAINED).astype(np.float32), {}
        if len(self._values):
            start, end = self._value_starts[sequence : sequence + 2]
            arrays = self._values[start:end].reshape(-1, len(words))
            fields = dict(zip(self.field_names, arrays, strict=False))
            mask = arrays[-1] if len(arrays) > len(fields) else mask
        return Example.unchecked((words & _ID).view(np.int32), mask, fields, self.images(sequence))

    def images(self, sequence: int) -> tuple[Image, ...]:
        return self._images[sequence] if self._images else ()

    @cached_property
    def image_sizes(self) -> np.ndarray:
        """[sequences, 2]: how many images each has, and their placeholder tokens."""
        return self._images.sizes() if self._images else np.broadcast_to(np.int32(0), (len(self.index), 2))

    def first_values(self, field: str) -> np.ndarray:
        """[sequences]: a field's value at each one's first token."""
        offsets = self.field_names.index(field) * self.index["length"].astype(np.int64)
        return self._values[self._value_starts[:-1] + offsets]

    def digest(self) -> str:
        """A hash of the examples themselves, whatever files and library versions they came from."""
        layout = self.index["arrays"].tobytes() + str(self.field_names).encode() if len(self._values) else b""
        return hashlib.sha256(self._digest.encode() + self.index["length"].tobytes() + layout).hexdigest()

    @classmethod
    def in_memory(cls, encode: Encode) -> Self:
        files = [io.BytesIO() for _ in _FILES]
        about = _write(files, encode, (images := _HeldImages()).append)
        words, index, values = map(np.frombuffer, [file.getvalue() for file in files], _FILES.values())
        return cls(words, index, values, about, images)

    @classmethod
    def cached(
        cls, folder: Path, encode: Encode, processor: ImageProcessor | None, finder: ImageFinder
    ) -> Self:
        """The store in `folder`. It is written first if it is missing or damaged, or if an image has changed.
        `encode` finds its images with `finder`."""
        storage.clear_drafts(folder.parent)
        if store := cls._if_whole(folder, processor):
            return store
        with storage.explained(folder.parent, "Set cache_dir to a folder that you can write."):
            # Of jobs that race, the first to finish wins, with the same bytes.
            with storage.whole(folder) as draft, contextlib.ExitStack() as stack:
                draft.mkdir()
                files, keep = [stack.enter_context(open(draft / name, "wb")) for name in _FILES], None
                if processor:
                    stack.enter_context(finder.logging(draft / _LOOKED_FOR))
                    keep = partial(_StoredImages.write, stack.enter_context(open(draft / _IMAGES, "wb")))
                about = _write(files, encode, keep)
                (draft / "about.json").write_text(json.dumps(about), encoding="utf-8")
                if folder.exists() and not cls._if_whole(folder, processor):
                    shutil.rmtree(folder, ignore_errors=True)
            return cls._open(folder, processor)

    @classmethod
    def _if_whole(cls, folder: Path, processor: ImageProcessor | None) -> Self | None:
        with contextlib.suppress(OSError, ValueError, KeyError):
            if not processor or is_unchanged(folder / _LOOKED_FOR):
                return cls._open(folder, processor)
        return None

    @classmethod
    def _open(cls, folder: Path, processor: ImageProcessor | None) -> Self:
        about = json.loads((folder / "about.json").read_text(encoding="utf-8"))
        if about["sizes"] != [(folder / name).stat().st_size for name in _FILES]:
            raise OSError(f"{folder} is cut short")
        words, index, values = (
            np.asarray(np.memmap(folder / name, dtype, "r")) if size else np.zeros(0, dtype)
            for (name, dtype), size in zip(_FILES.items(), about["sizes"], strict=True)
        )
        has_images = about.get("has_images")
        images = _StoredImages(folder / _IMAGES, processor, len(index)) if processor and has_images else None
        return cls(words, index, values, about, images)


class _HeldImages(list[tuple[Image, ...]]):
    def sizes(self) -> np.ndarray:
        return np.array([(len(images), sum(one.tokens for one in images)) for images in self], np.int32)


class _StoredImages:
    """Each sequence's images, from a memory-mapped file with a line of their tokens and files."""

    def __init__(self, path: Path, processor: ImageProcessor, sequences: int) -> None:
        self._processor, self._text = processor, np.memmap(path, np.uint8, "r")
        with open(path, "rb") as lines:
            about = ((len(line), len(one := json.loads(line)) - 1, one[0]) for line in lines)
            table = np.fromiter(about, (np.int32, 3), sequences)  # a ValueError if it is cut short
        self._starts, self._sizes = np.r_[0, np.cumsum(table[:, 0], dtype=np.int64)], table[:, 1:]

    @staticmethod
    def write(file: IO[bytes], images: tuple[Image, ...]) -> None:
        line = [sum(one.tokens for one in images), *(vars(one.file) for one in images)]
        file.write(f"{json.dumps(line)}\n".encode())

    def __getitem__(self, sequence: int) -> tuple[Image, ...]:
        _, *files = json.loads(self._text[self._starts[sequence] : self._starts[sequence + 1]].tobytes())
        return tuple(self._processor.image(ImageFile(**file)) for file in files)

    def sizes(self) -> np.ndarray:
        return self._sizes


def _write(
    files: Sequence[IO[bytes]], encode: Encode, keep: Callable[[tuple[Image, ...]], None] | None
) -> dict[str, Any]:
    """Write the three arrays a batch of examples at a time, and return what else a store needs. `keep` is
    given each example's images."""
    notes, token_ids, names = Notes(), set[int](), list[str]()
    of_words, of_values, of_images, has_images = hashlib.sha256(), hashlib.sha256(), hashlib.sha256(), False
    for batch in filter(None, encode(notes)):
        names = sorted(batch[0].example.fields)
        words, index, values = _to_arrays(batch, names)
        for file, array in zip(files, (words, index, values), strict=True):
            file.write(array.tobytes())
        if keep:
            for images in (one.example.images for one in batch):
                keep(images)
                of_images.update("".join(image.key for image in images).encode())
                has_images = has_images or bool(images)
        of_words.update(words.tobytes())
        of_values.update(values.tobytes())
        ids = np.sort(words & _ID)  # many times faster than np.unique
        token_ids.update(ids[np.diff(ids, prepend=-1) > 0].tolist())
    sizes = [file.tell() for file in files]
    digest = of_words.hexdigest() + (of_values.hexdigest() if sizes[-1] else "")
    digest += of_images.hexdigest() if has_images else ""
    about = {"sizes": sizes, "digest": digest, "token_ids": sorted(token_ids), "field_names": names}
    return about | {"has_images": has_images, "notes": dataclasses.asdict(notes)}


def _to_arrays(batch: list[Encoded], field_names: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    examples = [one.example for one in batch]
    entries = [
        (len(one.example), 0, one.source, one.kind, one.prompt_key, one.record.ordinal if one.record else -1)
        for one in batch
    ]
    rooms = _image_rooms(batch)
    index = np.array([(*entry, next(rooms), 0) for entry in entries], _INDEX)
    words = np.concatenate([example.tokens for example in examples]).astype("<u4")
    mask = np.concatenate([example.loss_mask for example in examples])
    starts = np.cumsum(index["length"]) - index["length"]
    words[mask > 0] |= _TRAINED
    index["trained"] = np.add.reduceat(mask > 0, starts, dtype=np.int32)
    is_weighted = np.logical_or.reduceat((mask > 0) & (mask != 1), starts)
    index["arrays"] = len(field_names) + is_weighted
    values = [np.zeros(0, "<f4")]
    for example, keeps_mask in zip(examples, is_weighted.tolist(), strict=True):
        values += [example.fields[name] for name in field_names] + [example.loss_mask] * keeps_mask
    return words, index, np.concatenate(values)


def _image_rooms(batch: list[Encoded]) -> Iterator[int]:
    """The collator lists an image once in a row, so a pair's second side needs room only for its own."""
    for before, one in zip([None, *batch], batch, strict=False):
        listed = before.example.images if before and one.record and before.record is one.record else ()
        yield sum(image.tokens for image in {*one.example.images} - {*listed}) if one.example.images else 0
