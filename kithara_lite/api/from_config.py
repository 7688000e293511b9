"""From a config to the objects that a script would make by hand."""

from collections.abc import Callable, Mapping
from typing import Any

from kithara_lite.api.held_out import choose_objective, exact_match_share, make_evaluator
from kithara_lite.api.model import Model
from kithara_lite.api.run_outputs import RunOutputs
from kithara_lite.config.schema import Config
from kithara_lite.console import say
from kithara_lite.data.dataloader import Dataloader
from kithara_lite.data.from_config import check_training_files, datasets_from_config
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


def trainer_arguments(config: Config, outputs: RunOutputs) -> dict[str, Any]:
    check_training_files(config)
    model = Model(config)
    if config.train.check_memory:
        refuse_if_too_large(config, model._network)
    train, held_out = datasets_from_config(config, model.tokenizer)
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
    }


def evaluate_run(config: Config, exact_match: bool) -> dict[str, float]:
    model = Model(config)
    # A held-out file is scored without reading the training data.
    data = (
        config.data if isinstance(config.data.eval, float) else config.data.model_copy(update={"train": None})
    )
    _, held_out = datasets_from_config(config.model_copy(update={"data": data}), model.tokenizer)
    assert held_out is not None
    for line in held_out.summary():
        say(line)
    objective = choose_objective(held_out, config.train.beta)
    restore = _prepare_restore(model, config)
    loader = Dataloader(held_out, config.train.per_device_batch_size, shuffle=False)
    evaluator = make_evaluator(model, loader, objective)  # may score a reference with the base weights
    _say_if_base(restore(), config)
    scores = evaluator(model.trained, model.frozen)
    return scores | ({"exact_match": exact_match_share(model, held_out)} if exact_match else {})


def restore_run(model: Model, config: Config) -> int | None:
    """Give the model the weights that its run has reached, say which, and return their step."""
    return _prepare_restore(model, config)()


def restore_run_or_base(model: Model, config: Config) -> None:
    _say_if_base(restore_run(model, config), config)


def _prepare_restore(model: Model, config: Config) -> Callable[[], int | None]:
    """Shape the model like its run's checkpoint. The function returned then loads the weights."""
    checkpointer = RunOutputs(config).checkpointer()
    notes = checkpointer.latest_notes()
    if notes and "identity" in notes:
        check_same_run(_model_part(notes["identity"]), _model_part(model._identity()))
        model._adopt(notes["model"])

    def restore() -> int | None:
        abstract, _ = model._network.abstract_weights()
        if (restored := checkpointer.restore_weights(abstract, best=config.checkpoint.keep_best)) is None:
            return None
        step, model.trained, _ = restored
        say(f"Using the checkpoint of step {step} in {checkpointer.checkpoint_dir}.")
        return step

    return restore


def _say_if_base(restored_step: int | None, config: Config) -> None:
    if restored_step is None:
        adapter = f" with the adapter {config.model.adapter}" if config.model.adapter else ""
        say(f"Using the base model {config.model.name}{adapter}: {config.output_dir} has no checkpoint.")


def _model_part(identity: Mapping[str, Any]) -> dict[str, Any]:
    """An adapter trained over quantized weights may be used over whole ones."""
    return {
        key: value
        for key, value in identity.items()
        if key.startswith(("model", "lora")) and key != "model.quantize"
    }
