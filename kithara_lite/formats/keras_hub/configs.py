"""A KerasHub backbone's arguments as a Hugging Face config, and back. Needs no KerasHub.

The reference is what KerasHub 0.32 computes, which in places isn't what its arguments say.
"""

from collections.abc import Callable
from typing import Any

from kithara_lite.console import warn
from kithara_lite.errors import UserError
from kithara_lite.models import rope_config
from kithara_lite.models.families import UnknownFamily, portable_config, spec_from_config
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import ModelSpec
from kithara_lite.models.stored import flat_fields

_SIZES = {
    "vocabulary_size": "vocab_size",
    "hidden_dim": "hidden_size",
    "intermediate_dim": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_query_heads": "num_attention_heads",
    "num_key_value_heads": "num_key_value_heads",
}
_LLAMA3_ROPE = {
    "rope_frequency_adjustment_factor": "factor",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_pretraining_sequence_length": "original_max_position_embeddings",
}
_DEFAULTS = {"layer_norm_epsilon": 1e-6, "rope_max_wavelength": 10000, "query_head_dim_normalize": True}
_HARMLESS = ("name", "trainable", "image_size", "sliding_window_size")
_QWEN_CONTEXT = 32768

# What to look at in config.json when one of `flat_fields` can't be expressed.
_CONFIG_KEYS = {
    "head_size": "head_dim",
    "activation": "activation function",
    "norm_eps": "rms_norm_eps",
    "query_scale": "query_pre_attn_scalar",
    "tied": "tie_word_embeddings",
    "qkv_bias": "attention_bias",
    "output_bias": "attention_bias",
}


def is_preset(config: dict[str, Any]) -> bool:
    return "registered_name" in config and "model_type" not in config


def hugging_face_config(preset: dict[str, Any]) -> dict[str, Any]:
    """The config.json of the model that a preset's config.json describes."""
    backbone = str(preset.get("class_name"))
    if backbone not in _READERS:
        raise UnknownFamily(f"{backbone} is not a supported architecture. These are: {', '.join(_READERS)}.")
    reader, defaults = _READERS[backbone]
    arguments = Settings(Settings(preset, {}).mapping("config"), _DEFAULTS | defaults)
    if "quantized" in str(arguments.get("dtype")).lower():
        raise UserError("the preset is quantized. Give the unquantized one, and set model.quantize.")
    sizes = {key: arguments.count(name) for name, key in _SIZES.items()}
    config = sizes | {"rms_norm_eps": arguments.number("layer_norm_epsilon")} | reader(arguments, sizes)
    arguments.refuse_unread("the decoder has no such option", _HARMLESS)
    return config


