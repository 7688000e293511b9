"""Serve each family's adapter and merged export with vLLM, and compare its log-probabilities with ours.

    python -m benchmarks.in_vllm write runs/vllm [FAMILY ...]   # where kithara_lite is installed
    python -m benchmarks.in_vllm check runs/vllm [FAMILY ...]   # where vLLM is: it pins its own torch

The models are tiny and random, and so are their adapters. The text is longer than their windows.
"""

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

TOLERANCE = 1e-4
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
    "gpt_oss": _EXPERTS | _ALTERNATING,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 64},
    "gemma4_text": _ALTERNATING | _PER_LAYER | {"global_head_dim": 64},
}


def write(folder: Path, family: str) -> None:
    import jax

    from kithara_lite import Model
    from kithara_lite.formats.random_model import write_random_model
    from kithara_lite.models.families import portable_config

    config = portable_config({"model_type": family} | SIZES | CHANGES[family])
    base = write_random_model(folder / "base", config, jitter=0.2)
    lora = {"rank": 8, "alpha": 24, "rslora": family == "mistral"}
    model, random = Model.from_preset(base, lora=lora, precision="float32"), np.random.default_rng(0)
    model.trained = {
        name: jax.device_put(random.normal(0, 0.03, one.shape).astype(np.float32), one.sharding)
        for name, one in model.trained.items()
    }
    model.save_in_hf_format(folder / "merged", "float32")
    model.save_in_hf_format(folder / "adapter", "float32", only_save_adapters=True)
    tokens = model.tokenizer.encode(TEXT)
    logits = np.asarray(model.logits(np.array([tokens])), np.float64)[0, :-1]
    log_probs = logits[np.arange(len(logits)), tokens[1:]] - np.logaddexp.reduce(logits, axis=-1)
    (folder / "ours.json").write_text(json.dumps({"tokens": tokens, "log_probs": list(log_probs)}))


def differences(folder: Path, with_adapter: bool, dtype: str) -> dict[str, float]:
    """How far vLLM's log-probabilities of TEXT are from ours."""
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    ours = json.loads((folder / "ours.json").read_text())
    model = str(folder / ("base" if with_adapter else "merged"))
    has_experts = "num_experts_per_tok" in CHANGES[folder.name]
    lora = {"enable_lora": True, "enable_mixed_moe_lora_format": has_experts} if with_adapter else {}
    llm = LLM(model, dtype=dtype, enforce_eager=True, max_model_len=128, **lora)

    def difference(adapter: LoRARequest | None) -> float:
        (output,) = llm.generate(TEXT, SamplingParams(max_tokens=1, prompt_logprobs=0), lora_request=adapter)
        if (tokens := output.prompt_token_ids) != ours["tokens"]:
            raise ValueError(f"vLLM's tokens are {tokens}, and ours are {ours['tokens']}.")
        theirs = [seen[id].logprob for id, seen in zip(tokens[1:], output.prompt_logprobs[1:], strict=True)]
        return float(np.abs(np.subtract(theirs, ours["log_probs"])).max())

    if not with_adapter:
        return {"merged": difference(None)}
    adapter = LoRARequest("tuned", 1, str(folder / "adapter"), is_3d_lora_weight=has_experts)
    return {"adapter": difference(adapter), "base": difference(None)}


def check(folder: Path, dtype: str) -> bool:
    """In 16 bits a match is a difference of under a fifth of the base model's."""
    found: dict = {}
    for with_adapter in (False, True):
        # A process each, because vLLM sets up global state for one model.
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            try:
                found |= pool.submit(differences, folder, with_adapter, dtype).result()
            except Exception as error:  # one family's refusal must not hide the others' results
                found["adapter" if with_adapter else "merged"] = repr(error)[:300]
    print(json.dumps({"family": folder.name} | found), flush=True)
    if any(isinstance(one, str) for one in found.values()):
        return False
    bound = TOLERANCE if dtype == "float32" else found["base"] / 5
    return max(found["merged"], found["adapter"]) <= bound and found["base"] > 100 * TOLERANCE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=("write", "check"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("families", nargs="*", default=list(CHANGES), metavar="FAMILY")
    parser.add_argument("--dtype", default="float32", help="vLLM's; some of its kernels need bfloat16")
    args = parser.parse_args()
    if args.stage == "write":
        for name in args.families:
            write(args.folder / name, name)
    else:
        os.environ.update(
            VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1"
        )
        multiprocessing.set_forkserver_preload(["vllm.entrypoints.llm"])
        sys.exit(sum(not check(args.folder / name, args.dtype) for name in args.families))
