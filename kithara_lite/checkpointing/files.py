"""One checkpoint's files, read and written through Orbax, in version 1 of our format.

A checkpoint is an Orbax checkpoint of one flat dict of arrays, in a folder named after its step. An array's
name is its path in `TrainState`: under `weights` come the model's own names, and under `optimizer` optax's.
The custom metadata is our manifest: `format`, `notes`, `eval_loss`, and `arrays`, which gives each array's
`type` and `checksum`. With other held-out metrics than the loss, it also has `scores`.
tests/checkpointing/test_format.py pins these names, which never change.
"""

import functools
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath
from jax._src import distributed

from kithara_lite import storage
from kithara_lite.errors import TemporaryError, UserError
from kithara_lite.parallel.hosts import gather_from_hosts

VERSION = 1
_METADATA = "_CHECKPOINT_METADATA"
_COMMIT_MARK = "commit_success.txt"
_OUR_ENTRIES = {"state", "orbax.checkpoint", _METADATA, f".{_METADATA}.partial", _COMMIT_MARK}
_STEP_FOLDER = re.compile(r"([0-9]+)(\.orbax-checkpoint-tmp.*)?")
# TensorStore gives the cause in its text alone. The system's error 2 is a missing file.
_READ_ERROR = re.compile(
    r"\b(PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED|ABORTED|CANCELLED):|os_error_code='(?!2')"
)
_MISSING = (FileNotFoundError, NotADirectoryError)
_NOT_THE_FILES = (jax.errors.JaxRuntimeError, MemoryError)

Arrays = dict[str, Any]
Manifest = dict[str, Any]


def run_notes(
    identity: Mapping[str, Any], tally: Mapping[str, Any], last_step: int, model: Mapping[str, Any]
) -> dict[str, Any]:
    """The notes of a trainer's checkpoint. One of weights alone has only `model`.

    A run on the model's own answers adds `source`: a rollout batch that has updates left, or null.
    """
    return {
        "identity": identity,  # what a resumed run must share, by the names that a user knows
        "tally": tally,  # the fields of training/history.py's `Tally`
        "last_step": last_step,  # the run's planned length
        "diverged": False,  # set if the run later does, and then its learning rate may change
        "model": model,  # what it takes to use the weights without the data
    }


def flatten(tree: Any) -> dict[str, Any]:
    """Each leaf under its stored name, which is its path with dots."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


class DamagedCheckpoint(Exception):
    """The files are not as they were written."""


def list_folders(root: epath.Path) -> tuple[dict[int, epath.Path], list[epath.Path]]:
    """The committed checkpoints by step, and what interrupted saves left. Other folders are not ours."""
    committed, unfinished = {}, []
    for name in _patiently(root, _names, root) or ():
        match, folder = _STEP_FOLDER.fullmatch(name), root / name
        if not match or (entries := _patiently(folder, _names, folder)) is None:
            continue
        if not (match[2] or _METADATA in entries or entries <= _OUR_ENTRIES):
            continue
        # A local checkpoint is committed by renaming it. A bucket has no renaming, and uses a mark.
        if match[2] or (storage.is_remote(root) and _COMMIT_MARK not in entries):
            unfinished.append(folder)
        else:
            committed[int(match[1])] = folder
    return committed, unfinished


def read_manifest(folder: epath.Path) -> Manifest:
    text = _patiently(folder, _metadata, folder)
    try:
        manifest = json.loads(text)["custom_metadata"]
        version = (manifest or {}).get("format")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DamagedCheckpoint(f"its {_METADATA} is missing or unreadable") from error
    if version != VERSION:
        raise UserError(
            f"The checkpoint {folder} has format {version}, and this version of kithara-lite reads format "
            f"{VERSION}. Use the program that wrote it, or choose another folder."
        )
    return manifest


def amend_manifest(folder: epath.Path, news: Manifest) -> None:
    metadata = json.loads(_patiently(folder, _metadata, folder))
    metadata["custom_metadata"] |= news
    storage.write_whole(folder / _METADATA, json.dumps(metadata))


def remove(folder: epath.Path) -> None:
    for name in (_COMMIT_MARK, _METADATA):  # first, so that half a checkpoint never looks whole
        storage.retried((folder / name).unlink, missing_ok=True)
    storage.retried(folder.rmtree, missing_ok=True)


def describe(arrays: Arrays) -> dict[str, dict[str, Any]]:
    """Each array's type and checksum. Orbax alone would load an array with a flipped bit."""
    offloaded = {name for name, array in arrays.items() if array.sharding.memory_kind == "pinned_host"}
    sums = _checksums({name: array for name, array in arrays.items() if name not in offloaded})
    for name in sorted(offloaded):  # one at a time, since together they may not fit on the devices
        sums[name] = _checksums(arrays[name])
    sums = jax.device_get(sums)
    return {name: {"type": type_of(array), "checksum": int(sums[name])} for name, array in arrays.items()}


