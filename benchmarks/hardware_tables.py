"""Writes the tables of docs/hardware.md: `python -m benchmarks.hardware_tables`."""

import re
from collections.abc import Iterable
from pathlib import Path

from benchmarks import tpu_compiler as compiled
from kithara_lite.config.loading import load_config
from kithara_lite.formats.peft import lora_from_config
from kithara_lite.planning import advice
from kithara_lite.planning.gpus import CARDS
from kithara_lite.planning.hardware import CHIPS, Chip
from kithara_lite.planning.job import Job
from kithara_lite.planning.published import spec_for_planning
from kithara_lite.planning.quote import LIST_PRICES
from kithara_lite.planning.timing import StepTime

PAGE = Path(__file__).parents[1] / "docs" / "hardware.md"
MODELS = {
    "Gemma 2 2B": compiled.GEMMA_2B,
    "Llama 3.1 8B": compiled.LLAMA_8B,
    "Gemma 2 9B": compiled.GEMMA_9B,
    "Gemma 2 27B": compiled.GEMMA_27B,
    "Llama 3.1 70B": compiled.LLAMA_70B,
    "Llama 3.1 405B": compiled.LLAMA_405B,
}
METHODS = {"full": [], "LoRA": [compiled.LORA], "LoRA, nf4": [compiled.LORA, "model.quantize=nf4"]}


def _markdown(header: list[str], rows: Iterable[list[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows] if (rows := list(rows)) else []
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def _chip_row(chip: Chip) -> list[object]:
    speeds = (
        chip.devices * chip.flops / 1e12,
        chip.devices * chip.hbm_bandwidth / 1e9,
        chip.link_bandwidth / 1e9,
    )
    memory, price = f"{chip.hbm_bytes / compiled.GIB:.2f}", f"{LIST_PRICES[chip.generation]:.2f}"
    return [chip.generation, chip.devices, memory, *(f"{speed:,.0f}" for speed in speeds), price]


def _hardware_row(title: str, method: str) -> list[object]:
    config = load_config({"model": {"name": MODELS[title]}}, METHODS[method])
    _, spec = spec_for_planning(config)
    job = Job.from_config(config, spec, lora_from_config(config, spec))
    slices = [advice.smallest_slice(job, config.first_mesh, chip) for chip in CHIPS.values()]
    cards = [advice.smallest_slice(job, config.first_mesh, CARDS[name]) for name in ("4090", "h100")]
    parameters = advice.parameter_count(job.spec)
    theirs = [advice.kithara_slice(parameters, bool(job.lora), CHIPS[name]) for name in ("v5e", "v6e")]
    return [
        title,
        method,
        *(f"{tpu.chips} ({tpu.topology})" if tpu else "none" for tpu in slices),
        "" if job.quantize else ", ".join(str(tpu.chips) if tpu else "none" for tpu in theirs),
        *(gpus.chips if gpus else "none" for gpus in cards),
    ]


def _compiler_row(name: str, result: dict) -> list[object]:
    case, peak = compiled.CASES[name], result["peak_bytes"]
    estimate = compiled.estimate_beside(name, result)["peak_bytes_per_chip"]
    settings = [f"`{word}`" for word in case.overrides.split() if word not in (compiled.LORA, compiled.AUTO)]
    return [
        name + " †" * case.calibrated,
        f"{case.model.partition('/')[2]}, {'LoRA' if 'lora.' in case.overrides else 'full'}",
        f"{case.length:,}",
        case.tpu,
        result["remat"],
        " ".join(settings),
        f"{peak / compiled.GIB:.2f}" + ("" if result["fits"] else ", refused"),
        f"{estimate / peak - 1:+.0%}",
    ]


def _time_row(name: str, result: dict) -> list[object]:
    time, estimate = StepTime(**result["step_parts"]), compiled.estimate_beside(name, result)["step_seconds"]
    figures = (f"{1e3 * part:,.1f}" for part in (time.seconds, time.attention, time.waiting))
    return [name, compiled.CASES[name].tpu, result["remat"], *figures, f"{estimate / time.seconds - 1:+.0%}"]


def current_page() -> str:
    results = compiled.stored_results()
    tables = {
        "chips": _markdown(
            ["Chip", "Devices", "GiB a device", "TFLOP/s", "Memory, GB/s", "A link, GB/s", "Dollars an hour"],
            map(_chip_row, CHIPS.values()),
        ),
        "time": _markdown(
            ["Case", "Slice", "Remat", "Compiled, ms", "Of that, attention", "Waiting", "Estimate"],
            (
                _time_row(name, results[name])
                for name in compiled.CASES
                if "step_parts" in results.get(name, {})
            ),
        ),
        "slices": _markdown(
            ["Model", "Method", *CHIPS, "Kithara's rule: v5e, v6e", "24 GB GPUs", "80 GB GPUs"],
            (_hardware_row(title, method) for title in MODELS for method in METHODS),
        ),
        "compiler": _markdown(
            [
                "Case",
                "Model",
                "Length",
                "Slice",
                "Remat",
                "Other settings",
                "Compiler, GiB a chip",
                "Estimate",
            ],
            (_compiler_row(name, results[name]) for name in compiled.CASES if name in results),
        ),
    }
    return re.sub(
        r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)",
        lambda match: match[1] + tables[match[2]] + match[3],
        PAGE.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
