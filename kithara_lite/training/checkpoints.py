"""Moved to checkpointing/."""

from kithara_lite.checkpointing.checkpointer import Checkpointer  # noqa: F401
