"""How much of a fine-tune survives the cast to a 16-bit type.

Published weights are bfloat16 numbers already. A change of less than half the gap between two such numbers
rounds back to where it began, so a small update, as RL makes, is lost and not just made noisy.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

ENOUGH = 0.95


@dataclass(frozen=True)
class Rounding:
    """The type to write a model in, and what the user should know about it."""

    dtype: str
    remark: str = ""


def kept_share(changes: Iterable[tuple[np.ndarray, np.ndarray, float]], dtype: str) -> float:
    """The rounded update's projection on the exact one, as a share of that; 1 if nothing has changed.

    Each of `changes` is a tensor before and after training, and the number of tensors that it stands for.
    """
    kept = whole = 0.0
    for before, after, count in changes:
        with np.errstate(all="ignore"):  # what overflows the type is refused when it is written
            exact = after - before
            rounded = after.astype(dtype).astype(np.float32)
            rounded -= before.astype(dtype)
            kept += count * float(np.multiply(rounded, exact, out=rounded).sum(dtype=np.float64))
            whole += count * float(np.square(exact, out=exact).sum(dtype=np.float64))
    return kept / whole if whole else 1.0


def choose_type(narrow: str, share: float, is_asked_for: bool, has_adapter: bool) -> Rounding:
    """`narrow` keeps `share` of the update. Unless it was asked for, it gives way if that is too little."""
    if share >= ENOUGH:
        return Rounding(narrow)
    loss = f"Rounding to {narrow} keeps only {int(100 * share) if share > 0 else 0}% of what training changed"
    adapter = f" To serve in {narrow}, serve the adapter beside its base model." * has_adapter
    if is_asked_for:
        return Rounding(narrow, f"{loss}. An export in float32 keeps it all.{adapter}")
    return Rounding(
        "float32",
        f"{loss}, so the weights are in float32. Load them so: vLLM needs --dtype float32.{adapter}",
    )
