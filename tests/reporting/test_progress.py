import io
import types

import IPython.display
import pytest
from rich.console import Console

from kithara_lite.console import console
from kithara_lite.reporting import progress
from kithara_lite.reporting.events import Sample, TrainResult
from kithara_lite.reporting.progress import Progress
from tests.support.made_up_run import evaluation, feed, run_info, update


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    return clock


def step_lines(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if line.startswith("step")]


def test_speed_and_time_left_leave_out_the_slow_start(capsys):
    run = run_info(last_step=100, flops_per_token=1e9, peak_flops=2e12)
    feed(Progress(log_every=4), run, map(update, range(1, 6)))
    assert step_lines(capsys) == ["step   4/100  loss 1.0000  500 tokens/s  MFU 25.0%  3m 12s left"]


def test_a_log_gets_the_first_and_last_steps_and_slows_to_a_line_a_minute(capsys, clock):
    def an_hour_of_updates():
        for step in range(1, 3601):
            clock.now = step
            yield update(step)

    feed(Progress(), run_info(last_step=3600), an_hour_of_updates())
    steps = [int(line[4:].partition("/")[0]) for line in step_lines(capsys)]
    assert (steps[:2], steps[-2] - steps[-3], steps[-1]) == ([1, 6], 60, 3600)


def test_the_end_tells_what_changed_and_where_the_result_is(capsys):
    history = [evaluation(0, 4.0), update(1), evaluation(1, 0.5), update(2, loss=None, skipped=True)]
    history += [update(3, reward_margin=0.25, reward_accuracy=0.75), evaluation(3, 1.0)]
    samples = [Sample("x" * 900 + "Why?", "[bold]yes[/bold]", None, "\x1b[2Jno")]
    bar = Progress()
    feed(bar, run_info(last_step=3), history)
    bar.on_end(TrainResult(3, "finished", history, samples, 0.012, "runs/a", "runs/a/adapter"))
    out = capsys.readouterr().out
    for text in (
        "Devices  4 x TPU v5e\n90 examples",
        "step 0/3  held-out loss 4.0000",
        "step 2/3  update skipped",
        "1 skipped  reward margin 0.250  reward accuracy 0.750",
        "xWhy?\nExpected  [bold]yes[/bold]\nAfter     \\x1b[2Jno",
        "4.0000 -> 1.0000 (-75.0%); lowest 0.5000 at step 1",
        "1.2% of the time",
        "runs/a/adapter",
    ):
        assert text in out
    assert "\x1b" not in out and "\r" not in out


def test_a_paused_run_does_not_show_an_earlier_held_out_loss_as_its_result(capsys):
    result = TrainResult(2, "signal", [evaluation(0, 4.0), update(1), update(2)])
    Progress().on_end(result)
    assert result.eval_loss is None
    assert "not measured at step 2; it was 4.0000 at step 0" in capsys.readouterr().out


@pytest.mark.parametrize("width", [20, 100])
def test_a_terminal_bar_fits_its_line_and_gives_the_cursor_back(monkeypatch, width):
    terminal = Console(file=io.StringIO(), force_terminal=True, width=width, _environ={"TERM": "xterm"})
    monkeypatch.setattr(progress, "console", terminal)
    bar = Progress()
    feed(bar, run_info(), map(update, range(1, 6)))
    shown = bar._terminal_bar().plain
    bar.close()
    assert len(shown) < width and "step  5/10" in shown
    assert shown.count("━") == shown.count("─") == (15 if width == 100 else 0)
    written = terminal.file.getvalue()
    assert written.rindex("\x1b[?25h") > written.rindex("\x1b[?25l")


def test_a_notebook_gets_one_display_that_ends_on_the_latest_step(monkeypatch, capsys, clock):
    shown = []
    handle = types.SimpleNamespace(update=lambda content, raw: shown.append(content))
    monkeypatch.setattr(console, "is_jupyter", True)
    monkeypatch.setattr(IPython.display, "display", lambda content, raw, display_id: handle)
    bar = Progress()
    feed(bar, run_info(), map(update, range(1, 8)))
    bar.close()
    assert len(shown) == 2 and '<progress value="7" max="10"' in shown[-1]["text/html"]
    assert step_lines(capsys) == []
