"""Tokenised sequences, in memory or in the memory-mapped cache."""

import dataclasses
import hashlib
import itertools
import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from kithara_lite import storage
from kithara_lite.data.encoder import Sequence
from kithara_lite.data.example import Example
from kithara_lite.data.records import Notes

_TRAINED = np.uint32(1 << 31)  # a token's id and whether it is trained share one word
_INDEX = np.dtype([("length", "<i4"), ("trained", "<i4"), ("source", "<i4"), ("kind", "u1"), ("key", "<u8")])

Encode = Callable[[Notes], Iterable[list[Sequence]]]


class TokenStore:
    """`words` [all tokens] holds the sequences end to end, and `index` [sequences] describes each."""

    def __init__(
        self, words: np.ndarray, index: np.ndarray, token_ids: list[int], notes: Notes, words_digest: str
    ) -> None:
        self._words, self.index, self.notes, self._words_digest = words, index, notes, words_digest
        self.token_ids = token_ids  # every id that occurs, in order
        self._starts = np.concatenate([[0], np.cumsum(index["length"], dtype=np.int64)])

    def __getitem__(self, sequence: int) -> tuple[np.ndarray, np.ndarray]:
        """A sequence's token ids [length], and whether each is trained [length]."""
        words = self._words[self._starts[sequence] : self._starts[sequence + 1]]
        return (words & ~_TRAINED).astype(np.int32), words >= _TRAINED

    def example(self, sequence: int) -> Example:
        words = self._words[self._starts[sequence] : self._starts[sequence + 1]]
        return Example.unchecked((words & ~_TRAINED).view(np.int32), (words >> 31).astype(np.float32), {})

    def digest(self) -> str:
        """Of the sequences themselves, whatever files and versions of libraries they came from."""
        return hashlib.sha256(self._words_digest.encode() + self.index["length"].tobytes()).hexdigest()

    @classmethod
    def in_memory(cls, encode: Encode) -> "TokenStore":
        notes = Notes()
        words, index = map(np.concatenate, zip(*map(_to_arrays, encode(notes)), strict=True))
        return cls(words, index, _distinct_ids(words), notes, hashlib.sha256(words.tobytes()).hexdigest())

    @classmethod
    def cached(cls, folder: Path, encode: Encode) -> "TokenStore":
        """The store in `folder`, which is written first if it is missing or damaged."""
        storage.clear_drafts(folder.parent)
        if store := cls._read(folder):
            return store
        with storage.explained(folder.parent, "Set cache_dir to a folder that you can write."):
            # Of jobs that race, the first to finish wins, with the same bytes.
            with storage.whole(folder) as draft:
                _write(draft, encode)
                if folder.exists() and not cls._read(folder):
                    shutil.rmtree(folder, ignore_errors=True)
            return cls._open(folder)

    @classmethod
    def _read(cls, folder: Path) -> "TokenStore | None":
        try:
            return cls._open(folder)
        except (OSError, ValueError, KeyError):
            return None

    @classmethod
    def _open(cls, folder: Path) -> "TokenStore":
        about = json.loads((folder / "about.json").read_text(encoding="utf-8"))
        index = np.fromfile(folder / "index.bin", _INDEX)
        size = (folder / "tokens.bin").stat().st_size
        if len(index) != about["sequences"] or size != 4 * index["length"].sum(dtype=np.int64):
            raise OSError(f"{folder} is cut short")
        words = np.memmap(folder / "tokens.bin", "<u4", "r") if size else np.zeros(0, "<u4")
        return cls(np.asarray(words), index, about["token_ids"], Notes(**about["notes"]), about["digest"])


def trained_spans(trained: np.ndarray) -> list[list[int]]:
    """The start and end of each run of True in `trained` [length]."""
    return np.flatnonzero(np.diff(trained, prepend=False, append=False)).reshape(-1, 2).tolist()


def _distinct_ids(words: np.ndarray) -> list[int]:
    return np.flatnonzero(np.bincount(words & ~_TRAINED)).tolist()


def _to_arrays(sequences: list[Sequence]) -> tuple[np.ndarray, np.ndarray]:
    words = np.fromiter(itertools.chain.from_iterable(one.token_ids for one in sequences), "<u4")
    index = np.array([(len(s.token_ids), 0, s.source, s.kind, s.prompt_key) for s in sequences], _INDEX)
    if sequences:
        is_trained = [bool(number % 2) for one in sequences for number in range(len(one.runs))]
        trained = np.repeat(is_trained, [length for one in sequences for length in one.runs])
        starts = np.cumsum(index["length"]) - index["length"]
        trained[starts] = False  # nothing comes before a first token to predict it from
        index["trained"] = np.add.reduceat(trained, starts, dtype=np.int32)
        words[trained] |= _TRAINED
    return words, index


def _write(folder: Path, encode: Encode) -> None:
    notes, count, digest = Notes(), 0, hashlib.sha256()
    token_ids: set[int] = set()
    folder.mkdir()
    with open(folder / "tokens.bin", "wb") as tokens_file, open(folder / "index.bin", "wb") as index_file:
        for words, index in map(_to_arrays, encode(notes)):
            tokens_file.write(words.tobytes())
            index_file.write(index.tobytes())
            digest.update(words.tobytes())
            token_ids.update(_distinct_ids(words))
            count += len(index)
    about = {"sequences": count, "token_ids": sorted(token_ids), "notes": dataclasses.asdict(notes)}
    (folder / "about.json").write_text(json.dumps(about | {"digest": digest.hexdigest()}), encoding="utf-8")
