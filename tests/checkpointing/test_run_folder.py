import errno
import fcntl
import shutil
from contextlib import ExitStack

import pytest

from kithara_lite.checkpointing import run_folder
from kithara_lite.checkpointing.run_folder import RunFolder, check_same_run
from kithara_lite.errors import UserError


@pytest.fixture(params=["locks", "no locks"])
def folder(request, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if request.param == "no locks":
        monkeypatch.setattr(fcntl, "flock", unsupported)
        monkeypatch.setattr(run_folder, "_LEASE_RENEWAL_SECONDS", 0.2)
    return tmp_path / "run"


def test_a_second_run_is_refused_until_the_first_ends(folder):
    with RunFolder(folder).claim(), pytest.raises(UserError, match="Another run is using"):
        RunFolder(folder).claim().__enter__()
    (folder / "notes.txt").write_text("mine")
    with RunFolder(folder).claim():
        assert (folder / "notes.txt").read_text() == "mine"


def test_what_a_dead_run_left_does_not_hold_the_folder(folder):
    folder.mkdir()
    (folder / ".lock").touch()
    (folder / ".lease").write_text("never renewed")
    with RunFolder(folder).claim(), pytest.raises(UserError, match="Another run is using"):
        RunFolder(folder).claim().__enter__()


def test_a_folder_that_was_deleted_is_left_to_the_run_that_moved_in(folder):
    first, second = RunFolder(folder), RunFolder(folder)
    with ExitStack() as second_held:
        with first.claim():
            first.check()
            shutil.rmtree(folder)
            second_held.enter_context(second.claim())
            with pytest.raises(UserError, match="was deleted, moved or taken over"):
                first.check()
        second.check()


def test_a_place_that_cannot_be_a_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Can't use .*another output_dir"):
        RunFolder(tmp_path / "file/run").claim().__enter__()
    with pytest.raises(UserError, match="only local paths and gs://"):
        RunFolder("s3://bucket/run")


def test_each_change_is_named_and_nothing_else():
    stored = {"lora.rank": 4, "lora.targets": ["q_proj"], "train.seed": 0}
    check_same_run(stored, stored | {"lora.targets": ("q_proj",)})
    with pytest.raises(UserError) as refusal:
        check_same_run(stored, stored | {"lora.rank": 8, "model.quantize": "int8"})
    changes = str(refusal.value).splitlines()[1:-1]
    assert changes == ["  lora.rank: was 4, is now 8", "  model.quantize: was not set, is now int8"]
