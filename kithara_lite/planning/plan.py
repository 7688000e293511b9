"""The plan as it is shown: layout, memory, time and cost on one slice, then what else would do."""

import gzip
import itertools
import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kithara_lite.config.schema import Config, MeshConfig
from kithara_lite.console import console, format_bytes, say, warn
from kithara_lite.errors import UserError
from kithara_lite.formats.adapter_choice import lora_from_config
from kithara_lite.planning import advice
from kithara_lite.planning.hardware import CHIPS, Slice, create_command, parse_slice, slices_of
from kithara_lite.planning.hlo import Program
from kithara_lite.planning.job import Job
from kithara_lite.planning.layout import choose_layout, describe_layout
from kithara_lite.planning.memory import estimate, generating_peak
from kithara_lite.planning.prices import given_prices
from kithara_lite.planning.published import spec_for_planning
from kithara_lite.planning.quote import Quote, quotes, show_rankings
from kithara_lite.planning.timing import compiled_time
from kithara_lite.planning.workload import Workload, read_workload, with_accumulation

if TYPE_CHECKING:  # the estimate alone needs no optimizer, which is slow to import
    from kithara_lite.planning.compiler import Verdict

Compile = Callable[[Config, Workload, Slice], "Verdict"]

_BAR_WIDTH = 40
_CLOSE = 0.1  # this near the limit, only the compiler can tell


def plan(
    config: Config,
    slice_name: str | None,
    compile_step: Compile | None,
    hlo_path: str | None,
    price_flags: Sequence[str] = (),
    reads_all: bool = False,
) -> dict[str, Any]:
    """Print the plan, and return it as JSON values. With `compile_step`, the compiler is asked too."""
    asked = None if slice_name is None else parse_slice(slice_name)
    prices = given_prices(price_flags, asked)
    if hlo_path is not None and (Path(hlo_path).is_dir() or not Path(hlo_path).parent.is_dir()):
        raise UserError(f"--dump-hlo: can't write {hlo_path!r}. Name a file in a folder that exists.")
    config, spec = spec_for_planning(config)
    mesh, described = config.first_mesh, Job.from_config(config, spec, lora_from_config(config, spec))
    workload = read_workload(config, described, reads_all)
    all_quotes = cache(lambda: quotes(workload, mesh, prices))
    tpu = asked or _default_slice(all_quotes(), mesh)
    job, capacity = choose_layout(workload.job.on(mesh, tpu.devices), tpu), tpu.chip.hbm_bytes
    quote = Quote.of(job, tpu, workload, prices)

    parameters = advice.parameter_count(job.spec)
    active = advice.active_parameter_count(job.spec)
    used = f" ({active:,} for a token)" if active < parameters else ""
    method = f"LoRA of rank {job.lora.rank}" if job.lora else "full fine-tune"
    say(f"{config.model.name}: {parameters:,} parameters{used}, {method}", style="bold")
    say(f"On {tpu} ({tpu.name}), {job.rows} row(s) of {job.row_length:,} tokens an update.")
    if size := job.rollout:
        say(f"They hold {size.answers:,} answers, of up to {size.longest_text:,} tokens with the prompt.")
    say(f"Layout{' (mesh: auto)' * job.chooses_mesh}: {describe_layout(quote.job)}. Memory a device:")
    result: dict[str, Any] = {"chips": tpu.chips, "devices": tpu.devices, "hosts": tpu.hosts}
    result |= {"hbm_bytes_per_chip": capacity} | _show_estimate(quote.job, capacity)
    if compile_step:
        say("Compiling. This takes a minute or more.")
        compiled, quote = _show_compiled(compile_step(config, workload, tpu), quote, hlo_path)
        result |= compiled
    result |= quote.values()
    result |= _show_verdict(job, capacity, result)
    if config.train.rows == "auto" and not job.has_auto_batch:
        more = estimate(with_accumulation(job)).peak - estimate(job).peak
        say(f"The data decides the batch. One that needs several micro-batches adds {format_bytes(more)}.")
    for key in ("hbm_bytes_per_chip", "peak_bytes_per_chip", "excess_bytes"):
        result[key] *= tpu.chip.devices
    quote.show(is_list_price=tpu.generation not in prices)
    result["padding"] = advice.padding_lines(job)
    for line in result["padding"]:
        say(line)
    if asked is None or not result["fits"]:
        result |= show_rankings(all_quotes()) | _show_hardware(workload.job, mesh, all_quotes())
    return result | _show_kithara(parameters, bool(job.lora), tpu)


