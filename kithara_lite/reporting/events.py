"""What a run tells its listeners: the progress bar, the metric sinks, and users' own callbacks."""

from dataclasses import dataclass

from kithara_lite.reporting.records import Record
from kithara_lite.reporting.result import TrainResult


@dataclass(frozen=True)
class RunInfo:
    first_step: int  # updates already made, by an earlier call or a resumed run
    last_step: int
    summary: dict[str, str]  # the start-up summary: devices, mesh, precision, parameters, ...
    data_summary: list[str]
    flops_per_token: float | None = None  # the work that a real token needs, without recomputation
    peak_flops: float | None = None  # of all devices together, where the chip is a known one
    planned_step_seconds: float | None = None  # as `plan` models it, likewise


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
