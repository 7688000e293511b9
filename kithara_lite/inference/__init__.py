"""Generating and scoring."""
