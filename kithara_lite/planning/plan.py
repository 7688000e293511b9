"""The plan as it is shown: memory on one slice, then what else would do."""

import gzip
import math
import shlex
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from kithara_lite.config.schema import Config, MeshConfig
from kithara_lite.console import console, format_bytes, say, warn
from kithara_lite.errors import UserError
from kithara_lite.formats.adapter_choice import lora_from_config
from kithara_lite.planning import advice
from kithara_lite.planning.compiler import compile_for
from kithara_lite.planning.cycles import total_cycles
from kithara_lite.planning.hardware import CHIPS, Slice, create_command, parse_slice, slices_of
from kithara_lite.planning.job import Job
from kithara_lite.planning.memory import estimate, with_remat_chosen
from kithara_lite.planning.published import spec_for_planning
from kithara_lite.training.step import TrainStep

StepOn = Callable[[Config, Job, list[Any]], TrainStep]  # the run's step, on these devices

_BAR_WIDTH = 40
_CLOSE = 0.1  # this near the limit, only the compiler can tell


def plan(
    config: Config, slice_name: str | None, step_on: StepOn | None, hlo_path: str | None
) -> dict[str, Any]:
    """Print the plan, and return it as JSON values. With `step_on`, the compiler is asked too."""
    asked = None if slice_name is None else parse_slice(slice_name)
    if hlo_path is not None and (Path(hlo_path).is_dir() or not Path(hlo_path).parent.is_dir()):
        raise UserError(f"--dump-hlo: can't write {hlo_path!r}. Name a file in a folder that exists.")
    config, spec = spec_for_planning(config)
    anywhere = Job.from_config(config, spec, lora_from_config(config, spec))
    smallest = advice.smallest_slices(anywhere, config.mesh)
    tpu = asked or _default_slice(smallest, config.mesh)
    job, capacity = anywhere.on(config.mesh, tpu.chips), tpu.chip.hbm_bytes

    parameters = advice.parameter_count(job.spec)
    method = f"LoRA of rank {job.lora.rank}" if job.lora else "full fine-tune"
    say(f"{config.model.name}: {parameters:,} parameters, {method}", style="bold")
    say(f"On {tpu} ({tpu.name}), {job.rows_per_device} x {job.row_length} tokens a chip at once:")
    hardware: dict[str, Any] = {
        "tpu": str(tpu),
        "chips": tpu.chips,
        "hosts": tpu.hosts,
        "hbm_bytes_per_chip": capacity,
    }
    result = hardware | _show_estimate(job, capacity)
    if step_on:
        result |= _show_compiled(partial(step_on, config, job), tpu, hlo_path)
    result |= _show_verdict(job, capacity, result)
    result["padding"] = advice.padding_lines(job)
    for line in result["padding"]:
        say(line)
    if asked is None or not result["fits"]:
        result |= _show_hardware(anywhere, config.mesh, smallest)
    return result | _show_kithara(parameters, bool(job.lora), tpu)


def _default_slice(smallest: list[Slice], mesh: MeshConfig) -> Slice:
    """The least memory in all. If nothing fits, the largest slice that the mesh allows."""
    if smallest:
        return min(smallest, key=lambda tpu: tpu.chips * tpu.chip.hbm_bytes)
    sizes = (mesh.data, mesh.fsdp, mesh.tensor)
    largest_first = slices_of(CHIPS["v5p"])[::-1]
    return next((tpu for tpu in largest_first if tpu.chips == math.prod(sizes)), largest_first[0])


def _show_estimate(job: Job, capacity: int) -> dict[str, Any]:
    job = with_remat_chosen(job, capacity)
    parts = asdict(estimate(job))
    filled, empty = "#." if console.options.ascii_only else "█░"
    for name, size in parts.items():
        bar = (filled * min(round(_BAR_WIDTH * size / capacity), _BAR_WIDTH)).ljust(_BAR_WIDTH, empty)
        say(f"  {name:<12}{bar} {format_bytes(size):>11} {size / capacity:>5.0%}")
    peak = parts.pop("peak")
    return {"source": "estimate", "remat": job.remat, "peak_bytes_per_chip": peak, "estimated_bytes": parts}


