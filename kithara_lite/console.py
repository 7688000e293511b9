"""All printing goes through here, so that a terminal never obeys control characters in users' text."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from rich.console import Console

# Control characters could move the cursor or retitle the window, and bidi overrides reorder what is shown.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: str, style: str | None = None) -> None:
    """Print a line. Hosts other than the first are quiet."""
    if console.is_jupyter and not console.quiet:
        print(printable(text))  # Rich would give each line an output box of its own
    else:
        console.print(printable(text), style=style)


def warn(text: str) -> None:
    if not console.quiet:
        print(f"Warning: {printable(text)}", file=sys.stderr, flush=True)


@contextmanager
def output_optional() -> Iterator[None]:
    """Drop what can't be printed, by us, a library or a user's callback, instead of ending the work."""
    with optional(sys.stdout) as out, optional(sys.stderr) as err, redirect_stdout(out), redirect_stderr(err):
        yield


@contextmanager
def optional(stream: TextIO | None) -> Iterator[Any]:
    """Wrap a stream so that it ignores a closed pipe, a terminal that hung up and a full disk."""
    try:
        yield stream and _Forgiving(stream)
    finally:
        try:
            if stream:
                stream.flush()
        except OSError:
            discard(stream)


def discard(stream: Any) -> None:
    """Point a broken stream at /dev/null. Python would otherwise flush it at exit, and fail the process."""
    with suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.2f} {unit}"
        count /= 1024
    return f"{count:.2f} TiB"
