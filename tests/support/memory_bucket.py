"""A gs:// bucket held in memory, for code that goes through etils and for code that uses fsspec."""

import os
import uuid

import fsspec
from etils import epath
from etils.epath import backend, gpath
from fsspec.implementations.memory import MemoryFileSystem


def memory_bucket(monkeypatch):
    """An empty gs:// folder that, like a real one, can't be appended to."""

    def open_object(path, mode):
        assert "a" not in mode
        return memory.open(os.fspath(path), mode)

    memory, real = fsspec.filesystem("memory"), fsspec.filesystem
    monkeypatch.setattr(
        fsspec, "filesystem", lambda kind, **options: memory if kind == "gs" else real(kind, **options)
    )
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: memory)
    monkeypatch.setattr(backend.fsspec_backend, "open", open_object)
    return epath.Path(f"gs://{uuid.uuid4().hex}/run")


def bucket_in_memory(monkeypatch):
    """Makes gs:// an empty file system in memory, which it returns."""

    class Bucket(MemoryFileSystem):
        cachable = False

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

        def get_file(self, source, target, **options):
            """As gcsfs does, it leaves no local file after a failure."""
            if not self.exists(source) and os.path.exists(target):
                os.remove(target)
            return super().get_file(source, target, **options)

    monkeypatch.setattr(Bucket, "store", {})
    monkeypatch.setattr(Bucket, "pseudo_dirs", [""])
    bucket, real = Bucket(), fsspec.filesystem
    monkeypatch.setattr(
        fsspec, "filesystem", lambda kind, **options: bucket if kind == "gs" else real(kind, **options)
    )
    return bucket
