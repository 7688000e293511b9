"""Extra host memory while a generated checkpoint loads onto 8 host devices, and while it is exported.

    python benchmarks/load_memory.py [--layers 9] [--folder /big/disk]

Host devices live in the process's own memory, so "extra" is the peak resident size less the resident size
before, less the weights themselves. Needs Linux, and room on disk for the checkpoint twice.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
import time
from pathlib import Path

os.environ.update(JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_force_host_platform_device_count=8")

from kithara_lite.config.schema import MeshConfig
from kithara_lite.console import format_bytes, say
from kithara_lite.formats.export import Export
from kithara_lite.formats.loading import load_weights
from kithara_lite.formats.random_model import write_random_model
from kithara_lite.formats.source import ModelSource
from kithara_lite.parallel.mesh import build_mesh
from kithara_lite.parallel.sharding import abstract_array

CONFIG = {
    "model_type": "mistral",
    "vocab_size": 32768,
    "hidden_size": 4096,
    "intermediate_size": 14336,
}


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measured(action):
    """The action's result, its seconds, and how far the resident size rose at its peak."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets this process's peak so far
    before, start = resident("VmRSS"), time.perf_counter()
    result = action()
    return result, time.perf_counter() - start, resident("VmHWM") - before


def measure(folder: Path) -> None:
    source, mesh = ModelSource(folder / "base"), build_mesh(MeshConfig())
    layout = source.spec.weights()
    targets = {name: abstract_array(one.shape, one.axes, "bfloat16", mesh) for name, one in layout.items()}
    size = 2 * sum(one.size for one in layout.values())
    largest = 2 * layout["embed_tokens.weight"].size
    say(f"Checkpoint {format_bytes(size)}, largest tensor {format_bytes(largest)}")
    weights, seconds, rise = measured(lambda: load_weights(source, targets))
    say(f"Load:   {format_bytes(rise - size)} extra, {seconds:.1f} s")
    export = Export(source, weights, None, source.tokenizer())
    _, seconds, rise = measured(lambda: export.write_model(folder / "out", "bfloat16"))
    say(f"Export: {format_bytes(rise)} extra, {seconds:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=9, help="of Mistral 7B's size; 9 make 4.5 GB")
    parser.add_argument("--folder", help="where to put the checkpoint, which is deleted afterwards")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        write_random_model(
            Path(folder, "base"), CONFIG | {"num_hidden_layers": args.layers}, dtype="bfloat16"
        )
        # A fresh process has no freed memory to reuse unseen.
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(Path(folder),))
        process.start()
        process.join()
    raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
