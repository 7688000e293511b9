"""Preference tuning with LoRA. The reference is the same model without its adapter."""

import argparse

import optax

from kithara_lite import Dataloader, Model, PreferenceDataset, Trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="runs/dpo_example")
args = parser.parse_args()

model = Model.from_preset(args.model, lora_rank=16)
# Each row has prompt, chosen and rejected.
pairs = PreferenceDataset("bundled:preferences.jsonl", model.tokenizer, max_seq_len=128, chat=True)
loader = Dataloader(pairs.to_packed_dataset())

result = Trainer(model, optax.adamw(1e-4), loader, steps=args.steps, beta=0.1).train()
print(f"The last update's reward margin was {result.history[-1]['reward_margin']:.3f}")
model.save_in_hf_format(args.output, only_save_adapters=True)
