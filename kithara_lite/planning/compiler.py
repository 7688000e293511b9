"""Asks the real TPU compiler about the step that `train` would run. No TPU is needed, and none is used."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies

from kithara_lite.config.schema import Config
from kithara_lite.errors import UserError
from kithara_lite.models.decoder import Decoder
from kithara_lite.parallel.machine import has_libtpu
from kithara_lite.planning.fitting import DoesNotFit, compile_to_fit
from kithara_lite.planning.hardware import Slice
from kithara_lite.planning.step import planned_step
from kithara_lite.planning.workload import Workload
from kithara_lite.training.batch_shape import BatchShape

CUDNN_VERSION = (9, 10, 2)  # that described GPUs are taken to have


@dataclass(frozen=True)
class Verdict:
    shape: BatchShape
    remat: str
    peak: int  # bytes a device
    hlo: str | None  # None if the compiler refused


def compile_planned_step(config: Config, workload: Workload, tpu: Slice) -> Verdict:
    step = planned_step(config, workload, _described_devices(tpu))
    try:
        step, compiled = compile_to_fit(step)
    except DoesNotFit as refusal:
        return Verdict(step.shape, refusal.remat, refusal.needed, None)
    assert isinstance(step.network, Decoder)
    sizes: Any = compiled.memory_analysis()
    # The compiler's peak includes arguments that stay on the host, such as offloaded optimizer state.
    peak = sizes.peak_memory_in_bytes - sizes.host_argument_size_in_bytes
    return Verdict(step.shape, step.network.remat, peak, compiled.as_text())


@contextmanager
def described_cudnn(device: Any) -> Iterator[None]:
    """While it traces cuDNN's attention, JAX asks the machine's own GPU for its generation and cuDNN for its
    version, and no argument overrides either. This answers for a GPU that is only described."""

    def numbers(capability: str) -> tuple[int, ...]:
        return tuple(map(int, capability.split(".")))

    own, (major, minor, fix) = numbers(getattr(device, "compute_capability", "0")), CUDNN_VERSION
    with patch.multiple(
        cudnn,
        check_cudnn_version=lambda: major * 10000 + minor * 100 + fix,
        check_compute_capability=lambda least: own >= numbers(least),
    ):
        yield


def _described_devices(tpu: Slice) -> list:
    if not has_libtpu():
        raise UserError(
            "--compile needs the TPU compiler, which runs on any x86-64 Linux machine: "
            "pip install 'kithara-lite[tpu]'. Without --compile, plan gives an estimate."
        )
    options: dict = {"chips_per_host_bounds": (1, 1, 1)} if tpu.chips == 1 else {}
    if tpu.chip.counted_per_chip > tpu.chip.devices:  # a real slice joins a chip's two cores into one device
        options["chip_config_name"] = "megacore"
    return list(topologies.get_topology_desc(str(tpu), platform="tpu", **options).devices)
