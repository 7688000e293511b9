"""Train KerasHub's own GPT-2, a family that the fast decoder lacks. Needs the keras-hub extra."""

import argparse

from kithara_lite import Dataloader, SFTDataset, Trainer

# isort: split
import keras  # after kithara_lite, which chooses its JAX backend
import keras_hub

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="gpt2_base_en", help="a KerasHub preset")
parser.add_argument(
    "--tokenizer", default="openai-community/gpt2", help="the same vocabulary, for transformers"
)
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--output", default="runs/gpt2")
args = parser.parse_args()

gpt2 = keras_hub.models.CausalLM.from_preset(args.model)
data = SFTDataset(
    "bundled:quickstart_train.jsonl",
    tokenizer_handle=args.tokenizer,
    max_seq_len=96,
    prompt="{prompt}\nCommand:",
    completion=" {completion}",
)
Trainer(
    gpt2, keras.optimizers.AdamW(1e-4), Dataloader(data, per_device_batch_size=4), steps=args.steps
).train()

# It is still KerasHub's model, and now has the trained weights.
print(gpt2.generate("Lock the garage door.\nCommand:", max_length=48))
gpt2.save_to_preset(args.output)
