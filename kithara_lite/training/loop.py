"""The host's side of training: keep the device fed, and pause it only to evaluate, save or stop."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

import jax

from kithara_lite.checkpointing.checkpointer import Checkpointer
from kithara_lite.console import say, warn
from kithara_lite.errors import TemporaryError, UserError
from kithara_lite.models.network import Batch
from kithara_lite.training.feed import Feed, SourceFailure, Span
from kithara_lite.training.history import DivergenceWatch, History
from kithara_lite.training.step import Metrics
from kithara_lite.training.stopping import Abandoned, Decision, StopRequests

PAUSED = ("signal", "time_limit")  # reasons to stop after which the run isn't over
_InFlight = deque[tuple[Span, Batch, Metrics]]


@dataclass(frozen=True)
class Loop:
    dispatch: Callable[[Batch, int], Metrics]  # starts some updates, and returns at once
    evaluate: Callable[[], dict[str, float]] | None
    save: Callable[[], None]  # unless the weights are ruined, which `divergence` then says
    feed: Feed
    history: History
    stop: StopRequests
    divergence: DivergenceWatch
    checkpointer: Checkpointer | None
    profiler: "Profiler | None"
    last_step: int
    eval_every: int | None
    early_stopping: int | None
    evaluates_slowly: bool  # it writes answers, which can outlast a pre-emption's notice
    pause_at: int  # `last_step`, or an earlier one, at which the run is saved and left to be resumed

    def run(self) -> str:
        """Train to `last_step` or until told to stop, save, and say why it ended."""
        self.history.start_clock()
        try:
            reason = "early_stopping" if self._out_of_patience() else self._train(self.history.tally.step)
        except Abandoned:  # the save is made outside this clause, which keeps the answers' cache alive
            reason = "signal"
        except SourceFailure as failure:
            self._save_and_wait()
            if self.divergence.failure:
                return "diverged"
            if not self.checkpointer:
                raise
            saved = (
                f"Step {self.history.tally.step} is saved. Mend that, and the same command goes on from it."
            )
            raise SourceFailure(f"{failure}\n{saved}") from failure
        finally:
            if self.profiler:
                self.profiler.stop()
        if self.history.skipped_in_a_row == self.last_step:
            self.divergence.give_up("every update was skipped, as its loss or gradient was not finite")
        try:
            self._save_and_wait()
        except TemporaryError as error:  # no later save will make up for this one
            warn(f"{error}\nTrying once more.")
            self._save_and_wait()
        return "diverged" if self.divergence.failure else reason

    def _save_and_wait(self) -> None:
        self.save()
        if self.checkpointer:
            self.checkpointer.wait()

    def _train(self, first_step: int) -> str:
        in_flight: _InFlight = deque()
        self._profile(0)
        with closing(self.feed.prefetched(self._spans(first_step))) as dispatches:
            try:
                for span, batches in dispatches:
                    metrics = self.dispatch(batches, span.stop - span.start) | self.feed.measured
                    in_flight.append((span, batches, metrics))
                    # A dispatch is read only once the next is queued, so the device never idles.
                    self._record(in_flight, leave=0 if self.feed.is_live else 1)
                    decision = self._poll()
                    if decision.save or self._pauses_at(span.stop, first_step) or self.divergence.failure:
                        self._record(in_flight, leave=0)
                        self._profile(span.stop - first_step)
                        if reason := self._pause(decision):
                            return reason
            finally:
                self._record(in_flight, leave=0)  # after an error too, so that the log matches the weights
        return "finished" if self.pause_at == self.last_step else "paused"

    def _record(self, in_flight: _InFlight, leave: int) -> None:
        while len(in_flight) > leave:
            span, batches, metrics = in_flight.popleft()
            updates = self.history.add_steps(span, metrics)
            self.divergence.see(updates, batches, self.history.skipped_in_a_row)

    def _poll(self) -> Decision:
        if self.history.stop_asked:
            self.stop.request("callback")
        if self.checkpointer is None:
            return self.stop.poll(False)
        return self.stop.poll(self.checkpointer.time_is_up(), self.checkpointer.longest_save_seconds)

    def _pause(self, decision: Decision) -> str | None:
        """With the device idle: evaluate and save as needed. Returns the reason to stop, if there is one."""
        step = self.history.tally.step
        if self.divergence.failure:
            return "diverged"
        reason = "finished" if step == self.last_step else decision.stop_reason
        is_due = reason in ("finished", "callback") or _divides(self.eval_every, step)
        if is_due and self.evaluates_slowly:
            if reason in PAUSED:  # the resumed run makes up for it
                return reason
            if self.checkpointer:
                self._try_to_save()
        if self.evaluate and is_due and not self.divergence.failure:
            self.history.add_evaluation(self.evaluate())
            reason = reason or ("early_stopping" if self._out_of_patience() else self._poll().stop_reason)
        if not reason and (decision.save or self._saves_at(step) or self._is_best_to_keep()):
            self._try_to_save()
        self.history.mark_time()
        return "diverged" if self.divergence.failure else reason

    def _try_to_save(self) -> None:
        try:
            self.save()
        except TemporaryError as error:
            warn(f"{error}\nTraining goes on, and the next save will try again.")

    def _spans(self, first_step: int) -> Iterator[Span]:
        start = first_step
        for stop in range(first_step + 1, self.pause_at + 1):
            if stop - start == self.feed.shape.steps_per_dispatch or self._pauses_at(stop, first_step):
                yield Span(start, stop)
                start = stop

    def _pauses_at(self, step: int, first_step: int) -> bool:
        at_profile_edge = self.profiler is not None and step - first_step in self.profiler.window
        is_periodic = _divides(self.eval_every, step) or self._saves_at(step)
        return step == self.pause_at or is_periodic or at_profile_edge

    def _profile(self, steps_made: int) -> None:
        if self.profiler:
            self.profiler.reach(steps_made)

    def _saves_at(self, step: int) -> bool:
        return self.checkpointer is not None and _divides(self.checkpointer.save_interval_steps, step)

    def _is_best_to_keep(self) -> bool:
        tally, keeps_best = self.history.tally, self.checkpointer is not None and self.checkpointer.keep_best
        return keeps_best and tally.evaluated_step == tally.step and tally.evaluations_since_best == 0

    def _out_of_patience(self) -> bool:
        return (
            self.early_stopping is not None
            and self.history.tally.evaluations_since_best >= self.early_stopping
        )


class Profiler:
    """Traces `max_profile_steps` updates, after `skip_first_n_steps` of them.

    Trainer(..., profiler=Profiler("trace", max_profile_steps=3)).train()   # then: xprof trace
    """

    def __init__(
        self,
        output_path: str | os.PathLike[str] = "profiler",
        max_profile_steps: int = 5,
        skip_first_n_steps: int = 5,
        *,
        mode: str = "xplane",
        optional_postfix: str = "",
    ) -> None:
        if mode != "xplane":
            raise UserError(
                "Profiler writes XProf traces alone. For Nsight, run the script under nsys profile."
            )
        if max_profile_steps < 1 or skip_first_n_steps < 0:
            raise UserError(
                "Profiler: max_profile_steps must be 1 or more, and skip_first_n_steps 0 or more."
            )
        self.output_path = os.path.join(output_path, optional_postfix).rstrip("/")
        self.window = (skip_first_n_steps, skip_first_n_steps + max_profile_steps)
        self._tracing = False

    def reach(self, steps_made: int) -> None:
        """Called with the device idle."""
        if steps_made == self.window[0]:
            jax.profiler.start_trace(self.output_path)
            self._tracing = True
        elif steps_made == self.window[1]:
            self.stop()

    def stop(self) -> None:
        if self._tracing:
            jax.profiler.stop_trace()
            self._tracing = False
            say(f"Wrote an XProf trace to {self.output_path}")


def _divides(period: int | None, step: int) -> bool:
    return period is not None and step % period == 0
