"""The numbers that follow from a run's settings, its data and any checkpoint."""

from dataclasses import dataclass
from typing import Any

import optax

from kithara_lite.api.trainable import Trainable
from kithara_lite.config.schema import OptimizerConfig, TrainConfig
from kithara_lite.console import say
from kithara_lite.data.dataloader import Dataloader
from kithara_lite.errors import UserError
from kithara_lite.parallel.sharding import row_shards
from kithara_lite.training.keras_optimizer import as_optax
from kithara_lite.training.optimizers import build_optimizer, resolve_optimizer
from kithara_lite.training.run_folder import check_same_run


@dataclass(frozen=True)
class RunPlan:
    rows: int  # an update's
    steps: int
    eval_every: int | None
    optimizer: optax.GradientTransformation
    optimizer_config: OptimizerConfig | None  # without `auto`; None for a user's own optimizer
    identity: dict[str, Any]  # what a resumed run must share with its checkpoint


def plan_run(
    model: Trainable,
    optimizer: Any,
    loader: Dataloader,
    settings: TrainConfig,
    eval_epochs: int | None,
    compared: Dataloader | None,
    notes: dict[str, Any],
) -> RunPlan:
    """`notes` are the latest checkpoint's, or empty. They settle what was left to a default.

    `compared` is the held-out data, if its losses at different steps decide anything.
    """
    stored = notes.get("identity", {})
    one_pass = loader.per_device_batch_size * row_shards(model._network.mesh)
    rows = loader.batch_size or stored.get("train.batch_size", one_pass)
    if loader.batch_size is None and rows != one_pass:
        say(f"Keeping the checkpoint's batch size of {rows} rows.")
    epoch = loader.plan(rows).steps_per_epoch or 0
    if not epoch and (settings.steps is None or eval_epochs):
        raise UserError("Streamed data has no known epoch. Give the run's length and intervals in steps.")
    steps = settings.steps or (settings.epochs or 1) * epoch
    is_dpo = loader.dataset.is_preference

    config = None
    if isinstance(optimizer, OptimizerConfig):
        if optimizer.warmup_steps == "auto" and "optimizer.warmup_steps" in stored:
            optimizer = optimizer.model_copy(update={"warmup_steps": stored["optimizer.warmup_steps"]})
        config = resolve_optimizer(optimizer, steps, model._network.without_adapter() is not None, is_dpo)
    identity = {
        **model._identity(),
        "data": loader.dataset.fingerprint,
        "data order": [loader.shuffle, loader.seed],
        "train.batch_size": rows,
        "train.seed": settings.seed,
        "train.beta": settings.beta if is_dpo else None,
        **{f"optimizer.{key}": value for key, value in config or () if key != "offload"},
    }
    if notes.get("diverged") and config:  # a lower rate is the usual cure
        stored = stored | {"optimizer.learning_rate": config.learning_rate}
    if compared:
        identity["data.eval"] = compared.dataset.fingerprint
    if stored:
        # Early stopping and keeping the best may be turned on or off, but not moved to other data.
        stored = stored | (
            {} if compared and "data.eval" in stored else {"data.eval": identity.get("data.eval")}
        )
        check_same_run(stored, identity)
    return RunPlan(
        rows,
        steps,
        eval_epochs * epoch if eval_epochs else settings.eval_every,
        build_optimizer(config, steps) if config else as_optax(optimizer),
        config,
        identity,
    )
