"""Sorting and formatting records. Each is a line of metrics.jsonl, for an update or an evaluation."""

import math
from typing import Any, TypeGuard

Record = dict[str, Any]  # a line of a JSON Lines log, or some of its fields

STDERR = "_stderr"  # after a metric's name, its standard error
_OF_EVERY_RUN = {"step", "loss", "grad_norm", "learning_rate", "loss_scale", "tokens", "seconds", "skipped"}


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)


def finite_or_null(record: Record) -> Record:
    """Replace NaN and infinity by None, since strict JSON has neither."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in record.items()
    }


def in_step_order(records: list[Record]) -> list[Record]:
    """Each step's update and then its evaluation. An evaluation that was taken again replaces the first."""
    latest = {(record["step"], "eval_loss" in record): record for record in records}
    return [latest[key] for key in sorted(latest)]


def extra_metrics(record: Record) -> dict[str, float]:
    """Whatever the objective or an evaluator logged beside the loss, without the prefix `eval_`."""
    named = {key.removeprefix("eval_"): value for key, value in record.items() if is_number(value)}
    return {
        name: value
        for name, value in named.items()
        if name not in _OF_EVERY_RUN and not name.endswith(STDERR)
    }


def format_loss(loss: float | None) -> str:
    if loss is None or not math.isfinite(loss):
        return "not finite"
    return f"{loss:.2e}" if 0 < abs(loss) < 1e-3 else f"{loss:.4f}"


def format_score(record: Record, key: str) -> str:
    """A metric as text, with its standard error if it has one."""
    value, error = record.get(key), record.get(key + STDERR)
    if not is_number(value):
        return "-"
    if key + STDERR not in record:
        return format_loss(value)
    return f"{value:.3f}" + (f" ± {error:.3f}" if is_number(error) else "")


def format_duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}h {minute:02}m" if hours else f"{minute}m {second:02}s" if minute else f"{second}s"
