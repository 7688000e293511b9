"""SmolLM3: Llama with no position embedding on every fourth layer."""

from kithara_lite.models.families import common
from kithara_lite.models.rope_config import Rope
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import ModelSpec

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16,
    "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6,
    "no_rope_layer_interval": 4, "tie_word_embeddings": True,
}  # fmt: skip


def read(settings: Settings) -> ModelSpec:
    depth, interval = common.depth(settings), settings.count("no_rope_layer_interval")
    rotates = settings.get("no_rope_layers")  # despite its name, 1 is a layer with RoPE
    if rotates is None:
        rotates = [(number + 1) % interval != 0 for number in range(depth)]
    if not isinstance(rotates, list) or len(rotates) < depth or any(one not in (0, 1) for one in rotates):
        settings.refuse("no_rope_layers", f"must list 0 or 1 for each of the {depth} layers")
    slides = settings.flag("use_sliding_window") and settings.has("sliding_window")
    windows = common.windows(settings, lambda number: slides and not rotates[number])
    if any(windows) and not slides:
        settings.refuse("use_sliding_window", "layer_types has sliding layers")
    still = Rope((0.0,) * (common.head_size(settings) // 2))  # so that all layers share one program
    usual = common.ropes(settings, windows)
    ropes = [rope if rotates[number] else still for number, rope in enumerate(usual)]
    mlp = common.mlp(settings, has_bias=settings.flag("mlp_bias"))
    layer = common.layer(common.attention(settings), mlp, common.norm(settings))
    return common.model(settings, layer, layer_windows=windows, layer_ropes=ropes)


FAMILY = common.Family("SmolLM3ForCausalLM", DEFAULTS, read, leftovers=("max_window_layers",))
