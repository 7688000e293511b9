"""Serve each family's adapter and merged export with vLLM, and compare its log-probabilities with ours.

    python benchmarks/in_vllm.py write runs/vllm   # where kithara_lite is installed
    python benchmarks/in_vllm.py check runs/vllm   # where vLLM is: it pins its own torch and transformers

On a CPU, set VLLM_ENABLE_V1_MULTIPROCESSING=0 for `check`, which changes a setting of the running engine.

The text is shorter than any window, and Gemma 2's attention has no soft cap: vLLM 0.10's CPU build has
neither. The tests hold both against transformers.
"""

import argparse
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

TOLERANCE = 1e-4
TEXT = "Count to 7: 1 2 3 4 5 6 7"
ROWS = [{"prompt": f"Count to {n}:", "completion": " " + " ".join("123456789"[:n])} for n in range(2, 10)]
SIZES = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "rope_theta": 700.0,
}
CHANGES = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma": {},
    "gemma2": {"sliding_window": 256, "attn_logit_softcapping": None, "query_pre_attn_scalar": 20},
    "gemma3_text": {"sliding_window": 256, "sliding_window_pattern": 2, "query_pre_attn_scalar": 20},
}


def write(folder: Path) -> None:
    from kithara_lite import Trainer
    from kithara_lite.formats.random_model import write_random_model
    from kithara_lite.formats.source import ModelSource
    from kithara_lite.models.families import portable_config

    folder.mkdir(parents=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    for family, changes in CHANGES.items():
        config = portable_config({"model_type": family} | SIZES | changes)
        base = write_random_model(folder / family / "base", config, jitter=0.2)
        trainer = Trainer.from_config(
            {
                "model": {"name": str(base), "precision": "float32"},
                "lora": {"rank": 8, "alpha": 24, "rslora": family == "mistral"},
                "data": {"train": str(folder / "rows.jsonl"), "seq_len": 64, "chat": False},
                "train": {"steps": 4},
                "optimizer": {"learning_rate": 3e-3},
                "report": {"samples": 0},
                "output_dir": str(folder / family / "run"),
            }
        )
        trainer.train()
        trainer.model.save_in_hf_format(folder / family / "merged", "float32")
        tokens = ModelSource(base).tokenizer().encode(TEXT)
        logits = np.asarray(trainer.model.logits(np.array([tokens])), np.float64)[0, :-1]
        log_probs = logits[np.arange(len(logits)), tokens[1:]] - np.logaddexp.reduce(logits, axis=-1)
        (folder / family / "ours.json").write_text(
            json.dumps({"tokens": tokens, "log_probs": list(log_probs)})
        )


def served(model: Path, adapter: Path | None = None) -> tuple[list[int], list[float]]:
    """TEXT's tokens and their log-probabilities, by vLLM."""
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    llm = LLM(
        str(model),
        dtype="float32",
        enforce_eager=True,
        enable_prefix_caching=False,
        max_model_len=128,
        disable_sliding_window=True,
        enable_lora=adapter is not None,
    )
    # Without this, vLLM's CPU build asks for an Intel extension that isn't among its requirements.
    llm.llm_engine.vllm_config.scheduler_config.chunked_prefill_enabled = False
    request = LoRARequest("tuned", 1, str(adapter)) if adapter else None
    (output,) = llm.generate(TEXT, SamplingParams(max_tokens=1, prompt_logprobs=0), lora_request=request)
    tokens = output.prompt_token_ids
    return tokens, [
        seen[token].logprob for token, seen in zip(tokens[1:], output.prompt_logprobs[1:], strict=True)
    ]


def difference(ours: dict, model: Path, adapter: Path | None = None) -> float:
    # A process each, because vLLM sets up global state for one model.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        tokens, log_probs = pool.submit(served, model, adapter).result()
    if tokens != ours["tokens"]:
        raise SystemExit(f"vLLM tokenizes otherwise with {model}: {tokens}, and ours is {ours['tokens']}.")
    return float(np.abs(np.subtract(log_probs, ours["log_probs"])).max())


def check(folder: Path) -> bool:
    all_match = True
    for family in CHANGES:
        at = folder / family
        ours = json.loads((at / "ours.json").read_text())
        found = {
            "merged": difference(ours, at / "merged"),
            "adapter": difference(ours, at / "base", at / "run" / "adapter"),
            "untrained": difference(ours, at / "base"),  # must differ, or the others would prove nothing
        }
        all_match &= found["merged"] <= TOLERANCE and found["adapter"] <= TOLERANCE
        all_match &= found["untrained"] > 100 * TOLERANCE
        print(json.dumps({"family": family} | found), flush=True)
    return all_match


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=("write", "check"))
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    if args.stage == "write":
        write(args.folder)
    else:
        sys.exit(0 if check(args.folder) else 1)
