"""A run's folder belongs to one run, which every host can see, and to one process at a time."""

import fcntl
import os
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import jax
from etils import epath

from kithara_lite.errors import UserError
from kithara_lite.parallel.hosts import failing_together, from_first_host, gather_from_hosts
from kithara_lite.reporting.files import is_remote

_LEASE_RENEWAL_SECONDS = 5.0
_SHARING_PATIENCE_SECONDS = 10.0  # network file systems show a new file to other machines after a delay


def resolve_folder(path: str | os.PathLike[str]) -> epath.Path:
    """A `gs://` folder as it is, and a local one as an absolute path."""
    text = os.fspath(path)
    if not is_remote(text):
        return epath.Path(os.path.abspath(os.path.expanduser(text)))
    if not text.startswith("gs://"):
        raise UserError(f"Can't write to {text}. Use a local folder or a gs:// one.")
    folder = epath.Path(text)
    if client_for := getattr(folder._backend, "fs", None):
        try:
            # gcsfs would remember listings for ever, and miss what TensorStore and other hosts write.
            listings = client_for(text).dircache
        except ImportError as error:
            raise UserError(f"{text} needs gcsfs. Run: pip install 'kithara-lite[gcs]'") from error
        listings.use_listings_cache = False
        listings.clear()
    return folder


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = resolve_folder(path)

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Create the folder and keep other runs out of it. All hosts enter this, and leave together."""
        with ExitStack() as held:
            from_first_host(lambda: self._take(held))
            if jax.process_count() > 1:
                self._check_shared()
            yield
            gather_from_hosts(None)

    def _take(self, held: ExitStack) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if is_remote(self.path) or not self._lock(held):
                held.enter_context(self._lease())
        except UserError:
            raise
        except Exception as error:  # a bucket's client has error types of its own
            raise UserError(
                f"Can't write to {self.path}: {error}. Check your access to it, or choose another output_dir."
            ) from error

    def _lock(self, held: ExitStack) -> bool:
        """Take a lock that the system drops when the process dies. False if the file system has none."""
        descriptor = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        held.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._in_use() from None
        except OSError:
            return False
        return True

    @contextmanager
    def _lease(self) -> Iterator[None]:
        """Without locks, a live run keeps rewriting a file. One that stays the same is a dead run's."""
        lease, released = self.path / ".lease", threading.Event()
        with suppress(FileNotFoundError):
            found = lease.read_text()
            for _ in range(4):
                time.sleep(_LEASE_RENEWAL_SECONDS)
                if lease.read_text() != found:
                    raise self._in_use()

        def renew() -> None:
            while not released.wait(_LEASE_RENEWAL_SECONDS):
                with suppress(Exception):  # the next renewal makes up for it
                    lease.write_text(uuid.uuid4().hex)

        lease.write_text(uuid.uuid4().hex)
        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            released.set()
            renewer.join()
            lease.unlink(missing_ok=True)

    def _in_use(self) -> UserError:
        return UserError(f"Another run is using {self.path}. Stop it first, or choose another output_dir.")

    def _check_shared(self) -> None:
        first_path, name = gather_from_hosts([os.fspath(self.path), f".shared-{uuid.uuid4().hex}"])[0]
        marker = self.path / name
        from_first_host(marker.touch)
        deadline = time.monotonic() + _SHARING_PATIENCE_SECONDS
        same_path = first_path == os.fspath(self.path)
        try:
            with failing_together():
                while not (same_path and marker.exists()):
                    if not same_path or time.monotonic() > deadline:
                        raise UserError(
                            f"The hosts don't share output_dir: {self.path} on host {jax.process_index()} is "
                            f"not the folder {first_path} of host 0. Use gs://, or a file system that all "
                            "hosts mount at one path."
                        )
                    time.sleep(0.5)
        finally:
            if jax.process_index() == 0:
                marker.unlink()


def check_same_run(stored: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Refuse to resume a run as another. Both are flat: the name that a user knows -> a JSON value."""
    changes = [
        f"  {name}: was {_shown(stored.get(name))}, is now {_shown(current.get(name))}"
        for name in {**stored, **current}
        if _as_stored(stored.get(name)) != _as_stored(current.get(name))
    ]
    if changes:
        raise UserError(
            "The output folder holds a checkpoint of another run. These have changed:\n"
            + "\n".join(changes)
            + "\nChange them back to resume it, or choose another output_dir to start afresh."
        )


def _as_stored(value: Any) -> Any:
    return [_as_stored(item) for item in value] if isinstance(value, list | tuple) else value


def _shown(value: Any) -> str:
    return "not set" if value is None else str(_as_stored(value))
