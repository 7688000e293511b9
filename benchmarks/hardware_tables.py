"""Writes the tables of docs/hardware.md: `python -m benchmarks.hardware_tables`."""

import re
from collections.abc import Iterable
from pathlib import Path

from benchmarks import gpu_compiler
from benchmarks import tpu_compiler as compiled
from kithara_lite.config.loading import load_config
from kithara_lite.formats.peft import lora_from_config
from kithara_lite.planning import advice
from kithara_lite.planning.gpus import CARDS, Card
from kithara_lite.planning.hardware import CHIPS, Chip
from kithara_lite.planning.job import Job
from kithara_lite.planning.layout import describe_mesh
from kithara_lite.planning.published import spec_for_planning
from kithara_lite.planning.quote import LIST_PRICES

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
    lines = [header, ["---"] * len(header), *rows]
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


def _card_row(card: Card) -> list[object]:
    speeds = (card.flops / 1e12, card.hbm_bandwidth / 1e9, card.link_bandwidth / 1e9)
    price = f"{LIST_PRICES[card.generation]:.2f}" if card.generation in LIST_PRICES else ""
    memory = f"{card.hbm_bytes / compiled.GIB:.2f}"
    return [card.generation, card.sold_gigabytes, memory, *(f"{speed:,.0f}" for speed in speeds), price]


def _compiled_row(name: str, result: dict) -> list[object]:
    case, memory = gpu_compiler.CASES[name], f"{result['peak_bytes_per_chip'] / compiled.GIB:.2f}"
    start, mesh = [name, case.model, case.gpus], describe_mesh(result["mesh"])
    if case.program == "decode":
        sizes = (f"{result[key] / 2**20:,.0f}" for key in ("traffic_bytes", "weight_traffic_bytes"))
        return [*start, mesh, result["rows"], memory, *sizes]
    settings, error = case.overrides and f"`{case.overrides}`", gpu_compiler.estimate_error(name, result)
    return [*start, settings, mesh, result["remat"], result["unknown_loops"], memory, f"{error:+.1%}"]


def current_page() -> str:
    results, speeds = gpu_compiler.stored_results(), ["TFLOP/s", "Memory, GB/s"]

    def compiled_rows(program: str) -> list[list[object]]:
        names = [name for name, case in gpu_compiler.CASES.items() if case.program == program]
        return [_compiled_row(name, results[name]) for name in names]

    case = ["Case", "Model", "GPUs"]
    tables = {
        "chips": _markdown(
            ["Chip", "Devices", "GiB a device", *speeds, "A link, GB/s", "Dollars an hour"],
            map(_chip_row, CHIPS.values()),
        ),
        "cards": _markdown(
            ["Card", "GB", "GiB that JAX takes", *speeds, "To other cards, GB/s", "Dollars an hour"],
            map(_card_row, CARDS.values()),
        ),
        "slices": _markdown(
            ["Model", "Method", *CHIPS, "Kithara's rule: v5e, v6e", "24 GB GPUs", "80 GB GPUs"],
            (_hardware_row(title, method) for title in MODELS for method in METHODS),
        ),
        "training": _markdown(
            [*case, "Settings", "Mesh", "Remat", "Loops of unknown length", "GiB a GPU", "Estimate"],
            compiled_rows("train"),
        ),
        "decoding": _markdown(
            [*case, "Mesh", "Texts", "GiB a GPU", "MiB received a token", "Of that, weights"],
            compiled_rows("decode"),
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
