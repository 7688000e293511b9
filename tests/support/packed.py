"""Packed batches made by hand, in which every real position is trained."""

import numpy as np


def packed_batch(tokens, lengths):
    """`lengths` has each row's examples' lengths. What is left of a row is padding."""
    tokens = tokens[: len(lengths)].astype(np.int32)
    segments, positions = np.zeros((2, *tokens.shape), np.int32)
    for row, own in enumerate(lengths):
        segments[row, : sum(own)] = np.repeat(np.arange(1, len(own) + 1), own)
        positions[row, : sum(own)] = [position for length in own for position in range(length)]
    trained = {"targets": np.roll(tokens, -1, 1), "weights": (segments != 0).astype(np.float32)}
    return {"tokens": tokens, "segments": segments, "positions": positions} | trained


def examples(batch):
    """Each one's index into the batch's arrays."""
    for row, segments in enumerate(batch["segments"]):
        for segment in range(1, segments.max() + 1):
            yield row, segments == segment
