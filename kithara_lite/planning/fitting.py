"""Fits a training step to the devices that it will run on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import jax

from kithara_lite.config.schema import Config
from kithara_lite.models.decoder import Decoder
from kithara_lite.training.step import TrainStep


def refuse_if_too_large(config: Config, decoder: Decoder) -> None:
    return None


def compile_to_fit(step: TrainStep) -> tuple[TrainStep, jax.stages.Compiled]:
    if isinstance(step.network, Decoder) and step.network.remat == "auto":
        step = replace(step, network=replace(step.network, remat="full"))
    return step, step.lower().compile()


@contextmanager
def explaining_out_of_memory(step: Callable[[], TrainStep]) -> Iterator[None]:
    yield
