import json
import resource
import struct
import sys

import fsspec
import pytest
from tensorboardX.proto.event_pb2 import Event, SessionLog

from kithara_lite.errors import TemporaryError, UserError
from kithara_lite.reporting.sinks import MetricsFile, TensorBoard, WeightsAndBiases, read_metrics
from tests.support.made_up_run import evaluation, feed, run_info, update
from tests.support.memory_bucket import memory_bucket

FIRST_TRY = [evaluation(0, 3.0), update(1), update(2), evaluation(2, 2.0), update(3), update(4)]
RESUMED = [update(3, loss=0.5), evaluation(3, 1.0)]


@pytest.fixture(params=["disk", "bucket"])
def path(request, tmp_path, monkeypatch):
    return (tmp_path / "new" if request.param == "disk" else memory_bucket(monkeypatch)) / "metrics.jsonl"


def write(sink, first_step, records):
    feed(sink, run_info(first_step), records)
    sink.close()


def test_a_resumed_file_has_no_step_twice_and_a_new_run_starts_empty(path):
    assert read_metrics(path, 99) == []
    write(MetricsFile(path), 0, FIRST_TRY)
    write(MetricsFile(path), 2, RESUMED)
    assert list(map(json.loads, path.read_text().splitlines())) == FIRST_TRY[:4] + RESUMED
    write(MetricsFile(path), 0, [update(1)])
    assert read_metrics(path, 99) == [update(1)]


def test_flush_stores_every_record_as_strict_json(path):
    sink = MetricsFile(path)
    feed(sink, run_info(), [update(1), update(2, loss=float("nan"), skipped=True)])
    sink.flush()
    assert read_metrics(path, 99) == [update(1), update(2, loss=None, skipped=True)]
    sink.close()


def test_a_torn_line_is_lost_alone(tmp_path, capsys):
    path, whole = tmp_path / "metrics.jsonl", json.dumps(update(1)) + "\n"
    for torn in ('{"step": 2, "lo', "\0\0\0"):
        path.write_text(whole + torn)
        write(MetricsFile(path), 1, [update(2)])
        assert read_metrics(path, 99) == [update(1), update(2)]
    path.write_text("oops\n" + whole + '{"step": 2, "lo' + json.dumps(update(3)) + "\n")
    assert read_metrics(path, 99) == [update(1), update(3)]
    assert "1 damaged line(s) are left out. The first is line 1" in capsys.readouterr().err


def test_a_failed_upload_or_append_is_made_up_for(path, monkeypatch, capsys):
    def fail(*_):
        raise TemporaryError("Can't reach the bucket")

    sink, limits = MetricsFile(path), resource.getrlimit(resource.RLIMIT_FSIZE)
    sink.on_start(run_info())
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))  # a disk with room for part of a line
    try:
        sink.on_step(update(1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with monkeypatch.context() as patch:
        patch.setattr(fsspec.filesystem("memory"), "put_file", fail)
        sink.on_step(update(2))
        sink.flush()
    sink.close()
    assert list(map(json.loads, path.read_text().splitlines())) == [update(1), update(2)]
    assert capsys.readouterr().err.count("Could not write metrics") == 1


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_deleted_file_comes_back_whole_unless_another_run_has_the_folder(path, is_ours):
    owned = [True]
    sink = MetricsFile(path, lambda: owned[0])
    feed(sink, run_info(), [update(1)])
    path.unlink()
    owned[0] = is_ours
    sink.on_step(update(2))
    sink.close()
    assert read_metrics(path, 99) == ([update(1), update(2)] if is_ours else [])


def shown_by_tensorboard(folder):
    """A session's start hides what was written before it from that step on."""
    points = []
    for file in sorted(folder.iterdir()):
        content = file.read_bytes()
        while content:
            (length,) = struct.unpack("<Q", content[:8])
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            if event.session_log.status == SessionLog.START:
                points = [point for point in points if point[1] < event.step]
            points += [(value.tag, event.step, value.simple_value) for value in event.summary.value]
    return points


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    write(TensorBoard(tmp_path), 0, FIRST_TRY)
    write(TensorBoard(tmp_path), 2, [*RESUMED, update(4, loss=None, skipped=True)])
    points = shown_by_tensorboard(tmp_path)
    assert [point[1:] for point in points if point[0] == "train/loss"] == [(1, 4), (2, 2), (3, 0.5)]
    assert [point[1:] for point in points if point[0] == "eval/loss"] == [(0, 3), (2, 2), (3, 1)]


def test_weights_and_biases_names_its_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"kithara-lite\[wandb\]"):
        WeightsAndBiases("project", tmp_path, {})
