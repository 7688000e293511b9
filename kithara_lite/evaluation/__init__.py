"""Scoring a model on held-out data: the loss, task metrics, sample answers, and lm-eval's tasks."""
