"""An export's folder. Files are staged and then moved in, and only an earlier export's are ever replaced."""

import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from kithara_lite import storage
from kithara_lite.console import say
from kithara_lite.errors import TemporaryError, UserError
from kithara_lite.formats.tensors import INDEX, DamagedFile, read_header
from kithara_lite.storage import PathLike, RemoteFile, retried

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
_ADVICE = "Give another folder to export to."


@dataclass(frozen=True)
class Staging:
    """Where an export's files are made. For a local export, the two folders are one."""

    local: Path  # for small files, and for libraries that write only to a disk
    streamed: str  # for files written as a stream; beside the export, so in its bucket if it has one

    def reserve(self, folder: PathLike, size: int) -> None:
        if not storage.is_remote(folder):
            advice = "export elsewhere; a Hugging Face model goes to a gs:// folder without using the disk"
            storage.check_room(Path(folder).parents[1], size, "The export", advice)


class Destination:
    """A local or gs:// folder, which may hold an earlier export and files of the user's."""

    def __init__(self, folder: PathLike) -> None:
        self.name = os.fspath(folder)
        self.in_bucket = storage.in_bucket(folder)
        if storage.is_remote(folder) and not self.in_bucket:
            raise UserError(f"Can't export to {self.name}. Give a local folder or a gs:// one.")
        self.root = self.name.rstrip("/") if self.in_bucket else os.path.realpath(os.path.expanduser(folder))
        self._files = storage.filesystem(self.root)

    def check(self) -> None:
        """Refuse a folder that holds a model which isn't an export of ours."""
        with self._errors():
            if self._open(self.root):
                raise UserError(f"{self.name} is a file. Give a folder to export to.")
            self._refuse_theirs(
                [one for one in self._names() if any(fnmatchcase(one, kind) for kind in _MODEL_FILES)]
            )

    def is_whole(self) -> bool:
        """Whether an export was completed here, with no file gone or truncated since. Edits are fine."""
        with self._errors():
            listed = self._listed()
            # Halfway through replacing an export, the manifest lists the files of both.
            if len(dict(listed)) < len(listed) or set(self._names()).isdisjoint(_ENTRY_FILES):
                return False
            files = [(self._open(self._at(name)), digest) for name, digest in listed if name != MODEL_CARD]
            return all(file and not _is_cut_off(file, digest) for file, digest in files)

    def ours(self) -> dict[str, str]:
        """The files that an export wrote here and that nobody has edited since, with their digests."""
        with self._errors():
            return {
                name: digest
                for name, digest in self._listed()
                if (file := self._open(self._at(name)))
                and (_digest(file) == digest or _is_cut_off(file, digest))
            }

    @contextmanager
    def staged(self) -> Iterator[Staging]:
        """Empty folders, whose files become the export if the block succeeds."""
        self.check()
        # Inside an existing folder, since it may be a mount point or have a read-only parent.
        home = self.root if os.path.isdir(self.root) else os.path.dirname(self.root)
        home = tempfile.gettempdir() if self.in_bucket else home
        with storage.explained(home if self.in_bucket else self.name, _ADVICE), ExitStack() as drafts:
            if not self.in_bucket:
                storage.clear_drafts(os.path.dirname(self.root))
            local = drafts.enter_context(storage.draft(home))
            streamed = drafts.enter_context(self._bucket_draft()) if self.in_bucket else str(local)
            yield Staging(local, streamed)
            with self._errors():
                self._commit(local, streamed)

    @contextmanager
    def _bucket_draft(self) -> Iterator[str]:
        """A staging folder in the bucket. With no locks, the later of two exports at once wins."""
        with self._errors():
            for name in self._names():
                if fnmatchcase(name, storage.DRAFTS):
                    self._remove_draft(self._at(name))
        draft = self._at(storage.DRAFTS.replace("?" * 8, uuid.uuid4().hex[:8]))
        try:
            with self._errors():  # a mark that is deleted first, and so shows that the draft is intact
                retried(self._files.pipe_file, f"{draft}/{MANIFEST}", b"[]")
            yield draft
        finally:
            with suppress(Exception):  # the next export clears it
                self._remove_draft(draft)

    def _remove_draft(self, draft: str) -> None:
        for path in sorted(retried(self._files.find, draft), key=lambda path: not path.endswith(MANIFEST)):
            self._remove(path)

    def _commit(self, local: Path, draft: str) -> None:
        if self.in_bucket:  # first, so that no upload is left to fail once the earlier export is gone
            for path in filter(Path.is_file, local.rglob("*")):
                retried(self._files.put_file, str(path), f"{draft}/{path.relative_to(local).as_posix()}")
        start = len(draft.removeprefix("gs://").lstrip("/")) + 1
        files = {path.lstrip("/")[start:]: self._open(path) for path in retried(self._files.find, draft)}
        if self.in_bucket and not (files.pop(MANIFEST, None) and all(files.values())):
            raise UserError(f"Another export to {self.name} began meanwhile. This one replaced nothing.")
        new, old = {name: _digest(file) for name, file in files.items() if file}, self.ours()
        if not self.in_bucket and not os.path.exists(self.root):
            (local / MANIFEST).write_text(json.dumps(sorted(new.items())))
            storage.move(local, self.root)
            return
        if MODEL_CARD not in old and self._open(self._at(MODEL_CARD)) and new.pop(MODEL_CARD, None):
            say(f"Kept your own {MODEL_CARD} in {self.name}.")
        self._refuse_theirs(list(new))
        if not self.in_bucket:
            storage.sync(local)
        # With both listed, the same command can clear up after an interruption.
        self._write_manifest([*old.items(), *new.items()])
        for name in sorted(old, key=lambda name: name not in _ENTRY_FILES):
            self._remove(self._at(name))
        for name in sorted(new, key=lambda name: name in _ENTRY_FILES):
            if self.in_bucket:  # a copy within a bucket moves no bytes
                retried(self._files.cp_file, f"{draft}/{name}", self._at(name))
            else:
                storage.move(local / name, self._at(name))
        self._write_manifest(sorted(new.items()))

    def _refuse_theirs(self, names: list[str]) -> None:
        ours = self.ours()
        if theirs := sorted(name for name in names if name not in ours and self._info(self._at(name))):
            raise UserError(
                f"{self.name} holds {theirs[0]}, which no export wrote, or which was changed since. "
                "Nothing was replaced. Move that file away, or export to another folder."
            )

    def _listed(self) -> list[tuple[str, str]]:
        manifest = self._open(self._at(MANIFEST))
        text = manifest.read(0, manifest.size) if manifest else b"[]"
        try:
            listed = [(str(name), str(digest)) for name, digest in json.loads(text)]
        except (ValueError, TypeError):
            return []
        return [(name, digest) for name, digest in listed if ".." not in name.split("/")]

    def _write_manifest(self, entries: list[tuple[str, str]]) -> None:
        if self.in_bucket:
            retried(self._files.pipe_file, self._at(MANIFEST), json.dumps(entries).encode())
        else:
            storage.write_whole(self._at(MANIFEST), json.dumps(entries))

    def _names(self) -> list[str]:
        try:
            return [os.path.basename(one.rstrip("/")) for one in retried(self._files.ls, self.root, False)]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _info(self, path: str) -> dict[str, Any]:
        """fsspec's own `isfile` and `exists` would take a refusal, or a busy server, for absence."""
        try:
            return retried(self._files.info, path)
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def _open(self, path: str) -> RemoteFile | None:
        def fetch(start: int, end: int) -> bytes:
            with self._errors():
                return retried(self._files.cat_file, path, start, end)

        info = self._info(path)
        return RemoteFile(path, info["size"], fetch) if info.get("type") == "file" else None

    def _remove(self, path: str) -> None:
        with suppress(FileNotFoundError):  # an attempt whose answer was lost may have done it
            retried(self._files.rm_file, path)

    def _at(self, name: str) -> str:
        return f"{self.root}/{name}"

    def _errors(self) -> AbstractContextManager[None]:
        return storage.explained(self.name, _ADVICE)


