"""The folder in which images' features are kept, within `model.image_cache_gb`."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from kithara_lite import storage
from kithara_lite.console import say
from kithara_lite.errors import UserError


class FeatureCache:
    """The cache's files, of all models. Room is made by evicting the least recently used, but none that this
    run has used: epochs go round the data, so each file would be evicted just before it is needed again."""

    def __init__(self, folder: Path, most_bytes: float) -> None:
        self.folder, self._most_bytes, self._is_full = folder, most_bytes, not most_bytes
        self._used: set[str] = set()
        self._earlier: list[tuple[int, int, str]] | None = None  # each file's last use, size and path
        self._taken, self._lock = 0, threading.Lock()

    def read(self, path: Path) -> bytes:
        """Empty, if there is no such file."""
        content = b""
        with contextlib.suppress(OSError):  # it may be read-only, too
            content = path.read_bytes()
            self._used.add(str(path))
            os.utime(path)
        return content

    def write(self, path: Path, content: bytes) -> None:
        with self._lock:
            self._write(path, content)

    def _write(self, path: Path, content: bytes) -> None:
        if self._is_full:
            return
        problem = f"they fill model.image_cache_gb in {self.folder}. Raise that."
        if len(content) <= self._most_bytes and self._make_room(len(content)):
            try:
                storage.write_whole(path, content)
                self._taken += len(content)
                return
            except UserError as error:  # a full disk shouldn't stop the run for a shortcut's sake
                problem = str(error)
        self._is_full = True
        say(f"Further images' features are computed each time that they are needed: {problem}")

    def _make_room(self, needed: int) -> bool:
        if self._earlier is None:
            self._earlier = sorted(self._files(), reverse=True)
            self._taken = sum(size for _, size, _ in self._earlier)
        while self._earlier and self._taken + needed > self._most_bytes:
            last_use, size, path = self._earlier.pop()
            try:
                if path not in self._used and os.stat(path).st_mtime_ns == last_use:  # nor used by another
                    os.remove(path)
                    self._taken -= size
            except OSError as error:
                self._taken -= size * isinstance(error, FileNotFoundError)
        return self._taken + needed <= self._most_bytes

    def _files(self) -> Iterator[tuple[int, int, str]]:
        for path in self.folder.glob("*/*/*"):
            with contextlib.suppress(OSError):  # another run may be writing or evicting it
                stat = path.stat()
                yield stat.st_mtime_ns, stat.st_size, str(path)
