"""Mixtral: Mistral with experts in place of each MLP."""

from kithara_lite.models.families import common, mistral
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import ModelSpec

DEFAULTS = mistral.DEFAULTS | {
    "sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8,
    "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001,
}  # fmt: skip


def read(settings: Settings) -> ModelSpec:
    layer = common.layer(common.attention(settings, None), common.sparse_mlp(settings), common.norm(settings))
    windows = common.same_windows(settings)
    return common.model(settings, layer, layer_windows=windows, router_loss=common.router_loss(settings))


FAMILY = common.Family(
    "MixtralForCausalLM",
    DEFAULTS,
    read,
    renamed={".mlp.": ".block_sparse_moe."},
    expert_names=("w1", "w3", "w2"),
)
