"""The unit of training: tokens, a loss mask, and any other numbers that a loss needs for each token."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from kithara_lite.errors import UserError

BATCH_ARRAYS = ("tokens", "positions", "segments", "targets", "weights", "sources", "sequences")


@dataclass(init=False, eq=False)
class Example:
    """One sequence to train on. `loss_mask[i]` and each field's `[i]` belong to the prediction of
    `tokens[i]`, so nothing is shifted by hand.

        Example([1, 15, 27, 2], loss_mask=[0, 0, 1, 1], fields={"advantage": [0, 0, 0.5, 0.5]})

    The mask is each token's weight in the loss. It may be fractional, and by default it is all ones. Nothing
    predicts the first token, so its weight becomes 0. A field is a number for each token, or one number for
    all of them, and a loss finds it in `batch` under its name.
    """

    tokens: np.ndarray  # [length], int32
    loss_mask: np.ndarray  # [length], float32
    fields: Mapping[str, np.ndarray]  # each [length], float32

    def __init__(
        self,
        tokens: ArrayLike,
        loss_mask: ArrayLike | None = None,
        fields: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self.tokens = token_ids(tokens, "tokens")
        self.loss_mask = mask = per_token(1 if loss_mask is None else loss_mask, len(self), "loss_mask")
        if mask.min() < 0:
            raise UserError(f"loss_mask[{mask.argmin()}] is {mask.min():g}. Give 0 to leave a token out.")
        if mask[0] and len(mask) > 1 and not mask[1:].any():
            raise UserError(
                "loss_mask trains only the first token, which nothing predicts. Don't shift it: loss_mask[i] "
                "belongs to the prediction of tokens[i]."
            )
        mask[0] = 0
        if not isinstance(fields := {} if fields is None else fields, Mapping):
            raise UserError(f'fields is a {type(fields).__name__}. Give a dict, as in {{"score": 0.5}}.')
        for name in fields:
            check_field_name(name)
        self.fields = {name: per_token(one, len(self), f"The field {name}") for name, one in fields.items()}

    @classmethod
    def unchecked(cls, tokens: np.ndarray, loss_mask: np.ndarray, fields: Mapping[str, np.ndarray]) -> Self:
        """From arrays that are already as the attributes should be, such as the token cache's."""
        example = cls.__new__(cls)
        example.tokens, example.loss_mask, example.fields = tokens, loss_mask, fields
        return example

    def __len__(self) -> int:
        return len(self.tokens)

    def part(self, places: slice | np.ndarray) -> Self:
        """The tokens at `places`, with their mask and fields. A slice shares their memory."""
        fields = {name: values[places] for name, values in self.fields.items()}
        return self.unchecked(self.tokens[places], self.loss_mask[places], fields)

    def trained_spans(self) -> list[list[int]]:
        """The start and end of each run of trained tokens."""
        return (
            np.flatnonzero(np.diff(self.loss_mask > 0, append=False, prepend=False)).reshape(-1, 2).tolist()
        )


def check_field_name(name: object) -> None:
    if not isinstance(name, str) or name in BATCH_ARRAYS:
        own = ", ".join(BATCH_ARRAYS)
        raise UserError(f"A field can't be named {name!r}. Give it a name that isn't a batch's own: {own}.")


def per_token(values: ArrayLike, length: int, name: str) -> np.ndarray:
    """A new float32 array [length], from as many finite numbers or from one."""
    array = _numbers(values, name)
    if array.shape not in ((), (length,)):
        raise UserError(f"{name} has shape {list(array.shape)}. Give a number for each of {length} tokens.")
    if not (is_finite := np.abs(array.astype(np.float64)) <= np.finfo(np.float32).max).all():
        raise UserError(f"{name} holds {array[~is_finite][0]}. Give numbers that are finite in float32.")
    return np.full(length, array, np.float32)


def token_ids(values: ArrayLike, name: str) -> np.ndarray:
    """A new int32 array [length]."""
    ids = _numbers(values, name)
    if ids.ndim != 1 or not len(ids):
        raise UserError(f"{name} has shape {list(ids.shape)}. Give one flat list of at least one token id.")
    if ids.dtype.kind not in "iu":
        raise UserError(f"{name} holds numbers of type {ids.dtype}. Token ids are integers.")
    if (is_wrong := (ids < 0) | (ids > np.iinfo(np.int32).max)).any():
        raise UserError(f"{name} holds {ids[is_wrong][0]}, which isn't a token id. Give the tokenizer's ids.")
    return ids.astype(np.int32)


def _numbers(values: ArrayLike, name: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:  # lists of unequal lengths
        array = np.asarray(None)
    if not np.can_cast(array.dtype, np.float64):
        raise UserError(f"{name} should hold only numbers, but is {repr(values)[:60]}.")
    return array
