"""Where the caches and the shipped files are."""

import os
from pathlib import Path

CACHE_VARIABLE = "KITHARA_LITE_CACHE"
CACHE_ADVICE = "Set cache_dir to a folder that you can write."


def cache_folder(setting: str | None = None) -> Path:
    """The home of tokenised data, compiled programs and copies of remote models."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "kithara_lite"
    return Path(setting or os.environ.get(CACHE_VARIABLE) or default).expanduser()


def recipes_folder() -> Path:
    """The shipped recipes: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
