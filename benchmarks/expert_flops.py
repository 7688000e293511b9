"""The FLOPs of a LoRA gradient with experts, beside those that the active weights need. No TPU is needed.

    python benchmarks/expert_flops.py [MODEL]    # default: Qwen/Qwen3-30B-A3B; only its config.json is read

The program is traced with the TPU's kernels and `remat: full`, and lowered for a TPU, but not compiled.
Attention's scores are left out on both sides.
"""

import math
import sys
from collections import Counter
from unittest.mock import patch

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from kithara_lite.config.schema import LoraConfig, MeshConfig, ModelConfig
from kithara_lite.formats.source import ModelSource
from kithara_lite.models.decoder import Decoder
from kithara_lite.ops.grouped_matmul import LANES, Kernel, tile_rows
from kithara_lite.parallel.mesh import build_mesh
from kithara_lite.planning.advice import active_parameter_count

LENGTH = 2048


def count(jaxpr, experts):
    """Of the products as they are written, and with the most padding that megablox's tiles can add."""
    total = Counter()
    for equation in jaxpr.eqns:
        name, shapes = equation.primitive.name, [one.aval.shape for one in equation.invars]
        if name == "dot_general":
            depth = math.prod(shapes[0][axis] for axis in equation.params["dimension_numbers"][0][0])
            total += dict.fromkeys(("written", "padded"), 2 * depth * equation.outvars[0].aval.size)
        elif equation.params.get("name") in ("gmm", "tgmm"):
            is_outer = equation.params["name"] == "tgmm"
            rows, sides = shapes[0][is_outer], (equation.outvars[0].aval.shape if is_outer else shapes[1])[1:]
            visited = rows + (experts - 1) * tile_rows(rows, experts)
            lanes = math.prod(-(-side // LANES) * LANES for side in sides)
            total += {"written": 2 * rows * math.prod(sides), "padded": 2 * visited * lanes}
        elif name != "pallas_call":
            for inner in jaxprs_in_params(equation.params):
                turns = equation.params["length"] if name == "scan" else 1
                total += {key: turns * flops for key, flops in count(inner, experts).items()}
    return total


def main(name="Qwen/Qwen3-30B-A3B"):
    spec = ModelSource(name).spec
    lora, mesh = spec.lora_spec(LoraConfig()), build_mesh(MeshConfig(), jax.devices()[:1])
    settings = ModelConfig(name=name, precision="mixed_bfloat16", remat="full", attention="splash")
    decoder = Decoder.from_config(settings, spec, lora, mesh)
    batch = dict.fromkeys(
        ("tokens", "positions", "segments", "targets"), jax.ShapeDtypeStruct((1, LENGTH), "int32")
    )
    batch["weights"] = jax.ShapeDtypeStruct((1, LENGTH), "float32")
    gradient = jax.grad(
        lambda trained, frozen, batch: decoder.predict(trained | frozen, batch).cross_entropy()
    )
    tpu = type("Tpu", (), {"platform": "tpu", "device_kind": "TPU v5 lite"})
    with (
        patch.object(Kernel, "for_device", lambda *_: Kernel("megablox")),
        patch("kithara_lite.ops.attention.first_device", lambda _: tpu),
    ):
        traced = jax.jit(gradient).trace(*decoder.abstract_weights(), batch)
        traced.lower(lowering_platforms=("tpu",))
    experts = max(info.shape[1] for info in spec.weights().values() if "experts" in info.axes)
    found = count(dce_jaxpr(traced.jaxpr.jaxpr, [True] * len(traced.jaxpr.out_avals))[0], experts)
    head = spec.vocab_size * spec.hidden_size
    layers = active_parameter_count(spec) - head * len(spec.tables())
    needed = LENGTH * (6 * layers + 4 * head)  # forward, again, and the inputs' gradient; the head not again
    print(f"{name}, {LENGTH:,} tokens: active weights and recomputation need {needed / 1e12:.1f} TFLOP")
    for key, label in {"written": "As written", "padded": "With the tiles' padding, at most"}.items():
        print(f"{label}: {found[key] / 1e12:.1f} TFLOP, {found[key] / needed:.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
