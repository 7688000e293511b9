"""From a config to its model, and to its run."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from kithara_lite.api.model import Model
from kithara_lite.checkpointing.run_folder import check_same_model
from kithara_lite.config.schema import Config
from kithara_lite.console import say
from kithara_lite.data.datasets import Dataset
from kithara_lite.data.from_config import FORMAT_KEYS, check_training_files, datasets_as_trained
from kithara_lite.errors import UserError
from kithara_lite.objectives import objective_from_config
from kithara_lite.parallel.hosts import start_runtime
from kithara_lite.planning.fitting import refuse_if_too_large
from kithara_lite.run.outputs import RunOutputs
from kithara_lite.run.run import Run, Shared
from kithara_lite.scoring.scorers import check_scorers
from kithara_lite.training.loop import Profiler
from kithara_lite.training.model import ModelFacts
from kithara_lite.training.objective import Objective
from kithara_lite.training.spec import RunSpec, resolve_config


@dataclass(frozen=True)
class Training:
    """A config with its model and its data. The data has been read, and no weight has."""

    config: Config
    model: Model
    objective: Objective
    train: Dataset
    held_out: Dataset | None

    @classmethod
    def read(cls, config: Config, objective: Objective) -> Self:
        check_training_files(config)
        check_scorers(config)  # before anything is downloaded
        notes = latest_notes(config)
        model = Model(RunOutputs(config).as_begun() if notes else config, notes.get("model"))
        if config.train.check_memory:
            refuse_if_too_large(model.config, model.network)
        context, lora = model.network.spec.max_positions, model.network.lora
        config, train, held_out = datasets_as_trained(
            model.config, model.tokenizer, objective.data, model.text.prompt_format, context=context
        )
        assert train is not None
        if config.lora and lora:
            settled = config.lora.model_copy(update={"dropout": lora.dropout})
            config = config.model_copy(update={"lora": settled})
        return cls(config, model, objective, train, held_out)

    def resolve(self, model: ModelFacts, stored: Mapping[str, Any]) -> RunSpec:
        data: dict[str, Any] = {"train": self.train, "held_out": self.held_out}
        return resolve_config(model, stored, config=self.config, objective=self.objective, **data)

    def begin(self, shared: Shared | None = None) -> Run:
        outputs, report = RunOutputs(self.config), self.config.report
        trace = (outputs.path / "profile", report.profile_steps, report.profile_after)
        return Run(
            self.model,
            self.resolve,
            outputs.checkpointer(),
            profiler=Profiler(*trace) if report.profile_steps else None,
            tensorboard_dir=outputs.path / "tensorboard" if report.tensorboard else None,
            outputs=outputs,
            shared=shared,
        )


def open_training(config: Config, objective: Objective) -> tuple[Model, Callable[[], Run]]:
    """The config's model, with no weight read yet, and a function that begins its run."""
    training = Training.read(config, objective)
    return training.model, training.begin


def open_run(config: Config) -> Model:
    """The config's model, shaped like the checkpoint in its run's folder if there is one."""
    notes = latest_notes(config)
    model = Model(config, notes.get("model"))
    if "identity" in notes:
        check_same_model(notes["identity"], model.identity())
        model.adopt(notes["model"])
    if (constraint := model.text.constraint) and constraint.is_auto and not constraint.choices:
        model.learn_constraint(_training_data(model))  # it wasn't trained with `choices: auto`
    return model


def _training_data(model: Model) -> Dataset:
    config, context = model.config, model.network.spec.max_positions
    if not config.data.train:
        raise UserError("decoding.choices is auto, but the model has no choices stored. Set data.train.")
    shape, tokenizer = objective_from_config(config).data, model.tokenizer
    _, train, _ = datasets_as_trained(config, tokenizer, shape, model.text.prompt_format, context=context)
    assert train is not None
    return train


def latest_notes(config: Config) -> dict[str, Any]:
    start_runtime(config.distributed)
    return RunOutputs(config).checkpointer().latest_notes() or {}


def insisted_keys(config: Config, overrides: Sequence[str]) -> Sequence[str]:
    """A run knows its own templates better than a file does, which may not have named them when it trained.
    So with a checkpoint, only an override on this very command goes over them."""
    if not latest_notes(config):
        return FORMAT_KEYS
    patterns = {key: rf"data\.{key} *[=.]|data=.*\b{key}:" for key in FORMAT_KEYS}
    return [key for key in FORMAT_KEYS if any(re.match(patterns[key], word) for word in overrides)]


def restore_run(model: Model) -> int | None:
    """Give the model of `open_run` the weights that its run has reached, say which, and return their step."""
    checkpointer = RunOutputs(model.config).checkpointer()
    abstract, _ = model.network.abstract_weights()
    if (restored := checkpointer.restore_weights(abstract, best=checkpointer.keep_best)) is None:
        return None
    step, model.trained, _ = restored
    say(f"Using the checkpoint of step {step} in {checkpointer.checkpoint_dir}.")
    return step


def restore_run_or_base(model: Model) -> None:
    config = model.config
    if restore_run(model) is None:
        adapter = f" with the adapter {config.model.adapter}" if config.model.adapter else ""
        say(f"Using the base model {config.model.name}{adapter}: {config.output_dir} has no checkpoint.")