def push_to_hub(folder: PathLike, repo_id: str) -> str:
    """Upload an export, without any other files in its folder. A new repository is private. Gives its URL."""
    destination = Destination(folder)
    if destination.in_bucket:
        raise UserError(f"Can't push from {destination.name}. Export to a local folder to push it.")
    destination.check()
    if not (names := list(destination.ours())):
        raise UserError(f"{destination.name} holds no export to push.")
    api = hub.HfApi()
    try:
        url = storage.retried(api.create_repo, repo_id.removeprefix("hf://"), private=True, exist_ok=True)
        storage.retried(
            api.upload_folder,
            repo_id=url.repo_id,
            folder_path=destination.root,
            allow_patterns=[*names, MODEL_CARD],
            # Weights left by an earlier push, sharded differently, could be loaded in place of these.
            delete_patterns=["model*.safetensors"] if INDEX in names else None,
            commit_message="Upload a fine-tune made with kithara-lite",
        )
    except Exception as error:  # the client's HTTP library, and so its errors, differ by version
        raise (TemporaryError if storage.may_pass(error) else UserError)(
            f"Can't push to {repo_id}: {str(error).strip()}\nThe export is whole in {destination.name}. "
            "Check the network and the name, and log in with `hf auth login` and a token that may write."
        ) from error
    return str(url)


def _digest(file: RemoteFile) -> str:
    """A hash of a file's size and its two ends, which is enough to tell that it was edited or replaced."""
    starts = (0, max(0, file.size - _SAMPLED_BYTES))
    ends = b"".join(file.read(start, start + _SAMPLED_BYTES) for start in starts)
    return f"{file.size}:{hashlib.sha256(ends).hexdigest()[:16]}"


def _is_cut_off(file: RemoteFile, digest: str) -> bool:
    """Whether a file was truncated, not edited: it is shorter than written, and invalid in its format."""
    written = digest.partition(":")[0]
    if not written.isdecimal() or file.size >= int(written):
        return False
    try:
        if file.name.endswith(".safetensors") and file.read(8, 9) == b"{":
            read_header(file)
        elif file.name.endswith(".json") and file.read(0, 1) == b"{":
            text = file.read(0, file.size)
            if not text.rstrip().endswith(b"\n}"):  # else it has its end, and a mistake of the user's
                json.loads(text)
    except (DamagedFile, json.JSONDecodeError, UnicodeDecodeError):
        return True
    return file.size == 0
