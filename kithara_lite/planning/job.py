"""Everything about a run that bears on its memory, as plain values that are cheap to vary."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kithara_lite.config.schema import Config, MeshConfig, OptimizerConfig
from kithara_lite.models.spec import LoraSpec, ModelSpec
from kithara_lite.objectives import objective_from_config
from kithara_lite.parallel.mesh import mesh_shape
from kithara_lite.parallel.sharding import ROWS

_SMALLEST_FACTORED = 128  # optax's Adafactor keeps a whole moment for a narrower matrix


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

    @classmethod
    def from_config(cls, config: Config, spec: ModelSpec, lora: LoraSpec | None) -> "Job":
        """On one TPU chip, until `on` places it."""
        model, train = config.model, config.train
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
            rows_per_device=train.per_device_batch_size,
            seq_len=config.data.seq_len,
            pairs=objective_from_config(train).data == "preference",
        )

    def on(self, mesh: MeshConfig, devices: int, platform: str = "tpu") -> "Job":
        shape = mesh_shape(mesh, devices)
        self.spec.check_split(shape["tensor"])
        return replace(self, mesh=shape, platform=platform)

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
    def accumulates(self) -> bool:
        return (self.rows or 0) > self.rows_per_micro_batch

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