def backbone_arguments(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The backbone class and arguments for this model. Refuses a model that they can't express."""
    config, spec = portable_config(config), spec_from_config(config)
    if spec.family not in _WRITERS:
        raise UserError(
            f"A {spec.family} model can't be written as a KerasHub preset; these can: {', '.join(_WRITERS)}. "
            "Export it with --format merged instead."
        )
    backbone, writer = _WRITERS[spec.family]
    model = flat_fields(spec) | {"depth": len(spec.layers), "window": max(n.window or 0 for n in spec.layers)}
    sizes = (model[key] for key in ("vocab_size", "hidden_size", "mlp_size", "depth", "heads", "kv_heads"))
    arguments = dict(zip(_SIZES, sizes, strict=True)) | writer(model, config)
    expressed = spec_from_config(hugging_face_config({"class_name": backbone, "config": arguments}))
    if lost := _differences(spec, expressed):
        raise UserError(
            f"KerasHub's {backbone} can't express this model's {', '.join(lost)}, and would be another "
            "model. Export it with --format merged instead."
        )
    return backbone, arguments


def _differences(ours: ModelSpec, theirs: ModelSpec) -> list[str]:
    names = [name for name, value in flat_fields(ours).items() if value != flat_fields(theirs)[name]]
    if "head_size" in names:
        return [_CONFIG_KEYS["head_size"]]  # the query scale and RoPE only follow from it
    lost = [_CONFIG_KEYS.get(name, name) for name in names if name != "max_positions"]
    for part, key in (("window", "sliding_window"), ("rope", "RoPE (rope_theta, rope_scaling)")):
        if [getattr(one, part) for one in ours.layers] != [getattr(one, part) for one in theirs.layers]:
            lost.append(key)
    return list(dict.fromkeys(lost))


def _linear_scaling(factor: float) -> dict[str, Any] | None:
    return None if factor == 1 else {"rope_type": "linear", "factor": factor}


def _linear_factor(config: dict[str, Any]) -> float:
    scaling = config["rope_scaling"] or {}
    return scaling["factor"] if scaling.get("rope_type") == "linear" else 1.0


def _read_rope(arguments: Settings) -> dict[str, Any]:
    scaling = _linear_scaling(arguments.number("rope_scaling_factor", 1))
    return {"rope_theta": arguments.number("rope_max_wavelength"), "rope_scaling": scaling}


def _read_llama(arguments: Settings, sizes: dict[str, int]) -> dict[str, Any]:
    config = _read_rope(arguments) | {"model_type": "llama", "max_position_embeddings": 8192}
    if arguments.number("rope_position_scaling_factor", 1) != 1:
        arguments.refuse("rope_position_scaling_factor", "KerasHub ignores it, so what was meant is unclear")
    if any(arguments.has(name) for name in _LLAMA3_ROPE):
        scaling = {key: arguments.get(name) for name, key in _LLAMA3_ROPE.items()}
        config |= {"rope_scaling": {"rope_type": "llama3"} | scaling, "max_position_embeddings": 131072}
    return config | {"tie_word_embeddings": arguments.flag("tie_word_embeddings")}


def _read_mistral(arguments: Settings, sizes: dict[str, int]) -> dict[str, Any]:
    config = {key: arguments.get(key) for key in ("sliding_window", "head_dim")}
    return config | _read_rope(arguments) | {"model_type": "mistral", "max_position_embeddings": 32768}


def _read_qwen(arguments: Settings, sizes: dict[str, int]) -> dict[str, Any]:
    window = arguments.flag("use_sliding_window_attention") and arguments.get("sliding_window_size")
    if window and arguments.count("sliding_window_size") < _QWEN_CONTEXT:
        warn(
            f"KerasHub on JAX never applies this preset's sliding_window_size of {window}, so neither do we."
        )
    config = {"model_type": "qwen2", "tie_word_embeddings": arguments.flag("tie_word_embeddings")}
    return config | _read_rope(arguments)


def _read_qwen3(arguments: Settings, sizes: dict[str, int]) -> dict[str, Any]:
    return _read_qwen(arguments, sizes) | {"model_type": "qwen3", "head_dim": arguments.count("head_dim")}


def _read_any_gemma(arguments: Settings, sizes: dict[str, int]) -> dict[str, Any]:
    if arguments.number("layer_norm_epsilon") != 1e-6:
        arguments.refuse("layer_norm_epsilon", "KerasHub's Gemma uses it in the last norm only")
    head, width = arguments.count("head_dim"), sizes["hidden_size"] // sizes["num_attention_heads"]
    if not arguments.flag("query_head_dim_normalize") and head != width:
        warn(
            f"KerasHub ignores this preset's query_head_dim_normalize and scales queries by {head}, so we do "
            f"too. If the model was trained with {width}, as the 27B ones were, load it from Hugging Face."
        )
    return {"model_type": "gemma", "head_dim": head}


def _read_later_gemma(arguments: Settings, sizes: dict[str, int]) -> dict[str, Any]:
    for key in ("use_post_attention_norm", "use_post_ffw_norm"):
        if not arguments.flag(key):
            arguments.refuse(key, "Gemma 2 and 3 have both post-norms")
    config = _read_any_gemma(arguments, sizes) | {
        "query_pre_attn_scalar": arguments.count("head_dim"),
        "attn_logit_softcapping": arguments.get("attention_logit_soft_cap"),
        "final_logit_softcapping": arguments.get("final_logit_soft_cap"),
        "sliding_window": arguments.get("sliding_window_size"),
    }
    if not arguments.flag("use_sliding_window_attention"):
        config["layer_types"] = [rope_config.FULL] * sizes["num_hidden_layers"]
    return config


def _read_gemma(arguments: Settings, sizes: dict[str, int]) -> dict[str, Any]:
    """One backbone serves Gemma and Gemma 2. Its intermediate_dim counts both halves of the MLP."""
    config = {"intermediate_size": sizes["intermediate_size"] // 2}
    if arguments.flag("use_post_attention_norm") or arguments.flag("use_post_ffw_norm"):
        return config | _read_later_gemma(arguments, sizes) | {"model_type": "gemma2"}
    return config | _read_any_gemma(arguments, sizes)


def _read_gemma3(arguments: Settings, sizes: dict[str, int]) -> dict[str, Any]:
    if not arguments.flag("use_query_key_norm"):
        arguments.refuse("use_query_key_norm", "Gemma 3 has those norms")
    if arguments.number("local_rope_scaling_factor", 1) != 1:
        arguments.refuse("local_rope_scaling_factor", "Gemma 3 scales only its global layers")
    if arguments.get("vision_encoder"):
        warn("This preset also reads images. Only its text model is loaded, trained and exported.")
    scaling = _linear_scaling(arguments.number("global_rope_scaling_factor", 1))
    return _read_later_gemma(arguments, sizes) | {"model_type": "gemma3_text", "rope_scaling": scaling}


def _write_rope(model: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    return {"layer_norm_epsilon": model["norm_eps"], "rope_max_wavelength": config["rope_theta"]}


def _write_llama(model: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    arguments, scaling = _write_rope(model, config), config["rope_scaling"] or {}
    if scaling.get("rope_type") == "llama3":
        arguments |= {name: scaling[key] for name, key in _LLAMA3_ROPE.items()}
    return arguments | {"tie_word_embeddings": model["tied"]}


def _write_mistral(model: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    arguments = {"sliding_window": model["window"] or None, "head_dim": model["head_size"]}
    return arguments | _write_rope(model, config) | {"rope_scaling_factor": _linear_factor(config)}


def _write_qwen(model: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    arguments = _write_rope(model, config) | {"rope_scaling_factor": _linear_factor(config)}
    if model["qk_norm"]:
        arguments |= {"head_dim": model["head_size"], "sliding_window_size": None}
    return arguments | {"tie_word_embeddings": model["tied"]}


def _write_gemma(model: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    return {
        "head_dim": model["head_size"],
        "intermediate_dim": 2 * model["mlp_size"],
        "use_post_attention_norm": model["post_norms"],
        "use_post_ffw_norm": model["post_norms"],
        "attention_logit_soft_cap": model["attention_cap"],
        "final_logit_soft_cap": model["logit_cap"],
        "use_sliding_window_attention": model["window"] > 0,
        "sliding_window_size": model["window"] or 4096,
    }


def _write_gemma3(model: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    return _write_gemma(model, config) | {
        "intermediate_dim": model["mlp_size"],
        "global_rope_scaling_factor": _linear_factor(config),
        "image_size": None,
    }


# For each backbone, its reader and the defaults of its arguments.
_READERS: dict[str, tuple[Callable[[Settings, dict[str, int]], dict[str, Any]], dict[str, Any]]] = {
    "LlamaBackbone": (_read_llama, {}),
    "Llama3Backbone": (_read_llama, {}),
    "MistralBackbone": (_read_mistral, {"sliding_window": 512}),
    "QwenBackbone": (_read_qwen, {"tie_word_embeddings": True}),
    "Qwen3Backbone": (_read_qwen3, {"tie_word_embeddings": True, "use_sliding_window_attention": True}),
    "GemmaBackbone": (_read_gemma, {"sliding_window_size": 4096}),
    "Gemma3Backbone": (_read_gemma3, {"sliding_window_size": 1024, "use_query_key_norm": True}),
}
_WRITERS: dict[str, tuple[str, Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]]]] = {
    "llama": ("LlamaBackbone", _write_llama),
    "mistral": ("MistralBackbone", _write_mistral),
    "qwen2": ("QwenBackbone", _write_qwen),
    "qwen3": ("Qwen3Backbone", _write_qwen),
    "gemma": ("GemmaBackbone", _write_gemma),
    "gemma2": ("GemmaBackbone", _write_gemma),
    "gemma3_text": ("Gemma3Backbone", _write_gemma3),
}
