"""The places that a model's files come from: a local folder, a bucket, or the Hugging Face hub."""

import difflib
import hashlib
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from kithara_lite import storage
from kithara_lite.console import format_bytes, say
from kithara_lite.errors import TemporaryError, UserError
from kithara_lite.locations import CACHE_ADVICE, cache_folder
from kithara_lite.storage import RemoteFile, Result

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_TIMEOUT_SECONDS = 30
_REQUESTS_AT_ONCE = 16
_LINK_SECONDS = 300  # the hub's signed links expire
_LARGEST_JSON = 64 * 2**20
_CACHE_FRACTION = 1 / 3  # of the free disk, which must also take the run's checkpoints and its export


def requested_together(request: Callable[[Any], Result], items: Iterable[Any]) -> list[Result]:
    """Make the requests in parallel threads, since reading a remote file is mostly waiting."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(request, items))


class Folder:
    """A local folder. The subclasses copy a file to `path` when it is first asked for."""

    hub_id: str | None = None

    def __init__(self, label: str, path: Path, names: set[str], fixed: bool = False) -> None:
        """`fixed` says that whatever is at `path` never changes, as in a cache that is kept by version."""
        self.label = label
        self.path = path
        self.names = names
        self._fixed = fixed

    def version(self) -> str:
        """Text that changes when any of the files does."""
        files = [] if self._fixed else [self.path / name for name in sorted(self.names)]
        stamps = [
            (file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()
        ]
        return f"{self.path.resolve()} {stamps}"

    def fetch(self, name: str) -> Path:
        if name not in self.names:
            raise self.lacks(name)
        if not (self.path / name).is_file():
            self.download(name)
        return self.path / name

    def open_weights(self, names: Sequence[str]) -> list[Path | RemoteFile]:
        """Open large files, of which a host may need only parts. Remote ones are cached if they fit."""
        return [self.fetch(name) for name in names]

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.fetch(name)
        if path.stat().st_size > _LARGEST_JSON:
            raise UserError(f"{self.label}/{name} is over 64 MiB, too large to be what its name says.")
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError, OSError) as error:
            raise UserError(f"{self.label}/{name} can't be read as JSON: {error}") from error
        if not isinstance(content, dict):
            raise UserError(f"{self.label}/{name} must hold a JSON object.")
        return content

    def lacks(self, what: str) -> UserError:
        return UserError(f"{self.label} has no {what}. Give a folder or a hub id that holds the whole model.")

    def download(self, name: str) -> None:
        raise self.lacks(name)


class _RemoteFolder(Folder):
    def open_weights(self, names: Sequence[str]) -> list[Path | RemoteFile]:
        if lacking := [name for name in names if name not in self.names]:
            raise self.lacks(lacking[0])
        missing = [name for name in names if not (self.path / name).is_file()]
        remote = dict(zip(missing, requested_together(self._open, missing), strict=True))
        size, free = sum(file.size for file in remote.values()), storage.free_bytes(self.path)
        in_pod = "jax" in sys.modules and sys.modules["jax"].process_count() > 1  # each host needs a part
        if not remote or (not in_pod and size <= free * _CACHE_FRACTION):
            return super().open_weights(names)
        say(
            f"Reading {self.label} ({format_bytes(size)}) straight into memory, with no copy on the disk "
            f"({format_bytes(free)} free)."
        )
        return [remote.get(name, self.path / name) for name in names]

    def download(self, name: str) -> None:
        file = self._open(name)
        storage.check_room(self.path, file.size, file.name, "move the cache (cache_dir, or HF_HOME)")
        self._copy(name)

    def _open(self, name: str) -> RemoteFile:
        raise NotImplementedError

    def _copy(self, name: str) -> None:
        raise NotImplementedError


class _Bucket(_RemoteFolder):
    def __init__(self, url: str, cache_dir: str | None) -> None:
        self._files = storage.filesystem(url)
        with storage.explained(url):
            listing = storage.retried(self._files.find, url, maxdepth=3, detail=True)
            if not listing:
                raise FileNotFoundError(url)
        start = len(url.removeprefix("gs://")) + 1
        self._entries = {
            path.lstrip("/")[start:]: entry for path, entry in listing.items() if ".." not in path.split("/")
        }
        versions = sorted(
            (name, (entry["size"], str(entry.get("generation") or entry.get("created"))))
            for name, entry in self._entries.items()
        )
        key = hashlib.sha256(repr((url, versions)).encode()).hexdigest()[:16]
        super().__init__(url, cache_folder(cache_dir) / "models" / key, set(self._entries), fixed=True)

    def _open(self, name: str) -> RemoteFile:
        url, entry = f"{self.label}/{name}", self._entries[name]

        def fetch(start: int, end: int) -> bytes:
            with storage.explained(url):
                try:  # by generation, so that a file replaced meanwhile is never mixed with the old one
                    return storage.retried(
                        self._files.cat_file, url, start, end, generation=entry.get("generation")
                    )
                except FileNotFoundError as error:
                    raise UserError(f"{url} was replaced or deleted while in use. Put it back.") from error

        return RemoteFile(url, entry["size"], fetch)

    def _copy(self, name: str) -> None:
        url = f"{self.label}/{name}"
        with (
            storage.explained(self.path, CACHE_ADVICE),
            storage.whole(self.path / name) as copy,
            storage.explained(url),
        ):
            storage.retried(self._files.get_file, url, str(copy))


class _HubRepository(_RemoteFolder):
    """One commit of a repository, in the hub's own cache. Without the hub, it is what that cache holds."""

    def __init__(self, repo_id: str, revision: str | None, first_file: str) -> None:
        self.hub_id = repo_id
        self._failure: Exception | None = None
        cached = None

        def ask() -> tuple[str, set[str]]:
            try:
                listing = hub.HfApi().model_info(repo_id, revision=revision, timeout=_HUB_TIMEOUT_SECONDS)
                names = {file.rfilename for file in listing.siblings or ()}
                if first_file not in names:
                    raise Folder(repo_id, Path(), names).lacks(first_file)
                # Asking by the revision's name leaves the reference that a later offline run follows.
                return hub.hf_hub_download(repo_id, first_file, revision=revision), names
            except UserError:
                raise
            except Exception as error:
                if not isinstance(cached, str):
                    if _similar_folder(Path(repo_id)):  # a mistyped folder, which no retry would mend
                        raise UserError(str(_hub_failure(repo_id, error))) from error
                    raise
                names = _listing(Path(cached).parent)
                # With no network at all, or with the weights at hand, waiting would gain nothing.
                is_busy = storage.may_pass(error) and not type(error).__name__.startswith("Connect")
                if is_busy and not any(one.endswith(".safetensors") for one in names):
                    raise
                self._failure = error
                return cached, names

        with _hub_errors(repo_id):
            cached = hub.try_to_load_from_cache(repo_id, first_file, revision=revision)
            first, names = storage.retried(ask)
        super().__init__(repo_id, Path(first).parent, names, fixed=True)

    def lacks(self, what: str) -> UserError:
        if self._failure is None:
            return super().lacks(what)
        failure = _hub_failure(self.label, self._failure)
        return type(failure)(f"The cached copy has no {what}. {failure}")

    def _open(self, name: str) -> RemoteFile:
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

        url = hub.hf_hub_url(self.label, name, revision=self.path.name)

        # Ranges go to the server that the hub redirects to, which spares the hub's limit on requests.
        # The client's own Accept header would ask for a description in place of that redirect.
        @lru_cache(maxsize=1)
        def locate(period: float) -> Any:
            return hub.get_hf_file_metadata(url, timeout=_HUB_TIMEOUT_SECONDS, headers={"Accept": "*/*"})

        def get(start: int, end: int) -> bytes:
            link = locate(time.monotonic() // _LINK_SECONDS).location
            is_hub = link.split("/")[:3] == url.split("/")[:3]  # no other server may see the token
            headers = build_hf_headers(token=None if is_hub else False)
            headers |= {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
            with get_session().stream("GET", link, headers=headers, timeout=_HUB_TIMEOUT_SECONDS) as response:
                hf_raise_for_status(response)
                if response.status_code != 206:
                    raise UserError(
                        f"The hub sends {self.label}/{name} only whole. Download the model to a larger disk "
                        "or copy it to a bucket, and name that instead."
                    )
                return response.read()

        def fetch(start: int, end: int) -> bytes:
            with _hub_errors(self.label):
                return storage.retried(get, start, end)

        with _hub_errors(self.label):
            size = storage.retried(locate, time.monotonic() // _LINK_SECONDS).size
        return RemoteFile(f"{self.label}/{name}", size or 0, fetch)

    def _copy(self, name: str) -> None:
        with _hub_errors(self.label):
            storage.retried(hub.hf_hub_download, self.label, name, revision=self.path.name)


def open_folder(
    name: str, first_file: str, revision: str | None = None, cache_dir: str | None = None
) -> Folder:
    """The folder, bucket or hub repository called `name`, which is expected to hold `first_file`."""
    path, repo_id = Path(os.path.expanduser(name)), name.removeprefix("hf://")
    if not os.path.isdir(path) and _HUB_ID.fullmatch(repo_id) and not os.path.isfile(path):
        return _HubRepository(repo_id, revision, first_file)
    if revision is not None:
        raise UserError(f"model.revision is {revision}, but {name} is no hub model. Remove the revision.")
    if storage.in_bucket(name):
        return _Bucket(name.rstrip("/"), cache_dir)
    if os.path.isfile(path):
        raise UserError(f"{name} is a file. Give the folder that holds {first_file} and the weights.")
    if not os.path.isdir(path):
        raise UserError(
            f"There is no folder {name}.{_similar_folder(path)} "
            "Give a folder, a hub id such as google/gemma-2-2b, a gs:// folder or a KerasHub preset."
        )
    try:
        return Folder(name, path, _listing(path))
    except OSError as error:
        raise UserError(f"Can't read the folder {name}: {error.strerror}.") from error


@contextmanager
def _hub_errors(repo_id: str) -> Iterator[None]:
    with storage.explained("the hub's cache", "Set HF_HOME to a folder that you can write."):
        try:
            yield
        except Exception as error:  # the client's HTTP library, and so its errors, differ by version
            is_the_disk = getattr(error, "errno", None) and not storage.may_pass(error)
            if isinstance(error, UserError) or is_the_disk:
                raise
            raise _hub_failure(repo_id, error) from error


def _hub_failure(repo_id: str, error: Exception) -> UserError:
    from huggingface_hub import errors

    status = storage.http_status(error)
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    licence = f"accept its licence at https://huggingface.co/{repo_id}, then {log_in}"
    no_folder = f"There is no folder {repo_id}.{_similar_folder(Path(repo_id))}"
    if isinstance(error, errors.GatedRepoError):
        cause = f"{repo_id} is gated: {licence}."
    elif isinstance(error, errors.RevisionNotFoundError):
        cause = f"{repo_id} has no such revision. Check model.revision."
    elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
        cause = (
            f"{no_folder} The hub has no such model either. Check the spelling; if it is private, {log_in}."
        )
    elif status in (401, 403):
        cause = f"{no_folder} The hub refused access to {repo_id} (HTTP {status}). If it is gated, {licence}."
    else:
        cause = (
            f"Can't download {repo_id} from the hub: {str(error).strip().partition(chr(10))[0]}\n{no_folder} "
            f"Check the network, HF_ENDPOINT and HF_HUB_OFFLINE. If the model is gated, {licence}."
        )
    kind = TemporaryError if storage.may_pass(error) else UserError
    return kind(f"{cause} Or give a local folder that holds the model.")


def _listing(path: Path) -> set[str]:
    nested = [*path.glob("additional_chat_templates/*"), *path.glob("assets/*/*")]
    return {*os.listdir(path), *(file.relative_to(path).as_posix() for file in nested)}


def _similar_folder(path: Path) -> str:
    try:
        siblings = [entry.name for entry in os.scandir(path.parent) if entry.is_dir()]
    except (OSError, ValueError):
        return ""
    return "".join(
        f" Did you mean {path.parent / one}?" for one in difflib.get_close_matches(path.name, siblings, 1)
    )
