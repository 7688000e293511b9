"""The atomic write, its drafts, and which errors are retried."""

import errno
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from kithara_lite import storage
from kithara_lite.errors import TemporaryError, UserError

HOLD_A_DRAFT = """
import sys
from kithara_lite import storage
with storage.whole(sys.argv[1]) as file:
    file.write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


def http_error(status):
    error = OSError(f"HTTP {status}")
    error.response = SimpleNamespace(status_code=status)
    return error


def test_a_live_draft_stays_and_a_killed_one_is_cleared(tmp_path):
    storage.write_whole(tmp_path / "file", "old")
    command = [sys.executable, "-c", HOLD_A_DRAFT, tmp_path / "file"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        storage.write_whole(tmp_path / "other", "1")
        assert [path.read_text() for path in tmp_path.glob(".partial-*/*/file")] == ["half"]
        writer.send_signal(signal.SIGKILL)
    storage.write_whole(tmp_path / "other", "2")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old", "other": "2"}


def test_another_machines_draft_is_cleared_only_after_a_day_untouched(tmp_path):
    theirs = tmp_path / ".partial-abcd1234"
    theirs.mkdir()
    (theirs / "owner").write_text("another machine")
    os.utime(theirs, (0, 0))
    storage.clear_drafts(tmp_path)
    assert theirs.exists()
    os.utime(theirs / "owner", (0, 0))
    storage.clear_drafts(tmp_path)
    assert not theirs.exists()


def test_the_first_folder_wins_and_a_failed_one_leaves_nothing(tmp_path):
    with pytest.raises(KeyError), storage.whole(tmp_path / "made") as folder:
        folder.mkdir()
        raise KeyError
    assert not os.listdir(tmp_path)
    with storage.whole(tmp_path / "made") as slow, storage.whole(tmp_path / "made") as quick:
        for folder, name in ((slow, "slow"), (quick, "quick")):
            folder.mkdir()
            (folder / name).touch()
    assert os.listdir(tmp_path) == ["made"] and os.listdir(tmp_path / "made") == ["quick"]


@pytest.mark.parametrize(
    ("error", "passes"),
    [
        *((http_error(status), True) for status in (408, 429, 500, 503)),
        *((http_error(status), False) for status in (400, 401, 403, 404)),
        (ConnectionResetError(), True),
        (TimeoutError(), True),
        (ValueError("UNAVAILABLE: Error reading an object"), True),
        (ValueError("PERMISSION_DENIED: Error reading an object"), False),
        (ConnectionError("[SSL: CERTIFICATE_VERIFY_FAILED]"), False),
        (FileNotFoundError(), False),
    ],
)
def test_only_errors_that_may_pass_are_retried_and_called_temporary(monkeypatch, error, passes):
    monkeypatch.setattr(storage, "RETRY_SECONDS", 0)
    calls = []

    def fail():
        calls.append(1)
        raise error

    with pytest.raises(UserError, match="gs://bucket/file") as caught, storage.explained("gs://bucket/file"):
        storage.retried(fail)
    assert isinstance(caught.value, TemporaryError) == passes
    assert len(calls) == (storage.ATTEMPTS if passes else 1)


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), Exception(f"{os.strerror(28)} (os error 28)")]
)
def test_a_full_disk_is_named(error):
    with pytest.raises(UserError, match="out: the disk is full"), storage.explained("out"):
        raise error


def test_a_file_that_cannot_be_read_is_not_called_absent(tmp_path):
    assert storage.read_if_there(tmp_path / "absent") is None
    with pytest.raises(UserError, match="Is a directory"):
        storage.read_if_there(tmp_path)


def test_a_bug_is_not_blamed_on_the_disk():
    with pytest.raises(KeyError), storage.explained("out"):
        raise KeyError
