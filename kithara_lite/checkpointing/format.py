"""Version 1 of the checkpoint format, apart from the classes that it stores.

A checkpoint is an Orbax checkpoint of one flat dict of arrays, in a folder named after its step. Its custom
metadata is our record: `format`, `notes`, `eval_loss`, and `arrays`, which gives each array's `type` and
`checksum`. With other held-out figures than the loss, it also has `scores`.
In each table, the left side follows the code, and the right side is stored and never changes.
"""

from collections.abc import Mapping
from typing import Any

import jax

VERSION = 1

# Under `weights` come the model's own names, and under `optimizer` optax's paths.
STATE_ARRAYS = {
    "step": "step",
    "weights": "weights",
    "optimizer": "optimizer",
    "loss_scale.value": "loss_scale.value",
    "loss_scale.calm_steps": "loss_scale.calm_steps",
    "skipped_in_a_row": "skipped_in_a_row",
}
TALLY_KEYS = {
    "step": "step",
    "tokens": "tokens",
    "seconds": "seconds",
    "evaluated_step": "evaluated_step",
    "best_eval_loss": "best_eval_loss",
    "evaluations_since_best": "evaluations_since_best",
    "answers_before": "answers_before",
}


def run_notes(
    identity: Mapping[str, Any], tally: Mapping[str, Any], last_step: int, model: Mapping[str, Any]
) -> dict[str, Any]:
    """The notes of a trainer's checkpoint. One of weights alone has only `model`.

    A run on the model's own answers adds `source`: a round of them that has updates left, or null.
    """
    return {
        "identity": identity,  # what a resumed run must share, by the names that a user knows
        "tally": {TALLY_KEYS[field]: value for field, value in tally.items()},
        "last_step": last_step,  # the run's planned length
        "diverged": False,  # set if the run later does, and then its learning rate may change
        "model": model,  # what it takes to use the weights without the data
    }


def tally_fields(notes: Mapping[str, Any]) -> dict[str, Any]:
    return {field: notes["tally"][key] for field, key in TALLY_KEYS.items() if key in notes["tally"]}


def flatten(tree: Any) -> dict[str, Any]:
    """Each leaf under its stored name: its path, through the tree's `stored_names` if it has such a table."""
    table = getattr(tree, "stored_names", None)

    def name(path: tuple) -> str:
        text = jax.tree_util.keystr(path, simple=True, separator=".")
        if table is None:
            return text
        [field] = [field for field in table if f"{text}.".startswith(f"{field}.")]
        return table[field] + text.removeprefix(field)

    return {name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
