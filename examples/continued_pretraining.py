"""Go on pretraining on plain text, with a Keras optimizer and its schedule."""

import argparse

from kithara_lite import Dataloader, Model, TextCompletionDataset, Trainer

# isort: split
import keras  # after kithara_lite, which chooses its JAX backend

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--text", default="bundled:notes.txt")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="runs/continued_pretraining")
args = parser.parse_args()

model = Model.from_preset(args.model)
text = TextCompletionDataset(args.text, model.tokenizer, max_seq_len=128).to_packed_dataset()

schedule = keras.optimizers.schedules.CosineDecay(5e-5, decay_steps=args.steps)
optimizer = keras.optimizers.AdamW(schedule, weight_decay=0.1, global_clipnorm=1.0)
optimizer.exclude_from_weight_decay(var_names=["norm"])

Trainer(model, optimizer, Dataloader(text), steps=args.steps).train()
model.save_in_hf_format(args.output)
