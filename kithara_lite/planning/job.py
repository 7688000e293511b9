"""Everything about a run that bears on its memory and time, as plain values that are cheap to vary."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from kithara_lite.config.schema import Config, MeshConfig, OptimizerConfig
from kithara_lite.data.dataloader import BatchPlan
from kithara_lite.models.remat import unrolls
from kithara_lite.models.spec import LoraSpec, ModelSpec
from kithara_lite.objectives import objective_from_config
from kithara_lite.parallel.mesh import mesh_shape
from kithara_lite.parallel.sharding import ROWS

_SMALLEST_FACTORED = 128  # optax's Adafactor keeps a whole moment for a narrower matrix


@dataclass(frozen=True)
class _AtStart:
    """All that an objective asks of a model and its network, known without either."""

    config: Config
    lora: LoraSpec | None

    @property
    def _network(self) -> "_AtStart":
        return self

    def without_adapter(self) -> "_AtStart | None":
        return self if self.lora else None

    def _is_as_pretrained(self) -> bool:
        return not self.config.model.adapter


@dataclass(frozen=True)
class Job:
    spec: ModelSpec
    lora: LoraSpec | None
    mesh: Mapping[str, int]
    platform: str  # tpu | gpu | cpu
    precision: str
    quantize: str | None
    remat: str
    unroll: str | bool
    offload_activations: bool
    optimizer_bytes: int  # of state, for each trained number
    offload_optimizer: bool
    rows: int | None  # an update's; None for one micro-batch
    rows_per_device: int
    seq_len: int
    pairs: bool  # a row holds a chosen and a rejected answer, each up to seq_len
    second_model_bytes: int = 0  # on one device, of the models that the objective holds
    reference_passes: int = 0  # forward passes that an update makes beside the trained one
    longest_example: int | None = None
    typical_example: float | None = None
    head_share: float = 1.0  # of the positions, those that the head visits
    slices: int = 1
    has_auto_batch: bool = False  # then a device takes no more rows at once than the update has for it
    # What the config leaves to `choose_layout`.
    chooses_mesh: bool = False
    chooses_micro_batch: bool = False

    @classmethod
    def from_config(cls, config: Config, spec: ModelSpec, lora: LoraSpec | None) -> "Job":
        """On one TPU chip, until `on` places it."""
        model, train, objective = config.model, config.train, objective_from_config(config.train)
        named = config.lora.train_tokens if config.lora and config.lora.train_tokens != "auto" else []
        if lora and not lora.token_ids:  # with no tokenizer, only their number is known
            lora = replace(lora, token_ids=tuple(range(len({*model.new_tokens, *named}))))
        return cls(
            spec=spec,
            lora=lora,
            mesh=mesh_shape(MeshConfig(), 1),
            platform="tpu",
            precision=model.precision,
            quantize=model.quantize,
            remat=model.remat,
            unroll=model.unroll,
            offload_activations=model.offload_activations,
            optimizer_bytes=optimizer_bytes(config.optimizer, lora),
            offload_optimizer=config.optimizer.offload,
            rows=None if train.batch_size == "auto" else train.batch_size,
            rows_per_device=train.rows_at_once,
            seq_len=config.data.seq_len,
            pairs=objective.data == "preference",
            reference_passes=objective.for_run(cast(Any, _AtStart(config, lora)), {}).reference_passes,
            chooses_mesh=config.mesh == "auto",
            chooses_micro_batch=train.per_device_batch_size == "auto",
        )

    def on(self, mesh: MeshConfig, devices: int, platform: str = "tpu", slices: int = 1) -> "Job":
        shape = mesh_shape(mesh, devices, slices)
        self.spec.check_split(shape)
        placed = replace(self, mesh=shape, platform=platform, slices=slices)
        if self.has_auto_batch and self.rows:
            share = math.ceil(self.rows / math.prod(shape[axis] for axis in ROWS))
            return replace(placed, rows_per_device=min(self.rows_per_device, share))
        return placed

    def with_data(self, plan: BatchPlan) -> "Job":
        job = replace(self, longest_example=plan.longest_example, typical_example=plan.typical_example)
        return replace(job, head_share=plan.trained_share)

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.values())

    @property
    def row_length(self) -> int:
        return self.seq_len * (2 if self.pairs else 1)

    @property
    def rows_per_micro_batch(self) -> int:
        return self.rows_per_device * math.prod(self.mesh[axis] for axis in ROWS)

    @property
    def positions_per_device(self) -> int:
        """At once."""
        return self.rows_per_device * math.ceil(self.row_length / self.mesh["context"])

    @property
    def micro_batches(self) -> int:
        return math.ceil((self.rows or 1) / self.rows_per_micro_batch)

    @property
    def accumulates(self) -> bool:
        return self.micro_batches > 1

    @property
    def is_unrolled(self) -> bool:
        return unrolls(self.unroll, self.spec, self.remat, self.platform)

    @property
    def trains_tables(self) -> bool:
        """Training a few rows of the embedding and the head takes a gradient of them all."""
        return self.lora is None or bool(self.lora.token_ids)

    @property
    def number_bytes(self) -> int:
        """Of an activation or a frozen weight. `auto` means 16 bits on any accelerator."""
        return 4 if self.precision == "float32" else 2


def optimizer_bytes(config: OptimizerConfig, lora: LoraSpec | None) -> int:
    momentum = 2 if config.momentum_dtype == "bfloat16" else 4
    unfactored = 4 if lora and lora.rank < _SMALLEST_FACTORED else 0
    return {"adamw": momentum + 4, "adafactor": unfactored, "lion": momentum, "sgd": momentum}[config.name]
