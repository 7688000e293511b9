"""Everything that the package prints goes through here, so that users' text stays text."""

import re
import sys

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


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.2f} {unit}"
        count /= 1024
    return f"{count:.2f} TiB"
