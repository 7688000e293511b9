"""Local and gs:// paths: resolving them, writing atomically, retrying, and turning their errors into ours."""

import errno
import fcntl
import logging
import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import tenacity
from etils import epath
from etils.epath.backend import fsspec_backend

from kithara_lite.console import format_bytes
from kithara_lite.errors import TemporaryError, UserError

PathLike = str | os.PathLike[str]
Result = TypeVar("Result")

ATTEMPTS = 5
RETRY_SECONDS = 1.0  # the first wait; each later one is twice as long
DRAFTS = ".partial-????????"

_OWNER = "owner"
_UPLOAD_BYTES = 64 * 2**20
_ABANDONED_SECONDS = 24 * 3600
# By name, since httpx, aiohttp, requests and google-auth share no base class, and some are optional.
_NETWORK_ERRORS = {
    "ConnectionError", "TimeoutError", "gaierror", "TransportError", "ClientConnectionError",
    "ClientPayloadError", "ChunkedEncodingError", "Timeout", "ChecksumError",
}  # fmt: skip
# TensorStore, and the Rust libraries, give the cause of an error in its text alone.
_PASSING_TEXT = re.compile(r"\b(UNAVAILABLE|DEADLINE_EXCEEDED):|All \d+ retry attempts failed")
_FULL_TEXT = re.compile("|".join(map(os.strerror, (errno.ENOSPC, errno.EDQUOT))))

# With no handler, Python would print the traceback that gcsfs logs before it raises an error.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class RemoteFile:
    """A file that is read by byte ranges, and never copied to the disk."""

    name: str
    size: int
    fetch: Callable[[int, int], bytes]  # from a start up to an end; retries, and raises our errors

    def __str__(self) -> str:
        return self.name

    def read(self, start: int, end: int) -> bytes:
        end = min(end, self.size)
        data = self.fetch(start, end) if start < end else b""
        if len(data) != max(0, end - start):
            raise TemporaryError(f"{self} gave {len(data):,} bytes for {end - start:,} asked. Try again.")
        return data


def is_remote(path: PathLike) -> bool:
    """Whether it is a URL of any kind, and so nothing on this machine."""
    return "://" in os.fspath(path)


def in_bucket(path: PathLike) -> bool:
    return os.fspath(path).startswith("gs://")


def resolve(path: PathLike) -> epath.Path:
    """A `gs://` path as it is, and a local one as an absolute path. Refuses other URLs."""
    text = os.fspath(path)
    if not is_remote(text):
        return epath.Path(os.path.abspath(os.path.expanduser(text)))
    with _needing_gcsfs(text):
        listings = fsspec_backend.fs(text).dircache
    # gcsfs would remember listings for ever, and miss what TensorStore and other hosts write.
    listings.use_listings_cache = False
    listings.clear()
    return epath.Path(text)


def filesystem(path: PathLike) -> Any:
    """The fsspec file system of a local or `gs://` path, for globs, byte ranges and streams."""
    import fsspec

    if not is_remote(path):
        return fsspec.filesystem("file", auto_mkdir=True)
    with _needing_gcsfs(path):
        return fsspec.filesystem("gs", use_listings_cache=False)


def read_if_there(path: PathLike) -> bytes | None:
    """A file's bytes, or None if there is none. Unlike `exists`, it never takes a refusal for absence."""
    with explained(path), suppress(FileNotFoundError, NotADirectoryError):
        return retried(resolve(path).read_bytes)
    return None


def write_whole(path: PathLike, content: str | bytes) -> None:
    """Replace a file so that a crash leaves the old one or the new one, never a part."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    with explained(path):
        if is_remote(path):
            retried(resolve(path).write_bytes, data)  # an object appears only when its upload is complete
        else:
            with whole(path) as file:
                file.write_bytes(data)


def write_stream(path: PathLike, pieces: Iterable[bytes | memoryview]) -> None:
    """Write a file as its pieces are made; to a bucket, with no local copy. It isn't atomic: use a draft."""
    with explained(path):
        file = filesystem(path).open(os.fspath(path), "wb", block_size=_UPLOAD_BYTES)
    try:
        for piece in pieces:
            with explained(path):  # gcsfs retries each block of the upload itself
                file.write(piece)
    except BaseException:
        with suppress(Exception):
            file.close()
        raise
    with explained(path):
        file.close()


@contextmanager
def whole(path: PathLike) -> Iterator[Path]:
    """Atomic creation: yields a path to make a local file or folder at, and moves that to `path` on success.

    A file is replaced. A folder that has files stays: of processes that race to make one, the first wins.
    """
    target = Path(path)
    with draft(target.parent) as folder:
        made = folder / target.name
        yield made
        try:
            move(made, target)
        except OSError:
            if not (made.is_dir() and target.is_dir()):
                raise


