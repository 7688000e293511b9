"""A sweep in one process. Each trial is a run in `output_dir/trials/N`, which pauses at a checkpoint, so the
devices hold one trial at a time. The best one's checkpoints move up to `output_dir`, where its run ends."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kithara_lite import storage
from kithara_lite.api.from_config import Training
from kithara_lite.checkpointing import files
from kithara_lite.checkpointing.run_folder import check_same_run
from kithara_lite.config.schema import Config
from kithara_lite.config.sweep import RATE, RECORD, Settings, read_record, spelled, trial_configs, value_of
from kithara_lite.console import say, warn
from kithara_lite.errors import TemporaryError, UserError
from kithara_lite.objectives import objective_from_config
from kithara_lite.parallel.hosts import from_first_host, start_runtime
from kithara_lite.reporting.comparison import StoredRun, caution, comparison_page
from kithara_lite.reporting.events import TrainResult
from kithara_lite.reporting.records import Record, in_step_order
from kithara_lite.run.halving import Trial, edges, find_best, is_within_error, remarks
from kithara_lite.run.outputs import RunOutputs
from kithara_lite.run.run import Run, Shared
from kithara_lite.training.history import Diverged
from kithara_lite.training.loop import PAUSED
from kithara_lite.training.spec import RunSpec

RATE_FACTORS = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4)  # of the config's rate, when nothing else is varied
_STOPPED = "The sweep has stopped for a signal or the time limit. The same command goes on from here."


class Sweep:
    """Making one reads the data and refuses what it can, with no weight read. With `drops`, losing trials
    stop early. `started` is when the time limit began."""

    def __init__(
        self, config: Config, varied: Mapping[str, Sequence[str]], drops: bool, started: float | None = None
    ) -> None:
        start_runtime(config.distributed)
        self._config, self._outputs, self._started = config, RunOutputs(config), started
        self._opened: dict[str, Training] = {}  # by all of a config but its rate and its folder
        self._live: tuple[Training, Shared] | None = None  # whose weights and programs the devices hold
        self.page = self._outputs.path / "sweep.html"
        if not varied:
            rate = self._spec(self._in_folder(config, 1)).peak_rate
            varied = {RATE: [f"{rate * factor:g}" for factor in RATE_FACTORS]}
        flags = [f"--vary {key}={','.join(values)}" for key, values in varied.items()]
        self._record: Record = {"flags": " ".join(flags + ["--whole-runs"] * (not drops)), "trials": []}
        self.trials = [self._enter(*one, drops) for one in trial_configs(config, varied)]
        self._warn_if_incomparable()

    def run(self) -> list[Record]:
        """A row for each trial. A signal or the time limit raises TemporaryError."""
        with self._outputs.folder.claim():
            self._take_up(from_first_host(self._stored))
            if (best := find_best(self.trials, self._train, self._drop)) is None:
                raise UserError(
                    f"Every trial diverged. Try lower values of {RATE} in another output_dir, or in float16 "
                    "set model.precision to float32."
                )
            if "best" not in self._record:
                replaced = {key: value_of(self._config, key) for key in best.settings}
                self._note(best=best.settings, replaces=replaced)
            from_first_host(lambda: self._move_up(best))
        say(f"\nFinishing {best}.", "bold")
        config = best.config.model_copy(update={"output_dir": self._config.output_dir})
        if self._begin(config).train([], self._started, wants_model=False).stop_reason in PAUSED:
            raise TemporaryError(_STOPPED)
        return self._report(best)

    def _enter(self, settings: Settings, config: Config, drops: bool) -> Trial:
        config = self._in_folder(config, number := len(self._record["trials"]) + 1)
        spec, model = self._spec(config), self._training(config).model
        length = (spec.settings.epochs, spec.settings.steps, config.data.max_examples)
        heat = (length, config.optimizer.schedule) if drops else number
        trial = Trial(number, settings, config, spec.steps, spec.optimizer.warmup_steps, heat)
        identity = model.identity() | spec.identity(keeps_best=True) | {"train.steps": spec.steps}
        self._record["trials"].append({"identity": identity, "scores": trial.scores})
        return trial

    def _warn_if_incomparable(self) -> None:
        given = [{"data.eval": self._config.data.eval, **one.settings} for one in self.trials]
        held_out = (one.held_out for one in self._opened.values() if one.held_out)
        if doubt := caution([StoredRun("", one, TrainResult(0, "")) for one in given]):
            warn(doubt)
        elif len({one.store.digest() for one in held_out}) > 1 and self.trials[0].metric == "eval_loss":
            warn("The trials' held-out tokens differ, so their losses don't compare. Set evaluation.best_by.")

    def _in_folder(self, config: Config, number: int) -> Config:
        return config.model_copy(
            update={"output_dir": os.fspath(self._outputs.path / "trials" / str(number))}
        )

    def _training(self, config: Config) -> Training:
        key = config.model_dump_json(exclude={"output_dir": True, "optimizer": {"learning_rate"}})
        if key not in self._opened:
            self._opened[key] = Training.read(config, objective_from_config(config))
        opened, own = self._opened[key], {"optimizer": config.optimizer, "output_dir": config.output_dir}
        return replace(opened, config=opened.config.model_copy(update=own))

    def _spec(self, config: Config) -> RunSpec:
        training = self._training(config)
        return training.resolve(training.model.facts(), {})

    def _begin(self, config: Config) -> Run:
        """The run, with the model at its first weights. It takes over all that it can from the one before."""
        training = self._training(config)
        earlier, shared = self._live or (training, Shared())
        self._live = training, shared = training, shared if earlier.model is training.model else Shared()
        frozen, (was, now) = earlier.model.weights.release(), (earlier.config.model, config.model)
        training.model.weights.reuse(frozen if (was.name, was.revision) == (now.name, now.revision) else {})
        del frozen  # which may be another model's, and must go before this one's are read
        return training.begin(shared)

    def _stored(self) -> Record:
        record, folder = read_record(self._config), self._outputs.path
        names = ["config.yaml", "checkpoints", "metrics.jsonl", self._outputs.export_dir.name]
        names = [] if "best" in record else names if record else [*names, "trials", RECORD, self.page.name]
        with storage.explained(folder):
            if found := [name for name in names if storage.retried((folder / name).exists)]:
                raise UserError(
                    f"{folder} already holds {found[0]}, which the sweep would replace. Choose another "
                    "output_dir."
                )
        return record

    def _take_up(self, stored: Record) -> None:
        if not stored:
            self._note()
            return
        if stored["flags"] != self._record["flags"]:
            raise UserError(
                f"{self._outputs.path} holds another sweep: {stored['flags']}. Give that to resume it, or "
                "choose another output_dir for this one."
            )
        for trial, was, now in zip(self.trials, stored["trials"], self._record["trials"], strict=True):
            check_same_run(was["identity"], now["identity"])
            trial.scores = was["scores"]
        self._record = stored

    def _note(self, **news: Any) -> None:
        self._record |= news
        text = json.dumps(self._record, indent=1)
        from_first_host(lambda: storage.write_whole(self._outputs.path / RECORD, text))

    def _train(self, trial: Trial, step: int) -> None:
        self._outputs.folder.check()
        say(f"\nTraining {trial} to step {step:,} of {trial.steps:,}.", "bold")
        run = self._begin(trial.config)
        try:
            scores, must_stop = run.train_to(step, self._started)
        except Diverged as error:
            scores, must_stop = {"diverged": error.failure}, False
        if scores and "step" in scores and scores["eval_loss"] is None and scores.get(trial.metric) is None:
            scores = {"diverged": "its held-out loss is not finite"}
        if scores:
            trial.scores[str(step)] = scores | {"steps": run.history.tally.step}
            self._note()
            failure = scores.get("diverged")
            say(f"It diverged: {failure}." if failure else f"{trial.metric} {trial.shown()}")
        if must_stop:
            raise TemporaryError(_STOPPED)

    def _drop(self, trial: Trial) -> None:
        """Its checkpoints go. In the rare case that it is wanted again, it trains from the start."""

        def remove(folder: Any) -> None:
            with storage.explained(folder):
                for one in files.list_folders(folder)[0].values():
                    files.remove(one)

        if "best" not in self._record:
            from_first_host(lambda: remove(RunOutputs(trial.config).path / "checkpoints"))

    def _move_up(self, best: Trial) -> None:
        """File by file, so that it can go on after a kill. The trial keeps its config and its log."""
        source, target = RunOutputs(best.config).path, self._outputs.path
        with storage.explained(target):
            system = storage.filesystem(source)
            root = system.info(os.fspath(source))["name"].rstrip("/")
            for path in storage.retried(system.find, root):
                name = path.removeprefix(f"{root}/")
                if name == "metrics.jsonl" and not storage.retried((target / name).exists):
                    storage.write_whole(target / name, storage.retried(system.cat_file, path))
                elif name not in ("config.yaml", "metrics.jsonl"):
                    storage.retried(system.mv, path, os.fspath(target / name))
            storage.retried((source / "checkpoints").rmtree, missing_ok=True)

    def _report(self, best: Trial) -> list[Record]:
        rows, said = [self._row(one, best) for one in self.trials], list(remarks(self.trials, best))

        def write_page() -> None:
            runs = [_as_run(one, row["status"]) for one, row in zip(self.trials, rows, strict=True)]
            storage.write_whole(self.page, comparison_page(runs, said))

        from_first_host(write_page)
        table = [["trial", *best.settings, "steps", best.metric, ""]]
        for one, row in zip(self.trials, rows, strict=True):
            steps = f"{row['steps']:,}/{one.steps:,}"
            table.append([str(one.number), *one.settings.values(), steps, one.shown(), row["status"]])
        widths = [max(map(len, column)) + 2 for column in zip(*table, strict=True)]
        lines = ["".join(map(str.ljust, row, widths)).rstrip() for row in table]
        say("\n".join(["", *lines, "", *said, f"Its run: {self._outputs.path}", f"The trials: {self.page}"]))
        return rows

    def _row(self, trial: Trial, best: Trial) -> Record:
        scores, is_best = trial.latest, trial is best
        status = "finished" if int(trial.last_rung) == trial.steps else "dropped"
        return {
            "trial": trial.number,
            "config": {key: value_of(trial.config, key) for key in trial.settings},
            "status": "best" if is_best else "diverged" if "diverged" in scores else status,
            "steps": scores["steps"],
            "eval_loss": None,
            **{key: value for key, value in scores.items() if key.startswith("eval_")},
            "within_error": None if is_best else is_within_error(trial, best),
            "at_edge": list(edges(self.trials, best)) if is_best else [],
            "output_dir": os.fspath(self._outputs.path) if is_best else trial.config.output_dir,
        }


def _as_run(trial: Trial, status: str) -> StoredRun:
    """For the page, with its rungs among its evaluations."""
    run = StoredRun.read(str(trial.config.output_dir))
    rungs = [
        {key: one[key] for key in one if key != "steps"} for one in trial.scores.values() if "step" in one
    ]
    result = TrainResult(trial.latest["steps"], status, in_step_order([*run.result.history, *rungs]))
    result.best_step = trial.latest.get("step")
    return StoredRun(f"{trial.number}: {spelled(trial.settings)}", run.settings, result)
