"""The real TPU compiler's figures, beside the estimate and the bars. No TPU is needed.

    python benchmarks/tpu_compiler.py [CASE ...]   # compile the programs that have no result, then print
    python benchmarks/tpu_compiler.py --stored     # print the latest results, and compile nothing

It needs libtpu, and a case takes one to ten minutes of one core.
Compare figures only within one version of libtpu.
"""

import argparse
import hashlib
import json
import math
import sys
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

from kithara_lite.cli import plan
from kithara_lite.config.loading import load_config
from kithara_lite.console import console
from kithara_lite.parallel.machine import has_libtpu
from kithara_lite.planning.timing import StepTime

RESULTS = Path(__file__).with_suffix(".jsonl")
GIB = 2**30
GEMMA_2B, GEMMA_9B, GEMMA_27B = (f"google/gemma-2-{size}" for size in ("2b", "9b", "27b"))
LLAMA_8B, LLAMA_70B, LLAMA_405B = (f"meta-llama/Llama-3.1-{size}" for size in ("8B", "70B", "405B"))
LLAMA_1B, FIRST_GEMMA = "meta-llama/Llama-3.2-1B", "google/gemma-2b"
LORA, ALL_LINEAR, AUTO = "lora.targets=[q_proj,v_proj]", "lora.rank=16", "model.remat=auto"
EIGHT_ROWS = "train.batch_size=8"
GRPO = f"{ALL_LINEAR} train.objective=grpo grpo.rewards=[number_match] grpo.max_new_tokens=1024"
DISTILL = f"{EIGHT_ROWS} train.objective=distill distill.teacher={GEMMA_27B}"
# So that a case keeps its meaning whatever `auto` would choose.
PINNED = "mesh.fsdp=-1 model.remat=full train.per_device_batch_size=1 train.steps_per_dispatch=1"


@dataclass(frozen=True)
class Case:
    model: str
    tpu: str
    length: int
    overrides: str = ""
    most_gib: float | None = None
    most_cycles: float | None = None
    most_ms: float | None = None  # of an update, without attention
    pinned: bool = True
    fits: bool = True

    def plan(self, *overrides: str, compiles: bool = False, hlo: str | None = None) -> dict[str, Any]:
        settings = {"model": {"name": self.model}, "data": {"seq_len": self.length}}
        words = [*(PINNED.split() if self.pinned else ()), *self.overrides.split(), *overrides]
        config = load_config(settings, list({word.partition("=")[0]: word for word in words}.values()))
        flags = {"tpu": self.tpu, "compile": compiles, "dump_hlo": hlo, "price": [], "read_data": False}
        flags |= {"gpu": None, "program": None}
        with console.capture():
            return plan.run(argparse.Namespace(config=config, **flags))


