"""The work that a run's data needs, which is all that its MFU counts."""

import math

import numpy as np

from kithara_lite.data.datasets import Dataset
from kithara_lite.models.decoder import Decoder
from kithara_lite.models.network import Network


def needed_flops_per_token(network: Network, dataset: Dataset, reference_passes: float) -> float:
    """For a real token, on average. Padding and recomputation count for nothing, attention counts within
    an example, and the head counts for trained positions."""
    if not isinstance(network, Decoder):
        return network.flops_per_token()
    spec, lengths = network.spec, dataset.column("length").ravel().astype(np.float64)
    keys = {window: _mean_keys(lengths, window or math.inf) for window in {one.window for one in spec.layers}}
    products, attention = sum(block.flops(0) for block in spec.input_blocks(network.lora)), 0.0
    for layer, numbers in spec.stacks(network.lora).values():
        products += len(numbers) * layer.flops(0)
        attention += sum(layer.flops(keys[spec.layers[number].window]) - layer.flops(0) for number in numbers)
    # Forward, and back to the input. A trained matrix takes a third product, for its own gradient.
    passes, trained_share = 2 if network.lora else 3, dataset.column("trained").sum() / lengths.sum()
    products += trained_share * 2 * passes * spec.vocab_size * spec.hidden_size
    return float(products + attention + reference_passes * (products / passes + attention / 3))


def _mean_keys(lengths: np.ndarray, window: float) -> float:
    """Token n of an example sees n keys, or the window's."""
    growing = np.minimum(lengths, window)
    return (growing * (growing + 1) / 2 + (lengths - growing) * growing).sum() / lengths.sum()
