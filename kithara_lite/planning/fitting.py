"""What a run asks of the planner: its step's layout and size on the devices at hand, and the work that its
MFU counts."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh
from jax.stages import Compiled

from kithara_lite.config.schema import Config, MeshConfig
from kithara_lite.console import format_bytes, say
from kithara_lite.data.datasets import Dataset
from kithara_lite.errors import UserError
from kithara_lite.models.decoder import Decoder
from kithara_lite.models.network import Network
from kithara_lite.parallel.hosts import gather_from_hosts
from kithara_lite.parallel.machine import host_bytes
from kithara_lite.parallel.mesh import build_mesh, first_device
from kithara_lite.parallel.sharding import bytes_per_device
from kithara_lite.planning.advice import change_lines, changes_that_fit
from kithara_lite.planning.hardware import chip_for_device_kind, hardware_of, slice_count
from kithara_lite.planning.job import Frozen, Job
from kithara_lite.planning.layout import choose_layout
from kithara_lite.planning.memory import AUTO_LEVELS, estimate, with_remat_chosen
from kithara_lite.planning.timing import step_time
from kithara_lite.training.batch_shape import BatchProfile
from kithara_lite.training.compilation import compile_step, first_line, is_out_of_memory
from kithara_lite.training.step import TrainStep

_GENERAL_ADVICE = "Lower the rows a device or their length, or use more devices."
# The ways in which the TPU compiler says how much a program needs.
_NEEDED = re.compile(
    r"(?:Used|temporaries \(|Allocation \(size=) ?([\d.]+)([KMGT]?)(?=B? of \S+ hbm|B?\) (?:exceeds|would))"
)


class DoesNotFit(UserError):
    """The compiler refused a step, which needs this many bytes a device at this level of `model.remat`."""

    def __init__(self, message: str, needed: int = 0, remat: str = "full") -> None:
        super().__init__(message)
        self.needed, self.remat = needed, remat


def refuse_if_too_large(config: Config, decoder: Decoder) -> None:
    devices = list(decoder.mesh.devices.flat)
    job = replace(Job.from_config(config, decoder.spec, decoder.lora), precision=decoder.precision)
    job = replace(job, image_tokens=0)  # the data isn't read yet, and may have few
    job = job.on(config.first_mesh, len(devices), devices[0].platform, slice_count(devices))
    job = choose_layout(job, hardware) if (hardware := hardware_of(devices)) else job
    peak, capacity = estimate(job).peak, _capacity_everywhere(decoder.mesh)
    if peak > capacity:
        raise UserError(
            f"This run needs about {format_bytes(peak)} on each of {job.devices} device(s), and they have "
            f"{format_bytes(capacity)}.\n{_advice(job, capacity, peak)}\n"
            "`kithara-lite plan` lists hardware that fits. To try anyway, set train.check_memory=false."
        )


def fastest_layout(
    step: TrainStep, batch: BatchProfile, chooses_mesh: bool, chooses_micro_batch: bool
) -> tuple[Mesh, int]:
    """The mesh, and the rows on a device at once. Only the decoder on known chips has a model of time."""
    decoder, devices = step.network, sorted(step.network.mesh.devices.flat, key=lambda device: device.id)
    if not isinstance(decoder, Decoder) or (hardware := hardware_of(devices)) is None:
        return decoder.mesh, step.shape.rows_per_device
    job = job_of(step, decoder).with_data(batch)
    if chooses_mesh:  # an earlier run may have moved the model
        job = replace(job.on(MeshConfig(), job.devices, job.platform, job.slices), chooses_mesh=True)
    if chooses_micro_batch:
        job = replace(job, rows_per_device=1, chooses_micro_batch=True)
    job = choose_layout(job, hardware)
    return build_mesh(MeshConfig(**job.mesh), devices) if chooses_mesh else decoder.mesh, job.rows_per_device


def planned_seconds(step: TrainStep, batch: BatchProfile) -> float | None:
    """Of an update, as `plan` models it."""
    decoder, hardware = step.network, hardware_of(list(step.network.mesh.devices.flat))
    if not isinstance(decoder, Decoder) or hardware is None:
        return None
    return step_time(job_of(step, decoder).with_data(batch), hardware).seconds


def passes_beside(step: TrainStep) -> float:
    """The forward passes beside the trained one, in passes of the trained model."""
    return job_of(step, step.network).passes_beside if isinstance(step.network, Decoder) else 0


def with_first_remat(step: TrainStep) -> TrainStep:
    """The step with `remat: auto` settled by the estimate. The choice depends on nothing that varies from one
    start to the next, so a resumed run gets the same program."""
    if not isinstance(decoder := step.network, Decoder):
        return step
    job = with_remat_chosen(job_of(step, decoder), _capacity_everywhere(decoder.mesh))
    return replace(step, network=replace(decoder, remat=job.remat))


def compile_to_fit(step: TrainStep) -> tuple[TrainStep, Compiled]:
    """The step with `remat: auto` settled, and its program. If the compiler needs more than there is, the
    step recomputes more."""
    decoder = step.network
    if not isinstance(decoder, Decoder):
        return step, compile_step(step)
    capacity = _capacity_everywhere(decoder.mesh)
    job = with_remat_chosen(job_of(step, decoder), capacity)
    while True:
        step = replace(step, network=replace(decoder, remat=job.remat))
        compiled, needed = compiled_size(partial(compile_step, step), first_device(decoder.mesh).platform)
        needed += step.held_bytes
        is_last_try = decoder.remat != "auto" or job.remat == AUTO_LEVELS[0]
        if compiled and (needed <= capacity or is_last_try):
            return step, compiled
        needed = max(needed, capacity + 1)  # the compiler's message rounds it
        shortfall = (
            f"With remat {job.remat}, the compiler needs {format_bytes(needed)} a device, and there is "
            f"{format_bytes(capacity)}."
        )
        if is_last_try:
            raise DoesNotFit(f"{shortfall}\n{_advice(job, capacity, needed)}", needed, job.remat)
        job = replace(job, remat=AUTO_LEVELS[AUTO_LEVELS.index(job.remat) - 1])
        say(f"{shortfall} Trying remat {job.remat}.")


@contextmanager
def explaining_out_of_memory(step: Callable[[], TrainStep]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        advice = _GENERAL_ADVICE
        with suppress(jax.errors.JaxRuntimeError, ValueError):  # making the step may be what ran out
            failed = step()
            if isinstance(failed.network, Decoder):
                # The other hosts may not have failed, so they are not asked.
                capacity = capacity_here(failed.network.mesh)
                advice = _advice(job_of(failed, failed.network), capacity, capacity + 1)
        raise UserError(f"A device ran out of memory: {first_line(error)}\n{advice}") from error


def compiled_size(compile_program: Callable[[], Compiled], platform: str) -> tuple[Compiled | None, int]:
    """The program and the bytes that it needs. Only the TPU's compiler refuses one that is too large, so
    one that it accepts is given as needing none."""
    try:
        compiled = compile_program()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        if "vmem" in first_line(error).lower():
            raise UserError(
                f"A kernel is too large for the chip's vector memory: {first_line(error)}\n"
                "Set a smaller model.attention_block, such as 256."
            ) from error
        if not (found := _NEEDED.search(str(error))):
            raise UserError(
                f"The compiler ran out of memory: {first_line(error)}\n{_GENERAL_ADVICE}"
            ) from error
        return None, round(float(found[1]) * 1024 ** " KMGT".index(found[2] or " "))
    if platform == "tpu" or (sizes := compiled.memory_analysis()) is None:
        return compiled, 0
    return compiled, sizes.argument_size_in_bytes + sizes.temp_size_in_bytes


def _advice(job: Job, capacity: int, needed: int) -> str:
    return "\n".join(change_lines(changes_that_fit(job, capacity, needed)))


def job_of(step: TrainStep, decoder: Decoder) -> Job:
    state, shape, pairs = step.abstract_state, step.shape, step.objective.data == "preference"
    state_bytes = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(state.optimizer))
    decoders = [one for one in step.others.values() if isinstance(one, Decoder)]
    custom = [one.abstract_weights() for one in step.others.values() if one and not isinstance(one, Decoder)]
    return Job(
        spec=decoder.spec,
        lora=decoder.lora,
        mesh=dict(decoder.mesh.shape),
        platform=first_device(decoder.mesh).platform,
        precision=decoder.precision,
        quantize=decoder.quantize,
        remat=decoder.remat,
        unroll=decoder.unroll,
        offload_activations=decoder.offload_activations,
        optimizer_bytes=round(state_bytes / sum(weight.size for weight in state.weights.values()), 1),
        uses_muon="MuonState" in str(jax.tree.structure(state.optimizer)),
        offload_optimizer=step.offload_optimizer,
        rows=shape.rows,
        rows_per_device=shape.rows_per_device,
        seq_len=shape.row_length // (2 if pairs else 1),
        pairs=pairs,
        others=tuple(Frozen(one.spec, one.lora, one.quantize) for one in decoders),
        keeps_start=None in step.others.values(),
        second_model_bytes=bytes_per_device(custom) + step.held_bytes,
        reference_passes=step.objective.reference_passes,
        head_passes=step.objective.head_passes,
        rollout_passes=step.objective.rollout_passes,
        image_tokens=shape.image_tokens,
        slices=slice_count(list(decoder.mesh.devices.flat)),
    )


def _capacity_everywhere(mesh: Mesh) -> int:
    return min(gather_from_hosts(capacity_here(mesh)))


def capacity_here(mesh: Mesh) -> int:
    """A device's memory in all, and not what happens to be free."""
    device = first_device(mesh)
    # A real GPU reports its own limit, and one that is only described has none to report.
    is_real_gpu = device.platform == "gpu" and device.client.runtime_type != "compile_only_runtime"
    if (chip := chip_for_device_kind(device.device_kind)) and not is_real_gpu:
        return chip.hbm_bytes
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in mesh.local_devices]
    return min(limits) or host_bytes() // len(limits)


