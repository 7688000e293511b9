"""Granite 3 MoE: Granite with experts in place of each MLP."""

from kithara_lite.models.families import common, granite
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import ModelSpec

DEFAULTS = granite.DEFAULTS | {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.001,
}
_PUBLISHED = {
    "moe.experts.gate_up_proj": "moe.input_linear.weight",
    "moe.experts.down_proj": "moe.output_linear.weight",
    "moe.router.weight": "moe.router.layer.weight",
}


def read(settings: Settings) -> ModelSpec:
    mlp = common.sparse_mlp(settings, router_name="router")
    return granite.around(settings, mlp, "block_sparse_moe", router_loss=common.router_loss(settings))


FAMILY = common.Family("GraniteMoeForCausalLM", DEFAULTS, read, renamed=_PUBLISHED)
