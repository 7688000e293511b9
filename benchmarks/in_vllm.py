"""Serve each family's adapter and merged export with vLLM, and compare its log-probabilities with ours.

    python -m benchmarks.in_vllm write runs/vllm [FAMILY ...]   # where kithara_lite is installed
    python -m benchmarks.in_vllm check runs/vllm [FAMILY ...]   # where vLLM is: it pins its own torch

The models are tiny and random, and so are their adapters. The text is longer than their windows. A model that
sees is asked in its chat template, about an image, and its merged export has a trained tower too.
"""

import argparse
import base64
import itertools
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np

TOLERANCES = {"float32": 1e-4, "bfloat16": 0.1}
WAYS = ("merged", "adapter")
TEXT = "Count to 7: 1 2 3 4 5 6 7"
SIZES = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
}
_WINDOW = {"sliding_window": 8}
_ALTERNATING = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_DELTA_NET = {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_PER_LAYER = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
_GEMMA4_LARGE = _ALTERNATING | {
    "global_head_dim": 64,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
_GEMMA4_EXPERTS = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "enable_moe_block": True}
_GEMMA4_EXPERTS |= {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
CHANGES = {
    "llama": {},
    "mistral": _WINDOW,
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma": {},
    "gemma2": _ALTERNATING | {"query_pre_attn_scalar": 20},
    "gemma3_text": _ALTERNATING | {"query_pre_attn_scalar": 20},
    "granite": {"attention_multiplier": 0.2, "residual_multiplier": 0.7},
    "smollm3": {"no_rope_layer_interval": 2},
    "phi3": {},
    "olmo3": _ALTERNATING,
    "ministral3": {},
    "mixtral": _EXPERTS,
    "qwen3_moe": _QWEN_EXPERTS,
    "granitemoe": _EXPERTS | {"attention_multiplier": 0.2},
    "gpt_oss": _EXPERTS | _ALTERNATING | {"rope_scaling": _YARN, "rope_theta": 150000.0},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 64},
    "gemma4_text": _ALTERNATING | _PER_LAYER | {"global_head_dim": 64},
    "gemma4_unified_text": _GEMMA4_LARGE,
    "gemma4_moe": _GEMMA4_LARGE | _GEMMA4_EXPERTS,
}
# With every expert picked, rounding can't send a token to another one.
CHANGES["qwen3_5_moe_all"] = CHANGES["qwen3_5_moe_text"] | {
    "model_type": "qwen3_5_moe_text",
    "num_experts_per_tok": 4,
}


# By the whole checkpoint's type: its text model, changes to its tiny tower, `model.processor`, and the size
# of an image that this leaves as it is. vLLM resamples with torchvision, which rounds otherwise than Pillow.
_TOWER = {"hidden_size": 64, "intermediate_size": 96, "hidden_act": "gelu_pytorch_tanh"}
_ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 24}}
_SOFT_TOKENS = {"max_soft_tokens": 140}
_QWEN_TOWER = {"num_heads": 2, "out_hidden_size": 128, "num_position_embeddings": 25, "rope_parameters": None}
_M_ROPE = {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
_BOTH_WAYS = {
    "use_bidirectional_attention": "vision",
    "sliding_window": 160,
}  # an image fits, as it does there
_IN_TEXT = {
    "gemma4": _BOTH_WAYS,
    "gemma4_unified": _BOTH_WAYS,
    "qwen3_5": {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0} | _M_ROPE},
}
SEEING = {
    "idefics3": ("llama", _TOWER, _ONE_TILE, (24, 24)),
    "smolvlm": ("llama", _TOWER, _ONE_TILE, (24, 24)),
    "gemma3": ("gemma3_text", _TOWER, {}, (24, 24)),
    "gemma4": ("gemma4_text", {"default_output_length": 70}, _SOFT_TOKENS, (84, 60)),
    "gemma4_unified": ("gemma4_unified_text", {"num_soft_tokens": 70}, _SOFT_TOKENS, (84, 60)),
    "qwen3_5": ("qwen3_5_text", _TOWER | _QWEN_TOWER, {"max_pixels": 1800}, (48, 36)),
}


