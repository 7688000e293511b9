"""Version 1 of the checkpoint format. tests/checkpointing/test_format.py pins its names, which never change.

A checkpoint is an Orbax checkpoint of one flat dict of arrays, in a folder named after its step. An array's
name is its path in `TrainState`: under `weights` come the model's own names, and under `optimizer` optax's.
The custom metadata is our record: `format`, `notes`, `eval_loss`, and `arrays`, which gives each array's
`type` and `checksum`. With other held-out metrics than the loss, it also has `scores`.
"""

from collections.abc import Mapping
from typing import Any

import jax

VERSION = 1


def run_notes(
    identity: Mapping[str, Any], tally: Mapping[str, Any], last_step: int, model: Mapping[str, Any]
) -> dict[str, Any]:
    """The notes of a trainer's checkpoint. One of weights alone has only `model`.

    A run on the model's own answers adds `source`: a rollout batch that has updates left, or null.
    """
    return {
        "identity": identity,  # what a resumed run must share, by the names that a user knows
        "tally": tally,  # the fields of training/history.py's `Tally`
        "last_step": last_step,  # the run's planned length
        "diverged": False,  # set if the run later does, and then its learning rate may change
        "model": model,  # what it takes to use the weights without the data
    }


def flatten(tree: Any) -> dict[str, Any]:
    """Each leaf under its stored name, which is its path with dots."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
