"""An export's folder. Files are written aside and then moved in, and only our own are ever replaced."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import fsspec

from kithara_lite.console import say
from kithara_lite.data.buckets import bucket_errors, bucket_filesystem
from kithara_lite.errors import UserError

MANIFEST = ".kithara_lite.json"
MODEL_CARD = "README.md"

# A loader starts from these, so they go first and come last: a folder caught half-way doesn't load.
_ENTRY_FILES = ("config.json", "adapter_config.json")
# Someone else's files of these names would be replaced, or be loaded along with ours.
_MODEL_FILES = (
    *_ENTRY_FILES, "generation_config.json", "task.json", "model*.safetensors*", "adapter_model.*",
    "model*.weights.*", "tokenizer.*", "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "chat_template.*",
)  # fmt: skip
_SAMPLED_BYTES = 2**20


class Destination:
    """A local or gs:// folder, which may hold an earlier export and files of the user's."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.name = os.fspath(folder)
        self.in_bucket = self.name.startswith("gs://")
        if "://" in self.name and not self.in_bucket:
            raise UserError(f"Can't export to {self.name}. Give a local folder or a gs:// one.")
        self.root = self.name.rstrip("/") if self.in_bucket else os.path.realpath(os.path.expanduser(folder))
        self._files = bucket_filesystem(self.name) if self.in_bucket else fsspec.filesystem("file")

    def check(self) -> None:
        """Refuse a folder that holds a model which isn't an export of ours."""
        with self._errors():
            if self._files.isfile(self.root):
                raise UserError(f"{self.name} is a file. Give a folder to export to.")
            present = self._files.ls(self.root, detail=False) if self._files.isdir(self.root) else []
            names = [os.path.basename(path) for path in present]
            self._refuse_theirs(
                [one for one in names if any(fnmatchcase(one, kind) for kind in _MODEL_FILES)]
            )

    def ours(self) -> dict[str, str]:
        """The files that an export wrote here and that nobody has changed since, with their digests."""
        try:
            listed = [
                (str(name), digest) for name, digest in json.loads(self._files.cat_file(self._at(MANIFEST)))
            ]
        except (OSError, ValueError, TypeError):
            return {}
        return {
            name: digest
            for name, digest in listed
            if ".." not in name.split("/") and _digest(self._files, self._at(name)) == digest
        }

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """An empty local folder, whose files become the export if the block succeeds."""
        self.check()
        with self._errors():
            # Inside an existing folder, since it may be a mount point or have a read-only parent.
            home = self.root if os.path.isdir(self.root) else os.path.dirname(self.root)
            if not self.in_bucket:
                os.makedirs(home, exist_ok=True)
            aside = tempfile.TemporaryDirectory(prefix=".partial-", dir=None if self.in_bucket else home)
        with aside:
            staging = Path(aside.name) / "export"
            try:
                staging.mkdir()
                yield staging
            except OSError as error:
                raise UserError(
                    f"Can't write {self.name}: {error}. Check the room in {aside.name}."
                ) from error
            with self._errors():
                self._commit(staging)

    def _commit(self, staging: Path) -> None:
        local = fsspec.filesystem("file")
        names = [path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()]
        new, old = {name: _digest(local, str(staging / name)) for name in names}, self.ours()
        if not self.in_bucket and not os.path.exists(self.root):
            (staging / MANIFEST).write_text(json.dumps(sorted(new.items())))
            staging.rename(self.root)
            return
        if MODEL_CARD not in old and self._files.exists(self._at(MODEL_CARD)) and new.pop(MODEL_CARD, None):
            say(f"Kept your own {MODEL_CARD} in {self.name}.")
        self._refuse_theirs(list(new))
        # With both listed, the same command can clear up after an interruption.
        self._write_manifest(staging, [*old.items(), *new.items()])
        for name in sorted(old, key=lambda name: name not in _ENTRY_FILES):
            self._files.rm_file(self._at(name))
        for name in sorted(new, key=lambda name: name in _ENTRY_FILES):
            self._move_in(staging, name)
        self._write_manifest(staging, sorted(new.items()))

    def _refuse_theirs(self, names: list[str]) -> None:
        ours = self.ours()
        if theirs := sorted(
            name for name in names if name not in ours and self._files.exists(self._at(name))
        ):
            raise UserError(
                f"{self.name} holds {theirs[0]}, which no export wrote, or which was changed since. "
                "Nothing was replaced. Move that file away, or export to another folder."
            )

    def _write_manifest(self, staging: Path, entries: list[tuple[str, str | None]]) -> None:
        (staging / MANIFEST).write_text(json.dumps(entries))
        self._move_in(staging, MANIFEST)

    def _move_in(self, staging: Path, name: str) -> None:
        if self.in_bucket:
            self._files.put_file(str(staging / name), self._at(name))
        else:
            os.makedirs(os.path.dirname(self._at(name)), exist_ok=True)
            os.replace(staging / name, self._at(name))

    def _at(self, name: str) -> str:
        return f"{self.root}/{name}"

    @contextmanager
    def _errors(self) -> Iterator[None]:
        if self.in_bucket:
            with bucket_errors(self.name):
                yield
            return
        try:
            yield
        except OSError as error:
            raise UserError(f"Can't write to {self.name}: {error.strerror}. Give another folder.") from error


def _digest(files: Any, path: str) -> str | None:
    """Of a file's size and its two ends, which is enough to tell that it was edited or replaced."""
    if not files.isfile(path):
        return None
    size = files.size(path)
    starts = (0, max(0, size - _SAMPLED_BYTES)) if size else ()
    ends = b"".join(files.cat_file(path, start, min(size, start + _SAMPLED_BYTES)) for start in starts)
    return f"{size}:{hashlib.sha256(ends).hexdigest()[:16]}"
