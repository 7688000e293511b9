"""Saving and restoring a run, and the folder that it owns."""
