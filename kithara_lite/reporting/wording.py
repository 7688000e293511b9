"""Figures in words, the same in the terminal, the notebook and the report."""

import math
from typing import Any

from kithara_lite.reporting.events import TrainResult

_STOP_REASONS = {
    "finished": "Finished",
    "early_stopping": "Stopped early, as the held-out loss no longer fell,",
    "time_limit": "Stopped for the time limit",
    "signal": "Stopped by a signal",
    "callback": "Stopped by a callback",
}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def format_loss(loss: float | None) -> str:
    if loss is None or not math.isfinite(loss):
        return "not finite"
    return f"{loss:.2e}" if 0 < abs(loss) < 1e-3 else f"{loss:.4f}"


def format_duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}h {minute:02}m" if hours else f"{minute}m {second:02}s" if minute else f"{second}s"


def headline(result: TrainResult) -> str:
    return f"{_STOP_REASONS.get(result.stop_reason, 'Stopped')} at step {result.steps:,}"


def outcome(result: TrainResult) -> dict[str, str]:
    """What a run achieved, as labelled lines."""
    updates = [record for record in result.history if "loss" in record]
    lines = {}
    for label, key in (("Held-out loss", "eval_loss"), ("Training loss", "loss")):
        losses = [record[key] for record in result.history if is_number(record.get(key))]
        if key == "eval_loss" and losses and not is_number(result.eval_loss):
            losses.append(math.nan)
        if losses:
            lines[label] = " -> ".join(map(format_loss, losses[:1] + losses[1:][-1:]))
        if key == "eval_loss" and len(losses) > 1 and losses[0] > 0 and is_number(losses[-1]):
            lines[label] += f" ({losses[-1] / losses[0] - 1:+.1%})"
    if updates:
        lines["Trained on"] = f"{updates[-1]['tokens']:,} tokens in {format_duration(updates[-1]['seconds'])}"
        lines["Waiting for data"] = f"{result.data_wait_fraction:.1%} of the time"
    if skipped := sum(bool(record.get("skipped")) for record in updates):
        lines["Skipped updates"] = f"{skipped:,} (not finite)"
    if result.export_dir:
        lines["Result"] = str(result.export_dir)
    if result.output_dir:
        lines["Run folder"] = str(result.output_dir)
    return lines
