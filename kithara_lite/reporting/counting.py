"""Progress through a known number of items: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from kithara_lite.console import console, say

Item = TypeVar("Item")
LOG_SECONDS = 30


def counted(items: Iterable[Item], label: str, total: int, done: int = 0) -> Iterator[Item]:
    has_bar, due = console.is_terminal and not console.quiet, time.monotonic() + LOG_SECONDS
    columns = (TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    bar = Progress(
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