def write_seeing_base(folder: Path, family: str) -> Path:
    """With what vLLM expects of a published checkpoint: its tensors' names, and tokens that it looks up."""
    from safetensors.numpy import load_file, save_file
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as CLASSES

    from kithara_lite.formats.source import ModelSource
    from tests.support import tiny_vision

    text, tower, _, size = SEEING[family]
    tower = tiny_vision.VISION_CONFIGS[family]["vision_config"] | tower
    whole = {"text_config": {"model_type": text} | SIZES | CHANGES[text], "vision_config": tower}
    whole["text_config"] |= _IN_TEXT.get(family, {})
    tiny_vision.TOKENS[family] += ["\n" * count for count in range(1, 5)] * (family == "gemma3")
    if family.startswith("gemma4"):
        sounds = {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
        tiny_vision.TOKENS[family] += [*sounds.values(), "<|video|>"]
        tiny_vision.PROCESSORS[family]["tokenizer_config.json"]["extra_special_tokens"] |= sounds
    base = tiny_vision.tiny_vision_model(folder / "base", family, architectures=[CLASSES[family]], **whole)
    tensors, renamed = load_file(file := base / "model.safetensors"), ModelSource(str(base)).vision.renamed
    names = (next((name.replace(*pair) for pair in renamed if pair[0] in name), name) for name in tensors)
    save_file(dict(zip(names, tensors.values(), strict=True)), file)
    tiny_vision.picture(0, *size).save(folder / "image.png")
    return base


def write_base(folder: Path, family: str) -> Path:
    from safetensors.numpy import load_file, save_file

    from kithara_lite.formats.checkpoint import Layout
    from kithara_lite.formats.random_model import write_random_model
    from kithara_lite.models.families import FAMILIES, portable_config

    config = portable_config({"model_type": family} | SIZES | CHANGES[family])
    base = write_random_model(folder / "base", config, jitter=0.2)
    if family == "mixtral":  # vLLM knows only the published names, and an export has those that were read
        layout = Layout(FAMILIES[family].renamed, FAMILIES[family].expert_names)
        tensors = load_file(file := base / "model.safetensors")
        shapes = {name: one.shape for name, one in tensors.items()}
        parts = zip(layout.stored_shapes(shapes), layout.split(tensors.values(), shapes), strict=True)
        save_file(dict(parts), file)
    return base


def asking(folder: Path) -> list[dict]:
    address = "data:image/png;base64," + base64.b64encode((folder / "image.png").read_bytes()).decode()
    parts = [{"type": "image_url", "image_url": {"url": address}}, {"type": "text", "text": TEXT}]
    return [{"role": "user", "content": parts}]


def write(base: Path, family: str, way: str) -> None:
    import jax

    from kithara_lite import Model

    lora, folder, settings = {"rank": 8, "alpha": 24, "rslora": family == "mistral"}, base.parent, {}
    if family in SEEING:
        settings = {"processor": SEEING[family][2], "train_vision": "all" if way == "merged" else "none"}
    model = Model.from_preset(base, lora=lora, precision="float32", **settings)
    tokens = model.text.codec().encode(asking(folder), True)[0] if settings else model.tokenizer.encode(TEXT)

    def log_probs() -> list[float]:
        logits = np.asarray(model.logits([tokens]), np.float64)[0, :-1]
        return list(logits[np.arange(len(logits)), tokens[1:]] - np.logaddexp.reduce(logits, axis=-1))

    ours, random = {"tokens": tokens, "base": log_probs()}, np.random.default_rng(0)
    model.trained = {
        name: jax.device_put(random.normal(0, 0.03, one.shape).astype(np.float32), one.sharding)
        for name, one in model.trained.items()
    }
    model.save_in_hf_format(folder / way, "float32", only_save_adapters=way == "adapter")
    (folder / f"{way}.json").write_text(json.dumps(ours | {"tuned": log_probs()}))


def served(folder: Path, way: str, dtype: str) -> tuple[list[int], list[float]]:
    """The prompt's tokens and their log-probabilities, by vLLM."""
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    model, settings, adapter, sees = folder / "merged", {}, None, folder.name in SEEING
    if way == "adapter":
        has_experts = "moe" in folder.name or "num_experts_per_tok" in CHANGES.get(folder.name, {})
        model, settings = folder / "base", {"enable_lora": True, "enable_mixed_moe_lora_format": has_experts}
        settings |= {"mm_processor_kwargs": SEEING[folder.name][2]} if sees else {}
        adapter = LoRARequest("tuned", 1, str(folder / "adapter"), is_3d_lora_weight=has_experts)
    settings |= {"limit_mm_per_prompt": {"image": 1, "video": 0, "audio": 0}} if sees else {}
    llm = LLM(str(model), dtype=dtype, enforce_eager=True, max_model_len=512 if sees else 128, **settings)
    ask, prompt = (llm.chat, asking(folder)) if sees else (llm.generate, TEXT)
    (output,) = ask(prompt, SamplingParams(max_tokens=1, prompt_logprobs=0), lora_request=adapter)
    tokens, seen = output.prompt_token_ids, output.prompt_logprobs
    return tokens, [one[token].logprob for token, one in zip(tokens[1:], seen[1:], strict=True)]


def check(folder: Path, way: str, dtype: str) -> bool:
    ours, found = json.loads((folder / f"{way}.json").read_text()), {"family": folder.name, "way": way}
    # A process each, because vLLM sets up global state for one model.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        try:
            tokens, theirs = pool.submit(served, folder, way, dtype).result()
        except Exception as error:  # one family's refusal must not hide the others' results
            print(json.dumps(found | {"error": repr(error)[:300]}), flush=True)
            return False
    if tokens != ours["tokens"]:
        raise SystemExit(f"vLLM tokenizes otherwise with {folder}: {tokens}, and ours is {ours['tokens']}.")
    off = {name: float(np.abs(np.subtract(theirs, ours[name])).max()) for name in ("tuned", "base")}
    print(json.dumps(found | off), flush=True)
    return off["tuned"] <= TOLERANCES[dtype] < off["base"] / 5  # or the match would prove nothing


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=("write", "check"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("families", nargs="*", default=[*CHANGES, *SEEING], metavar="FAMILY")
    parser.add_argument("--dtype", choices=TOLERANCES, default="float32", help="some kernels need bfloat16")
    parser.add_argument("--way", choices=WAYS, help="default: both")
    parser.add_argument("--causal", action="store_true", help="write for a CPU build, causal within an image")
    args = parser.parse_args()
    if args.stage == "write":
        if args.causal:
            mock.patch("kithara_lite.models.vision.Vision.attends_both_ways", return_value=False).start()
        for name in args.families:
            base = (write_seeing_base if name in SEEING else write_base)(args.folder / name, name)
            for way in WAYS:
                write(base, name, way)
    else:
        os.environ.update(
            VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1"
        )
        multiprocessing.set_forkserver_preload(["vllm.entrypoints.llm"])
        cases = itertools.product(args.families, [args.way] if args.way else WAYS)
        sys.exit(sum(not check(args.folder / name, way, args.dtype) for name, way in cases))
