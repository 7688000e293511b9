"""Rematerialisation (activation checkpointing): what each level of `model.remat` saves of a layer."""

from collections.abc import Callable

import jax
from jax.ad_checkpoint import checkpoint_name

from kithara_lite.models.blocks.experts import Experts
from kithara_lite.models.spec import ModelSpec

NARROW = 3072  # the largest hidden size that counts as narrow

# Names given in models/blocks/ and the attention kernels, by work saved for each byte kept.
_ORDER = ("lora", "attention", "qkv", "residual", "gate", "up")
KEPT: dict[str, tuple[str, ...]] = {
    "auto": (),  # until the planner has chosen; a forward pass alone keeps nothing anyway
    "full": (),
    "attention": _ORDER[:2],
    "qkv": _ORDER[:3],
    "residual": _ORDER[:4],
    "gate": _ORDER[:5],
    "matmuls": _ORDER,
}


def unrolls(setting: str | bool, spec: ModelSpec, level: str, platform: str) -> bool:
    """A scan copies each kept array into a stack and out again. The narrower the model, the more that costs
    beside its matrix products: a sixth of the step for Gemma 2 2B. Unrolling triples its compile time."""
    if isinstance(setting, bool):
        return setting
    if spec.blocks(Experts):  # unrolling cuts every layer's weights from their stacks, and these are large
        return False
    keeps_much = level == "none" or "residual" in KEPT[level]
    return platform == "tpu" and keeps_much and spec.hidden_size <= NARROW and len(spec.layers) <= 36


def rematerialised(layer: Callable, level: str, offload_input: bool, in_scan: bool) -> Callable:
    """Wrap `layer(x, ...)` so that the backward pass recomputes all that the level doesn't save."""
    if level == "none":
        return layer
    policy = jax.checkpoint_policies.save_only_these_names(*KEPT[level])
    if offload_input:
        policy = jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=KEPT[level],
            names_which_can_be_offloaded=["input"],
            offload_src="device",
            offload_dst="pinned_host",
        )
    # Outside a scan, only a barrier stops XLA from merging the recomputation with the forward pass.
    return jax.checkpoint(
        lambda x, *rest: layer(checkpoint_name(x, "input"), *rest), policy=policy, prevent_cse=not in_scan
    )
