"""LoRA on prompts and answers, with the classes that a Kithara script uses."""

import argparse

import optax

from kithara_lite import Dataloader, Model, SFTDataset, Trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--output", default="runs/lora_sft")
args = parser.parse_args()

model = Model.from_preset(args.model, lora={"rank": 16, "alpha": 32})
# The source may also be a list of rows, a glob, a hub data set or a pandas table.
data = SFTDataset("bundled:quickstart_train.jsonl", model.tokenizer, max_seq_len=256, chat=True)

Trainer(
    model=model,
    optimizer=optax.adamw(1e-3),
    train_dataloader=Dataloader(data.to_packed_dataset(), per_device_batch_size=1),
    steps=args.steps,
).train()

print(model.generate("Lock the garage door.", chat=True, max_new_tokens=16, strip_prompt=True))
model.save_in_hf_format(args.output, only_save_adapters=True)