@contextmanager
def draft(home: PathLike) -> Iterator[Path]:
    """A temporary hidden folder inside the local folder `home`. Those left by dead processes are deleted."""
    os.makedirs(home, exist_ok=True)
    clear_drafts(home)
    with tempfile.TemporaryDirectory("", DRAFTS.rstrip("?"), home, ignore_cleanup_errors=True) as folder:
        Path(folder, "files").mkdir()
        with open(Path(folder, _OWNER), "wb", buffering=0) as owner:
            with suppress(OSError):  # where there are no locks, the draft goes by its age
                fcntl.flock(owner, fcntl.LOCK_EX)
                owner.write(socket.gethostname().encode())
            yield Path(folder, "files")


def clear_drafts(home: PathLike) -> None:
    """Delete the drafts that killed processes left in a local folder."""
    for folder in Path(home).glob(DRAFTS):
        with suppress(OSError):
            if _is_abandoned(folder):
                shutil.rmtree(folder)


def lock(descriptor: int, if_taken: UserError) -> bool:
    """Lock an open file until it is closed or the process dies. False if the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise if_taken from None
    except OSError:
        return False
    return True


def sync(made: Path) -> None:
    """Wait until a local file, or a folder's files, are on the disk."""
    for file in filter(Path.is_file, (made, *made.rglob("*"))):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())


def move(made: Path, target: PathLike) -> None:
    """Rename a local file or folder once its bytes are on the disk, so that a power cut leaves no part."""
    sync(made)
    os.makedirs(Path(target).parent, exist_ok=True)
    os.replace(made, target)


def free_bytes(folder: PathLike) -> int:
    """The room on the disk that holds a local folder, or would hold it."""
    path = Path(folder).absolute()
    return shutil.disk_usage(next(filter(os.path.exists, (path, *path.parents)))).free


def check_room(folder: PathLike, needed: int, what: str, advice: str) -> None:
    if needed > (free := free_bytes(folder)):
        raise UserError(
            f"{what} takes {format_bytes(needed)}, and the disk of {folder} has {format_bytes(free)} free. "
            f"Make room, or {advice}."
        )


def retried(function: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    """Call a function, and again while it fails in a way that may pass. Raises its last error as it is."""
    return retrying(may_pass)(function, *arguments, **options)


def retrying(should_retry: Callable[[BaseException], bool]) -> tenacity.Retrying:
    """Exponential backoff. A TemporaryError has had its retries already."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(should_retry)
        & tenacity.retry_if_not_exception_type(TemporaryError),
        wait=tenacity.wait_exponential(RETRY_SECONDS) + tenacity.wait_random(0, RETRY_SECONDS),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        reraise=True,
    )


def may_pass(error: BaseException) -> bool:
    """Whether an error is temporary: the network failed or a server was busy, as opposed to a refusal."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if isinstance(error, UserError) or not isinstance(error, Exception) or "OfflineModeIsEnabled" in kinds:
        return isinstance(error, TemporaryError)
    if status := http_status(error):
        return status in (408, 429) or status >= 500
    if kinds & _NETWORK_ERRORS or _PASSING_TEXT.search(str(error)):
        return "CERTIFICATE_VERIFY_FAILED" not in str(error)
    return error.__cause__ is not None and may_pass(error.__cause__)


def http_status(error: BaseException) -> int | None:
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)
    return status if isinstance(status, int) and status >= 400 else None


@contextmanager
def explained(place: PathLike, advice: str = "Check the path and its permissions.") -> Iterator[None]:
    """Turn the errors of a disk or a bucket into ours. `advice` is the fix for a local path that fails."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # a bucket's client passes on the errors of its HTTP and sign-in libraries
        cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        if full := _FULL_TEXT.search(str(error)):
            raise UserError(
                f"Can't write {place}: the disk is full ({full[0]}). Make room, or use another disk."
            ) from error
        if is_remote(place) and may_pass(error):
            raise TemporaryError(f"Can't reach {place}: {cause}\nThis may pass: try again.") from error
        if is_remote(place) and isinstance(error, FileNotFoundError):
            raise UserError(f"There is no {place}. Check the names of the bucket and the folder.") from error
        if is_remote(place):
            advice = "Check your access, or run `gcloud auth application-default login`."
        elif not isinstance(error, OSError):
            raise
        raise UserError(f"Can't use {place}: {cause.rstrip('.')}. {advice}") from error


def _is_abandoned(folder: Path) -> bool:
    """Whether a draft's process is dead: by its lock on this machine, and by its age for another machine."""
    with suppress(FileNotFoundError), open(folder / _OWNER, "r+b") as owner:
        if owner.read() == socket.gethostname().encode():
            fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    touched = max(path.stat().st_mtime for path in (folder, *folder.rglob("*")))
    return time.time() - touched > _ABANDONED_SECONDS


@contextmanager
def _needing_gcsfs(url: PathLike) -> Iterator[None]:
    if not in_bucket(url):
        raise UserError(f"Can't use {url}: only local paths and gs:// are supported.")
    try:
        yield
    except ImportError as error:
        raise UserError(f"{url} needs the gcs extra: pip install 'kithara-lite[gcs]'") from error
