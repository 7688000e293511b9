"""Moved to checkpointing/."""

from kithara_lite.checkpointing.files import describe  # noqa: F401
