"""The scripts that made `runs/keras` and `runs/nnx`. Each model has dropout and a frozen weight."""

import keras
import numpy as np
import optax
from flax import nnx

from kithara_lite import Checkpointer, CustomModel, Dataloader, SFTDataset, Trainer

VOCAB, WIDTH = 264, 8
# No library's random numbers: a checkpoint holds the frozen weights' checksum.
TABLE = (np.arange(VOCAB * WIDTH).reshape(VOCAB, WIDTH) * 37 % 101 / 64 - 0.75).astype(np.float32)


def keras_run():
    table = keras.layers.Embedding(VOCAB, WIDTH, trainable=False)
    layers = [table, keras.layers.Dropout(0.2), keras.layers.Dense(VOCAB)]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    table.set_weights([TABLE])
    return model, keras.optimizers.Adam(3e-2)


class Bigrams(nnx.Module):
    def __init__(self, rngs):
        self.table = nnx.Variable(TABLE)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.dropout(self.table[...][tokens]))


def nnx_run():
    return CustomModel(Bigrams(nnx.Rngs(0))), optax.adamw(3e-2)


def trainer(library, callbacks=()):
    model, optimizer = {"keras": keras_run, "nnx": nnx_run}[library]()
    data = SFTDataset("data/answers.jsonl", tokenizer_handle="models/base", max_seq_len=32)
    return Trainer(
        model,
        optimizer,
        Dataloader(data, batch_size=8),
        steps=7,
        checkpointer=Checkpointer(f"runs/{library}"),
        callbacks=callbacks,
        steps_per_dispatch=1,
    )
