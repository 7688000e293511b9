"""The estimate and the real TPU compiler, side by side and against the bars. No TPU is needed.

    python benchmarks/tpu_compiler.py [CASE ...]   # compile the programs that have no result, then print
    python benchmarks/tpu_compiler.py --stored     # print the latest results, and compile nothing

A case takes one to six minutes of one core. Compare figures only within one version of libtpu.
"""

import argparse
import hashlib
import json
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

from kithara_lite.cli import plan
from kithara_lite.config.loading import load_config
from kithara_lite.console import console

RESULTS = Path(__file__).with_suffix(".jsonl")
GIB = 2**30
GEMMA_2B, GEMMA_9B, GEMMA_27B = (f"google/gemma-2-{size}" for size in ("2b", "9b", "27b"))
LLAMA_8B, LLAMA_70B, LLAMA_405B = (f"meta-llama/Llama-3.1-{size}" for size in ("8B", "70B", "405B"))
LLAMA_1B, FIRST_GEMMA = "meta-llama/Llama-3.2-1B", "google/gemma-2b"
LORA, ALL_LINEAR, AUTO = "lora.targets=[q_proj,v_proj]", "lora.rank=16", "model.remat=auto"


@dataclass(frozen=True)
class Case:
    model: str
    tpu: str
    length: int
    overrides: str = ""
    most_gib: float | None = None
    most_cycles: float | None = None
    fits: bool = True
    calibrated: bool = False  # the estimate was written with this case's compiled step in view

    def plan(self, *overrides: str, compiles: bool = False, hlo: str | None = None) -> dict[str, Any]:
        settings = {
            "model": {"name": self.model, "remat": "full"},
            "data": {"seq_len": self.length},
            "train": {"steps_per_dispatch": 1, "per_device_batch_size": 1},
            "mesh": {"fsdp": -1},
        }
        config = load_config(settings, [*self.overrides.split(), *overrides])
        flags = {"tpu": self.tpu, "compile": compiles, "dump_hlo": hlo, "price": [], "read_data": False}
        with console.capture():
            return plan.run(argparse.Namespace(config=config, **flags))


CASES = {
    "gemma-lora": Case(GEMMA_2B, "v5e:2x2", 4096, LORA, most_gib=2.3, calibrated=True),
    "gemma-full": Case(GEMMA_2B, "v5e:2x2", 4096, most_gib=11.8, calibrated=True),
    "llama-full": Case(LLAMA_8B, "v6e:2x4", 8192, most_gib=19.7, calibrated=True),
    "llama-lora": Case(LLAMA_8B, "v5e:2x2", 4096, LORA, most_gib=5.6),
    "gemma-lora-auto": Case(GEMMA_2B, "v5e:2x2", 4096, f"{LORA} {AUTO}", most_cycles=500e6, calibrated=True),
    "gemma-full-auto": Case(GEMMA_2B, "v5e:2x2", 4096, AUTO, most_cycles=860e6),
    "llama-lora-auto": Case(LLAMA_8B, "v5e:2x2", 4096, f"{LORA} {AUTO}", most_cycles=1700e6),
    "27B": Case(GEMMA_27B, "v5e:2x2", 2048, LORA, calibrated=True),
    "70B": Case(LLAMA_70B, "v6e:2x4", 2048, LORA),
    "405B-int8": Case(LLAMA_405B, "v6e:4x8", 2048, f"{LORA} model.quantize=int8", calibrated=True),
    "8B-nf4": Case(LLAMA_8B, "v5e:1x1", 2048, f"{LORA} model.quantize=nf4", calibrated=True),
    "refused": Case(LLAMA_1B, "v5e:1x1", 2048, fits=False),
    "offload-optimizer": Case(LLAMA_1B, "v5e:1x1", 1024, "optimizer.offload=true train.steps_per_dispatch=2"),
    "offload-activations": Case(LLAMA_1B, "v5e:2x2", 8192, f"{LORA} model.offload_activations=true"),
    "accumulation": Case(LLAMA_1B, "v5e:2x2", 1024, "train.batch_size=16 optimizer.name=adafactor"),
    "tensor": Case(LLAMA_1B, "v6e:2x2", 2048, f"{ALL_LINEAR} mesh.tensor=2 model.remat=qkv", calibrated=True),
    "v4-dpo": Case(FIRST_GEMMA, "v4:2x2x1", 1024, f"{ALL_LINEAR} train.objective=dpo"),
    "pod": Case(LLAMA_8B, "v5e:8x8", 2048),
    "v5p-rows": Case(LLAMA_1B, "v5p:2x2x1", 1024, f"{LORA} lora.train_tokens=[a,b]"),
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


def _row(name: str, result: dict[str, Any], is_current: bool) -> tuple[str, bool]:
    """A line of the table, and whether the case is within all of its bars."""
    case, estimate = CASES[name], estimate_beside(name, result)
    peak, guess, cycles = result["peak_bytes"], estimate["peak_bytes_per_chip"], result["cycles"]
    checks = {
        "fit": result["fits"] == case.fits,
        "memory": not case.most_gib or peak <= case.most_gib * GIB,
        "cycles": not case.most_cycles or (cycles or float("inf")) <= case.most_cycles,
        "estimate": abs(guess / peak - 1) <= 0.15 and (result["fits"] or not estimate["fits"]),
    }
    missed = [check for check, met in checks.items() if not met]
    notes = [f"MISSED {check}" for check in missed] + ["refused"] * (not result["fits"])
    notes += ["calibrated on"] * case.calibrated + ["another program or compiler"] * (not is_current)
    line = (
        f"{name:<20}{result['remat']:<10}{guess / GIB:>9.2f}{peak / GIB:>9.2f}{guess / peak - 1:>+7.1%}"
        f"{case.most_gib or '':>6}{f'{cycles / 1e6:,.0f}' if cycles else '':>10}"
        f"{f'{case.most_cycles / 1e6:,.0f}' if case.most_cycles else '':>7}  {', '.join(notes)}"
    )
    return line, not missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--stored", action="store_true", help="compile nothing")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the JSON-lines file to append to")
    parser.add_argument("--hlo", type=Path, help="a folder for each compiled step's text")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}. Choose from: {', '.join(CASES)}")

    print("The compiler's figures, not measured on a TPU. Memory is in GiB a chip, and cycles in millions.")
    print(
        f"{'case':<20}{'remat':<10}{'estimate':>9}{'compiler':>9}{'error':>7}{'bar':>6}{'cycles':>10}{'bar':>7}"
    )
    all_met = True
    for name in args.cases or CASES:
        result, fingerprint = stored_results(args.results).get(name), _fingerprint(CASES[name])
        if not args.stored and (result is None or result["program"] != fingerprint):
            answer = CASES[name].plan(compiles=True, hlo=args.hlo and str(args.hlo / f"{name}.hlo"))
            result = {
                "case": name,
                "program": fingerprint,
                "jax": version("jax"),
                "libtpu": version("libtpu"),
            }
            result |= {key: answer.get(key) for key in ("fits", "remat", "cycles")}
            result["peak_bytes"] = answer["peak_bytes_per_chip"]
            with args.results.open("a") as file:
                file.write(json.dumps(result) + "\n")
        line, met = (
            _row(name, result, result["program"] == fingerprint) if result else (f"{name}: none", False)
        )
        print(line, flush=True)
        all_met &= met
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
