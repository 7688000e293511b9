import errno
import json
import resource
import shutil
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import optax
import psutil
import pytest
from fsspec.implementations.local import LocalFileSystem
from jax.sharding import Mesh, NamedSharding

from kithara_lite import storage
from kithara_lite.checkpointing import files as checkpoint_files
from kithara_lite.checkpointing.checkpointer import Checkpointer
from kithara_lite.errors import TemporaryError, UserError
from kithara_lite.training.state import LossScale, TrainState

STORED = Path(__file__).parent / "stored_checkpoint"


def state_at(step, devices=8, columns=3):
    """A state whose every number follows from the step."""
    mesh = Mesh(np.array(jax.devices()[:devices]), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    matrix = np.sqrt(np.arange(8 * columns, dtype=np.float32) + step).reshape(8, columns)
    weights = {"layers.q_proj.lora_a": matrix}
    moments = [dict.fromkeys(weights, matrix * factor) for factor in (2, 3)]
    optimizer = (optax.ScaleByAdamState(np.int32(step), *moments), optax.EmptyState())
    state = TrainState(np.int32(step), weights, optimizer, LossScale(np.float32(8), np.int32(5)), np.int32(1))
    return jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, jax.P(*["rows"][: x.ndim]))), state)


def abstract(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)


def assert_same(found, expected):
    jax.tree.map(np.testing.assert_array_equal, found, expected)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: a.sharding == b.sharding, found, expected)))


def saved(folder, *steps, **options):
    checkpointer = Checkpointer(folder, **options)
    for step in steps:
        checkpointer.save_state(step, state_at(step), {"step": step})
    checkpointer.wait()
    return checkpointer


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_nothing_is_created_before_the_first_save(tmp_path):
    checkpointer, like = Checkpointer(tmp_path / "new"), abstract(state_at(0))
    assert checkpointer.latest_notes() is None
    assert checkpointer.restore_state(like) is None
    assert checkpointer.restore_weights(like.weights) is None
    assert names_in(tmp_path) == []


@pytest.mark.parametrize("devices", [8, 2])
def test_a_state_saved_on_eight_devices_comes_back_on_any_number(tmp_path, devices):
    saved(tmp_path, 9, 10)
    state, notes = Checkpointer(tmp_path).restore_state(abstract(state_at(0, devices)))
    assert_same(state, state_at(10, devices))
    assert notes == Checkpointer(tmp_path).latest_notes() == {"step": 10}


def test_state_in_host_memory_and_in_bfloat16_comes_back(tmp_path):
    matrix = state_at(1).weights["layers.q_proj.lora_a"]
    offloaded = jax.device_put(matrix, matrix.sharding.with_memory_kind("pinned_host"))
    state = {"offloaded": offloaded, "half": matrix.astype("bfloat16"), "flags": matrix > 2}
    checkpointer = Checkpointer(tmp_path)
    checkpointer.save_state(1, state, {})
    assert_same(checkpointer.restore_state(abstract(state))[0], state)


def test_the_state_may_be_donated_as_soon_as_the_save_starts(tmp_path):
    checkpointer, state = Checkpointer(tmp_path), state_at(1, columns=100_000)
    overwrite = jax.jit(lambda tree: jax.tree.map(lambda x: x * 0, tree), donate_argnums=0)
    state = jax.jit(lambda tree: jax.tree.map(lambda x: x * 1, tree))(state)  # buffers that JAX owns
    overwrite = overwrite.lower(state).compile()
    checkpointer.save_state(1, state, {})
    zeros = overwrite(state)
    restored = checkpointer.restore_state(abstract(zeros))[0]
    jax.tree.map(np.testing.assert_array_equal, restored, state_at(1, columns=100_000))


def test_the_stored_checkpoint_of_format_one_still_loads():
    state, notes = Checkpointer(STORED).restore_state(abstract(state_at(0, devices=2)))
    assert_same(state, state_at(7, devices=2))
    assert notes == {"step": 7}


def test_a_checkpoint_of_another_format_is_refused(tmp_path):
    shutil.copytree(STORED, tmp_path / "copy")
    path = tmp_path / "copy/7/_CHECKPOINT_METADATA"
    metadata = json.loads(path.read_text())
    metadata["custom_metadata"]["format"] = 2
    path.write_text(json.dumps(metadata))
    with pytest.raises(UserError, match="has format 2"):
        Checkpointer(tmp_path / "copy").latest_notes()


def test_the_latest_and_the_best_are_kept_across_restarts(tmp_path):
    for step, loss in enumerate([3.0, 1.0, None, float("nan"), 2.0, None], start=1):
        checkpointer = Checkpointer(tmp_path, max_to_keep=2, keep_best=True, use_async=False)
        checkpointer.save_state(step, state_at(step), {}, loss)
    assert names_in(tmp_path) == ["2", "5", "6"]
    like = abstract(state_at(0).weights)
    step, weights, _ = checkpointer.restore_weights(like, best=True)
    assert_same(weights, state_at(2).weights)
    assert (step, checkpointer.restore_weights(like)[0]) == (2, 6)


