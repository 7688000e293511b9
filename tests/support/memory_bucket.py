"""A gs:// bucket held in memory."""

import os
import uuid

import fsspec
from etils import epath
from etils.epath import backend, gpath


def memory_bucket(monkeypatch):
    """An empty gs:// folder that, like a real one, can't be appended to."""

    def open_object(path, mode):
        assert "a" not in mode
        return memory.open(os.fspath(path), mode)

    memory = fsspec.filesystem("memory")
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: memory)
    monkeypatch.setattr(backend.fsspec_backend, "open", open_object)
    return epath.Path(f"gs://{uuid.uuid4().hex}/run")
