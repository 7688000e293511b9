"""The run as it goes: a bar on a terminal or in a notebook, and plain lines in a log."""

import collections
import html
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from rich import progress
from rich.live import Live
from rich.text import Text

from kithara_lite.console import console, say
from kithara_lite.reporting.events import Callback, DataFacts, RunInfo, Sample, TrainResult, headline, outcome
from kithara_lite.reporting.next_steps import next_steps
from kithara_lite.reporting.records import (
    STDERR,
    Record,
    extra_metrics,
    format_duration,
    format_loss,
    format_score,
)

_SPEED_WINDOW = 200  # updates
_SKIPS_ANNOUNCED = 3
_SAMPLE_CHARACTERS = 300
Item = TypeVar("Item")
LOG_SECONDS = 30


class Progress(Callback):
    """With `log_every`, a line is printed every so many steps, and stays above the bar."""

    def __init__(self, log_every: int | None = None) -> None:
        self._log_every, self._data = log_every, DataFacts()
        self._live: Live | None = None
        self._notebook_display: Any = None

    def on_start(self, run: RunInfo) -> None:
        self._run, self._data = run, run.data
        self._recent: collections.deque[Record] = collections.deque(maxlen=_SPEED_WINDOW)
        self._step, self._skipped = run.first_step, 0
        self._figures = ["starting"]
        self._started = self._next_update = time.monotonic()
        _say_table(run.summary)
        for line in run.data_summary:
            say(line)
        say("")
        if console.quiet or run.first_step >= run.last_step:
            return
        if console.is_jupyter:
            from IPython.display import display

            self._notebook_display = display(self._notebook_bar(), raw=True, display_id=True)
        elif console.is_terminal and not console.is_dumb_terminal:
            self._live = Live(
                console=console,
                get_renderable=self._terminal_bar,
                refresh_per_second=2,
                transient=True,
                redirect_stdout=sys.stdout.isatty(),
                redirect_stderr=sys.stderr.isatty(),
            )
            self._live.start(refresh=True)

    def on_step(self, record: Record) -> None:
        self._recent.append(record)
        self._step = record["step"]
        if record.get("skipped"):
            self._skipped += 1
            if self._skipped <= _SKIPS_ANNOUNCED:
                say(f"{self._counter()}  update skipped: its loss or gradient is not finite", "yellow")
        self._figures = self._measure(record)

        now = time.monotonic()
        is_due = now >= self._next_update or self._step == self._run.last_step
        has_bar = self._live or self._notebook_display
        if self._step % self._log_every == 0 if self._log_every else is_due and not has_bar:
            say(self._line())
        if is_due:
            # A log gets a line every 5 seconds at first, slowing to one a minute.
            self._next_update = now + (0.5 if has_bar else min(60, max(5, (now - self._started) / 10)))
            self._update_notebook()

    def on_evaluation(self, record: Record) -> None:
        figures = [f"held-out loss {format_loss(record['eval_loss'])}", *_extras(record)]
        say("  ".join([self._counter(record["step"]), *figures]), "cyan")

    def on_end(self, result: TrainResult) -> None:
        self.close()
        for sample in result.samples:
            say("")
            _say_table(_sample_lines(sample))
        say(f"\n{headline(result)}.", "bold")
        _say_table(outcome(result))
        if advice := next_steps(result, self._data):
            say("\nWhat to do next", "bold")
            say("\n".join(f"- {line}" for line in advice))

    def close(self) -> None:
        if self._live:
            self._live.stop()
            if self._recent:
                say(self._line())
        self._update_notebook()
        self._live = self._notebook_display = None

    def _measure(self, record: Record) -> list[str]:
        run = self._run
        figures = [f"loss {format_loss(record['loss'])}"]
        # The first update includes compilation, so speed is taken from its end.
        steps, tokens, seconds = (record[key] - self._recent[0][key] for key in ("step", "tokens", "seconds"))
        if seconds > 0:
            figures.append(f"{tokens / seconds:,.0f} tokens/s")
            if run.flops_per_token and run.peak_flops:
                figures.append(f"MFU {tokens / seconds * run.flops_per_token / run.peak_flops:.1%}")
            if self._step < run.last_step:
                figures.append(f"{format_duration((run.last_step - self._step) * seconds / steps)} left")
        if self._skipped:
            figures.append(f"{self._skipped} skipped")
        return figures + _extras(record)

    def _counter(self, step: int | None = None) -> str:
        last = str(self._run.last_step)
        return f"step {self._step if step is None else step:>{len(last)}}/{last}"

    def _line(self) -> str:
        return "  ".join([self._counter(), *self._figures])

    def _terminal_bar(self) -> Text:
        line = self._line()
        width = max(0, min(30, (console.width - len(line) - 3) // 10 * 10))
        done = width * self._step // self._run.last_step
        full, empty = ("#", "-") if console.options.ascii_only else ("━", "─")
        bar = Text.assemble(
            (full * done, "green"), (empty * (width - done), "dim"), "  " if width else "", line
        )
        bar.truncate(console.width - 1)
        return bar

    def _notebook_bar(self) -> dict[str, str]:
        bar = f'<progress value="{self._step}" max="{self._run.last_step}" style="width:16em"></progress>'
        return {"text/plain": self._line(), "text/html": f"{bar} <code>{html.escape(self._line())}</code>"}

    def _update_notebook(self) -> None:
        if self._notebook_display:
            self._notebook_display.update(self._notebook_bar(), raw=True)


def _extras(record: Record) -> list[str]:
    """The other metrics as text. The reward comes first, since a terminal cuts the line at its edge."""
    return [
        f"{name.replace('_', ' ')} "
        + (format_score(record, f"eval_{name}") if f"eval_{name}{STDERR}" in record else f"{value:.3f}")
        for name, value in sorted(extra_metrics(record).items(), key=lambda one: one[0] != "reward")
    ]


def _sample_lines(sample: Sample) -> dict[str, str]:
    """A long prompt keeps its end, where the question is. The report has all of it."""
    lines = {}
    for label, text in sample.labelled().items():
        text = text.strip().replace("\n", "\\n") or "(nothing)"
        if len(text) > _SAMPLE_CHARACTERS:
            text = (
                f"...{text[-_SAMPLE_CHARACTERS:]}" if label == "Prompt" else f"{text[:_SAMPLE_CHARACTERS]}..."
            )
        lines[label] = text
    return lines


def _say_table(rows: dict[str, str]) -> None:
    width = max(map(len, rows), default=0) + 2
    for label, text in rows.items():
        say(label.ljust(width) + text.replace("\n", "\n" + " " * width))


def counted(items: Iterable[Item], label: str, total: int, done: int = 0) -> Iterator[Item]:
    """Yield the items while showing progress: a bar on a terminal, and a line now and then in a log."""
    has_bar, due = console.is_terminal and not console.quiet, time.monotonic() + LOG_SECONDS
    columns = [progress.TextColumn(label, markup=False), progress.BarColumn()]
    columns += [progress.MofNCompleteColumn(), progress.TimeRemainingColumn()]
    bar = progress.Progress(
        *columns, console=console, disable=not has_bar, refresh_per_second=2, speed_estimate_period=300
    )
    with bar:
        task = bar.add_task("", total=total, completed=done)
        for number, item in enumerate(items, done + 1):
            bar.advance(task)
            if not has_bar and time.monotonic() > due:
                due = time.monotonic() + LOG_SECONDS
                say(f"{label} {number:,}/{total:,}")
            yield item
