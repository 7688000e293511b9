"""Everything that decides a run, and the one function that builds its step."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from kithara_lite.checkpointing.run_folder import check_same_run
from kithara_lite.config.evaluation_schema import EvaluationConfig
from kithara_lite.config.schema import OptimizerConfig, TrainConfig
from kithara_lite.console import say, warn
from kithara_lite.data.batches.batch_size import BatchLayout, choose_epochs, choose_layout, row_lengths
from kithara_lite.data.batches.dataloader import Dataloader
from kithara_lite.data.datasets import Dataset
from kithara_lite.errors import UserError
from kithara_lite.parallel.sharding import row_shards
from kithara_lite.planning.dispatch import steps_per_dispatch
from kithara_lite.planning.fitting import fastest_layout
from kithara_lite.training.balancing import router_weight
from kithara_lite.training.keras_optimizer import as_optax
from kithara_lite.training.objective import Objective
from kithara_lite.training.optimizers import build_optimizer, default_rate, resolve_optimizer
from kithara_lite.training.rows import Rows
from kithara_lite.training.step import TrainStep
from kithara_lite.training.trainable import Trainable

_DATA = ("data", "data.eval")
_IF_SAME_FILES = (
    "If the files are the same, this version reads them more exactly than the one that began the run. To go "
    "on all the same, set train.resume_on_changed_data=true."
)


@dataclass(frozen=True)
class RunSpec:
    """`Trainer` makes one from its arguments, and a config is turned into those."""

    model: Trainable
    objective: Objective
    optimizer: Any  # an OptimizerConfig, or a user's own from optax or Keras
    train: Dataloader
    held_out: Dataloader | None
    settings: TrainConfig
    eval_epochs: int | None = None
    max_eval_examples: int | None = None
    evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)
    steps: int = field(default=0, kw_only=True)  # known once it is resolved

    def resolved(self, notes: Mapping[str, Any]) -> Self:
        """The same, with nothing left to a default. The latest checkpoint's `notes` settle what they can."""
        stored = notes.get("identity", {})
        settings, optimizer, epochs = self.settings, self.optimizer, self.settings.epochs or 1
        if epochs == "auto":
            epochs = choose_epochs(self.train.dataset)
            settings = settings.model_copy(update={"epochs": epochs})
        spec = replace(self, train=self.objective.loader(self.train))._with_batch_size(stored, epochs)
        epoch = spec.train.plan(spec.rows).steps_per_epoch or 0
        if not epoch and (settings.steps is None or self.eval_epochs):
            raise UserError("Streamed data has no known epoch. Give the run's length and intervals in steps.")
        steps = settings.steps or epochs * epoch
        if self.eval_epochs:
            settings = settings.model_copy(update={"eval_every": self.eval_epochs * epoch})
        if isinstance(optimizer, OptimizerConfig):
            network = self.model._as_decoder("A config's optimizer")._network
            rate = default_rate(self.objective.default_rates, network.spec.hidden_size, network.lora)
            optimizer = resolve_optimizer(optimizer, steps, rate, stored)
        objective = self.objective.for_run(self.model, stored)
        return replace(spec, objective=objective, optimizer=optimizer, settings=settings, steps=steps)

    @property
    def rows(self) -> int:
        """Of an update. They are prompts, where the model writes the answers."""
        assert isinstance(self.train.batch_size, int), "it is resolved"
        return self.train.batch_size

    def build_step(self) -> TrainStep:
        """What `train` runs and `plan --compile` compiles. It settles what was left to `auto` of the model's
        mesh and this spec's micro-batches, which must wait for any token rows that the data adds."""
        model, others = self.model, self.objective.frozen_models
        model._accept(self.train.dataset, for_training=True)
        for name, other in others.items():
            if is_another := isinstance(other, Trainable) and other is not model:
                other._move_to(model._network.mesh)
            if not is_another or other._network.mesh != model._network.mesh:
                raise UserError(f"The frozen model {name} must be another Model, on the same mesh.")
            other._accept(self.train.dataset, for_training=False)
        self.objective.adapt(model)
        rows = Rows(model, self.train)
        choices = (model._chooses_mesh and not others, self.train.chooses_micro_batch)
        mesh, self.train.per_device_batch_size = fastest_layout(self._step_for(rows), rows.plan, *choices)
        if (mesh, self.train.per_device_batch_size) != (rows.shape.mesh, rows.shape.rows_per_device):
            model._move_to(mesh)
            rows = Rows(model, self.train)
        return self._step_for(rows)

    def _step_for(self, rows: Rows) -> TrainStep:
        settings = self.settings
        asked = 1 if self.objective.rollout else settings.steps_per_dispatch  # answers wait for the weights
        at_once = steps_per_dispatch(asked, rows.network, rows.shape)
        is_ours = isinstance(self.optimizer, OptimizerConfig)
        return TrainStep(
            rows.network,
            build_optimizer(self.optimizer, self.steps) if is_ours else as_optax(self.optimizer),
            self.objective,
            replace(rows.shape, steps_per_dispatch=at_once, extra_fields=self.objective.batch_fields),
            settings.seed,
            is_ours and self.optimizer.offload,
            settings.compiler_options,
            settings.max_skipped_updates,
            router_weight(settings.router_loss, rows.network),
        )

    def identity(self, notes: Mapping[str, Any], keeps_best: bool) -> dict[str, Any]:
        """What a resumed run must share with its checkpoint. Refuses `notes` that are another run's.

        The keys are a stored format, in which an absent one equals None.
        """
        optimizer = self.optimizer if isinstance(self.optimizer, OptimizerConfig) else ()
        balance = router_weight(self.settings.router_loss, self.model._network)
        identity = {
            **self.model._identity(),
            "data": self.train.dataset.fingerprint,
            "data.seq_len": self.train.dataset.max_seq_len,
            "data.fill_limit": self.train.dataset.fill_limit,
            "data order": [self.train.shuffle, self.train.seed],
            "train.batch_size": self.rows,
            "train.seed": self.settings.seed,
            **({} if balance is None else {"train.router_loss": balance}),
            **self.objective.identity(),
            **{f"optimizer.{key}": value for key, value in optimizer if key != "offload"},
        }
        if self.held_out and (keeps_best or self.settings.early_stopping):
            identity["data.eval"] = self.held_out.dataset.fingerprint
            if self.evaluation.best_by != "eval_loss":
                identity["evaluation.best_by"] = self.evaluation.criterion
        if stored := notes.get("identity"):
            # Early stopping and keeping the best may be turned on or off, but stay on their data and metric.
            both_choose = "data.eval" in stored and "data.eval" in identity
            free = [] if both_choose else ["data.eval", "evaluation.best_by"]
            free += ["data.seq_len"]  # the data's fingerprint covers it, and not every checkpoint has it
            free += ["optimizer.learning_rate"] if notes.get("diverged") else []  # the usual cure
            changed = [key for key in _DATA if key not in free and stored.get(key) != identity.get(key)]
            if changed and self.settings.resume_on_changed_data:
                warn(f"The checkpoint was made with other tokens in {' and '.join(changed)}. Going on.")
                free += changed
            try:
                check_same_run(stored | {key: identity.get(key) for key in free}, identity)
            except UserError as error:
                raise UserError(f"{error}\n{_IF_SAME_FILES}") if set(changed) - set(free) else error from None
        return identity

    def _with_batch_size(self, stored: Mapping[str, Any], epochs: int) -> Self:
        train, held_out = copy.copy(self.train), copy.copy(self.held_out)
        mesh, kept, rows = self.model._network.mesh, stored.get("train.batch_size"), train.batch_size
        # The choice of a mesh never moves the batch.
        shards = mesh.size if self.model._chooses_mesh else row_shards(mesh)
        if rows is None:
            train.batch_size = rows = kept or train.per_device_batch_size * shards
            if rows != train.per_device_batch_size * shards:
                say(f"Keeping the checkpoint's batch size of {kept} rows.")
        dataset = train.dataset
        if self.objective.rollout or not (rows == "auto" or dataset.has_auto_length):
            return replace(self, train=train, held_out=held_out)
        if kept:
            layout = _stored_layout(dataset, kept if rows == "auto" else rows, stored)
        else:
            layout = choose_layout(dataset, held_out.dataset if held_out else None, rows, epochs)
        train.batch_size, train.dataset = layout.rows, layout.applied_to(dataset)
        if rows == "auto" or train.chooses_micro_batch:
            # As many tokens on a device at once as were asked for, if the update has them.
            at_once = train.per_device_batch_size * dataset.max_seq_len // train.dataset.max_seq_len
            train.per_device_batch_size = min(at_once, math.ceil(layout.rows / shards))
        if held_out:
            held_out.dataset = layout.applied_to(held_out.dataset, is_held_out=True)
            held_out.per_device_batch_size = max(held_out.per_device_batch_size, train.per_device_batch_size)
        return replace(self, train=train, held_out=held_out)


def _stored_layout(dataset: Dataset, rows: int, stored: Mapping[str, Any]) -> BatchLayout:
    """Where a checkpoint has no row length, it is the one that gives its data's fingerprint."""
    layouts = (BatchLayout(rows, length) for length in row_lengths(dataset))
    matches = (one.seq_len for one in layouts if one.applied_to(dataset).fingerprint == stored["data"])
    seq_len = stored.get("data.seq_len") or next(matches, dataset.max_seq_len)
    return BatchLayout(rows, seq_len, stored.get("data.fill_limit"))
