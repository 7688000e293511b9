"""Loading and exporting without a Trainer."""

import jax
import jax.numpy as jnp
import numpy as np

from kithara_lite.config.schema import MeshConfig
from kithara_lite.formats.export import Export
from kithara_lite.formats.loading import load_weights
from kithara_lite.parallel.mesh import build_mesh
from kithara_lite.parallel.sharding import abstract_array


def targets(weights, dtype=jnp.float32, **axes):
    """Abstract arrays for `spec.weights()`, on a 2x2x2 mesh unless `axes` say otherwise."""
    mesh = build_mesh(MeshConfig(**(axes or {"data": 2, "fsdp": 2, "tensor": 2})))
    return {name: abstract_array(one.shape, one.axes, dtype, mesh) for name, one in weights.items()}


def full_export(source, **fields):
    weights = load_weights(source, targets(source.spec.weights()))
    return Export(source, weights, None, source.tokenizer(), **fields)


def lora_export(source, lora, **fields):
    """An export of an adapter whose every weight is random, B included."""
    random = np.random.default_rng(1)
    weights = {
        name: jax.device_put(random.normal(0, 0.1, target.shape).astype(np.float32), target.sharding)
        for name, target in targets(source.spec.weights(lora)).items()
    }
    return Export(source, weights, lora, source.tokenizer(), **fields)
