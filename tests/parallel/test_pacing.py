"""Many programs with collectives in a row, which XLA's CPU backend can't have queued at once."""

import subprocess
import sys

import pytest

PROGRAM = """
import optax
from kithara_lite import Example, Model, TrainingClient
from kithara_lite.inference.layout import laid_out

model = Model.from_preset("builtin:tiny", lora={"rank": 2}, sharding_strategy={"fsdp": 8})
engine = model.engine()
for _ in range(300):
    laid_out(engine.decoder, engine.weights)
print(TrainingClient(model, optax.sgd(0.1)).forward_backward([Example([5] * 200)] * 800).mask)
"""


@pytest.mark.slow
def test_many_weights_and_many_micro_batches_do_not_deadlock():
    """In a process of its own, since XLA ends one that does."""
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.stdout.split()[-1:] == [str(800 * 199.0)], done.stderr[-2000:]