def _default_slice(found: list[Quote], mesh: MeshConfig) -> Slice:
    """The cheapest. If nothing fits, the largest slice that the mesh allows."""
    if found:
        return min(found, key=lambda quote: (quote.dollars, quote.hours)).tpu
    devices, largest_first = math.prod(size for _, size in mesh), slices_of(CHIPS["v5p"])[::-1]
    return next((tpu for tpu in largest_first if tpu.devices == devices), largest_first[0])


def _show_estimate(job: Job, capacity: int) -> dict[str, Any]:
    parts = asdict(estimate(job))
    parts = {name: size for name, size in parts.items() if name != "generation" or job.rollout}
    filled, empty = "#." if console.options.ascii_only else "█░"
    for name, size in parts.items():
        bar = (filled * min(round(_BAR_WIDTH * size / capacity), _BAR_WIDTH)).ljust(_BAR_WIDTH, empty)
        say(f"  {name:<12}{bar} {format_bytes(size):>11} {size / capacity:>5.0%}")
    peak = parts.pop("peak")
    return {"source": "estimate", "peak_bytes_per_chip": peak, "estimated_bytes": parts}


def _show_compiled(verdict: "Verdict", quote: Quote, hlo_path: str | None) -> tuple[dict[str, Any], Quote]:
    """The compiler's figures, and the quote for the program that it made."""
    mesh, rows = dict(verdict.shape.mesh.shape), verdict.shape.rows_per_device
    quote = replace(quote, job=replace(quote.job, remat=verdict.remat, mesh=mesh, rows_per_device=rows))
    result = {"source": "compiler", "peak_bytes_per_chip": max(verdict.peak, generating_peak(quote.job))}
    if verdict.hlo is None:
        if hlo_path:
            warn(f"{hlo_path} was not written: the compiler made no program.")
        return result | {"fits": False}, quote
    if hlo_path:
        text = verdict.hlo.encode()
        Path(hlo_path).write_bytes(gzip.compress(text, 6) if hlo_path.endswith(".gz") else text)
    time = compiled_time(Program(verdict.hlo), quote.tpu)
    cycles = round(time.compute * quote.tpu.chip.clock_hz)
    say(f"The compiler counts {cycles / 1e6:,.0f}M cycles an update. That is an estimate and no timing.")
    fits = generating_peak(quote.job) <= quote.tpu.chip.hbm_bytes
    result |= {"fits": fits, "cycles": cycles, "estimated_step_seconds": time.compute}
    return result, replace(quote, time=replace(time, generating=quote.time.generating))


def _show_verdict(job: Job, capacity: int, result: dict[str, Any]) -> dict[str, Any]:
    peak, source = result["peak_bytes_per_chip"], result["source"]
    fits, excess = result.get("fits", peak <= capacity), max(peak - capacity, 0)
    say(
        f"{'It fits' if fits else f'It does not fit, by {format_bytes(excess)}'}. The {source} gives "
        f"{format_bytes(peak)} of {format_bytes(capacity)} a device, with remat {result['remat']}.",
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


def _show_hardware(job: Job, mesh: MeshConfig, found: list[Quote]) -> dict[str, Any]:
    say("The smallest slices that fit, by the estimate:" if found else "No TPU slice fits.", style="bold")
    slices = []
    for _, (smallest, *_) in itertools.groupby(found, lambda quote: quote.tpu.chip):
        tpu, chosen = smallest.tpu, smallest.job
        peak, command = estimate(chosen).peak * tpu.chip.devices, shlex.join(create_command(tpu))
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