def needed_flops_per_token(network: Network, dataset: Dataset, reference_passes: float) -> float:
    """For a real token, on average. Padding and recomputation count for nothing, attention counts within
    an example, and the head counts for trained positions."""
    if not isinstance(network, Decoder):
        return network.flops_per_token()
    spec, lengths = network.spec, dataset.column("length").ravel().astype(np.float64)
    keys = {window: _mean_keys(lengths, window or math.inf) for window in {one.window for one in spec.layers}}
    products, attention = sum(block.flops(0) for block in spec.input_blocks(network.lora)), 0.0
    for layer, numbers in spec.stacks(network.lora).values():
        products += len(numbers) * layer.flops(0)
        attention += sum(layer.flops(keys[spec.layers[number].window]) - layer.flops(0) for number in numbers)
    # Forward, and back to the input. A trained matrix takes a third product, for its own gradient.
    passes, trained_share = 2 if network.lora else 3, dataset.column("trained").sum() / lengths.sum()
    products += trained_share * 2 * passes * spec.vocab_size * spec.hidden_size
    if vision := spec.vision:
        image_share = dataset.image_tokens().sum() / lengths.sum()
        products += image_share * vision.flops(vision.trained_stages, network.lora)
    return float(products + attention + reference_passes * (products / passes + attention / 3))


def _mean_keys(lengths: np.ndarray, window: float) -> float:
    """Token n of an example sees n keys, or the window's."""
    growing = np.minimum(lengths, window)
    return (growing * (growing + 1) / 2 + (lengths - growing) * growing).sum() / lengths.sum()
