"""A KerasHub backbone's variables as Hugging Face tensors, and back."""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from kithara_lite.errors import UserError
from kithara_lite.formats.checkpoint import checkpoint_shapes
from kithara_lite.formats.tensors import cast
from kithara_lite.models.spec import ModelSpec

_QWEN3_HEAD_NORM_EPS = 1e-5

# From the Keras layer that owns a variable to the module in a Hugging Face layer.
_MODULES = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "attention_output": "self_attn.o_proj",
    "query_dense_layernorm": "self_attn.q_norm",
    "key_dense_layernorm": "self_attn.k_norm",
    "feedforward_gate_dense": "mlp.gate_proj",
    "feedforward_intermediate_dense": "mlp.up_proj",
    "feedforward_output_dense": "mlp.down_proj",
    "self_attention_layernorm": "input_layernorm",
    "feedforward_layernorm": "post_attention_layernorm",
    # The Gemma backbones have names of their own.
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "ffw_gating": "mlp.gate_proj",
    "ffw_gating_2": "mlp.up_proj",
    "ffw_linear": "mlp.down_proj",
    "pre_attention_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def import_keras_hub() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # KerasHub imports TensorFlow if it is there
    try:
        import keras_hub
    except ImportError as error:
        raise UserError(
            f"KerasHub presets need the keras-hub extra, which also picks a Keras that suits it: "
            f"pip install 'kithara-lite[keras-hub]'. ({error})"
        ) from error
    return keras_hub


def on_host() -> AbstractContextManager:
    """Build a backbone inside this. Keras puts it whole on one device, and a TPU chip may be too small."""
    return jax.default_device(jax.local_devices(backend="cpu")[0])


def read_tensors(backbone: Any, spec: ModelSpec) -> Iterator[np.ndarray]:
    """The backbone's weights, in the order and the shapes of `checkpoint_shapes`."""
    variables = _variables(backbone, spec)
    for name, shape in checkpoint_shapes(spec).items():
        values = np.asarray(variables[name].numpy(), np.float32) / _gain(name, spec)
        if _has_heads_first(name, spec):
            values = values.swapaxes(0, 1)
        yield values.reshape(shape[::-1]).T if _is_kernel(name, shape) else values.reshape(shape)


def assign_tensors(backbone: Any, spec: ModelSpec, tensors: Iterator[np.ndarray]) -> None:
    variables = _variables(backbone, spec)
    for name, shape in checkpoint_shapes(spec).items():
        variable = variables[name]
        values = cast(name, next(tensors) * _gain(name, spec), shape, variable.dtype)
        if _has_heads_first(name, spec):
            variable.assign(values.reshape(variable.shape[0], -1, spec.hidden_size).swapaxes(1, 2))
        else:
            variable.assign((values.T if _is_kernel(name, shape) else values).reshape(variable.shape))


def _gain(name: str, spec: ModelSpec) -> float:
    """KerasHub's Qwen 3 fixes the epsilon of its query and key norms. Scaling their input makes up for it."""
    feeds_such_a_norm = spec.family == "qwen3" and name.endswith(("q_proj.weight", "k_proj.weight"))
    return math.sqrt(_QWEN3_HEAD_NORM_EPS / spec.norm.eps) if feeds_such_a_norm else 1.0


def _is_kernel(name: str, shape: tuple[int, ...]) -> bool:
    """Keras keeps these as [inputs, outputs], with the heads as an axis of their own."""
    return len(shape) == 2 and "embed_tokens" not in name


def _has_heads_first(name: str, spec: ModelSpec) -> bool:
    """Gemma's are [heads, inputs, head size]."""
    return spec.family.startswith("gemma") and name.endswith(
        ("q_proj.weight", "k_proj.weight", "v_proj.weight")
    )


def _variables(backbone: Any, spec: ModelSpec) -> dict[str, Any]:
    found = {"model.embed_tokens.weight": backbone.token_embedding.embeddings}
    found["model.norm.weight"] = backbone.layer_norm.weights[0]
    if not spec.tied:
        found["lm_head.weight"] = backbone.token_embedding.reverse_embeddings
    modules = _MODULES | {"pre_ffw_norm": spec.layers[0].blocks.branches[1].before}
    for index, layer in enumerate(backbone.transformer_layers):
        for variable in layer.weights:
            owner, role = variable.path.split("/")[-2:]
            kind = role if role == "bias" else "weight"
            found[f"model.layers.{index}.{modules.get(owner, owner)}.{kind}"] = variable
    if odd := found.keys() ^ checkpoint_shapes(spec).keys():
        raise UserError(
            f"This KerasHub lays out {min(odd)} in a way that we don't know. Install keras-hub 0.32."
        )
    return found
