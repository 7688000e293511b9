"""What the compiled decode step does with the weights and the cache. No TPU and no weights are needed.

    python benchmarks/decode_step.py           # Llama 3.1 8B on v5e:2x4, by the TPU compiler (libtpu)
    python benchmarks/decode_step.py --host    # that mesh of host devices, by the CPU compiler, in float32

Exits with 1 if a collective moves a weight, or a weight or the cache is read twice or copied.
"""

import argparse
import json
import math
import os
import re
import sys
from collections import Counter

# No weight's size is a multiple of it, so a collective of another size isn't moving the rows' activations.
ROWS_A_DEVICE = 31
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(?:,|$)")
_COLLECTIVE = re.compile("all-(gather|reduce|to-all)|reduce-scatter|collective-(permute|broadcast)")
_PLUMBING = ("parameter", "tuple", "get-tuple-element", "while", "call", "bitcast", "opt-barrier")


def compiled_step(network, slots):
    """With the abstract weights and state that it takes."""
    import jax

    from kithara_lite.inference import layout
    from kithara_lite.inference.batcher import Batcher
    from kithara_lite.inference.requests import Decoding
    from kithara_lite.models.blocks.state import Paging

    decoder, paging = layout.for_decoding(network), Paging(slots, min(slots, layout.PAGE))
    rows = ROWS_A_DEVICE * decoder.mesh.size // decoder.mesh.shape["tensor"]
    weights, state = layout.abstract_layout(decoder), decoder.abstract_state(rows, paging)
    assert all(one.size % ROWS_A_DEVICE for one in jax.tree.leaves(weights))
    batcher = Batcher(decoder, weights, layout.Shape(rows, paging, 128, rows), Decoding(), state)
    return batcher.lower("decode").compile(), weights, state


def instructions(hlo):
    """Those outside fusions, as (name, the shapes that it makes, operation, operands)."""
    fused, is_fused = set(re.findall(r" fusion\(.*calls=(%[\w.-]+)", hlo)), False
    for line in hlo.splitlines():
        if line.endswith("{") and not line.startswith(" "):
            is_fused = line.split()[0] in fused
        elif not is_fused and (found := _INSTRUCTION.match(line)):
            yield found[1], _shapes(found[2]), found[3], re.findall(r"%[\w.-]+", found[4])


def collectives_off_the_rows(hlo):
    """The shapes that collectives make, apart from single numbers and arrays with a part for each row."""
    lines = filter(None, map(_INSTRUCTION.match, hlo.splitlines()))
    shapes = [shape for line in lines if _COLLECTIVE.match(line[3]) for shape in _shapes(line[2])]
    return [shape for shape in shapes if math.prod(shape) > 1 and math.prod(shape) % ROWS_A_DEVICE]


def findings(compiled, weights, state):
    def on_a_device(arrays):
        return Counter(one.sharding.shard_shape(one.shape) for one in arrays)

    hlo = compiled.as_text()
    stacks = on_a_device(one for one in weights.values() if one.ndim > 2)
    caches = on_a_device(one for one in state.values() if one.ndim > 3)
    made = {name: shapes for name, shapes, *_ in instructions(hlo)}
    uses, copies = Counter(), []
    for name, shapes, operation, operands in instructions(hlo):
        if operation not in _PLUMBING:
            uses.update(made[one][0] for one in set(operands) if len(made.get(one, ())) == 1)
        if operation.startswith("copy") and shapes[0] in stacks + caches:
            copies.append(name)
    cache_bytes = sum(
        math.prod(one.sharding.shard_shape(one.shape)) * one.dtype.itemsize for one in state.values()
    )
    return {
        "collectives_on_weights": collectives_off_the_rows(hlo),
        "copies_of_a_stack_or_cache": copies,
        "uses_of_each_stack": sorted({uses[shape] / count for shape, count in stacks.items()}),
        "uses_of_each_cache": sorted({uses[shape] / count for shape, count in caches.items()}),
        "cache_bytes": cache_bytes,
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
    }


def is_sound(found):
    """A cache is used twice: one token is written, and it is read."""
    *counts, cache_bytes, temporary_bytes = found.values()
    return counts == [[], [], [1], [2]] and temporary_bytes < cache_bytes / 2


def _shapes(text):
    return [tuple(map(int, re.findall(r"\d+", sizes))) for sizes in re.findall(r"\w\[([\d,]*)\]", text)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="meta-llama/Llama-3.1-8B")
    parser.add_argument("--tpu", default="v5e:2x4")
    parser.add_argument("--slots", type=int, default=4096, help="the longest text")
    parser.add_argument("--host", action="store_true", help="use the CPU compiler")
    args = parser.parse_args()
    from kithara_lite.cli.plan import _OFFLINE
    from kithara_lite.planning.hardware import parse_slice

    tpu = parse_slice(args.tpu)
    os.environ.update(_OFFLINE, XLA_FLAGS=f"--xla_force_host_platform_device_count={tpu.devices}")
    from kithara_lite.config.loading import load_config
    from kithara_lite.inference import layout
    from kithara_lite.models.decoder import Decoder
    from kithara_lite.parallel.mesh import build_mesh
    from kithara_lite.planning.compiler import described_devices
    from kithara_lite.planning.published import spec_for_planning

    precision = "float32" if args.host else "mixed_bfloat16"
    layout.COPY_BYTES *= 2 if args.host else 1  # so that float32 gets the mesh of bfloat16
    config, spec = spec_for_planning(load_config({"model": {"name": args.model, "precision": precision}}))
    mesh = build_mesh(config.first_mesh, None if args.host else described_devices(tpu))
    network = Decoder.from_config(config.model, spec, None, mesh)
    found = findings(*compiled_step(network, args.slots))
    print(json.dumps({"mesh": dict(layout.for_decoding(network).mesh.shape)} | found))
    return 0 if is_sound(found) else 1


if __name__ == "__main__":
    sys.exit(main())
