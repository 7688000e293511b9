"""A tiny vision-language model of each family, with its processor. Its constants differ from the defaults."""

import itertools
import json

import numpy as np
import PIL.Image

from kithara_lite.formats.random_model import write_random_model
from tests.support.tiny_models import TINY_CONFIGS

_IDEFICS3 = {
    "text_config": TINY_CONFIGS["llama"] | {"vocab_size": 320, "num_hidden_layers": 2},
    "vision_config": {
        "hidden_size": 24,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 24,
        "patch_size": 4,
        "hidden_act": "gelu",
        "layer_norm_eps": 2e-2,
    },
    "scale_factor": 3,
    "pad_token_id": 128002,
    "image_token_id": 261,
}
_GEMMA3 = {
    "text_config": TINY_CONFIGS["gemma3_text"]  # transformers' whole model has no soft cap
    | {"num_hidden_layers": 2, "sliding_window_pattern": 2, "final_logit_softcapping": None},
    "vision_config": _IDEFICS3["vision_config"] | {"vision_use_head": False},
    "mm_tokens_per_image": 9,
    "image_token_index": 261,
    "boi_token_index": 262,
    "eoi_token_index": 263,
}
_GEMMA4_TEXT = {  # a sliding layer and a full one, in one stack
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 16,
    "num_kv_shared_layers": 0,
    "use_bidirectional_attention": "vision",
    "pad_token_id": 270,
}
_GEMMA4_TOKENS = {"image_token_id": 261, "boi_token_id": 262, "eoi_token_id": 263}
_GEMMA4 = {
    "text_config": TINY_CONFIGS["gemma4_text"] | _GEMMA4_TEXT,
    "vision_config": {
        "hidden_size": 20,
        "intermediate_size": 36,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 12,
        "hidden_activation": "silu",
        "rms_norm_eps": 2e-2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 30.0},
        "patch_size": 3,
        "pooling_kernel_size": 2,
        "position_embedding_size": 140,
        "use_clipped_linears": True,
        "standardize": True,
    },
}
_GEMMA4_UNIFIED = {
    "text_config": TINY_CONFIGS["gemma4_unified_text"]
    | _GEMMA4_TEXT
    | {"attention_k_eq_v": False, "num_global_key_value_heads": None, "sliding_window": 72},
    "vision_config": {
        "patch_size": 3,
        "pooling_kernel_size": 2,
        "mm_embed_dim": 20,
        "output_proj_dims": 20,
        "mm_posemb_size": 70,
        "rms_norm_eps": 2e-2,
    },
}
_QWEN = {
    "vision_config": {
        "depth": 2,
        "hidden_size": 24,
        "intermediate_size": 40,
        "num_heads": 3,
        "hidden_act": "silu",
        "patch_size": 2,
        "temporal_patch_size": 3,
        "spatial_merge_size": 3,
        "num_position_embeddings": 26,
        "out_hidden_size": 48,
        "rope_parameters": {"rope_type": "axial", "rope_theta": 40.0},
    },
    "image_token_id": 261,
    "vision_start_token_id": 262,
    "vision_end_token_id": 263,
}
_QWEN_TEXTS = {
    "qwen3_5": TINY_CONFIGS["qwen3_5_text"] | {"num_hidden_layers": 2},
    **{name: TINY_CONFIGS[f"{name}_text"] for name in ("qwen3_5_moe", "qwen4", "qwen4_moe")},
}
_WHOLES = {
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3 | {"scale_factor": 2},
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4 | _GEMMA4_TOKENS,
    "gemma4_unified": _GEMMA4_UNIFIED | _GEMMA4_TOKENS,
    **{name: _QWEN | {"text_config": text} for name, text in _QWEN_TEXTS.items()},
}
# Each model type's whole config.json.
VISION_CONFIGS = {name: {"model_type": name} | whole for name, whole in _WHOLES.items()}

