"""Asks the real TPU compiler about the step that `train` would run. No TPU is needed, and none is used."""

from dataclasses import dataclass, replace
from typing import Any

from jax.experimental import topologies

from kithara_lite.config.schema import Config
from kithara_lite.errors import UserError
from kithara_lite.models.decoder import Decoder
from kithara_lite.parallel.machine import has_libtpu
from kithara_lite.parallel.mesh import build_mesh
from kithara_lite.planning.dispatch import steps_per_dispatch
from kithara_lite.planning.fitting import DoesNotFit, compile_to_fit
from kithara_lite.planning.hardware import Slice
from kithara_lite.planning.job import Job
from kithara_lite.training.batch_shape import BatchShape
from kithara_lite.training.objectives import DPO, Objective
from kithara_lite.training.optimizers import build_optimizer, resolve_optimizer
from kithara_lite.training.step import TrainStep

_STEPS_WITHOUT_DATA = 1000  # a run's length is only a constant in its schedule


@dataclass(frozen=True)
class Verdict:
    remat: str
    peak: int  # bytes a chip
    hlo: str | None  # None if the compiler refused


def compile_for(config: Config, job: Job, tpu: Slice) -> Verdict:
    try:
        step, compiled = compile_to_fit(_step_without_data(config, job, tpu))
    except DoesNotFit as refusal:
        return Verdict(refusal.remat, refusal.needed, None)
    assert isinstance(step.network, Decoder)
    sizes: Any = compiled.memory_analysis()
    # The compiler's peak includes arguments that stay on the host, such as offloaded optimizer state.
    peak = sizes.peak_memory_in_bytes - sizes.host_argument_size_in_bytes
    return Verdict(step.network.remat, peak, compiled.as_text())


def _step_without_data(config: Config, job: Job, tpu: Slice) -> TrainStep:
    """As the trainer builds it, for rows of one document with every token trained."""
    train, mesh = config.train, build_mesh(config.mesh, _described_devices(tpu))
    decoder = Decoder.from_config(config.model, job.spec, job.lora, mesh)
    steps = train.steps or _STEPS_WITHOUT_DATA
    optimizer = build_optimizer(resolve_optimizer(config.optimizer, steps, bool(job.lora), job.pairs), steps)
    fields = ("reference",) if job.pairs and not job.lora else ()
    shape = BatchShape(mesh, job.rows or job.rows_per_pass, job.rows_per_device, job.row_length, 1, fields)
    return TrainStep(
        decoder,
        optimizer,
        DPO(train.beta) if job.pairs else Objective(),
        replace(shape, steps_per_dispatch=steps_per_dispatch(train.steps_per_dispatch, decoder, shape)),
        train.seed,
        config.optimizer.offload,
        train.compiler_options,
    )


def _described_devices(tpu: Slice) -> list:
    if not has_libtpu():
        raise UserError(
            "--compile needs the TPU compiler, which runs on any x86-64 Linux machine: "
            "pip install 'kithara-lite[tpu]'. Without --compile, plan gives an estimate."
        )
    options: dict = {"chips_per_host_bounds": (1, 1, 1)} if tpu.chips == 1 else {}
    if tpu.chip.counted_per_chip == 2:  # a real slice joins a chip's two cores into one device
        options["chip_config_name"] = "megacore"
    return list(topologies.get_topology_desc(str(tpu), platform="tpu", **options).devices)