HEADLINE = {
    "gemma-lora-v6e": Case(
        GEMMA_2B, "v6e:2x4", 1024, f"{ALL_LINEAR} {EIGHT_ROWS}", most_ms=36, pinned=False
    ),
    "llama-lora-v6e": Case(
        LLAMA_8B, "v6e:2x4", 2048, f"{ALL_LINEAR} {EIGHT_ROWS}", most_ms=165, pinned=False
    ),
    "llama-full-v6e": Case(
        LLAMA_8B, "v6e:2x4", 8192, EIGHT_ROWS, most_ms=950, pinned=False,
    ),
    "long-context": Case(LLAMA_8B, "v6e:2x4", 131072, f"{LORA} mesh.context=8"),
    "gemma-lora-auto": Case(
        GEMMA_2B, "v5e:2x2", 4096, f"{LORA} {AUTO}", most_cycles=500e6,
    ),
    "gemma-full-auto": Case(GEMMA_2B, "v5e:2x2", 4096, AUTO, most_cycles=860e6),
    "llama-lora-auto": Case(
        LLAMA_8B, "v5e:2x2", 4096, f"{LORA} {AUTO}", most_cycles=1700e6
    ),
    "gemma-lora": Case(
        GEMMA_2B, "v5e:2x2", 4096, LORA, most_gib=2.3
    ),
    "gemma-full": Case(GEMMA_2B, "v5e:2x2", 4096, most_gib=11.8),
    "llama-full": Case(LLAMA_8B, "v6e:2x4", 8192, most_gib=19.7),
    "llama-lora": Case(LLAMA_8B, "v5e:2x2", 4096, LORA, most_gib=5.6),
}  # fmt: skip
CASES = HEADLINE | {
    "27B": Case(GEMMA_27B, "v5e:2x2", 2048, LORA),
    "70B": Case(LLAMA_70B, "v6e:2x4", 2048, LORA),
    "405B-int8": Case(LLAMA_405B, "v6e:4x8", 2048, f"{LORA} model.quantize=int8"),
    "8B-nf4": Case(LLAMA_8B, "v5e:1x1", 2048, f"{LORA} model.quantize=nf4"),
    "refused": Case(LLAMA_1B, "v5e:1x1", 2048, fits=False),
    "offload-optimizer": Case(LLAMA_1B, "v5e:1x1", 1024, "optimizer.offload=true train.steps_per_dispatch=2"),
    "offload-activations": Case(LLAMA_1B, "v5e:2x2", 8192, f"{LORA} model.offload_activations=true"),
    "accumulation": Case(LLAMA_1B, "v5e:2x2", 1024, "train.batch_size=16 optimizer.name=adafactor"),
    "tensor": Case(LLAMA_1B, "v6e:2x2", 2048, f"{ALL_LINEAR} mesh.tensor=2 model.remat=qkv"),
    "v4-dpo": Case(FIRST_GEMMA, "v4:2x2x1", 1024, f"{ALL_LINEAR} train.objective=dpo"),
    "pod": Case(LLAMA_8B, "v5e:8x8", 2048),
    "v5p-rows": Case(LLAMA_1B, "v5p:2x2x1", 1024, f"{LORA} lora.train_tokens=[a,b]"),
    "gemma-grpo": Case("google/gemma-3-1b-it", "v5e:1x1", 1280, GRPO, pinned=False),
    "qwen3-grpo": Case("Qwen/Qwen3-8B", "v5e:2x4", 1280, GRPO, pinned=False),
    "gemma-distill": Case(GEMMA_2B, "v6e:2x4", 2048, DISTILL, pinned=False),
    "qwen3-moe": Case("Qwen/Qwen3-30B-A3B", "v5e:2x4", 2048, ALL_LINEAR, pinned=False),
    "qwen3-moe-fsdp": Case("Qwen/Qwen3-30B-A3B", "v5e:2x4", 2048, ALL_LINEAR),
    "qwen3-moe-expert": Case("Qwen/Qwen3-30B-A3B", "v5e:2x4", 2048, f"{ALL_LINEAR} mesh.expert=8"),
    "qwen3.5": Case("Qwen/Qwen3.5-27B", "v5e:2x4", 2048, ALL_LINEAR, pinned=False),
    "qwen3.5-moe": Case("Qwen/Qwen3.5-35B-A3B", "v5e:2x4", 2048, ALL_LINEAR, pinned=False),
    "gemma4-e2b": Case("google/gemma-4-E2B-it", "v5e:1x1", 2048, ALL_LINEAR, pinned=False),
    "gemma4-moe": Case("google/gemma-4-26B-A4B-it", "v5e:2x4", 2048, ALL_LINEAR, pinned=False),
    "gpt-oss": Case("openai/gpt-oss-20b", "v5e:2x2", 2048, ALL_LINEAR, pinned=False),
}


def stored_results(path: Path = RESULTS) -> dict[str, dict[str, Any]]:
    """The latest of each case."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {result["case"]: result for result in map(json.loads, lines)}


def estimate_beside(name: str, result: dict[str, Any]) -> dict[str, Any]:
    return CASES[name].plan(f"model.remat={result['remat']}")


class _Lowered(BaseException):
    """Carries a program out of `plan --compile`, in place of compiling it."""


def _fingerprint(case: Case) -> str:
    """Of the lowered program and its compiler, so an edit that leaves the program alone costs no compile."""
    case.plan()  # before JAX is imported, it sets what keeps libtpu off the network
    import jax

    def stop(lowered: Any) -> None:
        raise _Lowered(lowered.as_text(), lowered._lowering._compiler_options_kvs)

    jax.config.update("jax_traceback_in_locations_limit", 0)  # a kernel's text would hold line numbers
    try:
        with patch.object(jax.stages.Lowered, "compile", stop):
            case.plan(compiles=True)
    except _Lowered as program:
        inputs = (*program.args, case.tpu, version("jax"), version("libtpu"))
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]


def _doubt(name: str, result: dict[str, Any]) -> str:
    """Why a stored result may not be today's."""
    if not has_libtpu() or any(version(package) != result[package] for package in ("jax", "libtpu")):
        return f"not checked: that needs jax {result['jax']} and libtpu {result['libtpu']}"
    return "" if result["program"] == _fingerprint(CASES[name]) else "of an earlier program"


