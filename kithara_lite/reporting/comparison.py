"""Several runs side by side, from what they left in their folders. No model is loaded."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import yaml

from kithara_lite import storage
from kithara_lite.config.objectives import OBJECTIVES
from kithara_lite.errors import UserError
from kithara_lite.reporting.events import TrainResult
from kithara_lite.reporting.page import compared_charts, grid, page, paragraph, shortened
from kithara_lite.reporting.records import (
    STDERR,
    Record,
    format_duration,
    format_loss,
    format_score,
    is_number,
)
from kithara_lite.reporting.sinks import read_metrics

TITLE = "Runs compared"
_OF_THE_PLACE = ("output_dir", "cache_dir", "distributed.")
# The keys, or their beginnings, that choose the held-out data or say how it is scored.
_OF_THE_MEASURE = (
    *("data.eval", "data.prompt", "data.completion", "data.chat", "data.seq_len"),
    *("train.objective", "evaluation.max_new_tokens", "distill."),
    *("grpo.rewards", "grpo.reward_weights", "grpo.max_new_tokens"),
    *(f"train.{key}" for keys in OBJECTIVES.values() for key in keys),
)


@dataclass(frozen=True)
class StoredRun:
    name: str
    settings: dict[str, Any]  # by dotted key
    result: TrainResult

    @classmethod
    def read(cls, folder: str) -> Self:
        path = storage.resolve(folder)
        if (text := storage.read_if_there(path / "config.yaml")) is None:
            raise UserError(f"{folder} has no config.yaml, so it is no run. Give a run's output_dir.")
        try:
            settings = dict(_flat(yaml.safe_load(text)))
        except (yaml.YAMLError, AttributeError, RecursionError):
            raise UserError(f"{folder}/config.yaml isn't a run's config. Give a run's output_dir.") from None
        if not (history := read_metrics(path / "metrics.jsonl", sys.maxsize)):
            raise UserError(f"{folder} has logged nothing in metrics.jsonl. Train it first.")
        try:
            note = json.loads(storage.read_if_there(path / "checkpoints" / "finished.json") or "{}")
        except ValueError:
            note = {}
        result = TrainResult(history[-1]["step"], note.get("stop_reason", "unfinished"), history)
        evaluated = [one for one in history if is_number(one.get("eval_loss"))]
        result.best_step = note.get("best_step")
        if evaluated and not note:
            result.best_step = evaluated[-1]["step"]
        elif evaluated and "best_step" not in note and settings.get("checkpoint.keep_best"):
            result.best_step = min(evaluated, key=lambda one: one["eval_loss"])["step"]
        return cls(folder.rstrip("/") or folder, settings, result)

    def figures(self) -> Record:
        """The run's summary. Held-out metrics are those of its result, or of its latest evaluation so far."""
        result = self.result
        last = next((one for one in reversed(result.history) if "loss" in one), {})
        return {
            "steps": result.steps,
            "stop_reason": result.stop_reason,
            "saved_step": result.saved_step,
            **{key: last.get(key) for key in ("loss", "tokens", "seconds")},
            "eval_loss": None,
            **{f"eval_{name}": value for name, value in result.scores.items()},
        }


def differences(runs: Sequence[StoredRun]) -> list[str]:
    """The keys in which the configs differ."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if not key.startswith(_OF_THE_PLACE))
    return [key for key in keys if len({_shown(run.settings.get(key)) for run in runs}) > 1]


def caution(runs: Sequence[StoredRun]) -> str:
    """A warning, if the runs differ in a key that changes what the held-out metrics measure."""
    keys = [*_OF_THE_MEASURE]
    if any(isinstance(run.settings.get("data.eval"), float) for run in runs):
        keys += ["data.train", "train.seed"]
    differing = [key for key in differences(runs) if key.startswith(tuple(keys))]
    if not differing:
        return ""
    return f"The held-out figures may not measure the same thing, as these differ: {', '.join(differing)}."


def result_rows(runs: Sequence[StoredRun]) -> list[list[str]]:
    """A row a figure: its name, and then each run's."""
    figures = [run.figures() for run in runs]
    rows = [
        ["steps", *(f"{one['steps']:,} ({one['stop_reason'].replace('_', ' ')})" for one in figures)],
        ["time", *("-" if one["seconds"] is None else format_duration(one["seconds"]) for one in figures)],
        ["last loss", *("-" if one["tokens"] is None else format_loss(one["loss"]) for one in figures)],
        ["result of step", *(f"{one['saved_step']:,}" for one in figures)],
    ]
    for key in dict.fromkeys(key for one in figures for key in one if key.startswith("eval_")):
        if not key.endswith(STDERR):
            rows.append([key, *(format_score(one, key) for one in figures)])
    return rows


def setting_rows(runs: Sequence[StoredRun]) -> list[list[str]]:
    return [[key, *(_shown(run.settings.get(key)) for run in runs)] for key in differences(runs)]


def comparison_page(runs: Sequence[StoredRun], remarks: Sequence[str] = ()) -> str:
    heads, settings = ["", *(run.name for run in runs)], setting_rows(runs)
    charts = "".join(compared_charts([(run.name, run.result.history) for run in runs]))
    sections = {
        "Results": grid(heads, result_rows(runs)),
        "What differs": grid(heads, [list(map(shortened, row)) for row in settings])
        if settings
        else paragraph("The configs are the same."),
        "Curves": f'<div class="charts">{charts}</div>',
    }
    return page(TITLE, TITLE, "".join(map(paragraph, [*remarks, caution(runs)])), sections)


def _flat(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _shown(value: Any) -> str:
    if value in (None, []):
        return "-"
    is_plain = isinstance(value, str) and value.isprintable()
    return value if is_plain else json.dumps(value, ensure_ascii=False, default=str)
