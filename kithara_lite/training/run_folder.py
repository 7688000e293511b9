"""Moved to checkpointing/."""

from kithara_lite.checkpointing.run_folder import check_same_run  # noqa: F401
