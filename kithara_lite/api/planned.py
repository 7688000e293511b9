"""The step that `train` would run, on devices that are only described. No weight is read."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from kithara_lite.api.from_config import spec_arguments
from kithara_lite.api.model import Model
from kithara_lite.api.trainer import Trainer
from kithara_lite.config.schema import Config
from kithara_lite.console import say
from kithara_lite.data.datasets import Dataset
from kithara_lite.data.shapes import Task
from kithara_lite.formats.adapter_choice import lora_from_config
from kithara_lite.models.decoder import Decoder
from kithara_lite.objectives import objective_from_config
from kithara_lite.parallel.mesh import build_mesh
from kithara_lite.planning.compiler import Verdict, compile_for
from kithara_lite.planning.hardware import Slice
from kithara_lite.planning.published import spec_for_planning
from kithara_lite.planning.workload import Workload, read_data
from kithara_lite.training.frozen import NO_ADAPTER, frozen_config
from kithara_lite.training.step import TrainStep


def compile_planned_step(config: Config, workload: Workload, tpu: Slice) -> Verdict:
    return compile_for(partial(planned_step, config, workload), tpu)


def planned_step(config: Config, workload: Workload, devices: Sequence[Any]) -> TrainStep:
    job, mesh = workload.job, build_mesh(config.first_mesh, devices)
    model = _Unloaded(config, Decoder.from_config(config.model, job.spec, job.lora, mesh))
    if job.longest_example:  # the data could be read
        config, train, held_out = read_data(config)
    else:
        train, held_out = _WholeRows(objective_from_config(config).data, config.data.first_seq_len), None
        rows = job.rollout.prompts if job.rollout else job.rows
        known = {"batch_size": rows} | ({"epochs": 1} if config.train.passes == "auto" else {})
        config = config.model_copy(update={"train": config.train.model_copy(update=known)})
    trainer = Trainer(**spec_arguments(config, model, train, held_out))
    return trainer._run.request.resolved({}).build_step()


class _Unloaded(Model):
    def __init__(self, config: Config, network: Decoder) -> None:
        self._config, self._chooses_mesh = config, config.mesh == "auto"
        self._network = self._first_network = network

    def _is_as_pretrained(self) -> bool:
        return not self._config.model.adapter

    def _another(self, **named: Any) -> Model:
        config, spec = spec_for_planning(frozen_config(self._config, **named))
        lora = lora_from_config(config, spec) or NO_ADAPTER
        return _Unloaded(config, Decoder.from_config(config.model, spec, lora, self._network.mesh))

    def _accept(self, dataset: Dataset, for_training: bool) -> None:
        """`Job` has counted the token rows that the config names."""
        lora, is_chat = self._config.lora, not isinstance(dataset, _WholeRows) and dataset.chat_template
        if is_chat and lora and lora.train_tokens == "auto":
            say("Only the weights tell if chat tokens have to be learned. Name any in lora.train_tokens.")

    def _stop_ids(self) -> tuple[int, ...]:
        return ()


class _WholeRows(Dataset):
    """The costliest data that the config allows."""

    def __init__(self, shape: Task, seq_len: int) -> None:
        self.task = shape  # type: ignore[misc]
        self.max_seq_len, self.packed, self.stream = seq_len, False, None

    def column(self, name: str) -> np.ndarray:
        return np.full((2**16, self.sequences_per_example), self.max_seq_len)
