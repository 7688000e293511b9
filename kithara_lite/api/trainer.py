"""The Trainer: a model, an optimizer and data in; a trained model out."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax

from kithara_lite.api.custom_model import CustomModel
from kithara_lite.api.from_config import NOT_TRAINER_SETTINGS, trainer_arguments
from kithara_lite.api.held_out import choose_objective
from kithara_lite.api.run import Run
from kithara_lite.api.trainable import Trainable
from kithara_lite.config.loading import load_config, load_section
from kithara_lite.config.schema import Config, TrainConfig
from kithara_lite.data.dataloader import Dataloader
from kithara_lite.errors import UserError
from kithara_lite.reporting.events import Callback, TrainResult
from kithara_lite.reporting.sinks import WeightsAndBiases
from kithara_lite.training.checkpoints import Checkpointer
from kithara_lite.training.profiler import Profiler


class Trainer:
    """Trains `model` in place.

        Trainer.from_config("gemma2b_lora.yaml", {"data.train": "mine.jsonl"}).train()
        Trainer(model, optax.adamw(2e-4), Dataloader(data), steps=100).train()

    `loss(predictions, batch)` returns each position's loss. `settings` are keys of the config's `train`
    section, such as `beta`, `seed` and `steps_per_dispatch`.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        train_dataloader: Dataloader,
        eval_dataloader: Dataloader | None = None,
        steps: int | None = None,
        epochs: int | None = None,
        log_steps_interval: int | None = None,
        eval_steps_interval: int | None = None,
        eval_epochs_interval: int | None = None,
        max_eval_samples: int | None = None,
        tensorboard_dir: str | os.PathLike[str] | None = None,
        profiler: Profiler | None = None,
        checkpointer: Checkpointer | None = None,
        *,
        loss: Callable[..., Any] | None = None,
        callbacks: Sequence[Callback] = (),
        wandb_project: str | None = None,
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
                f"Trainer takes no {misplaced[0]}. Batch sizes belong to the Dataloader, the objective "
                "follows from the data set, evaluations are spaced by eval_steps_interval, "
                "and memory is checked before loading only by from_config."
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
        if eval_dataloader is None and (idle := [name for name, value in held_out_only.items() if value]):
            raise UserError(f"{idle[0]} needs held-out data. Pass eval_dataloader too.")
        if held_out_only["early_stopping"] and not (eval_steps_interval or eval_epochs_interval):
            raise UserError("early_stopping needs eval_steps_interval or eval_epochs_interval.")
        if eval_steps_interval and eval_epochs_interval:
            raise UserError("Give eval_steps_interval or eval_epochs_interval, not both.")
        if (
            eval_dataloader is not None
            and eval_dataloader.dataset.is_preference != train_dataloader.dataset.is_preference
        ):
            raise UserError(
                "One dataloader has preference pairs and the other doesn't. Give both the same kind."
            )
        if not isinstance(model, Trainable):
            unwrapped, model = model, CustomModel(model)
            if checkpointer and checkpointer.model is unwrapped:
                checkpointer.model = model
        lengths = {"steps": steps, "epochs": epochs, "eval_every": eval_steps_interval}
        options = load_section(TrainConfig, settings | lengths, "Trainer")
        if options.beta != TrainConfig().beta and not train_dataloader.dataset.is_preference:
            raise UserError("beta belongs to DPO. Train on a PreferenceDataset, or leave it out.")
        self.model = model
        self.callbacks = list(callbacks)
        if strangers := [one for one in self.callbacks if not isinstance(one, Callback)]:
            raise UserError(f"callbacks has {strangers[0]!r}. Pass instances of kithara_lite.Callback.")
        if wandb_project and jax.process_index() == 0:
            folder = checkpointer.checkpoint_dir if checkpointer else "wandb"
            self.callbacks.append(WeightsAndBiases(wandb_project, folder, options.model_dump()))
        self._run = Run(
            model,
            optimizer,
            choose_objective(train_dataloader.dataset, options.beta, loss),
            train_dataloader,
            eval_dataloader,
            options,
            log_every=log_steps_interval,
            eval_epochs=eval_epochs_interval,
            max_eval_examples=max_eval_samples,
            tensorboard_dir=tensorboard_dir,
            profiler=profiler,
            checkpointer=checkpointer,
        )

    @classmethod
    def from_config(
        cls,
        config: str | os.PathLike[str] | Mapping[str, Any] | Config,
        overrides: Mapping[str, Any] | Sequence[str] = (),
        *,
        loss: Callable[..., Any] | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> Self:
        """From a file, a shipped recipe's name or a dict. The run fills its `output_dir`."""
        arguments, outputs = trainer_arguments(load_config(config, overrides))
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
