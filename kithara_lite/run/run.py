"""One training run from start to end: plan it, resume it, loop, and hand over the result."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from kithara_lite.checkpointing.checkpointer import Checkpointer
from kithara_lite.checkpointing.format import run_notes, tally_fields
from kithara_lite.console import output_optional, say, warn
from kithara_lite.data.batches.dataloader import Dataloader
from kithara_lite.errors import UserError
from kithara_lite.evaluation import Evaluator, evaluate
from kithara_lite.evaluation.answers import Samples
from kithara_lite.evaluation.held_out_loss import HeldOutLoss
from kithara_lite.evaluation.task_metrics import TaskMetrics
from kithara_lite.interrupts import never_losing_ctrl_c
from kithara_lite.models.network import Batch
from kithara_lite.models.precision import not_finite
from kithara_lite.planning.fitting import compile_to_fit, explaining_out_of_memory
from kithara_lite.reporting.events import Callback, Record, TrainResult
from kithara_lite.reporting.progress import Progress
from kithara_lite.reporting.sinks import TensorBoard
from kithara_lite.run.outputs import RunOutputs
from kithara_lite.run.rescoring import rescore
from kithara_lite.run.spec import RunSpec
from kithara_lite.run.summary import run_info, warn_of_waste, with_speed
from kithara_lite.training.divergence import DivergenceWatch, are_finite
from kithara_lite.training.feed import Feed, LiveSource
from kithara_lite.training.history import History, Tally, evaluation_record
from kithara_lite.training.loop import PAUSED, Loop
from kithara_lite.training.objective import frozen_weights
from kithara_lite.training.profiler import Profiler
from kithara_lite.training.rows import Rows
from kithara_lite.training.state import TrainState, initial_state
from kithara_lite.training.step import Metrics, TrainStep
from kithara_lite.training.stopping import Abandoned, StopRequests


@dataclass
class Run:
    request: RunSpec
    log_every: int | None
    tensorboard_dir: str | os.PathLike[str] | None
    profiler: Profiler | None
    checkpointer: Checkpointer | None
    outputs: RunOutputs | None = None
    started: float | None = None  # when the time limit began, if before train()
    model_is_wanted: bool = True  # after train(), even if the run had already finished

    def __post_init__(self) -> None:
        self.model, self.settings, self.history = self.request.model, self.request.settings, History()
        self._state: TrainState | None = None
        self._last_step, self._is_over = 0, False
        self._best_by = self.history.best_by = self.request.evaluation.criterion
        self._predictions: dict[int, list[Record]] = {}  # of step 0, the best step and the latest
        if self.checkpointer:
            self.checkpointer.best_by = self._best_by
        if self.checkpointer and self.checkpointer.model is None:
            self.checkpointer.model = self.model

    def train(self, callbacks: Sequence[Callback]) -> TrainResult:
        with ExitStack() as stack:
            stack.enter_context(output_optional())
            if self.outputs:
                stack.enter_context(self.outputs.folder.claim())
                if finished := self.outputs.finished_result(self.spec.steps):
                    return self._recall(finished)
            stack.enter_context(explaining_out_of_memory(lambda: self._step))
            with never_losing_ctrl_c():
                self.model._move_to(self._step.network.mesh)  # another run may have moved it since
            if self._state is None:
                with never_losing_ctrl_c():
                    self._set_up()
            elif self._is_over and not self.outputs:
                self._last_step = self.history.tally.step + self.spec.steps
                self.history.tally.evaluations_since_best = 0
            self._forget_failure()
            self.history.callbacks = [*self._sinks(), *callbacks]
            info = run_info(self.spec, self._step, self.history.tally.step, self._last_step)
            for callback in self.history.callbacks:
                stack.callback(callback.close)
                callback.on_start(info)
            # Signals are held through the export too: a scheduler's warning must not end a run so near done.
            stop = stack.enter_context(StopRequests(self.settings.time_limit_minutes, self.started))
            self.started = None
            return self._finish(with_speed(self._loop(stop), info))

    def evaluate(self, *others: Evaluator) -> dict[str, float]:
        if not self._evaluators:
            raise UserError("There is no held-out data. Pass eval_dataloader, or set data.eval.")
        self.model._move_to(self._step.network.mesh)
        return evaluate([*self._evaluators, *others])

    def _evaluate_with_metrics(self, step: int | None = None) -> dict[str, float]:
        tally = self.history.tally
        if self._metrics is None:
            return self.evaluate()
        step = tally.step if step is None else step
        scores = self.evaluate(partial(self._metrics, step, self._last_step))
        if tally.evaluations_since_best:
            self._predictions.pop(tally.evaluated_step or -1, None)
        else:
            self._predictions = {
                one: kept for one, kept in self._predictions.items() if one in (0, tally.evaluated_step)
            }
        self._predictions[step] = self._metrics.predictions
        return scores

    @cached_property
    def _notes(self) -> dict[str, Any]:
        return (self.checkpointer.latest_notes() or {}) if self.checkpointer else {}

    @cached_property
    def spec(self) -> RunSpec:
        spec = self.request.resolved(self._notes)
        spec.objective.check(spec.train.dataset)
        self._identity = spec.identity(self._notes, bool(self.checkpointer and self.checkpointer.keep_best))
        return spec

    @cached_property
    def _step(self) -> TrainStep:
        return self.spec.build_step()

    def _rows(self, loader: Dataloader, max_examples: int | None = None) -> Rows:
        self._step  # noqa: B018 - the training data may add token rows to the model
        folder = self.checkpointer.checkpoint_dir if self.checkpointer else None
        return Rows(
            self.model, loader, max_examples, folder, bool(self._notes), self.settings.seed, self.spec.steps
        )

    @cached_property
    def _evaluators(self) -> list[Evaluator]:
        spec = self.spec
        if spec.held_out is None:
            return []
        return [HeldOutLoss(self._rows(spec.held_out, spec.max_eval_examples), spec.objective)]

    @cached_property
    def _metrics(self) -> TaskMetrics | None:
        spec = self.spec
        if spec.held_out is None or not spec.evaluation.metrics:
            return None
        dataset, most = spec.held_out.dataset, spec.max_eval_examples
        return TaskMetrics(
            self.model, dataset.sample(most, spec.held_out.seed) if most else dataset, spec.evaluation
        )

    def _set_up(self) -> None:
        self._metrics  # noqa: B018 - a mistake in them shows before the weights are read
        self._last_step = self.spec.steps
        # The objective may ask the first weights about the rows, so both come before any checkpoint is read.
        rows = self._rows(self.spec.train)
        self._source, _ = self.spec.objective.batches(rows), self._evaluators
        warn_of_waste(self._step, self.spec, rows.plan)
        self._step, self._compiled = compile_to_fit(self._step)
        restored = self.checkpointer and self.checkpointer.restore_state(self._step.abstract_state)
        self._state, notes = restored or (
            initial_state(self._step.optimizer, self.model.trained, self._step.abstract_state),
            {},
        )
        self._divergence = DivergenceWatch(self._state.weights, self.settings.max_skipped_updates)
        if restored:
            self._resume(Tally(**tally_fields(notes)), notes["last_step"])
            if isinstance(self._source, LiveSource):
                self._source.restore(notes.get("source"), self.history.tally.step)
        assert self._state is not None
        self.model.trained = self._state.weights

    def _forget_failure(self) -> None:
        """A run that stopped for skipped updates, or on a callback's word, may go on."""
        assert self._state is not None
        if int(skipped := self._state.skipped_in_a_row) >= self.settings.max_skipped_updates:
            self._state = replace(self._state, skipped_in_a_row=skipped * 0)
        self.history.stop_asked, self.history.skipped_in_a_row = False, 0
        self._divergence.begin(self.history.records)

    def _resume(self, tally: Tally, planned_steps: int) -> None:
        if tally.step > self._last_step:
            self._state = None
            raise UserError(
                f"The checkpoint is at step {tally.step}, past this run's {self._last_step} steps. Raise "
                "train.steps or train.epochs, or choose another output_dir."
            )
        assert self._state is not None
        if not self._divergence.approves(self._state.weights, tally.step, self._trial_loss):
            self._state = None
            raise UserError(
                f"The checkpoint of step {tally.step} is of a run that had diverged: "
                f"{self._divergence.failure}. Delete its folder, and run again."
            )
        change = f", which was {planned_steps} steps long" if planned_steps != self._last_step else ""
        say(f"Resuming from step {tally.step} of {self._last_step}{change}.")
        if change:  # a run that stopped early is given new patience along with its new length
            tally.evaluations_since_best = 0
        if self._notes.get("identity", {}).get("evaluation.best_by", "eval_loss") != self._best_by:
            tally.best_eval_loss, tally.evaluations_since_best = None, 0
        if tally.step:  # step 0 is evaluated afresh
            records = self.outputs.history(tally.step) if self.outputs else []
            self.history = History(tally, records, best_by=self._best_by)

    def _sinks(self) -> list[Callback]:
        sinks = self.outputs.begin(self.spec, self._source) if self.outputs else []
        if jax.process_index() == 0:
            sinks.append(Progress(self.log_every))
            sinks += [TensorBoard(self.tensorboard_dir)] if self.tensorboard_dir else []
        return sinks

    def _loop(self, stop: StopRequests) -> TrainResult:
        with stop.abandoning(self._rescue if self.checkpointer else None):
            try:
                self._begin_evaluating()
            except Abandoned:  # nothing has been trained since the last save
                if self.checkpointer:
                    self.checkpointer.wait()
                return TrainResult(self.history.tally.step, "signal", list(self.history.records))
            return self._train(stop)

    def _begin_evaluating(self) -> None:
        tally, checkpointer = self.history.tally, self.checkpointer
        if not self._evaluators:
            return
        if tally.step and checkpointer and (checkpointer.keep_best or self.settings.early_stopping):
            rescore(checkpointer, self.history, self._scores_of)
        if tally.step == 0 or self._missed_evaluation():
            self.history.add_evaluation(self._evaluate_with_metrics())
            if tally.step == 0:
                tally.answers_before = self._samples.answers() if self._samples else None
                if self.outputs:
                    self.outputs.keep_answers("before", self._predictions.get(0, []))
            if checkpointer and checkpointer.keep_best:  # no later step may beat it
                self._save()

    def _scores_of(self, step: int) -> Record | None:
        """Of a checkpoint's weights, which stand in for the live ones meanwhile."""
        assert self.checkpointer is not None
        if (weights := self.checkpointer.weights_of(step, self._step.network.abstract_weights()[0])) is None:
            return None
        live, self.model.trained = self.model.trained, weights
        try:
            return self.evaluate(*[partial(self._metrics, step, self._last_step)] if self._metrics else [])
        finally:
            self.model.trained = live

    def _rescue(self) -> str:
        assert self.checkpointer is not None and self._state is not None
        self.model.trained = self._state.weights  # a checkpoint's may be standing in
        self._save()
        self.checkpointer.wait()
        return "" if self._divergence.failure else f"Step {self.history.tally.step} is saved."

    def _train(self, stop: StopRequests) -> TrainResult:
        tally, checkpointer, settings = self.history.tally, self.checkpointer, self.settings
        feed, began = Feed(self._source, self._step.shape), tally.seconds
        loop = Loop(
            dispatch=self._dispatch,
            evaluate=self._evaluate_with_metrics if self._evaluators else None,
            save=self._save,
            feed=feed,
            history=self.history,
            stop=stop,
            divergence=self._divergence,
            checkpointer=checkpointer,
            profiler=self.profiler,
            last_step=self._last_step,
            eval_every=self.spec.settings.eval_every,
            early_stopping=settings.early_stopping,
            evaluates_slowly=bool(self._evaluators and (self._metrics or self.spec.objective.rollout)),
        )
        if (reason := loop.run()) == "diverged":
            raise self._diverged()
        waited = feed.seconds_waited / (tally.seconds - began) if tally.seconds > began else 0.0
        return TrainResult(tally.step, reason, list(self.history.records), data_wait_fraction=waited)

    def _missed_evaluation(self) -> bool:
        """Whether the run was saved at this step, and then ended before its evaluation did."""
        tally, every = self.history.tally, self.spec.settings.eval_every
        is_due = tally.step == self._last_step or (every is not None and tally.step % every == 0)
        return is_due and tally.evaluated_step not in (None, tally.step)

    def _dispatch(self, batches: Batch, steps: int) -> Metrics:
        assert self._state is not None
        state = replace(self._state, weights=self.model.trained)
        frozen = frozen_weights(self.spec.objective, self.model)
        self._state, metrics = self._compiled(state, frozen, batches, np.int32(steps))
        self.model.trained = self._state.weights  # the old ones were donated
        return metrics

    def _trial_loss(self, batches: Batch, index: int) -> float:
        return float(np.asarray(self._dispatch(batches, -index)["loss"])[index])

    def _diverged(self) -> UserError:
        if all(record.get("skipped") for record in self.history.records if "loss" in record):
            for name, model in {"": self.model, **self.spec.objective.frozen_models}.items():
                if not are_finite(weights := model.frozen | model.trained):  # before any update was applied
                    error = not_finite("losses", self._step.network, weights)
                    return UserError(
                        f"{f'The {name} is at fault. ' if name else ''}{error} Nothing was exported."
                    )
        step = self.checkpointer.amend_notes({"diverged": True}) if self.checkpointer else None
        where = (
            "It starts afresh; in Python, load the model again"
            if step is None
            else f"It resumes from step {step}"
        )
        return UserError(
            f"Training diverged: {self._divergence.failure}. Nothing was exported. Lower "
            f"optimizer.learning_rate, or in float16 set model.precision to float32, and run again. {where}."
        )

    def _save(self) -> None:
        if self.outputs:
            self.outputs.before_saving()
        is_usable = self._divergence.approves(self.model.trained, self.history.tally.step, self._trial_loss)
        if self.checkpointer and is_usable:
            notes = run_notes(
                self._identity, asdict(self.history.tally), self._last_step, self.model._notes()
            )
            if isinstance(self._source, LiveSource):
                notes["source"] = self._source.state()
            scores = self.history.current_scores()
            loss = scores.pop("loss", None)
            self.checkpointer.save_state(self.history.tally.step, self._state, notes, loss, scores)

    def _load_result(self, best: bool) -> int:
        assert self.checkpointer is not None
        like, _ = self._step.network.abstract_weights()
        if not (found := self.checkpointer.restore_weights(like, best)):
            raise UserError(f"{self.checkpointer.checkpoint_dir} has no checkpoint left to load.")
        step, self.model.trained, _ = found
        return step

    def _recall(self, finished: TrainResult) -> TrainResult:
        say(f"This run finished at step {finished.steps}, and left {finished.export_dir}.")
        say("Nothing was changed. To train on, raise train.steps or train.epochs.")
        if self._state is None and self.model_is_wanted:
            self._evaluators  # noqa: B018 - they may need the first weights
            self._load_result(best=finished.best_step is not None)
        return finished

    def _finish(self, result: TrainResult) -> TrainResult:
        is_over, result.best_by = result.stop_reason not in PAUSED, self._best_by
        self._is_over = result.stop_reason in ("finished", "early_stopping")
        if is_over and self.checkpointer and self.checkpointer.keep_best:
            step = result.best_step = self._load_result(best=True)
            name = "loss" if self._best_by == "eval_loss" else self._best_by.removeprefix("-")
            best, moved = ("highest", "raised") if name == self._best_by else ("lowest", "lowered")
            say(f"Keeping the weights of step {step}, the checkpoint with the {best} held-out {name}.")
            # An earlier process took it, and kept no log or had other metrics.
            if result.eval_loss is None or (self._metrics and self._metrics.names - result.scores.keys()):
                kept = [one for one in result.history if one["step"] != step or "eval_loss" not in one]
                kept.append(evaluation_record(step, self._evaluate_with_metrics(step)))
                result.history = sorted(kept, key=itemgetter("step"))
            if step == 0:
                warn(f"Training never {moved} the held-out {name}, so the result is the model as it began.")
        if self.outputs:
            result.output_dir = os.fspath(self.outputs.path)
            result.export_dir = self.outputs.export(self.model, result.scores) if is_over else None
        if is_over:
            self._add_predictions(result)
        if is_over and self._samples:
            result.samples = self._samples.compared_with(self.history.tally.answers_before or [])
        for callback in self.history.callbacks:
            callback.on_end(result)
        if self.outputs and self._is_over:
            self.outputs.mark_finished(result, self._last_step)
        return result

    def _add_predictions(self, result: TrainResult) -> None:
        if self._metrics:
            if result.saved_step not in self._predictions:  # an earlier process made them
                self._evaluate_with_metrics(result.saved_step)
            result.predictions = self._predictions[result.saved_step]
            result.predictions_before = self._predictions.get(0) or (
                self.outputs.answers("before") if self.outputs else []
            )
            for line in self._metrics.remarks(result.predictions):
                say(line)
        if self.outputs:
            self.outputs.keep_answers("after", result.predictions)

    @cached_property
    def _samples(self) -> Samples | None:
        if self.outputs is None or self.spec.held_out is None:
            return None
        return Samples(self.model, self.spec.held_out.dataset, self.outputs.config.report)
