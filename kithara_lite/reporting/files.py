"""Writing a run's small files, on a disk or in a bucket."""

import os

from etils import epath

PathLike = str | os.PathLike[str]


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def write_whole(path: PathLike, content: str | bytes) -> None:
    """Replace a file so that a crash leaves the old one or the new one, never a part."""
    target = epath.Path(path)
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    if is_remote(path):
        target.write_bytes(data)  # an object appears only when its upload is complete
        return
    os.makedirs(target.parent, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    with open(partial, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, target)