def test_saving_a_step_again_updates_its_notes(tmp_path):
    checkpointer = saved(tmp_path, 4)
    checkpointer.save_state(4, state_at(4), {"again": True})
    assert checkpointer.restore_state(abstract(state_at(0)))[1] == {"again": True}


def test_a_half_written_checkpoint_is_never_the_latest_and_the_users_folders_stay(tmp_path):
    saved(tmp_path, 1)
    shutil.copytree(tmp_path / "1", tmp_path / "2.orbax-checkpoint-tmp")
    (tmp_path / "2024").mkdir()
    (tmp_path / "2024/diary.txt").write_text("mine")
    assert Checkpointer(tmp_path).latest_notes() == {"step": 1}
    saved(tmp_path, 3, max_to_keep=1)
    assert names_in(tmp_path) == ["2024", "3"]


def test_a_failed_background_save_is_raised_and_the_only_earlier_checkpoint_stays(tmp_path):
    checkpointer, large = saved(tmp_path, 1, max_to_keep=1), state_at(2, columns=100_000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # writes fail, as on a full disk
    try:
        checkpointer.save_state(2, large, {})
        with pytest.raises(UserError, match=r"Could not save step 2 in .*File too large"):
            checkpointer.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(Checkpointer(tmp_path).restore_state(abstract(state_at(0)))[0], state_at(1))


DAMAGE = {
    "lost record": lambda folder: (folder / "_CHECKPOINT_METADATA").unlink(),
    "torn record": lambda folder: (folder / "_CHECKPOINT_METADATA").write_text('{"custom'),
    "lost arrays": lambda folder: shutil.rmtree(folder / "state"),
    "emptied files": lambda folder: [path.write_bytes(b"") for path in folder.rglob("*") if path.is_file()],
    "cut data": lambda folder: [path.write_bytes(b"x") for path in folder.glob("state/**/d/*")],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_latest_checkpoint_gives_way_and_can_be_saved_again(tmp_path, capsys, damage):
    saved(tmp_path, 1, 2)
    DAMAGE[damage](tmp_path / "2")
    checkpointer, like = Checkpointer(tmp_path), abstract(state_at(0))
    assert_same(checkpointer.restore_state(like)[0], state_at(1))
    assert f"{tmp_path / '2'} is damaged" in capsys.readouterr().err
    checkpointer.save_state(2, state_at(2), {})
    checkpointer.wait()
    assert_same(Checkpointer(tmp_path).restore_state(like)[0], state_at(2))


def test_a_checkpoint_that_seems_damaged_goes_only_when_it_is_old(tmp_path):
    saved(tmp_path, 1, 5)
    DAMAGE["lost arrays"](tmp_path / "5")
    checkpointer = Checkpointer(tmp_path, max_to_keep=1, use_async=False)
    checkpointer.restore_state(abstract(state_at(0)))
    checkpointer.save_state(2, state_at(2), {})
    assert names_in(tmp_path) == ["2", "5"]
    checkpointer.save_state(6, state_at(6), {})
    assert names_in(tmp_path) == ["6"]


class Unavailable(Exception):
    code = 503


READ_ERRORS = {
    "403": (OSError("Forbidden: b/run/o"), UserError),
    "503": (Unavailable("Service Unavailable"), TemporaryError),
    "timeout": (TimeoutError(), TemporaryError),
    "EIO": (OSError(errno.EIO, "Input/output error"), UserError),
    "EACCES": (PermissionError(errno.EACCES, "Permission denied"), UserError),
    "TensorStore's 403": (ValueError("PERMISSION_DENIED: Error opening driver [source='x']"), UserError),
    "TensorStore's 503": (ValueError("ABORTED: All 32 retry attempts failed: 503"), TemporaryError),
    "TensorStore's EIO": (ValueError("UNKNOWN: Failed to read [os_error_code='5']"), UserError),
}


@pytest.fixture(scope="module")
def two_saved(tmp_path_factory):
    saved(folder := tmp_path_factory.mktemp("two"), 1, 2)
    return folder


def failing(monkeypatch, name, error, times):
    real, errors = getattr(checkpoint_files, name), [error] * times

    def read(*arguments):
        if errors:
            raise errors.pop()
        return real(*arguments)

    monkeypatch.setattr(storage, "RETRY_SECONDS", 0)
    monkeypatch.setattr(checkpoint_files, name, read)


@pytest.mark.parametrize("reader", ["_names", "_metadata", "_load"])
@pytest.mark.parametrize("kind", READ_ERRORS)
def test_a_read_error_is_retried_then_reported_and_is_never_damage(
    two_saved, monkeypatch, capsys, reader, kind
):
    error, reported = READ_ERRORS[kind]
    failing(monkeypatch, reader, error, times=storage.ATTEMPTS + 2)
    checkpointer, like = Checkpointer(two_saved), abstract(state_at(0))
    with pytest.raises(UserError, match="Could not read") as raised:
        checkpointer.restore_state(like)
    assert raised.type is reported
    assert checkpointer.restore_state(like)[1] == {"step": 2}  # through the two errors that are left
    assert "damaged" not in capsys.readouterr().err


def test_nor_is_a_refusal_that_orbax_takes_for_a_missing_file(two_saved, monkeypatch):
    like = abstract(state_at(0))
    failing(monkeypatch, "_load", FileNotFoundError("no state"), times=1)
    assert Checkpointer(two_saved).restore_state(like)[1] == {"step": 2}
    failing(monkeypatch, "_load", FileNotFoundError("no state"), times=99)
    monkeypatch.setattr(LocalFileSystem, "cat_file", mock.Mock(side_effect=OSError("Forbidden")))
    with pytest.raises(UserError, match=r"Could not read .*2: Forbidden"):
        Checkpointer(two_saved).restore_state(like)


def test_nothing_is_deleted_while_records_cannot_be_read(two_saved, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(two_saved, tmp_path / "copy")
    failing(monkeypatch, "_metadata", OSError(errno.EIO, "Input/output error"), times=99)
    saved(folder, 3, max_to_keep=1)
    assert names_in(folder) == ["1", "2", "3"]
    assert "older checkpoints were not removed" in capsys.readouterr().err


def test_one_flipped_bit_is_noticed_and_with_no_other_checkpoint_is_an_error(tmp_path, capsys):
    bits = np.random.default_rng(0).integers(0, 2**32, 4096, dtype=np.uint32)  # stored as they are
    state = {"bits": jax.device_put(bits)}
    Checkpointer(tmp_path, use_async=False).save_state(1, state, {})
    run, flipped = bits[100:104].tobytes(), (bits[100:104] ^ np.uint32([1, 0, 0, 0])).tobytes()
    for path in (tmp_path / "1").glob("state/**/d/*"):
        path.write_bytes(path.read_bytes().replace(run, flipped))
    with pytest.raises(UserError, match=r"No checkpoint in .* could be loaded"):
        Checkpointer(tmp_path).restore_state(abstract(state))
    assert "the checksum of bits is wrong" in capsys.readouterr().err


def test_other_shapes_are_refused_by_name_and_not_taken_for_damage(tmp_path):
    with pytest.raises(UserError, match=r"q_proj.lora_a is float32\[8, 3\] there, and float32\[8, 5\] here"):
        saved(tmp_path, 1).restore_state(abstract(state_at(0, columns=5)))


def test_a_model_is_saved_and_loaded_by_step(tmp_path):
    model = SimpleNamespace(trained=None, notes=dict, adopt=lambda notes: model.trained)
    checkpointer = Checkpointer(tmp_path, model)
    for step in (1, 2):
        model.trained = state_at(step).weights
        checkpointer.save(step)
    assert checkpointer.load(1) == 1
    assert_same(model.trained, state_at(1).weights)
    assert checkpointer.load() == 2
    assert_same(model.trained, state_at(2).weights)
    with pytest.raises(UserError, match=r"no checkpoint of step 5 .* It has steps 1, 2"):
        checkpointer.load(5)


def test_the_clock_starts_again_with_each_save(tmp_path, monkeypatch):
    checkpointer, clock = Checkpointer(tmp_path, save_interval_minutes=10), time.monotonic
    assert not checkpointer.time_is_up()
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 601)
    assert checkpointer.time_is_up()
    assert not Checkpointer(tmp_path).time_is_up()
    checkpointer.save_state(1, state_at(1), {})
    checkpointer.wait()
    assert not checkpointer.time_is_up()


@pytest.mark.parametrize(
    "option", [{"max_to_keep": 0}, {"save_interval_steps": 2.5}, {"save_interval_minutes": -1}]
)
def test_bad_options_are_refused(tmp_path, option):
    with pytest.raises(UserError, match=next(iter(option))):
        Checkpointer(tmp_path, **option)


def test_host_memory_is_flat_over_twenty_saves(tmp_path):
    size = 40 * 2**20
    state = {"large": jax.numpy.zeros(size // 4)}
    checkpointer, used = Checkpointer(tmp_path, max_to_keep=1, use_async=False), []
    for step in range(20):
        state = {"large": state["large"] + 1}
        checkpointer.save_state(step, state, {})
        used.append(psutil.Process().memory_info().rss)
    assert min(used[-5:]) - max(used[:5]) < size  # keeping each state would add ten of them
