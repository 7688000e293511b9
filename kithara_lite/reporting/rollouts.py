"""rollouts.jsonl, with a line for each answer that a run wrote, and the best and worst of them."""

import errno
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from pathlib import Path

from kithara_lite import storage
from kithara_lite.console import warn
from kithara_lite.errors import UserError
from kithara_lite.reporting.events import Callback, RunInfo
from kithara_lite.reporting.records import Record, html_table, is_number, record_in

_STEPS_SHOWN = 6
_SHOWN_KEYS = ("prompt", "text", "reward", "rewards")
_SHOWN_CHARACTERS = 2000


class RolloutsFile(Callback):
    """It can be gigabytes, so it is never in memory. A bucket's is kept here, and uploaded at each save."""

    def __init__(self, path: storage.PathLike) -> None:
        self._path = path
        self._scratch = tempfile.TemporaryDirectory() if storage.is_remote(path) else None
        self._local = Path(self._scratch.name, "rollouts.jsonl") if self._scratch else Path(path)
        self._has_news = self._has_warned = False

    def on_start(self, run: RunInfo) -> None:
        """Answers past the checkpoint will be written again, and a crash may have cut the last line short."""
        with storage.explained(self._path):
            if self._scratch and run.first_step:
                with suppress(FileNotFoundError):
                    fetch = storage.filesystem(self._path).get_file
                    storage.retried(fetch, os.fspath(self._path), str(self._local))
            self._local.touch()
            size, is_torn = 0, False
            for record, line in self._lines():
                if record and record["step"] > run.first_step:
                    break
                if line.endswith(b"\n"):
                    size, is_torn = size + len(line), is_torn or not record or _line(record) != line
            os.truncate(self._local, size)
            if is_torn:
                with storage.whole(self._local) as mended, mended.open("wb") as file:
                    file.writelines(_line(record) for record, _ in self._lines() if record)

    def add(self, records: Sequence[Record]) -> None:
        """A line that doesn't fit on the disk is taken back, so that the next starts a line of its own."""
        self._has_news = True
        try:
            with self._local.open("ab", buffering=0) as file:
                for line in map(_line, records):
                    if (written := file.write(line)) < len(line):
                        file.truncate(file.tell() - written)
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            self._forgive(error)

    def flush(self) -> None:
        try:
            if self._has_news and self._scratch:
                with self._local.open("rb") as file:
                    storage.write_stream(self._path, iter(partial(file.read, 2**24), b""))
            elif self._has_news:
                storage.sync(self._local)
            self._has_news = False
        except (OSError, UserError) as error:
            self._forgive(error)

    close = flush

    def best_and_worst(self) -> str:
        """As HTML, for steps all through the run. Empty if the answers have no rewards."""
        ends: dict[int, list[Record]] = {}  # by step, its best and its worst
        for one, _ in self._lines():
            if one and is_number(one.get("reward")):
                found = [*ends.get(one["step"], ()), {key: one[key] for key in _SHOWN_KEYS}]
                ends[one["step"]] = [pick(found, key=itemgetter("reward")) for pick in (max, min)]
        steps = list(ends)
        shown = {steps[n * (len(steps) - 1) // (_STEPS_SHOWN - 1)] for n in range(_STEPS_SHOWN) if steps}
        return "".join(
            f"<h3>Step {step:,}</h3>" + "".join(map(_answer, ("Best", "Worst"), ends[step]))
            for step in sorted(shown)
        )

    def _lines(self) -> Iterator[tuple[Record | None, bytes]]:
        """Each line after its record, which is None if the line is damaged."""
        if self._local.exists():
            with self._local.open("rb") as file:
                yield from ((record_in(line), line) for line in file)

    def _forgive(self, error: Exception) -> None:
        if not self._has_warned:
            warn(f"Could not write {self._path}, so some answers may be missing from it: {error}")
        self._has_warned = True


def _line(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _answer(title: str, one: Record) -> str:
    prompt = one["prompt"] if isinstance(one["prompt"], str) else one["prompt"][-1]["content"]
    parts = ", ".join(f"{name} {value:.3g}" for name, value in one["rewards"].items() if value is not None)
    cells = {title: f"{one['reward']:.3g} ({parts})", "Prompt": prompt, "Answer": one["text"]}
    return f'<div class="sample">{html_table({key: _shortened(text) for key, text in cells.items()})}</div>'


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
