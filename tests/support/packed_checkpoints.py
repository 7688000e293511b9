"""Tiny checkpoints in the layouts of gpt-oss's MXFP4 and of FP8, with random codes and scales."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file


def as_mxfp4(folder):
    def pack(name, values, random):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {name: values}
        blocks = (len(values), values.shape[2], values.shape[1] // 32)
        return {
            f"{name}_blocks": random.integers(0, 256, (*blocks, 16), np.uint8),
            f"{name}_scales": random.integers(120, 124, blocks, np.uint8),
        }

    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return _repacked(folder, pack, {"quant_method": "mxfp4", "modules_to_not_convert": kept})


def as_fp8(folder, block):
    """With no block, a matrix has one scale, and one for its input, as Ministral 3's has."""

    def pack(name, values, random):
        if not name.endswith("_proj.weight"):
            return {name: values}
        grid = -(-np.array(values.shape) // block) if block else ()
        stored = {
            name: (values * 100).astype(ml_dtypes.float8_e4m3fn),
            f"{name}_scale_inv": np.array(random.uniform(0.005, 0.02, grid), np.float32),
        }
        return stored | ({} if block else {name.replace("weight", "activation_scale"): np.array(0.1, "f")})

    scheme = "dynamic" if block else "static"
    return _repacked(
        folder, pack, {"quant_method": "fp8", "activation_scheme": scheme, "weight_block_size": block}
    )


def _repacked(folder, pack, quantization):
    random, stored = np.random.default_rng(0), {}
    for name, values in load_file(folder / "model.safetensors").items():
        stored |= pack(name, values, random)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder
