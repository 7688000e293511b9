"""The Trainer: a model, an optimizer and data in; a trained model out."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import jax

from kithara_lite.api.custom_model import CustomModel
from kithara_lite.api.from_config import NOT_TRAINER_SETTINGS, trainer_arguments
from kithara_lite.checkpointing.checkpointer import Checkpointer
from kithara_lite.config.evaluation_schema import EvaluationConfig
from kithara_lite.config.loading import load_config, load_section
from kithara_lite.config.methods import MethodSection
from kithara_lite.config.objectives import OBJECTIVES, SECTIONS, USUAL_FOR_PAIRS, readers
from kithara_lite.config.schema import Config, TrainConfig
from kithara_lite.data.batches.dataloader import Dataloader
from kithara_lite.data.from_config import DATASETS
from kithara_lite.data.shapes import Task
from kithara_lite.errors import UserError
from kithara_lite.objectives import named_objective
from kithara_lite.objectives.sft import SFT
from kithara_lite.reporting.events import Callback, TrainResult
from kithara_lite.reporting.sinks import WeightsAndBiases
from kithara_lite.run.run import Run
from kithara_lite.run.spec import RunSpec
from kithara_lite.training.objective import Objective
from kithara_lite.training.profiler import Profiler
from kithara_lite.training.trainable import Trainable


class Trainer:
    """Trains `model` in place.

        Trainer.from_config("gemma2b_lora.yaml", {"data.train": "mine.jsonl"}).train()
        Trainer(model, optax.adamw(2e-4), Dataloader(data), steps=100).train()

    `objective` is a name or an Objective; by default the data decides. `loss(predictions, batch)` returns
    each position's loss. `settings` are keys of the config's `train` section, such as `beta` and `seed`.
    A method with a section of its own takes it as a dict: `grpo={"rewards": [function]}`.
    `metrics`, `best_by` and `eval_max_new_tokens` are those of its `evaluation` section.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        train_dataloader: Dataloader,
        eval_dataloader: Dataloader | None = None,
        steps: int | None = None,
        epochs: int | Literal["auto"] | None = None,
        log_steps_interval: int | None = None,
        eval_steps_interval: int | None = None,
        eval_epochs_interval: int | None = None,
        max_eval_samples: int | None = None,
        tensorboard_dir: str | os.PathLike[str] | None = None,
        profiler: Profiler | None = None,
        checkpointer: Checkpointer | None = None,
        *,
        objective: str | Objective | None = None,
        loss: Callable[..., Any] | None = None,
        callbacks: Sequence[Callback] = (),
        wandb_project: str | None = None,
        metrics: Sequence[str | Callable[..., Any]] = (),
        best_by: str = "eval_loss",
        eval_max_new_tokens: int | None = None,
        **settings: Any,
    ) -> None:
        if hasattr(self, "loss_fn") or hasattr(self, "compute_loss"):  # how Kithara takes a custom loss
            raise UserError("A subclass's loss_fn or compute_loss is never called. Pass loss= instead.")
        eval_steps_interval, max_eval_samples = (
            None if count == sys.maxsize else count  # Kithara's way to say no limit
            for count in (eval_steps_interval, max_eval_samples)
        )
        if misplaced := sorted(settings.keys() & NOT_TRAINER_SETTINGS):
            raise UserError(
                f"Trainer takes no {misplaced[0]}. Batch sizes belong to the Dataloader, evaluations are "
                "spaced by eval_steps_interval, and memory is checked before loading only by from_config."
            )
        for name, loader in {
            "train_dataloader": train_dataloader,
            "eval_dataloader": eval_dataloader,
        }.items():
            if not isinstance(loader, Dataloader) and (loader is not None or name == "train_dataloader"):
                raise UserError(f"{name} is a {type(loader).__name__}. Wrap a data set: Dataloader(dataset).")
        held_out_only = {
            "eval_steps_interval": eval_steps_interval,
            "eval_epochs_interval": eval_epochs_interval,
            "max_eval_samples": max_eval_samples,
        }
        for name, count in (held_out_only | {"log_steps_interval": log_steps_interval}).items():
            if count is not None and not (isinstance(count, int) and count > 0):
                raise UserError(f"Trainer's {name} is {count!r}. Give a whole number above zero.")
        held_out_only["early_stopping"] = settings.get("early_stopping")
        held_out_only["keep_best"] = checkpointer is not None and checkpointer.keep_best
        held_out_only["metrics"] = bool(metrics)
        scoring = {
            "metrics": metrics,
            "best_by": best_by,
            "max_new_tokens": "auto" if eval_max_new_tokens is None else eval_max_new_tokens,
        }
        evaluation = load_section(EvaluationConfig, scoring, "Trainer")
        if best_by != "eval_loss" and not (held_out_only["keep_best"] or held_out_only["early_stopping"]):
            raise UserError("best_by needs early_stopping, or a Checkpointer with keep_best.")
        if eval_dataloader is None and (idle := [name for name, value in held_out_only.items() if value]):
            raise UserError(f"{idle[0]} needs held-out data. Pass eval_dataloader too.")
        if held_out_only["early_stopping"] and not (eval_steps_interval or eval_epochs_interval):
            raise UserError("early_stopping needs eval_steps_interval or eval_epochs_interval.")
        if eval_steps_interval and eval_epochs_interval:
            raise UserError("Give eval_steps_interval or eval_epochs_interval, not both.")
        shapes = [_shape(one.dataset.task) for one in (train_dataloader, eval_dataloader) if one]
        if len(set(shapes)) > 1:
            odd = "preference pairs" if "preference" in shapes else "prompts alone"
            raise UserError(f"One dataloader has {odd} and the other doesn't. Give both the same kind.")
        if not isinstance(model, Trainable):
            unwrapped, model = model, CustomModel(model)
            if checkpointer and checkpointer.model is unwrapped:
                checkpointer.model = model
        lengths = {"steps": steps, "epochs": epochs, "eval_every": eval_steps_interval}
        sections = {key: settings.pop(key) for key in SECTIONS if key in settings}
        usual = next(iter(sections), USUAL_FOR_PAIRS if shapes[0] == "preference" else "sft")
        name = objective if isinstance(objective, str) else usual
        options = load_section(TrainConfig, settings | lengths | {"objective": name}, "Trainer")
        method = _choose_objective(objective, options, sections, loss, shapes[0])
        self.model = model
        self.callbacks = list(callbacks)
        if strangers := [one for one in self.callbacks if not isinstance(one, Callback)]:
            raise UserError(f"callbacks has {strangers[0]!r}. Pass instances of kithara_lite.Callback.")
        if wandb_project and jax.process_index() == 0:
            folder = checkpointer.checkpoint_dir if checkpointer else "wandb"
            self.callbacks.append(WeightsAndBiases(wandb_project, folder, options.model_dump()))
        data = (train_dataloader, eval_dataloader)
        spec = RunSpec(
            model, method, optimizer, *data, options, eval_epochs_interval, max_eval_samples, evaluation
        )
        self._run = Run(spec, log_steps_interval, tensorboard_dir, profiler, checkpointer)

    @classmethod
    def from_config(
        cls,
        config: str | os.PathLike[str] | Mapping[str, Any] | Config,
        overrides: Mapping[str, Any] | Sequence[str] = (),
        *,
        objective: Objective | None = None,
        loss: Callable[..., Any] | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> Self:
        """From a file, a shipped recipe's name or a dict. The run fills its `output_dir`."""
        settled = load_config(config, overrides)
        if objective is not None and (
            settled.train.objective != "sft" or not isinstance(objective, Objective)
        ):
            raise UserError("from_config takes an Objective of your own, in place of train.objective.")
        arguments, outputs = trainer_arguments(settled, objective)
        trainer = cls(**arguments, loss=loss, callbacks=callbacks)
        trainer._run.outputs = outputs
        return trainer

    def train(self) -> TrainResult:
        """Train, from the checkpointer's latest checkpoint if it has one.

        After an interruption, calling this again goes on to the end. After the end, it trains as many steps
        again, unless the trainer came from a config: that run is finished until its length is raised.
        """
        return self._run.train(self.callbacks)

    def evaluate(self) -> float:
        """The loss on the held-out data."""
        return self._run.evaluate()["loss"]


def _shape(task: Task) -> Task:
    return "sft" if task == "text" else task


def _choose_objective(
    given: str | Objective | None,
    options: TrainConfig,
    sections: Mapping[str, Any],
    loss: Callable[..., Any] | None,
    shape: Task,
) -> Objective:
    is_named = given is None or isinstance(given, str)
    for key in sections.keys() - ({options.objective} if is_named else set()):
        raise UserError(f"{key} belongs to the objective {key}. Leave it out.")
    for key, names in readers():
        is_set = getattr(options, key) != TrainConfig.model_fields[key].default
        if is_set and not (is_named and key in OBJECTIVES[options.objective]):
            raise UserError(f"{key} belongs to the objective {' or '.join(names)}. Leave it out.")
    objective = _named(options, sections.get(options.objective, {})) if is_named else given
    if not isinstance(objective, Objective):
        raise UserError(f"objective is {given!r}. Pass a name, or an instance of kithara_lite.Objective.")
    if (wanted := _shape(objective.data)) != shape:
        kind = (
            "an SFTDataset or a TextCompletionDataset"
            if wanted == "sft"
            else f"a {DATASETS[wanted].__name__}"
        )
        raise UserError(f"The objective {type(objective).__name__} trains on {kind}.")
    if loss and not (is_named and isinstance(objective, SFT)):
        raise UserError("A custom loss is for sft. It can't be used with preference pairs or an objective.")
    return SFT(loss) if loss else objective


def _named(options: TrainConfig, keys: Any) -> Objective:
    """A Model may stand in the method's section where a config names one."""
    name = options.objective
    if not isinstance(keys, Mapping):
        raise UserError(f"Trainer's {name} is {keys!r}. Give a dict of that section's keys.")
    models = {key: one._as_decoder(name) for key, one in keys.items() if isinstance(one, Trainable)}
    written = {**keys, **{key: one._config.model.name for key, one in models.items()}}
    section = load_section(SECTIONS.get(name, MethodSection), written, f"Trainer's {name}")
    if problem := section.problem():
        raise UserError(problem)
    objective: Any = named_objective(options, section)
    return replace(objective, frozen_models=models) if models else objective
