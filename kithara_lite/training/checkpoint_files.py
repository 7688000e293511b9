"""One checkpoint on disk: an Orbax checkpoint in a folder named after its step.

It holds one flat dict of arrays, `weights.NAME`, `optimizer.PATH`, `step` and so on. Its custom metadata is
our record: `format`, `notes`, `eval_loss`, and `arrays`, which gives each array's type and checksum.
"""

import functools
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath

from kithara_lite.errors import UserError
from kithara_lite.reporting.files import is_remote, write_whole

FORMAT_VERSION = 1
_METADATA = "_CHECKPOINT_METADATA"
_COMMIT_MARK = "commit_success.txt"
_OUR_ENTRIES = {"state", "orbax.checkpoint", _METADATA, f".{_METADATA}.partial", _COMMIT_MARK}
_STEP_FOLDER = re.compile(r"([0-9]+)(\.orbax-checkpoint-tmp.*)?")

Arrays = dict[str, Any]
Record = dict[str, Any]


class DamagedCheckpoint(Exception):
    """The files are not as they were written."""


def flatten(tree: Any) -> Arrays:
    """Name each leaf by its path, so that the stored names don't depend on Python classes."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def list_folders(root: epath.Path) -> tuple[dict[int, epath.Path], list[epath.Path]]:
    """The committed checkpoints by step, and what interrupted saves left. Other folders are not ours."""
    committed, unfinished = {}, []
    for folder in root.iterdir() if root.is_dir() else ():
        match = _STEP_FOLDER.fullmatch(folder.name)
        if not match or not folder.is_dir():
            continue
        entries = {entry.name for entry in folder.iterdir()}
        if not (match[2] or _METADATA in entries or entries <= _OUR_ENTRIES):
            continue
        # A local checkpoint is committed by renaming it. A bucket has no renaming, and uses a mark.
        if match[2] or (is_remote(root) and _COMMIT_MARK not in entries):
            unfinished.append(folder)
        else:
            committed[int(match[1])] = folder
    return committed, unfinished


def read_record(folder: epath.Path) -> Record:
    try:
        record = json.loads((folder / _METADATA).read_text())["custom_metadata"]
        version = (record or {}).get("format")
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DamagedCheckpoint(f"its {_METADATA} is missing or unreadable") from error
    if version != FORMAT_VERSION:
        raise UserError(
            f"The checkpoint {folder} has format {version}, and this version of kithara-lite reads format "
            f"{FORMAT_VERSION}. Use the program that wrote it, or choose another folder."
        )
    return record


def replace_record(folder: epath.Path, record: Record) -> None:
    metadata = json.loads((folder / _METADATA).read_text()) | {"custom_metadata": record}
    write_whole(folder / _METADATA, json.dumps(metadata))


def remove(folder: epath.Path) -> None:
    for name in (_COMMIT_MARK, _METADATA):  # first, so that half a checkpoint never looks whole
        (folder / name).unlink(missing_ok=True)
    folder.rmtree(missing_ok=True)


def describe(arrays: Arrays) -> dict[str, dict[str, Any]]:
    """Each array's type and checksum. Orbax alone would load an array with a flipped bit."""
    offloaded = {name for name, array in arrays.items() if array.sharding.memory_kind == "pinned_host"}
    sums = _checksums({name: array for name, array in arrays.items() if name not in offloaded})
    for name in sorted(offloaded):  # one at a time, since together they may not fit on the devices
        sums[name] = _checksums(
            jax.device_put(arrays[name], arrays[name].sharding.with_memory_kind("device"))
        )
    sums = jax.device_get(sums)
    return {name: {"type": type_of(array), "checksum": int(sums[name])} for name, array in arrays.items()}


def type_of(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}"


@jax.jit
def _checksums(arrays: Any) -> Any:
    """Sums of bit patterns. Integers wrap around, so a sum is the same however the array is sharded."""

    def checksum(array: jax.Array) -> jax.Array:
        bits = array.view(f"uint{8 * min(array.dtype.itemsize, 4)}")
        return jnp.sum(bits, dtype=jnp.uint32)

    return jax.tree.map(checksum, arrays)


def start_writing(folder: epath.Path, arrays: Arrays, record: Record) -> Any:
    """Copy the arrays off the devices, and return Orbax's handle on the write. All hosts call this."""
    ocp = _orbax()
    context = ocp.Context()
    context.asynchronous.create_directories_asynchronously = False  # or a failure leaves the writers waiting
    with context:
        return ocp.save_async(folder, arrays, custom_metadata=record)


def read_arrays(folder: epath.Path, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> Arrays:
    """Read this host's shards of the wanted arrays, without waiting for other hosts."""
    ocp = _orbax()
    context = ocp.Context()
    context.pytree.loading.partial_load = True
    context.multiprocessing.primary_host = jax.process_index()
    context.multiprocessing.active_processes = {jax.process_index()}
    try:
        with context:
            return ocp.load(folder, dict(wanted), checkpointable_name="state")
    except (jax.errors.JaxRuntimeError, MemoryError):
        raise
    except Exception as error:  # Orbax and TensorStore have no common type for unreadable files
        raise DamagedCheckpoint(brief(error)) from error


def brief(error: BaseException) -> str:
    """The first cause of an error, without TensorStore's pages of context."""
    while error.__cause__:
        error = error.__cause__
    return re.split(r" \[\w+[ =]|\n", str(error))[0][:400] or type(error).__name__


@functools.cache
def _orbax() -> Any:
    from orbax.checkpoint import v1  # slow to import, and a finished run never needs it

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # it logs, with tracebacks, what it also raises
    return v1
