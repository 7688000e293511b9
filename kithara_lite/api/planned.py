"""The step that `train` would run, on devices that are only described. No weight is read."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kithara_lite.api.from_config import spec_arguments
from kithara_lite.api.model import Model
from kithara_lite.api.trainer import Trainer
from kithara_lite.config.schema import Config
from kithara_lite.console import say
from kithara_lite.data.as_trained import datasets_as_trained
from kithara_lite.data.datasets import Dataset
from kithara_lite.data.shapes import Task
from kithara_lite.errors import UserError
from kithara_lite.formats.adapter_choice import open_model
from kithara_lite.models.decoder import Decoder
from kithara_lite.objectives import objective_from_config
from kithara_lite.parallel.mesh import build_mesh
from kithara_lite.planning.job import Job
from kithara_lite.training.step import TrainStep


def planned_step(config: Config, job: Job, devices: Sequence[Any]) -> TrainStep:
    mesh, shape = build_mesh(config.mesh, devices), objective_from_config(config.train).data
    model = _Unloaded(config, Decoder.from_config(config.model, job.spec, job.lora, mesh))
    try:
        if not config.data.train:
            raise UserError("data.train is not set.")
        _, source = open_model(config)
        config, train, held_out = datasets_as_trained(config, source.tokenizer(), shape, source.prompt_format)
    except UserError as error:
        say(f"Without the data, each row is taken as one example with every token trained. {error}")
        train, held_out = _WholeRows(shape, config.data.seq_len), None
        config = config.model_copy(update={"train": config.train.model_copy(update={"batch_size": job.rows})})
    assert train is not None
    trainer = Trainer(**spec_arguments(config, model, train, held_out))
    return trainer._run.request.resolved({}).build_step()


class _Unloaded(Model):
    def __init__(self, config: Config, network: Decoder) -> None:
        self._config, self._network = config, network

    def _is_as_pretrained(self) -> bool:
        return not self._config.model.adapter

    def _accept(self, dataset: Dataset, for_training: bool) -> None:
        """`Job` has counted the token rows that the config names."""
        lora, is_chat = self._config.lora, not isinstance(dataset, _WholeRows) and dataset.chat_template
        if is_chat and lora and lora.train_tokens == "auto":
            say("Only the weights tell if chat tokens have to be learned. Name any in lora.train_tokens.")


class _WholeRows(Dataset):
    """The costliest data that the config allows."""

    def __init__(self, shape: Task, seq_len: int) -> None:
        self._task = shape  # type: ignore[misc]
        self.max_seq_len, self.packed, self.stream = seq_len, False, None

    def column(self, name: str) -> np.ndarray:
        return np.full((2**16, self.sequences_per_example), self.max_seq_len)
