"""The errors that mean "you can fix this" and "try again"."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a config, a file or a call. The message names the cause, the place and the fix.

    The command line prints it without a traceback and exits with status 2.
    """


class TemporaryError(UserError):
    """A failure of the network or of a server that outlasted the retries, and may yet pass.

    The command line exits with status 75, which launchers restart.
    """


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence offering the nearest known name, or all of them when none is near."""
    choices = list(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."
