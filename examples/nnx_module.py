"""Train a Flax NNX module of your own: anything causal from token ids [rows, seq] to logits."""

import argparse

import jax.numpy as jnp
import optax
from flax import nnx
from transformers import AutoTokenizer

from kithara_lite import Dataloader, TextCompletionDataset, Trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()


class ConvolutionalModel(nnx.Module):
    """Predicts a token from the four before it."""

    def __init__(self, vocab, width, rngs):
        self.embed = nnx.Embed(vocab, width, rngs=rngs)
        self.look_back = nnx.Conv(width, width, kernel_size=4, padding="CAUSAL", rngs=rngs)
        self.norm = nnx.RMSNorm(width, rngs=rngs)

    def __call__(self, tokens):
        hidden = nnx.gelu(self.look_back(self.embed(tokens)))
        return self.embed.attend(self.norm(hidden))


tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
text = TextCompletionDataset("bundled:notes.txt", tokenizer, max_seq_len=64)
module = ConvolutionalModel(len(tokenizer), 64, nnx.Rngs(0))

result = Trainer(module, optax.adamw(1e-2), Dataloader(text), steps=args.steps).train()

# The module now has the trained weights.
logits = nnx.jit(ConvolutionalModel.__call__)(module, jnp.array([tokenizer.encode("Lights are either")]))
print(f"Next: {tokenizer.decode(int(logits[0, -1].argmax()))!r}")