def type_of(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}"


@jax.jit
def _checksums(arrays: Any) -> Any:
    """Sums of bit patterns. Integers wrap around, so a sum is the same however the array is sharded."""

    def checksum(array: jax.Array) -> jax.Array:
        bits = jax.device_put(array, jax.memory.Space.Device).view(f"uint{8 * min(array.dtype.itemsize, 4)}")
        return jnp.sum(bits, dtype=jnp.uint32)

    return jax.tree.map(checksum, arrays)


def start_writing(folder: epath.Path, arrays: Arrays, manifest: Manifest) -> Any:
    """Copy the arrays off the devices, and return Orbax's handle on the write. All hosts call this."""
    ocp = _orbax()
    context = ocp.Context()
    context.asynchronous.create_directories_asynchronously = False  # or a failure leaves the writers waiting
    with context:
        return ocp.save_async(folder, arrays, custom_metadata=manifest)


def read_arrays(folder: epath.Path, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> Arrays:
    """Each host reads its shards. Orbax counts its calls to pair the hosts up, so all try again together."""
    try:
        return _patiently(folder, _read_together, folder, wanted)
    except DamagedCheckpoint:  # Orbax takes a file for missing when asking after it fails
        return _patiently(folder, _read_together, folder, wanted)


def _read_together(folder: epath.Path, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> Arrays:
    """Load, and raise the same error on every host: a lasting one, else a temporary one, else damage."""
    arrays, failure = {}, None
    try:
        arrays = _load(folder, wanted)
    except _NOT_THE_FILES:
        raise
    except Exception as error:  # Orbax and TensorStore have no common type for unreadable files
        cause = error if any(map(_is_read_error, _causes(error))) else _refusal_to_open(folder)
        failure = [2, brief(error)] if cause is None else [int(storage.may_pass(cause)), brief(cause)]
    if failures := list(filter(None, gather_from_hosts(failure))):
        kind, message = min(failures)
        raise (OSError, ConnectionError, DamagedCheckpoint)[kind](message)
    return arrays


def _load(folder: epath.Path, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> Arrays:
    """Load this host's shards without waiting for the other hosts, since one of them may have failed."""
    ocp = _orbax()
    context = ocp.Context()
    context.pytree.loading.partial_load = True
    context.multiprocessing.primary_host = None  # every host
    # Orbax's barriers go by the distributed runtime's numbers. On a pod, jax.process_index() is another.
    context.multiprocessing.active_processes = {distributed.global_state.process_id}
    with context:
        return ocp.load(folder, dict(wanted), checkpointable_name="state")


def _is_read_error(error: BaseException) -> bool:
    """Whether the disk or the bucket failed, which says nothing about the files."""
    if isinstance(error, _MISSING):
        return False
    return isinstance(error, OSError) or storage.may_pass(error) or bool(_READ_ERROR.search(str(error)))


def _refusal_to_open(folder: epath.Path) -> Exception | None:
    """Try each file's first byte, to tell a storage failure from damage. Returns the error, if any."""
    try:
        files = storage.filesystem(folder)
        for _, _, entries in files.walk(str(folder), on_error="raise", detail=True):
            for entry in filter(lambda entry: entry["size"], entries.values()):
                files.cat_file(entry["name"], 0, 1)
    except Exception as error:
        return error
    return None


def _names(folder: epath.Path) -> set[str] | None:
    """A folder's entries, or None if there is no folder. `is_dir` would also deny it when a bucket fails."""
    try:
        return {entry.name for entry in folder.iterdir()}
    except _MISSING:
        return None


def _metadata(folder: epath.Path) -> bytes:
    try:
        return (folder / _METADATA).read_bytes()
    except _MISSING:
        return b""


def _patiently(place: epath.Path, read: Callable[..., storage.Result], *arguments: Any) -> storage.Result:
    """Read with retries, even after a refusal: access tokens get renewed, and network disks come back."""
    final = (DamagedCheckpoint, KeyboardInterrupt, *_NOT_THE_FILES)
    try:
        return storage.retrying(lambda error: not isinstance(error, final))(read, *arguments)
    except final:
        raise
    except Exception as error:
        may_pass = storage.may_pass(error)
        advice = "This may pass: run again." if may_pass else "Check your access to it, then run again."
        raise (TemporaryError if may_pass else UserError)(
            f"Could not read {place}: {brief(error)}\nNo checkpoint is deleted for this. {advice}"
        ) from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def brief(error: BaseException) -> str:
    """The first cause of an error, without TensorStore's pages of context."""
    *_, first = _causes(error)
    return re.split(r" \[\w+[ =]|\n", str(first))[0][:400] or type(first).__name__


@functools.cache
def _orbax() -> Any:
    from orbax.checkpoint import v1  # slow to import, and a finished run never needs it

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # it logs, with tracebacks, what it also raises
    return v1
