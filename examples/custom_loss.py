"""A loss of your own, and a callback that ends the run."""

import argparse

import jax.numpy as jnp
import optax

from kithara_lite import Callback, Dataloader, Model, SFTDataset, Trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--good-enough", type=float, default=0.2)
args = parser.parse_args()


def focal_loss(predictions, batch):
    """[rows, seq]: the better a token is predicted, the less it counts. The trainer takes the mean."""
    log_probs = predictions.log_probs()  # predictions.logits() is there too, but takes far more memory
    return -((1 - jnp.exp(log_probs)) ** 2) * log_probs


class StopWhenGood(Callback):
    def on_step(self, record):
        return record["loss"] is not None and record["loss"] < args.good_enough


model = Model.from_preset(args.model, lora_rank=16)
data = SFTDataset("bundled:quickstart_train.jsonl", model.tokenizer, max_seq_len=128, chat=True)

result = Trainer(
    model,
    optax.adamw(2e-3),
    Dataloader(data.to_packed_dataset()),
    steps=args.steps,
    loss=focal_loss,
    callbacks=[StopWhenGood()],
).train()
print(result)
