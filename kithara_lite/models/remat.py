"""What each level of `model.remat` keeps of a layer's forward pass. The rest is computed again."""

from collections.abc import Callable

import jax
from jax.ad_checkpoint import checkpoint_name

# Names given in models/layers.py and the attention kernels, by work saved for each byte kept.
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


def rematerialised(
    layer: Callable[..., jax.Array], level: str, offload_input: bool
) -> Callable[..., jax.Array]:
    """Wrap `layer(x, ...)`, for use inside a scan."""
    if level == "none":
        return layer
    if not offload_input:
        policy = jax.checkpoint_policies.save_only_these_names(*KEPT[level])
        return jax.checkpoint(layer, policy=policy, prevent_cse=False)
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=KEPT[level],
        names_which_can_be_offloaded=["input"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    return jax.checkpoint(
        lambda x, *rest: layer(checkpoint_name(x, "input"), *rest), policy=policy, prevent_cse=False
    )
