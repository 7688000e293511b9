"""Locking a run's folder: one run uses it at a time, and every host of that run must see it."""

import json
import os
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import jax

from kithara_lite import storage
from kithara_lite.errors import UserError
from kithara_lite.models.stored import without_suffixes
from kithara_lite.parallel.hosts import failing_together, from_first_host, gather_from_hosts

_LEASE_RENEWAL_SECONDS = 5.0
_SHARING_PATIENCE_SECONDS = 10.0  # network file systems show a new file to other machines after a delay


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = storage.resolve(path)
        self._lock_file: os.stat_result | None = None
        self._lease_name: str | None = None
        self._is_lost = False

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Create the folder and keep other runs out of it. All hosts enter this, and leave together."""
        with ExitStack() as held:
            from_first_host(lambda: self._take(held))
            if jax.process_count() > 1:
                self._check_shared()
            yield
            gather_from_hosts(None)

    def is_ours(self) -> bool:
        """False once the folder was deleted, moved or taken by another run. Only host 0 knows."""
        if self._lock_file:
            try:
                self._is_lost |= not os.path.samestat(self._lock_file, os.stat(self.path / ".lock"))
            except OSError as error:
                self._is_lost |= isinstance(error, FileNotFoundError | NotADirectoryError)
        return not self._is_lost

    def check(self) -> None:
        """Raise if the folder is no longer ours. All hosts call this before anything large is written."""
        with failing_together():
            self._read_lease()
            if not self.is_ours():
                raise UserError(
                    f"{self.path} was deleted, moved or taken over while this run was using it. Another run "
                    "may be there now, so this one has stopped. Run the same command to start again."
                )

    def _take(self, held: ExitStack) -> None:
        self._is_lost = False
        with storage.explained(self.path, "Check your access to it, or choose another output_dir."):
            storage.retried(self.path.mkdir, parents=True, exist_ok=True)
            if storage.is_remote(self.path) or not self._lock(held):
                held.enter_context(self._lease())

    def _lock(self, held: ExitStack) -> bool:
        descriptor = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        held.callback(os.close, descriptor)
        self._lock_file = os.fstat(descriptor) if storage.lock(descriptor, self._in_use()) else None
        return self._lock_file is not None

    @contextmanager
    def _lease(self) -> Iterator[None]:
        """In place of a lock, a live run keeps rewriting a file. One that doesn't change has expired."""
        lease, released = self.path / ".lease", threading.Event()
        if found := storage.read_if_there(lease):
            for _ in range(4):
                time.sleep(_LEASE_RENEWAL_SECONDS)
                if storage.read_if_there(lease) not in (found, None):
                    raise self._in_use()

        def renew() -> None:
            while not released.wait(_LEASE_RENEWAL_SECONDS):
                with suppress(UserError):  # the next renewal makes up for it
                    if self._read_lease():
                        storage.write_whole(lease, f"{name} {uuid.uuid4().hex}")

        storage.write_whole(lease, name := uuid.uuid4().hex)
        self._lease_name = name
        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            released.set()
            renewer.join()
            with suppress(UserError), storage.explained(lease):  # left behind, it costs the next run a wait
                if self._read_lease():
                    lease.unlink(missing_ok=True)
            self._lease_name = None

    def _read_lease(self) -> bool:
        """Whether the folder is still ours. A read that fails proves nothing."""
        if self._lease_name:
            with suppress(UserError):
                found = storage.read_if_there(self.path / ".lease") or b""
                self._is_lost |= not found.startswith(self._lease_name.encode())
        return not self._is_lost

    def _in_use(self) -> UserError:
        return UserError(f"Another run is using {self.path}. Stop it first, or choose another output_dir.")

    def _check_shared(self) -> None:
        first_path, name = gather_from_hosts([os.fspath(self.path), f".shared-{uuid.uuid4().hex}"])[0]
        marker = self.path / name
        from_first_host(lambda: storage.write_whole(marker, ""))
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
    """Refuse to resume a checkpoint with other settings. Both map a user-facing name to a JSON value."""
    stored, current = json.loads(json.dumps([dict(stored), dict(current)]))  # tuples become lists
    bare = without_suffixes(current)
    changes = [
        f"  {name}: was {_shown(stored.get(name))}, is now {_shown(current.get(name))}"
        for name in {**stored, **current}
        if stored.get(name) not in (current.get(name), bare.get(name))
    ]
    if changes:
        raise UserError(
            "The output folder holds a checkpoint of another run. These have changed:\n"
            + "\n".join(changes)
            + "\nChange them back to resume it, or choose another output_dir to start afresh."
        )


def check_same_model(stored: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """The same for the model alone. An adapter trained over quantized weights may be used over whole ones."""
    stored, current = (
        {key: one[key] for key in one if key.startswith(("model", "lora")) and key != "model.quantize"}
        for one in (stored, current)
    )
    check_same_run(stored, current)


def _shown(value: Any) -> str:
    return "not set" if value is None else str(value)
