"""What a run tells its listeners: the progress bar, the metric sinks, and users' own callbacks."""

import math
from dataclasses import dataclass, field
from typing import Any

Record = dict[str, Any]


def finite_or_null(record: Record) -> Record:
    """Strict JSON has no NaN or infinity."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in record.items()
    }


@dataclass(frozen=True)
class RunInfo:
    first_step: int  # updates already made, by an earlier call or a resumed run
    last_step: int
    summary: dict[str, str]  # the start-up summary: devices, mesh, precision, parameters, ...
    data_summary: list[str]
    flops_per_token: float | None = None  # the model's useful work, without recomputation
    peak_flops: float | None = None  # of all devices together, where the chip is a known one


@dataclass(frozen=True)
class Sample:
    prompt: str
    expected: str
    before: str | None  # None when a resumed run didn't keep it
    after: str

    def labelled(self) -> dict[str, str]:
        texts = {"Prompt": self.prompt, "Expected": self.expected, "Before": self.before, "After": self.after}
        return {label: text for label, text in texts.items() if text is not None}


@dataclass
class TrainResult:
    """What `Trainer.train()` returns."""

    steps: int
    stop_reason: str  # finished | early_stopping | time_limit | signal | callback
    history: list[Record] = field(default_factory=list)  # the lines of metrics.jsonl
    samples: list[Sample] = field(default_factory=list)
    data_wait_fraction: float = 0.0
    output_dir: str | None = None
    export_dir: str | None = None
    best_step: int | None = None  # where `keep_best` chose the result

    @property
    def saved_step(self) -> int:
        """The step whose weights are the result."""
        return self.steps if self.best_step is None else self.best_step

    @property
    def loss(self) -> float | None:
        """The last update's training loss."""
        return next((record["loss"] for record in reversed(self.history) if "loss" in record), None)

    @property
    def eval_loss(self) -> float | None:
        """The held-out loss of the weights of `saved_step`. None if they weren't evaluated."""
        at_that_step = (record for record in reversed(self.history) if record["step"] == self.saved_step)
        return next((record["eval_loss"] for record in at_that_step if "eval_loss" in record), None)

    def __repr__(self) -> str:
        names = ("steps", "stop_reason", "loss", "eval_loss", "export_dir")
        values = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        shown = (
            f"{key}={one:.5g}" if isinstance(one, float) else f"{key}={one!r}" for key, one in values.items()
        )
        return f"TrainResult({', '.join(shown)})"

    def _repr_html_(self) -> str:
        from kithara_lite.reporting.report import notebook_summary  # which imports this module

        return notebook_summary(self)


class Callback:
    """Override the methods that you need, and pass it in `Trainer(callbacks=[...])`.

        class StopWhenGood(Callback):
            def on_evaluation(self, record):
                return record["eval_loss"] < 0.5

    Returning True from `on_step` or `on_evaluation` stops the run.
    """

    def on_start(self, run: RunInfo) -> None:
        """Before the first evaluation and update."""

    def on_step(self, record: Record) -> bool | None:
        """For each update, a little after it ran: step, loss, grad_norm, learning_rate, tokens, seconds."""
        return None

    def on_evaluation(self, record: Record) -> bool | None:
        """For each evaluation: step, eval_loss."""
        return None

    def on_end(self, result: TrainResult) -> None:
        """After the last update, checkpoint and export."""

    def close(self) -> None:
        """Always last, after an error too."""
