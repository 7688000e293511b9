"""The model families: for each, a table that turns its config.json into a ModelSpec."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kithara_lite.errors import UserError
from kithara_lite.models import rope_config
from kithara_lite.models.rope_config import FULL, SLIDING
from kithara_lite.models.settings import Settings
from kithara_lite.models.spec import LayerKind, ModelSpec

_MOST_LAYERS = 4096
_LARGEST_HEAD = 16384
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

# Keys that say nothing about the function from tokens to logits. Any other that is switched on is refused.
_BOOKKEEPING = (
    "_*", "*_version", "*_token_id", "*dtype", "*name_or_path", "unsloth*", "transformers.js_config",
    "is_llama_config", "initializer_range", "pretraining_tp", "gradient_checkpointing", "use_cache",
    "cache_implementation", "attn_implementation", "output_attentions", "output_hidden_states", "return_dict",
    "id2label", "label2id", "is_decoder", "tokenizer_class", "max_sequence_length", "seq_length",
    "*max_length", "do_sample", "temperature", "top_k", "top_p", "typical_p", "*_penalty", "num_beam*",
    "num_return_sequences",
)  # fmt: skip


class UnknownFamily(UserError):
    """The model may be sound, but it is none of the families that the decoder implements."""


@dataclass(frozen=True)
class Family:
    architecture: str  # the transformers class
    defaults: dict[str, Any]  # what transformers assumes for a key that config.json leaves out
    switches: Callable[[Settings], dict[str, Any]]  # the ModelSpec fields that the family sets
    layer_types: Callable[[Settings, int], list[str]] = lambda settings, depth: [FULL] * depth
    local_rope: bool = False  # sliding layers have a RoPE of their own
    leftovers: tuple[str, ...] = ()  # keys in published configs that repeat another key


def _llama(settings: Settings) -> dict[str, Any]:
    return _attention_bias(settings) | {"mlp_bias": settings.flag("mlp_bias")}


def _gemma(settings: Settings) -> dict[str, Any]:
    # The first Gemma configs say "gelu", though the models were trained with its tanh form.
    meant = {"activation": "gelu_tanh"} if settings.get("hidden_act") == "gelu" else {}
    return _any_gemma(settings) | meant


def _gemma2(settings: Settings) -> dict[str, Any]:
    return _later_gemma(settings) | {"attention_cap": settings.optional_number("attn_logit_softcapping")}


def _any_gemma(settings: Settings) -> dict[str, Any]:
    scale = math.sqrt(settings.count("hidden_size"))
    return _attention_bias(settings) | {"norm_offset": 1.0, "embedding_scale": scale}


def _later_gemma(settings: Settings) -> dict[str, Any]:
    return _any_gemma(settings) | {
        "activation": _ACTIVATIONS[settings.choice("hidden_activation", _ACTIVATIONS)],
        "query_scale": settings.number("query_pre_attn_scalar") ** -0.5,
        "logit_cap": settings.optional_number("final_logit_softcapping"),
        "post_norms": True,
    }


def _attention_bias(settings: Settings) -> dict[str, Any]:
    return {"qkv_bias": settings.flag("attention_bias"), "output_bias": settings.flag("attention_bias")}


def _mistral_layers(settings: Settings, depth: int) -> list[str]:
    return [FULL if settings.get("sliding_window") is None else SLIDING] * depth


def _qwen_layers(settings: Settings, depth: int) -> list[str]:
    first = settings.count("max_window_layers", least=0)
    enabled, window = settings.flag("use_sliding_window"), settings.get("sliding_window")
    slides = enabled and window is not None
    types = _listed(settings, [SLIDING if slides and index >= first else FULL for index in range(depth)])
    if SLIDING in types and not enabled:
        settings.refuse("use_sliding_window", "layer_types has sliding layers")
    return types


def _gemma_layers(settings: Settings, depth: int, period: int) -> list[str]:
    settings.get("sliding_window")  # a known key, even where no layer slides
    return _listed(settings, [SLIDING if (index + 1) % period else FULL for index in range(depth)])


def _listed(settings: Settings, usual: list[str]) -> list[str]:
    types = usual if settings.get("layer_types") is None else settings.get("layer_types")
    if (
        not isinstance(types, list)
        or len(types) != len(usual)
        or any(t not in (FULL, SLIDING) for t in types)
    ):
        settings.refuse("layer_types", f"must list {FULL} or {SLIDING} for each of the {len(usual)} layers")
    return types


_LLAMA = {
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "max_position_embeddings": 2048, "hidden_act": "silu", "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}  # fmt: skip
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
    "sliding_window": 4096,
}  # fmt: skip
_QWEN = _LLAMA | {
    "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
    "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28,
}  # fmt: skip
_GEMMA = _LLAMA | {
    "vocab_size": 256000, "hidden_size": 3072, "intermediate_size": 24576, "num_hidden_layers": 28,
    "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 256, "max_position_embeddings": 8192,
    "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True,
}  # fmt: skip
_LATER_GEMMA = _GEMMA | {
    "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
    "num_key_value_heads": 4, "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}  # fmt: skip
_GEMMA2 = _LATER_GEMMA | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_GEMMA3 = _LATER_GEMMA | {
    "vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
    "sliding_window_pattern": 6,
}  # fmt: skip

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _LLAMA, _llama),
    "mistral": Family("MistralForCausalLM", _MISTRAL, lambda settings: {}, _mistral_layers),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, lambda settings: {"qkv_bias": True}, _qwen_layers),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _QWEN | {"head_dim": 128},
        lambda settings: _attention_bias(settings) | {"qk_norm": True},
        _qwen_layers,
    ),
    "gemma": Family("GemmaForCausalLM", _GEMMA, _gemma, leftovers=("hidden_activation",)),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        _GEMMA2,
        _gemma2,
        lambda settings, depth: _gemma_layers(settings, depth, period=2),
        leftovers=("sliding_window_size",),
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        _GEMMA3,
        lambda settings: _later_gemma(settings) | {"qk_norm": True},
        lambda settings, depth: _gemma_layers(settings, depth, settings.count("sliding_window_pattern")),
        local_rope=True,
    ),
}


def spec_from_config(config: dict[str, Any]) -> ModelSpec:
    """The decoder that transformers builds from this config.json. Refuses what the decoder would ignore."""
    family, settings = _family_and_settings(config)
    hidden_size, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    head_size = settings.count("head_dim", hidden_size // heads, most=_LARGEST_HEAD)
    if heads % kv_heads:
        settings.refuse("num_key_value_heads", f"must divide num_attention_heads, which is {heads}")
    if head_size % 2:
        raise UserError(f"head_dim is {head_size}, but RoPE needs an even number.")
    fields = {
        "family": settings.get("model_type"),
        "vocab_size": settings.count("vocab_size"),
        "hidden_size": hidden_size,
        "mlp_size": settings.count("intermediate_size"),
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": head_size,
        "layers": _layers(family, settings, head_size),
        "max_positions": settings.count("max_position_embeddings"),
        "activation": _ACTIVATIONS[settings.choice("hidden_act", _ACTIVATIONS)],
        "norm_eps": settings.number("rms_norm_eps"),
        "query_scale": head_size**-0.5,
        "tied": settings.flag("tie_word_embeddings"),
    } | family.switches(settings)
    if settings.get("is_causal") not in (None, True):
        settings.refuse("is_causal", "the decoder is causal")
    if settings.get("quantization_config"):
        raise UserError(
            "quantization_config is set, and quantized checkpoints can't be read. "
            "Give the unquantized model, and set model.quantize to hold it in 8 or 4 bits."
        )
    for key in settings.unread(_BOOKKEEPING + family.leftovers):
        settings.refuse(
            key,
            f"the {fields['family']} decoder has no such option. "
            "If the model does without it, remove the key in a local copy of the model",
        )
    return ModelSpec(**fields)


def has_vision_tower(config: dict[str, Any]) -> bool:
    """Gemma 3 from 4B up wraps its text model, which is the part that we train."""
    return config.get("model_type") == "gemma3"


def portable_config(config: dict[str, Any]) -> dict[str, Any]:
    """The text model's config.json, with the keys that transformers 4 and 5 and vLLM each need."""
    family, settings = _family_and_settings(config)
    parameters = rope_config.rope_parameters(settings, family.local_rope)
    portable = _text_config(config) | rope_config.version_4_spelling(parameters, family.local_rope)
    if family.local_rope and "_sliding_window_pattern" in portable and settings.has("layer_types"):
        portable.setdefault("sliding_window_pattern", portable["_sliding_window_pattern"])
    if portable["model_type"] == "gemma2":  # vLLM 0.10 wants both names; transformers writes one
        portable["hidden_act"] = settings.get("hidden_activation")
    tied = settings.flag("tie_word_embeddings")
    return portable | {"architectures": [family.architecture], "tie_word_embeddings": tied}


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    if not has_vision_tower(config):
        return config
    shared = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "quantization_config")
    outer = {key: config[key] for key in shared if config.get(key) is not None}
    inner = Settings(config, {}).mapping("text_config")
    return inner | outer | {"model_type": "gemma3_text", "architectures": None}


def _family_and_settings(config: dict[str, Any]) -> tuple[Family, Settings]:
    config = _text_config(config)
    model_type, classes = config.get("model_type"), config.get("architectures")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        named = f" ({classes[0]})" if isinstance(classes, list) and classes else ""
        raise UnknownFamily(
            f"model_type {model_type!r}{named} is not a supported architecture. "
            f"The families are {', '.join(FAMILIES)}."
        )
    family = FAMILIES[model_type]
    settings = Settings(config, family.defaults)
    if settings.get("architectures") not in (None, [], [family.architecture]):
        settings.refuse("architectures", f"the only supported {model_type} model is {family.architecture}")
    return family, settings


def _layers(family: Family, settings: Settings, head_size: int) -> tuple[LayerKind, ...]:
    max_positions = settings.count("max_position_embeddings")
    ropes = {
        layer_type: rope_config.build_rope(parameters, head_size, max_positions)
        for layer_type, parameters in rope_config.rope_parameters(settings, family.local_rope).items()
    }
    return tuple(
        LayerKind(ropes[layer_type], settings.count("sliding_window") if layer_type == SLIDING else None)
        for layer_type in family.layer_types(settings, settings.count("num_hidden_layers", most=_MOST_LAYERS))
    )
