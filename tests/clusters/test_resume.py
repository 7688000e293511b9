import json
import resource
import shutil
import signal

import pytest

from kithara_lite import Callback, Checkpointer, Trainer, UserError
from kithara_lite.checkpointing.run_folder import RunFolder
from tests.support.small_runs import assert_same_run, small_config, steps_of
from tests.support.tiny_models import tiny_model

LORA = {"lora": {"rank": 4, "dropout": 0.2}, "mesh": {"fsdp": 4, "tensor": 2}}


class At(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, record):
        if record["step"] == self.step:
            self.action()


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    config = small_config(tmp_path_factory.mktemp("config"))

    def train(folder, changes=(), callbacks=()):
        overrides = LORA | {"output_dir": str(folder)} | dict(changes)
        return Trainer.from_config(config, overrides, callbacks=callbacks).train()

    return train


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder)
    return folder


@pytest.fixture(scope="module")
def stopped_at_seven(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    # Step 7 is already on the devices when step 6 is reported.
    signalled = [At(6, lambda: signal.raise_signal(signal.SIGUSR1))]
    result = train(folder, {"checkpoint.every_steps": 4}, signalled)
    assert (result.steps, result.stop_reason) == (7, "signal")
    return folder


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def contents(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }


def test_twelve_steps_equal_seven_and_five_bit_for_bit(train, unbroken, stopped_at_seven, tmp_path, capsys):
    train(folder := copy_of(stopped_at_seven, tmp_path))
    assert "Resuming from step 7" in capsys.readouterr().out
    assert_same_run(folder, unbroken)


def test_so_do_those_of_a_stream_without_its_cache(train, tmp_path, monkeypatch):
    monkeypatch.setattr("kithara_lite.data.readers.mixing.WINDOW_RECORDS", 3)
    stream = {"data.streaming": True, "cache_dir": str(tmp_path / "cache")}
    train(tmp_path / "unbroken", stream)
    assert (
        train(tmp_path / "resumed", stream, [At(6, lambda: signal.raise_signal(signal.SIGUSR1))]).steps == 7
    )
    shutil.rmtree(tmp_path / "cache/tokens")
    train(tmp_path / "resumed", stream)
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")


def test_a_damaged_latest_checkpoint_costs_only_its_steps(
    train, unbroken, stopped_at_seven, tmp_path, capsys
):
    folder = copy_of(stopped_at_seven, tmp_path)
    shutil.rmtree(folder / "checkpoints/7/state/d")
    train(folder)
    assert "checkpoints/7 is damaged" in capsys.readouterr().err
    assert_same_run(folder, unbroken)


def test_with_lora_only_the_adapter_is_saved(unbroken):
    record = json.loads((unbroken / "checkpoints/12/_CHECKPOINT_METADATA").read_text())["custom_metadata"]
    matrices = [name for name, array in record["arrays"].items() if not array["type"].endswith("[]")]
    assert matrices
    assert all("lora" in name for name in matrices)


def test_a_finished_run_says_so_and_changes_nothing(train, unbroken, capsys):
    before = contents(unbroken)
    assert train(unbroken).steps == 12
    assert "finished at step 12" in capsys.readouterr().out
    assert contents(unbroken) == before


def test_more_steps_are_allowed_and_said(train, unbroken, tmp_path, capsys):
    train(folder := copy_of(unbroken, tmp_path), {"train.steps": 14})
    assert "from step 12 of 14, which was 12 steps long" in capsys.readouterr().out
    assert [record["step"] for record in steps_of(folder)] == list(range(1, 15))


@pytest.mark.parametrize("earlier", ["stopped_at_seven", "unbroken"])
@pytest.mark.parametrize("key", ["data", "model", "lora.rank", "train.seed"])
def test_another_run_is_refused_by_what_changed(train, request, tmp_path, earlier, key):
    (tmp_path / "other.jsonl").write_text('{"prompt": "Spell ox:", "completion": " o-x"}\n')
    changes = {
        "data": lambda: {"data.train": str(tmp_path / "other.jsonl")},
        "model": lambda: {"model.name": str(tiny_model(tmp_path / "model"))},
    }.get(key, lambda: {key: 2})()
    folder = request.getfixturevalue(earlier)
    before = contents(folder)
    with pytest.raises(UserError, match=rf"have changed:(\n.*)*\n  {key}"):
        train(folder, changes)
    assert contents(folder) == before


def test_a_folder_in_use_is_refused(train, tmp_path):
    with RunFolder(tmp_path).claim(), pytest.raises(UserError, match="Another run is using"):
        train(tmp_path)


def test_a_failed_last_save_fails_the_run(train, stopped_at_seven, tmp_path):
    folder, limits = copy_of(stopped_at_seven, tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    fill_the_disk = At(12, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1])))
    try:
        with pytest.raises(UserError, match="Could not save step 12"):
            train(folder, {"checkpoint.every_steps": None, "checkpoint.keep": 1}, [fill_the_disk])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (folder / "checkpoints/7").is_dir()
    assert not (folder / "adapter").exists()


def test_a_run_whose_folder_is_deleted_stops_and_writes_nothing_more(train, tmp_path):
    folder, seen = tmp_path / "run", []
    callbacks = [At(2, lambda: shutil.rmtree(folder)), At(6, lambda: seen.append(6))]
    with pytest.raises(UserError, match="was deleted"):
        train(folder, {"checkpoint.every_steps": None}, callbacks)
    assert not folder.exists() and not seen


def test_a_finished_run_makes_a_cut_off_export_again(train, unbroken, tmp_path):
    folder = copy_of(unbroken, tmp_path)
    weights = folder / "adapter/adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:1000])
    assert train(folder).steps == 12
    assert_same_run(folder, unbroken)


def test_a_bucket_that_is_down_for_one_save_does_not_end_the_run(
    train, unbroken, tmp_path, monkeypatch, capsys
):
    errors, real = [ConnectionResetError("reset by peer")], Checkpointer._make_room

    def make_room(self, step, record):
        with self._explaining_failure(step):
            if errors:
                raise errors.pop()
        return real(self, step, record)

    monkeypatch.setattr(Checkpointer, "_make_room", make_room)
    train(tmp_path)
    assert "Could not save step 3" in capsys.readouterr().err
    assert_same_run(tmp_path, unbroken)


def test_a_time_limit_saves_and_stops(train, tmp_path):
    result = train(tmp_path, {"train.time_limit_minutes": 1e-6})
    assert result.stop_reason == "time_limit"
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [str(result.steps)]


def test_a_signal_during_the_export_lets_the_run_finish(train, stopped_at_seven, tmp_path):
    class Signalling(Callback):
        def on_end(self, result):
            signal.raise_signal(signal.SIGINT)

    assert train(copy_of(stopped_at_seven, tmp_path), callbacks=[Signalling()]).stop_reason == "finished"