def _compiled(name: str, hlo: Path | None) -> dict[str, Any]:
    result = {"case": name, "program": _fingerprint(CASES[name])}
    answer = CASES[name].plan(compiles=True, hlo=hlo and str(hlo / f"{name}.hlo"))
    result |= {package: version(package) for package in ("jax", "libtpu")}
    result |= {key: answer.get(key) for key in ("fits", "remat", "cycles", "mesh")}
    result["peak_bytes"] = answer["peak_bytes_per_chip"]
    return result | ({"step_parts": answer["step_parts"]} if answer["fits"] else {})


def _cell(value: float | None, unit: float, digits: int = 0) -> str:
    return "" if value is None else f"{value / unit:,.{digits}f}"


def _line(*cells: str) -> str:
    name, remat, *figures, notes = cells
    return f"{name:<20}{remat:<9}{''.join(f'{figure:>9}' for figure in figures)}  {notes}"


def row(name: str, result: dict[str, Any], doubt: str) -> tuple[str, bool]:
    """A line of the table, and whether the case is within all of its bars."""
    case, estimate = CASES[name], estimate_beside(name, result)
    peak, guess, cycles = result["peak_bytes"], estimate["peak_bytes_per_chip"], result["cycles"]
    times = [None] * 4
    if parts := result.get("step_parts"):
        bare = replace(time := StepTime(**parts), attention=0)
        times = [bare.compute, bare.waiting, bare.seconds, time.attention]
    checks = {
        "fit": result["fits"] == case.fits,
        "memory": not case.most_gib or peak <= case.most_gib * GIB,
        "cycles": not case.most_cycles or (cycles or math.inf) <= case.most_cycles,
        "time": not case.most_ms or (times[2] or math.inf) <= case.most_ms / 1e3,
        "estimate": abs(guess / peak - 1) <= 0.15 and (result["fits"] or not estimate["fits"]),
    }
    missed = [f"MISSED {check}" for check, met in checks.items() if not met]
    bars = {"ms": case.most_ms, "Mcycles": case.most_cycles and case.most_cycles / 1e6, "GiB": case.most_gib}
    notes = [*missed, *(f"bar {bar:,g} {unit}" for unit, bar in bars.items() if bar)]
    notes += ["refused" * (not result["fits"]), doubt or "current"]
    memory = (_cell(peak, GIB, 2), f"{guess / peak - 1:+.0%}")
    figures = (*(_cell(one, 1e-3, 1) for one in times), _cell(cycles, 1e6), *memory)
    return _line(name, result["remat"], *figures, "; ".join(filter(None, notes))), not missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--stored", action="store_true", help="compile nothing")
    parser.add_argument("--headline", action="store_true", help="only the first cases, which have bars")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the JSON-lines file to append to")
    parser.add_argument("--hlo", type=Path, help="a folder for each compiled step's text")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}. Choose from: {', '.join(CASES)}")

    print("Modelled from the TPU compiler's output, and not measured on a TPU. Times are ms an update:")
    print("step is compute and waiting for traffic, and attention comes on top. Memory is GiB a chip.")
    times = ("compute", "waiting", "step", "attn")
    print(_line("case", "remat", *times, "Mcycles", "memory", "estimate", ""))
    all_met = True
    for name in args.cases or (HEADLINE if args.headline else CASES):
        result = stored_results(args.results).get(name)
        doubt = _doubt(name, result) if result else "no result"
        if doubt and not args.stored:
            result, doubt = _compiled(name, args.hlo), ""
            with args.results.open("a") as file:
                file.write(json.dumps(result) + "\n")
        line, met = row(name, result, doubt) if result else (f"{name:<20}{doubt}", False)
        print(line, flush=True)
        all_met &= met
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
