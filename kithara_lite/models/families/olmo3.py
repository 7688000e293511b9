"""OLMo 3: norms after each block, and on all heads' queries and keys. Only full layers scale their RoPE."""

from functools import partial

from kithara_lite.models.blocks.layer import Branch, Layer
from kithara_lite.models.families import common
from kithara_lite.models.rope_config import version_4_spelling
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import ModelSpec

# No config has this key: transformers 5 gives `rope_theta` to the full layers, and the others its default.
LOCAL_BASE = "_sliding_rope_theta"
DEFAULTS = common.DEFAULTS | {
    "vocab_size": 50304, "rms_norm_eps": 1e-5, "rope_theta": 5e5, LOCAL_BASE: 5e5, "sliding_window": 4096,
}  # fmt: skip


def read(settings: Settings) -> ModelSpec:
    norm, windows = common.norm(settings), common.windows(settings, lambda number: (number + 1) % 4)
    attention = common.attention(settings, qk_norm=norm, norm_spans_heads=True)
    first = Branch("self_attn", attention, None, "post_attention_layernorm")
    layer = Layer((first, Branch("mlp", common.mlp(settings), None, "post_feedforward_layernorm")), norm)
    ropes = common.ropes(settings, windows, local_base=LOCAL_BASE)
    return common.model(settings, layer, layer_windows=windows, layer_ropes=ropes)


_EXPORTED = partial(version_4_spelling, local_base=LOCAL_BASE)
FAMILY = common.Family("Olmo3ForCausalLM", DEFAULTS, read, exported=_EXPORTED)
