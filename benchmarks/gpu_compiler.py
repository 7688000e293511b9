"""The real GPU compiler's figures for published models, beside the estimate. No GPU is needed, and none runs.

    python -m benchmarks.gpu_compiler [CASE ...]   # compile, store and print; needs the gpu-compiler extra
    python -m benchmarks.gpu_compiler --stored     # print the stored results

Each case is `kithara-lite plan --gpu CARDS --compile --program PROGRAM`, with LoRA at rank 16 on all linear
layers and rows of 2,048 tokens unless it says otherwise. It takes up to a minute of one core.
"""

import argparse
import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from kithara_lite.cli import plan
from kithara_lite.config.loading import load_config
from kithara_lite.console import console
from tests.support.published_models import published_model

RESULTS = Path(__file__).with_suffix(".json")
MOST_UNKNOWN_LOOPS = 2  # over a dispatch's updates, and over the head's chunks
MEMORY_TOLERANCE = 0.15
_STORED = ("fits", "mesh", "remat", "peak_bytes_per_chip", "traffic_bytes", "unknown_loops")


class Case(NamedTuple):
    model: str
    gpus: str
    overrides: str = ""
    program: str = "train"

    def plan(self, *overrides: str, compiles: bool = False, hlo: str | None = None) -> dict[str, Any]:
        flags = {"tpu": None, "gpu": self.gpus, "price": [], "read_data": False, "compile": False}
        flags |= {"program": self.program if compiles else None, "dump_hlo": hlo}
        with tempfile.TemporaryDirectory() as folder, console.capture():
            model = {"name": str(published_model(folder, self.model))}
            settings = {"model": model, "lora": {"rank": 16}, "data": {"seq_len": 2048}}
            config = load_config(settings, [*self.overrides.split(), *overrides])
            return plan.run(argparse.Namespace(config=config, **flags))


CASES = {
    "llama": Case("llama-3.1-8b", "h100:8"),
    "gemma": Case("gemma-2-9b", "h100:8"),
    "gpt-oss": Case("gpt-oss-20b", "h100:8"),
    "qwen3-moe": Case("qwen3-30b-a3b", "h100:8"),
    "qwen3.5": Case("qwen3.5-27b", "h100:8"),
    "llama-nf4": Case("llama-3.1-8b", "4090:1", "model.quantize=nf4"),
    "llama-full": Case("llama-3.1-8b", "a100:8", "lora=null"),
    "gemma-11gb": Case("gemma-2-2b", "2080ti:1", "data.seq_len=1024"),
    "llama-long": Case("llama-3.1-8b", "h100:1", "data.seq_len=32768"),
    "llama-decode": Case("llama-3.1-70b", "h100:8", program="decode"),
    "gemma-decode": Case("gemma-2-27b", "h100:4", program="decode"),
    "qwen3.5-decode": Case("qwen3.5-27b", "h100:4", program="decode"),
}


def stored_results() -> dict[str, dict[str, Any]]:
    return json.loads(RESULTS.read_text(encoding="utf-8")) if RESULTS.exists() else {}


def estimate_error(name: str, result: dict[str, Any]) -> float:
    """Of today's estimate of a training step's memory, at the compiled step's level of recomputation."""
    estimate = CASES[name].plan(f"model.remat={result['remat']}")
    return estimate["peak_bytes_per_chip"] / result["peak_bytes_per_chip"] - 1


def missed_bars(name: str, result: dict[str, Any]) -> list[str]:
    bars = {"fit": result["fits"]}
    if CASES[name].program == "train":
        bars["loops"] = result["unknown_loops"] <= MOST_UNKNOWN_LOOPS
        bars["estimate"] = abs(estimate_error(name, result)) <= MEMORY_TOLERANCE
    else:
        bars["weights travel"] = result["weight_traffic_bytes"] == 0
    return [bar for bar, is_met in bars.items() if not is_met]


def _compiled(name: str, hlo: Path | None) -> dict[str, Any]:
    answer = CASES[name].plan(compiles=True, hlo=hlo and str(hlo / f"{name}.hlo"))
    result = {"jax": version("jax")} | {key: answer[key] for key in _STORED}
    if generation := answer.get("generation"):
        result |= generation | {"remat": None, "weight_traffic_bytes": answer["weight_traffic_bytes"]}
    return result | {"mesh": {axis: size for axis, size in result["mesh"].items() if size > 1}}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--stored", action="store_true", help="compile nothing")
    parser.add_argument("--hlo", type=Path, help="a folder for each compiled program's text")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}. Choose from: {', '.join(CASES)}")

    results, all_met = stored_results(), True
    for name in args.cases or CASES:
        if not args.stored:
            results[name] = _compiled(name, args.hlo)
            RESULTS.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
        result, missed = results[name], missed_bars(name, results[name])
        figures = [f"{result['peak_bytes_per_chip'] / 2**30:.2f} GiB"]
        if CASES[name].program == "train":
            figures += [f"estimate {estimate_error(name, result):+.0%}", f"remat {result['remat']}"]
        figures += [f"{result['traffic_bytes'] / 2**20:,.1f} MiB received", f"mesh {result['mesh']}"]
        figures += [f"{result['unknown_loops']} loop(s) of unknown length"]
        figures += [f"MISSED {bar}" for bar in missed]
        print(f"{name:<16}{', '.join(figures)}", flush=True)
        all_met &= not missed
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
