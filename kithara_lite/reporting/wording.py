"""Figures in words, the same in the terminal, the notebook and the report."""

import math
from typing import Any, TypeGuard

from kithara_lite.reporting.events import Record, TrainResult

_STOP_REASONS = {
    "finished": "Finished",
    "early_stopping": "Stopped early",
    "time_limit": "Stopped for the time limit",
    "signal": "Stopped by a signal",
    "callback": "Stopped by a callback",
}


def is_number(value: Any) -> TypeGuard[float]:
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
    evaluations = [record for record in result.history if "eval_loss" in record]
    lines = {}
    if result.best_step is not None:
        lines["Weights kept"] = f"step {result.best_step:,}, the best on the held-out data"
    if evaluations:
        lines["Held-out loss"] = _held_out_loss(evaluations, result.saved_step)
    if updates:
        lines["Training loss"] = _change(updates, "loss")
        lines["Trained on"] = f"{updates[-1]['tokens']:,} tokens in {format_duration(updates[-1]['seconds'])}"
        lines["Waiting for data"] = f"{result.data_wait_fraction:.1%} of the time"
    if skipped := sum(bool(record.get("skipped")) for record in updates):
        lines["Skipped updates"] = f"{skipped:,} (not finite)"
    if result.export_dir:
        lines["Result"] = str(result.export_dir)
    if result.output_dir:
        lines["Report"] = f"{result.output_dir}/report.html"
    return lines


def _change(records: list[Record], key: str) -> str:
    ends = records if len(records) == 1 else [records[0], records[-1]]
    return " -> ".join(format_loss(record[key]) for record in ends)


def _held_out_loss(evaluations: list[Record], saved_step: int) -> str:
    """From the start to the weights that were saved, and never to others."""
    last = evaluations[-1]
    at_last = f"{format_loss(last['eval_loss'])} at step {last['step']:,}"
    so_far = [record for record in evaluations if record["step"] <= saved_step]
    if not so_far or so_far[-1]["step"] != saved_step:
        return f"not measured at step {saved_step:,}; it was {at_last}"
    text, first, saved = _change(so_far, "eval_loss"), so_far[0]["eval_loss"], so_far[-1]["eval_loss"]
    if len(so_far) > 1 and is_number(first) and is_number(saved) and first > 0:
        lowest, step = min((one["eval_loss"], one["step"]) for one in so_far if is_number(one["eval_loss"]))
        text += f" ({saved / first - 1:+.1%})"
        text += f"; lowest {format_loss(lowest)} at step {step:,}" if lowest < saved else ""
    return text + (f"; later {at_last}" if last["step"] > saved_step else "")
