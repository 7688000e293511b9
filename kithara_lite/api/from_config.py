"""From a config to the objects that a script would make by hand."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from kithara_lite.api.model import Model
from kithara_lite.checkpointing.run_folder import check_same_run
from kithara_lite.config.objectives import SECTIONS
from kithara_lite.config.schema import Config
from kithara_lite.console import say
from kithara_lite.data.batches.dataloader import Dataloader
from kithara_lite.data.datasets import Dataset
from kithara_lite.data.from_config import FORMAT_KEYS, check_training_files, datasets_as_trained
from kithara_lite.objectives import objective_from_config
from kithara_lite.parallel.hosts import start_runtime
from kithara_lite.planning.fitting import refuse_if_too_large
from kithara_lite.run.outputs import RunOutputs
from kithara_lite.scoring.scorers import check_scorers
from kithara_lite.training.objective import Objective
from kithara_lite.training.profiler import Profiler

# Keys of the `train` section that a script sets through other arguments, or on the Dataloader.
NOT_TRAINER_SETTINGS = {
    "epochs",
    "steps",
    "eval_every",
    "per_device_batch_size",
    "batch_size",
    "check_memory",
}


def open_run(config: Config) -> Model:
    """The config's model, shaped like the checkpoint in its run's folder if there is one."""
    notes = latest_notes(config)
    model = Model(config, notes.get("model"))
    if "identity" in notes:
        check_same_run(_model_part(notes["identity"]), _model_part(model._identity()))
        model._adopt(notes["model"])
    return model


def latest_notes(config: Config) -> dict[str, Any]:
    start_runtime(config.distributed)
    return RunOutputs(config).checkpointer().latest_notes() or {}


def trainer_arguments(config: Config, objective: Objective | None) -> tuple[dict[str, Any], RunOutputs]:
    """`objective` is a user's own, in place of the config's."""
    check_training_files(config)
    check_scorers(config)  # before anything is downloaded
    notes = latest_notes(config)
    model = Model(RunOutputs(config).as_begun() if notes else config, notes.get("model"))
    if config.train.check_memory:
        refuse_if_too_large(model._config, model._network)
    shape = (objective or objective_from_config(config)).data
    config, train, held_out = datasets_as_trained(
        model._config, model.tokenizer, shape, model._prompt_format, context=model._network.spec.max_positions
    )
    assert train is not None
    if config.lora and (lora := model._network.lora):
        config = config.model_copy(update={"lora": config.lora.model_copy(update={"dropout": lora.dropout})})
    outputs, report, scoring = RunOutputs(config), config.report, config.evaluation
    trace = (outputs.path / "profile", report.profile_steps, report.profile_after)
    return spec_arguments(config, model, train, held_out) | {
        "objective": objective or config.train.objective,
        "tensorboard_dir": outputs.path / "tensorboard" if report.tensorboard else None,
        "profiler": Profiler(*trace) if report.profile_steps else None,
        "checkpointer": outputs.checkpointer(),
        "metrics": scoring.metrics,
        "best_by": scoring.best_by,
        "eval_max_new_tokens": None if scoring.max_new_tokens == "auto" else scoring.max_new_tokens,
    }, outputs


def spec_arguments(config: Config, model: Model, train: Dataset, held_out: Dataset | None) -> dict[str, Any]:
    """Those of Trainer's arguments that make the RunSpec."""
    settings, rows = config.train, config.train.per_device_batch_size
    return {
        "model": model,
        "optimizer": config.optimizer,
        "train_dataloader": Dataloader(train, rows, batch_size=settings.rows, seed=settings.seed),
        "eval_dataloader": None if held_out is None else Dataloader(held_out, rows, shuffle=False),
        "steps": settings.steps,
        "epochs": settings.passes,
        "eval_steps_interval": settings.eval_every,
        **settings.model_dump(exclude=NOT_TRAINER_SETTINGS),
        **({settings.objective: config.method.model_dump()} if settings.objective in SECTIONS else {}),
    }


def insisted_keys(config: Config, overrides: Sequence[str]) -> Sequence[str]:
    """A run knows its own templates better than a file does, which may not have named them when it trained.
    So with a checkpoint, only an override on this very command goes over them."""
    if not latest_notes(config):
        return FORMAT_KEYS
    patterns = {key: rf"data\.{key} *[=.]|data=.*\b{key}:" for key in FORMAT_KEYS}
    return [key for key in FORMAT_KEYS if any(re.match(patterns[key], word) for word in overrides)]


def restore_run(model: Model) -> int | None:
    """Give the model of `open_run` the weights that its run has reached, say which, and return their step."""
    checkpointer = RunOutputs(model._config).checkpointer()
    abstract, _ = model._network.abstract_weights()
    if (restored := checkpointer.restore_weights(abstract, best=checkpointer.keep_best)) is None:
        return None
    step, model.trained, _ = restored
    say(f"Using the checkpoint of step {step} in {checkpointer.checkpoint_dir}.")
    return step


def restore_run_or_base(model: Model) -> None:
    config = model._config
    if restore_run(model) is None:
        adapter = f" with the adapter {config.model.adapter}" if config.model.adapter else ""
        say(f"Using the base model {config.model.name}{adapter}: {config.output_dir} has no checkpoint.")


def _model_part(identity: Mapping[str, Any]) -> dict[str, Any]:
    """An adapter trained over quantized weights may be used over whole ones."""
    return {
        key: value
        for key, value in identity.items()
        if key.startswith(("model", "lora")) and key != "model.quantize"
    }