# Its special tokens, whose ids start at 261.
TOKENS = {
    "idefics3": [
        *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
        *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    ],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    **{name: ["<|image|>", "<|image>", "<image|>"] for name in ("gemma4", "gemma4_unified")},
    **{name: ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"] for name in _QWEN_TEXTS},
}
TOKENS["smolvlm"] = TOKENS["idefics3"]


def _gemma_tokens(model_type):
    return dict(zip(("image_token", "boi_token", "eoi_token"), TOKENS[model_type], strict=True))


_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}

# The files of its processor.
PROCESSORS = {
    **{
        kind.lower(): {
            "processor_config.json": {"processor_class": f"{kind}Processor", "image_seq_len": tokens},
            "preprocessor_config.json": {
                "image_processor_type": f"{kind}ImageProcessor",
                "processor_class": f"{kind}Processor",
                "size": {"longest_edge": 48},
                "max_image_size": {"longest_edge": 24},
                **_COLOURS,
            },
        }
        for kind, tokens in (("Idefics3", 4), ("SmolVLM", 9))
    },
    "gemma3": {
        "tokenizer_config.json": {"extra_special_tokens": _gemma_tokens("gemma3")},
        "processor_config.json": {"processor_class": "Gemma3Processor", "image_seq_length": 9},
        "preprocessor_config.json": {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 24, "width": 24},
            **_COLOURS,
        },
    },
    **{
        name: {
            "tokenizer_config.json": {"extra_special_tokens": _gemma_tokens(name)},
            "preprocessor_config.json": {
                "image_processor_type": f"{kind}ImageProcessor",
                "patch_size": 3,
                "pooling_kernel_size": 2,
                "max_soft_tokens": 70,
            },
        }
        for name, kind in (("gemma4", "Gemma4"), ("gemma4_unified", "Gemma4Unified"))
    },
    **{
        name: {
            "preprocessor_config.json": {
                "image_processor_type": "Qwen2VLImageProcessor",
                "patch_size": 2,
                "temporal_patch_size": 3,
                "merge_size": 3,
                "size": {"shortest_edge": 72, "longest_edge": 900},
                **_COLOURS,
            },
        }
        for name in _QWEN_TEXTS
    },
}

# What its chat template writes for an image.
MARKS = {
    "idefics3": "<image>",
    "smolvlm": "<image>",
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
    "gemma4_unified": "<|image|>",
}
MARKS |= dict.fromkeys(_QWEN_TEXTS, "<|vision_start|><|image_pad|><|vision_end|>")
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}{{ 'MARK' if part['type'] == 'image' else part['text'] }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def tiny_vision_model(folder, model_type="idefics3", seed=0, **config_changes):
    """Write the family's tiny model to `folder`, and return that as a Path."""
    config = VISION_CONFIGS[model_type] | config_changes
    folder = write_random_model(folder, config, seed, gain=1.3, jitter=0.2, tokens=TOKENS[model_type])
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("MARK", MARKS[model_type]))
    for name, content in PROCESSORS[model_type].items():  # added to a file that is there, as the tokenizer's
        there = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
        (folder / name).write_text(json.dumps(there | content))
    return folder


def picture(seed, width=30, height=20):
    """Coloured noise, as a PIL image."""
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def asked(pictures, question, answer):
    """A row of one exchange, with its images before the question."""
    parts = [*({"type": "image", "image": one} for one in pictures), {"type": "text", "text": question}]
    said = {"user": parts, "assistant": [{"type": "text", "text": answer}]}
    return {"messages": [{"role": role, "content": content} for role, content in said.items()]}


def write_rows(folder, rows, name="rows"):
    """Write rows as JSON Lines, with each PIL image in them as a file beside it, and return its path."""
    numbers = itertools.count()

    def saved(image):
        image.save(folder / (file := f"{name}-{next(numbers)}.png"))
        return file

    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row, default=saved) + "\n" for row in rows))
    return str(folder / f"{name}.jsonl")
