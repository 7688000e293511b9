"""Give each source its share of an epoch."""

from collections.abc import Sequence

import numpy as np

from kithara_lite.errors import UserError

_MAX_MIXED_EXAMPLES = 100_000_000


def choose_weights(listed: Sequence[float] | None, own: list[float | None]) -> Sequence[float] | None:
    """`data.weights`, or the weights that the sources have themselves."""
    if any(own):
        if listed is not None:
            raise UserError("weights and a source's own weight say the same thing. Keep one of them.")
        return [weight or 1.0 for weight in own]
    if listed is not None and (len(listed) != len(own) or not all(weight > 0 for weight in listed)):
        raise UserError(f"data.weights needs a positive number for each of the {len(own)} sources.")
    return listed


def mix(examples: np.ndarray, sources: np.ndarray, weights: Sequence[float], names: list[str]) -> np.ndarray:
    """Repeat `examples` [n], from `sources` [n], until each source has its share. None is left out."""
    groups = [examples[sources == number] for number in range(len(weights))]
    scale = max(len(group) / weight for group, weight in zip(groups, weights, strict=True))
    if scale * sum(weights) > _MAX_MIXED_EXAMPLES:
        raise UserError(
            f"data.weights make an epoch of over {_MAX_MIXED_EXAMPLES:,} examples. Even them out."
        )
    mixed = []
    for name, group, weight in zip(names, groups, weights, strict=True):
        if not len(group):
            raise UserError(f"{name} has a weight, but no example to train on. Remove it.")
        shuffled = np.random.default_rng(0).permutation(group)
        mixed.append(np.sort(np.resize(shuffled, round(scale * weight))))
    return np.concatenate(mixed)