def _show_compiled(
    step_on: Callable[[list[Any]], TrainStep], tpu: Slice, hlo_path: str | None
) -> dict[str, Any]:
    say("Compiling. This takes a minute or more.")
    verdict = compile_for(step_on, tpu)
    result = {"source": "compiler", "remat": verdict.remat, "peak_bytes_per_chip": verdict.peak}
    if verdict.hlo is None:
        if hlo_path:
            warn(f"{hlo_path} was not written: the compiler made no program.")
        return result | {"fits": False}
    if hlo_path:
        text = verdict.hlo.encode()
        Path(hlo_path).write_bytes(gzip.compress(text, 6) if hlo_path.endswith(".gz") else text)
    cycles = total_cycles(verdict.hlo)
    seconds = cycles / tpu.chip.clock_hz
    say(
        f"The compiler counts {cycles / 1e6:,.0f}M cycles an update, which suggests {seconds:.3g} s. That is "
        "an estimate and no timing: attention kernels and traffic between chips come on top."
    )
    return result | {"fits": True, "cycles": cycles, "estimated_step_seconds": seconds}


def _show_verdict(job: Job, capacity: int, result: dict[str, Any]) -> dict[str, Any]:
    peak, source = result["peak_bytes_per_chip"], result["source"]
    fits, excess = result.get("fits", peak <= capacity), max(peak - capacity, 0)
    say(
        f"{'It fits' if fits else f'It does not fit, by {format_bytes(excess)}'}. The {source} gives "
        f"{format_bytes(peak)} of {format_bytes(capacity)} a chip, with remat {result['remat']}.",
        style="green" if fits else "red",
    )
    if source == "estimate" and abs(peak / capacity - 1) < _CLOSE:
        say("That is close. Add --compile to be sure.")
    if fits:
        return {"fits": True, "excess_bytes": 0}
    changes = advice.changes_that_fit(job, capacity, known_peak=peak)
    for line in advice.change_lines(changes):
        say(line)
    return {"fits": False, "excess_bytes": excess, "changes": [asdict(change) for change in changes]}


def _show_hardware(job: Job, mesh: MeshConfig, smallest: list[Slice]) -> dict[str, Any]:
    say("The smallest slices that fit, by the estimate:" if smallest else "No TPU slice fits.", style="bold")
    slices = []
    for tpu in smallest:
        chosen = with_remat_chosen(job.on(mesh, tpu.chips), tpu.chip.hbm_bytes)
        peak, command = estimate(chosen).peak, shlex.join(create_command(tpu))
        say(f"  {tpu}: {tpu.chips} chip(s), {tpu.hosts} host(s), {format_bytes(peak)}, remat {chosen.remat}")
        say(f"    {command}", style="dim")
        slices.append(
            {"tpu": str(tpu), "name": tpu.name, "chips": tpu.chips, "hosts": tpu.hosts}
            | {"peak_bytes_per_chip": peak, "remat": chosen.remat, "create": command}
        )
    gpus = {size: count for size in advice.GPU_GIGABYTES if (count := advice.fewest_gpus(job, mesh, size))}
    if gpus:
        say("Or GPUs: " + ", ".join(f"{count} of {size} GB" for size, count in gpus.items()) + ".")
    return {"slices": slices, "gpus": [{"gigabytes": size, "count": count} for size, count in gpus.items()]}


def _show_kithara(parameters: int, lora: bool, tpu: Slice) -> dict[str, Any]:
    gigabytes = advice.kithara_gigabytes(parameters, lora)
    theirs = advice.kithara_slice(parameters, lora, tpu.chip)
    chips = f"{theirs.chips} {tpu.generation} chip(s)" if theirs else f"more than any {tpu.generation} slice"
    say(f"Kithara's rule of thumb: {gigabytes:,.0f} GB in all, or {chips}, before 10 GB of intermediates.")
    return {"kithara_rule": {"gigabytes": gigabytes, "chips": theirs and theirs.chips}}
