"""From a config to the objects that a script would make by hand."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from kithara_lite.api.as_trained import datasets_as_trained
from kithara_lite.api.held_out import choose_objective, exact_match_share, make_evaluator
from kithara_lite.api.model import FORMAT_KEYS, Model
from kithara_lite.api.run_outputs import RunOutputs
from kithara_lite.config.schema import Config
from kithara_lite.console import say
from kithara_lite.data.dataloader import Dataloader
from kithara_lite.data.from_config import check_training_files
from kithara_lite.parallel.startup import start_runtime
from kithara_lite.planning.fitting import refuse_if_too_large
from kithara_lite.training.profiler import Profiler
from kithara_lite.training.run_folder import check_same_run

# Keys of the `train` section that a script sets through other arguments, or on the Dataloader.
NOT_TRAINER_SETTINGS = {
    "objective",
    "epochs",
    "steps",
    "eval_every",
    "per_device_batch_size",
    "batch_size",
    "check_memory",
}


def open_run(config: Config) -> Model:
    """The config's model, shaped like the checkpoint in its run's folder if there is one."""
    notes = _latest_notes(config)
    model = Model(config, notes.get("model"))
    if "identity" in notes:
        check_same_run(_model_part(notes["identity"]), _model_part(model._identity()))
        model._adopt(notes["model"])
    return model


def _latest_notes(config: Config) -> dict[str, Any]:
    start_runtime(config.distributed)
    return RunOutputs(config).checkpointer().latest_notes() or {}


def trainer_arguments(config: Config) -> tuple[dict[str, Any], RunOutputs]:
    check_training_files(config)
    model = Model(config, _latest_notes(config).get("model"))
    if config.train.check_memory:
        refuse_if_too_large(model._config, model._network)
    config, train, held_out = datasets_as_trained(model, model._config)
    if config.lora and (lora := model._network.lora):
        config = config.model_copy(update={"lora": config.lora.model_copy(update={"dropout": lora.dropout})})
    outputs = RunOutputs(config)
    assert train is not None
    settings, report = config.train, config.report
    rows = settings.per_device_batch_size
    trace = (outputs.path / "profile", report.profile_steps, report.profile_after)
    return {
        "model": model,
        "optimizer": config.optimizer,
        "train_dataloader": Dataloader(train, rows, batch_size=settings.batch_size, seed=settings.seed),
        "eval_dataloader": None if held_out is None else Dataloader(held_out, rows, shuffle=False),
        "steps": settings.steps,
        "epochs": settings.epochs,
        "eval_steps_interval": settings.eval_every,
        "tensorboard_dir": outputs.path / "tensorboard" if report.tensorboard else None,
        "profiler": Profiler(*trace) if report.profile_steps else None,
        "checkpointer": outputs.checkpointer(),
        **settings.model_dump(exclude=NOT_TRAINER_SETTINGS),
    }, outputs


def evaluate_run(config: Config, exact_match: bool, overrides: Sequence[str] = ()) -> dict[str, float]:
    model = open_run(config)
    # A held-out file is scored without reading the training data.
    data = (
        config.data if isinstance(config.data.eval, float) else config.data.model_copy(update={"train": None})
    )
    insisted = insisted_keys(config, overrides)
    _, _, held_out = datasets_as_trained(model, config.model_copy(update={"data": data}), insisted)
    assert held_out is not None
    for line in held_out.summary():
        say(line)
    objective = choose_objective(held_out, config.train.beta)
    loader = Dataloader(held_out, config.train.per_device_batch_size, shuffle=False)
    evaluator = make_evaluator(model, loader, objective)  # may score a reference with the base weights
    restore_run_or_base(model)
    scores = evaluator(model.trained, model.frozen)
    return scores | ({"exact_match": exact_match_share(model, held_out)} if exact_match else {})


def insisted_keys(config: Config, overrides: Sequence[str]) -> Sequence[str]:
    """A run knows its own templates better than a file does, which may not have named them when it trained.
    So with a checkpoint, only an override on this very command goes over them."""
    if not _latest_notes(config):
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
